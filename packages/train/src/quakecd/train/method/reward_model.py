"""Step 3, the reward model: a score for a trace, learned from preferences."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from quakecd.train.method.update import Metrics, Room
from quakecd.train.models.backbone import Backbone
from quakecd.train.models.layers import Probe
from quakecd.train.models.packing import Packing
from quakecd.train.policy.policy import Policy
from quakecd.train.policy.prompt import Prompt
from quakecd.train.policy.settings import PolicySettings
from quakecd.train.policy.tokens import NO_TOKEN, Tokens

TAGS = 3
"""The tokens that the model reads around a trace."""


def reward_model_loss(
    scores: Float[Array, "batch traces"], prefers: Bool[Array, "batch traces traces"]
) -> Float[Array, ""]:
    """Bradley and Terry's loss: the mean of `-log sigmoid(scores[i] - scores[j])` wherever `prefers[i, j]`.

    >>> print(f"{reward_model_loss(jnp.array([[2.0, 2.0]]), jnp.array([[[False, True], [False, False]]])):.3f}")
    0.693
    """
    return -jax.nn.log_sigmoid(_margins(scores)).sum(where=prefers) / jnp.maximum(prefers.sum(), 1)


def _margins(scores: Float[Array, "batch traces"]) -> Float[Array, "batch traces traces"]:
    return scores[:, :, None] - scores[:, None, :]


class RewardModel(Policy):
    """The policy's backbone and prompt, with a scalar head. It is given a trace, and never the mask."""

    def __init__(self, model: Backbone, tokens: Tokens, settings: PolicySettings, rngs: nnx.Rngs) -> None:
        model.lm_head = None  # It generates nothing.
        settings = dataclasses.replace(settings.with_trace(True), tiles=settings.tiles.for_traces())
        super().__init__(model, tokens, settings, rngs)
        self.score_head = Probe(model.config.text.hidden_size, rngs, bias=False)
        self.score_head.weight[...] *= 0.1  # So that all traces start with about the same score.

    def score(
        self, prompt: Prompt, traces: Int[Array, "batch group slots"], room: int | None = None
    ) -> Float[Array, "batch group"]:
        """The head's value at each trace's `</think>`. A trace is token ids, then NO_TOKEN."""
        tokens, context = self.tokens, self.context(prompt)
        opening = jnp.broadcast_to(jnp.array([tokens.template.tail[-1], tokens.think]), (*traces.shape[:2], 2))
        ids = jnp.concatenate([opening, traces, jnp.full_like(traces[..., :1], NO_TOKEN)], axis=-1)
        last = (ids == NO_TOKEN).argmax(-1)
        ids = jnp.where(ids == NO_TOKEN, tokens.end_think, ids)
        inputs = self.decoder_inputs(context, ids, jnp.arange(ids.shape[-1])[None, None], jnp.full_like(ids, -1))
        packing = Packing.of(last + 1, ids.shape[-1], room)
        hidden = self.model.read(context.prompts, *inputs, packing)
        scores = packing.unpack(self.score_head(hidden.astype(jnp.float32))[..., 0])
        return jnp.take_along_axis(scores, last[..., None], axis=-1)[..., 0]


class Comparisons(NamedTuple):
    """All the preferences about one window share its vision pass and its prompt."""

    prompt: Prompt
    traces: Int[ArrayLike, "*batch ranks slots"]
    prefers: Bool[ArrayLike, "*batch ranks ranks"]
    over_budget: Int[ArrayLike, "*batch"]
    """How many traces were left out for their length."""


def comparison_loss(
    model: RewardModel, examples: tuple[Comparisons, Float[Array, "batch ranks ranks"]], room: Room
) -> tuple[Array, Metrics]:
    """These examples' part of a whole batch's loss. Each comes with its pairs' shares of that."""
    batch, weights = examples
    scores = model.score(batch.prompt, jnp.asarray(batch.traces)[..., : room.longest], room.tokens)
    accuracy = ((_margins(scores) > 0) * weights).sum()
    return reward_model_loss(scores, jnp.asarray(batch.prefers)) * weights.sum(), {"accuracy": accuracy}
