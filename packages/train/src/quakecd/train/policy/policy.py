"""The policy: a backbone, given a pair of images and the prompt for a target, with the tile options around it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, UInt8

from quakecd.codec import Codec, Vocabulary
from quakecd.codec.alphabet import TILE
from quakecd.train.models.backbone import Backbone, ImageFeatures, ModelConfig
from quakecd.train.models.compute import Compute
from quakecd.train.models.decoder import Hidden, Positions, Prefix
from quakecd.train.models.layers import Linear
from quakecd.train.policy.draft import Draft, DraftFeed, DraftHead
from quakecd.train.policy.grammar import AnswerGrammar
from quakecd.train.policy.next_token import NextToken
from quakecd.train.policy.settings import PolicySettings
from quakecd.train.policy.tile_layers import LeafHead, SceneSummary, TileEncoder, TileFeatures, both_dates
from quakecd.train.policy.tokens import Tokens

Pairs = UInt8[Array, "batch 2 side side 3"]
Find = Int[Array, "batch"] | None
"""The number of the target that each prompt asks for. None is the first."""


class Context(NamedTuple):
    """A batch of prompts, prefilled up to their last token, which is the first input of each answer."""

    prefix: Prefix
    tiles: TileFeatures
    feed: Float[Array, "batch tiles width"] | None
    summary: Float[Array, "batch width"] | None
    start: Int[Array, ""]
    """The position of that last token."""
    origin: Int[Array, ""]
    """The position of the second image's first tile."""
    draft: Draft | None = None

    @property
    def columns(self) -> int:
        return self.tiles.shape[3]


class Policy(nnx.Module):
    """A vision-language model that answers a pair of images with a trace and a change mask. It is a pytree."""

    def __init__(self, model: Backbone, tokens: Tokens, settings: PolicySettings, rngs: nnx.Rngs) -> None:
        self.model, self.tokens, self.settings = model, tokens, settings
        options, width = settings.tiles, model.config.text.hidden_size
        self.tile_encoder = TileEncoder(model.config.vision, settings, rngs) if options.layers else None
        inputs = 2 * (self.tile_encoder.width if self.tile_encoder else width)
        self.leaf_head = LeafHead(inputs, width, TILE // settings.dialect.leaf, rngs) if options.head else None
        self.tile_feed = Linear(inputs, width, ("embed", "mlp"), rngs, bias=False) if options.feed else None
        self.scene_summary = SceneSummary(inputs, width, rngs) if options.summary else None
        leaves, targets = TILE // settings.dialect.leaf, len(settings.instructions)
        self.draft_head = DraftHead(inputs // 2, leaves, targets, rngs) if options.draft else None
        self.draft_feed = DraftFeed(leaves, width, rngs) if options.draft else None

    @property
    def codec(self) -> Codec:
        """The mask language that it writes, for windows of the size that it was trained on."""
        return self.settings.dialect.codec()

    @property
    def vocabulary(self) -> Vocabulary:
        """Between its token ids and the codec's symbols."""
        return self.tokens.vocabulary

    def grammar(self, side: int, constrained: bool | None = None) -> AnswerGrammar:
        """For windows of this size. Unless told, it is constrained if the policy was trained to be."""
        decoding = self.settings.decoding
        return AnswerGrammar(
            tokens=self.tokens,
            codec=self.settings.dialect.codec(side),
            constrained=decoding.constrained if constrained is None else constrained,
            writes_trace=self.settings.writes_trace,
            trace_limit=decoding.trace_budget,
            mask_limit=decoding.mask_budget,
        )

    def encode_images(self, pairs: Pairs, features: ImageFeatures | None = None) -> tuple[ImageFeatures, TileFeatures]:
        """The tower's features, unless they are given from a cache, and what the tile options read of them."""
        features = features or self.model.encode_images(pairs, self.settings.tiles.layers)
        return features, self.tile_encoder(features, pairs) if self.tile_encoder else features.tokens

    def draft(self, tiles: TileFeatures, find: Find = None) -> Draft:
        """For a target that was taught no kinds, `built` is 0."""
        assert self.draft_head is not None
        find = jnp.zeros(len(tiles), jnp.int32) if find is None else find
        has_kinds = jnp.array([target.kinds for target in self.settings.targets] or [False])
        change, built = self.draft_head(tiles, find)
        return Draft(change, built * has_kinds[find][:, None, None])

    def prefill(self, pairs: Pairs, features: ImageFeatures | None = None, find: Find = None) -> Context:
        """One vision pass and one prefill for each pair, however many answers follow."""
        features, tiles = self.encode_images(pairs, features)
        batch, _, rows, columns, _ = features.tokens.shape
        prompt, *others = prompts = self.tokens.prompts(rows * columns)[:, :-1]
        ids = (
            jnp.asarray(prompts)[find]
            if others and find is not None
            else jnp.broadcast_to(prompt, (batch, len(prompt)))
        )
        _, prefix, positions = self.model.prefill(ids, None, features)
        feed = jax.lax.collapse(self.tile_feed(both_dates(tiles)), 1, 3) if self.tile_feed else None
        summary = self.scene_summary(tiles) if self.scene_summary else None
        draft = None
        if self.draft_feed:
            draft = jax.lax.stop_gradient(self.draft(tiles, find))
            feed = self.draft_feed.by_tile(draft).astype(tiles.dtype)
            summary = self.draft_feed.summary(draft.change > 0, draft.built, pairs).astype(tiles.dtype)
        time, last_tile = positions[0, :, 0], np.flatnonzero(prompt == self.tokens.image)[-1]
        return Context(prefix, tiles, feed, summary, start=time[-1] + 1, origin=time[last_tile], draft=draft)

    def decoder_inputs(
        self,
        context: Context,
        previous: Int[Array, "batch group length"],
        index: Int[Array, "*batch length"],
        tile: Int[Array, "batch group length"],
    ) -> tuple[Hidden, Positions]:
        """For predicting token `index` of an answer, which follows `previous` and describes `tile`, or -1 for none."""
        x = self.model.embed(previous)
        if context.feed is not None:
            x += jnp.einsum("bglt,btd->bgld", jax.nn.one_hot(tile, context.feed.shape[1], dtype=x.dtype), context.feed)
        if context.summary is not None:
            x += jnp.where(tile[..., None] < 0, context.summary[:, None, None], 0)
        time = row = column = jnp.broadcast_to(context.start + index, previous.shape)
        if self.settings.tiles.positions:
            row, column = (jnp.where(tile >= 0, context.origin + at, time) for at in divmod(tile, context.columns))
        return x, jnp.stack([time, row, column] if self.model.config.text.has_spatial_positions else [time], axis=-1)

    def teacher_forced(
        self, context: Context, answers: Int[Array, "batch group length"], tiles: Int[Array, "batch group length"]
    ) -> tuple[Hidden, Positions]:
        """The decoder's inputs for predicting every token of whole answers."""
        previous = jnp.roll(answers, 1, axis=-1).at[..., 0].set(self.tokens.template[-1])
        return self.decoder_inputs(context, previous, jnp.arange(answers.shape[-1]), tiles)

    def log_probs(
        self,
        context: Context,
        answers: Int[Array, "batch group length"],
        grammar: AnswerGrammar,
        temperature: float = 1.0,
    ) -> Float[Array, "batch group length"]:
        """What the sampler would give each token of these answers; 0 for padding."""
        states, token_mask = grammar.follow(answers), answers != self.tokens.pad
        hidden = self.model.extend(context.prefix, *self.teacher_forced(context, answers, grammar.tile(states)))
        allowed = grammar.allowed(states) & token_mask[..., None]
        log_probs = NextToken(self.model, self.tokens, temperature).log_probs(hidden, allowed, answers)
        return jnp.where(token_mask, log_probs, 0)


def random_backbone(config: ModelConfig, compute: Compute, settings: PolicySettings, rngs: nnx.Rngs) -> Backbone:
    """With the vision tower that `settings` names."""
    tower = settings.tower.build(config.text.hidden_size, rngs) if settings.tower else None
    return config.build(compute, rngs, tower)
