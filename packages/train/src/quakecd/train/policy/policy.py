"""The policy: Qwen3-VL, given a pair of images and the fixed prompt, with the tile options around it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, UInt8

from quakecd.codec.alphabet import TILE
from quakecd.train.models.decoder import Hidden, Positions, Prefix
from quakecd.train.models.layers import Linear
from quakecd.train.models.qwen3_vl.config import Compute, Config
from quakecd.train.models.qwen3_vl.model import Qwen3VL
from quakecd.train.models.qwen3_vl.vision import Sight
from quakecd.train.models.towers.convolutional import ConvTower
from quakecd.train.policy.grammar import Phases
from quakecd.train.policy.next_token import Choices
from quakecd.train.policy.settings import Decoding, PolicySettings
from quakecd.train.policy.tile_layers import LeafHead, SceneSummary, both_dates
from quakecd.train.policy.tokens import Tokens

type Pairs = UInt8[Array, "batch 2 side side 3"]


class Context(NamedTuple):
    """A batch of prompts, read up to their last token, which is the first input of each answer."""

    prefix: Prefix
    sight: Sight
    feed: Float[Array, "batch tiles width"] | None
    summary: Float[Array, "batch width"] | None
    start: Int[Array, ""]
    """The position of that last token."""
    origin: Int[Array, ""]
    """The position of the second image's first tile."""

    @property
    def columns(self) -> int:
        return self.sight.tokens.shape[3]


class Policy(nnx.Module):
    def __init__(self, model: Qwen3VL, tokens: Tokens, settings: PolicySettings, rngs: nnx.Rngs) -> None:
        self.model, self.tokens, self.settings = model, tokens, settings
        width = model.config.text.hidden_size
        self.leaf_head = LeafHead(width, TILE // settings.dialect.leaf, rngs) if settings.tiles.head else None
        self.tile_feed = Linear(2 * width, width, ("embed", "mlp"), rngs, bias=False) if settings.tiles.feed else None
        self.scene_summary = SceneSummary(width, rngs) if settings.tiles.summary else None

    def read(self, pairs: Pairs) -> Context:
        """One vision pass and one prefill for each pair, however many answers follow."""
        sight = self.model.see(pairs)
        batch, _, rows, columns, _ = sight.tokens.shape
        prompt = self.tokens.prompt(rows * columns)[:-1]
        ids = jnp.broadcast_to(prompt, (batch, len(prompt)))
        _, prefix, positions = self.model.prefill(ids, jnp.ones_like(ids, bool), sight)
        feed = jax.lax.collapse(self.tile_feed(both_dates(sight)), 1, 3) if self.tile_feed else None
        summary = self.scene_summary(sight) if self.scene_summary else None
        time, last_tile = positions[0, :, 0], np.flatnonzero(prompt == self.tokens.image)[-1]
        return Context(prefix, sight, feed, summary, start=time[-1] + 1, origin=time[last_tile])

    def phases(self, side: int, decoding: Decoding) -> Phases:
        return Phases(self.tokens, self.settings.dialect.codec(side), decoding)

    def inputs(
        self,
        context: Context,
        previous: Int[Array, "batch group length"],
        index: Int[Array, "length"],
        tile: Int[Array, "batch group length"],
    ) -> tuple[Hidden, Positions]:
        """The decoder's inputs for predicting token `index` of an answer, which follows `previous` and is on `tile`."""
        x = self.model.embed(previous)
        if context.feed is not None:
            x += jnp.einsum("bglt,btd->bgld", jax.nn.one_hot(tile, context.feed.shape[1], dtype=x.dtype), context.feed)
        if context.summary is not None:
            x += jnp.where(tile[..., None] < 0, context.summary[:, None, None], 0)
        time = row = column = jnp.broadcast_to(context.start + index, previous.shape)
        if self.settings.tiles.positions:
            row, column = (jnp.where(tile >= 0, context.origin + at, time) for at in divmod(tile, context.columns))
        return x, jnp.stack([time, row, column], axis=-1)

    def log_probs(
        self, context: Context, answers: Int[Array, "batch group length"], phases: Phases, temperature: float = 1.0
    ) -> Float[Array, "batch group length"]:
        """What the sampler would give each token of these answers; 0 for padding."""
        progress = phases.follow(answers)
        previous = jnp.roll(answers, 1, axis=-1).at[..., 0].set(self.tokens.template[-1])
        inputs = self.inputs(context, previous, jnp.arange(answers.shape[-1]), phases.tile(progress))
        hidden, spoken = self.model.extend(context.prefix, *inputs), answers != self.tokens.pad
        allowed = phases.allowed(progress) & spoken[..., None]
        return jnp.where(spoken, Choices(self.model, self.tokens, temperature).log_probs(hidden, allowed, answers), 0)


def random_backbone(config: Config, compute: Compute, settings: PolicySettings, rngs: nnx.Rngs) -> Qwen3VL:
    """Qwen3-VL with the vision tower that `settings` names."""
    tower = ConvTower(settings.tower, config.text.hidden_size, rngs) if settings.tower else None
    return Qwen3VL(config, compute, rngs, tower)
