"""The reward model: the policy's backbone and prompt, with a scalar head. It reads a trace, and never the mask."""

import dataclasses

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from quakecd.train.models.layers import Linear
from quakecd.train.models.qwen3_vl.model import Qwen3VL
from quakecd.train.policy.policy import Pairs, Policy
from quakecd.train.policy.settings import PolicySettings, TileOptions
from quakecd.train.policy.tokens import NO_TOKEN, Tokens


class RewardModel(Policy):
    def __init__(self, model: Qwen3VL, tokens: Tokens, settings: PolicySettings, rngs: nnx.Rngs) -> None:
        model.lm_head = None  # It writes nothing.
        tiles = TileOptions(summary=settings.tiles.summary)  # The others serve a mask.
        super().__init__(model, tokens, dataclasses.replace(settings, tiles=tiles), rngs)
        self.score_head = Linear(model.config.text.hidden_size, 1, ("embed", None), rngs, bias=False)
        self.score_head.weight[...] *= 0.1  # It starts out near indifferent.

    def score(self, pairs: Pairs, traces: Int[Array, "batch group slots"]) -> Float[Array, "batch group"]:
        """The head's value at each trace's `</think>`. A trace is token ids, then NO_TOKEN."""
        tokens, context = self.tokens, self.read(pairs)
        opening = jnp.broadcast_to(jnp.array([tokens.template[-1], tokens.think]), (*traces.shape[:2], 2))
        ids = jnp.concatenate([opening, traces, jnp.full_like(traces[..., :1], NO_TOKEN)], axis=-1)
        last = (ids == NO_TOKEN).argmax(-1)
        ids = jnp.where(ids == NO_TOKEN, tokens.end_think, ids)
        inputs = self.inputs(context, ids, jnp.arange(ids.shape[-1]), jnp.full_like(ids, -1))
        scores = self.score_head(self.model.extend(context.prefix, *inputs).astype(jnp.float32))[..., 0]
        return jnp.take_along_axis(scores, last[..., None], axis=-1)[..., 0]


def cut_traces(answers: Int[Array, "*batch length"], tokens: Tokens, budget: int) -> Int[Array, "*batch budget"]:
    """What each answer says before its mask, without the tags, then NO_TOKEN."""
    words = jnp.where(answers[..., :1] == tokens.think, answers[..., 1 : budget + 1], answers[..., :budget])
    ends = jnp.isin(words, jnp.array([tokens.end_think, tokens.new[0], tokens.end, tokens.pad]))
    return jnp.where(ends.cumsum(-1) > 0, NO_TOKEN, words)
