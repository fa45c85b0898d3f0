"""The whole reward of sampled answers, on the devices: `R = R_q + mu * [gate > 0] * sigmoid(score)`, and any more."""

import dataclasses
import math
import re
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt8

from quakecd.codec import Status, mask_reward
from quakecd.data.errors import InputError
from quakecd.train.policy.grammar import Phases
from quakecd.train.policy.policy import Pairs
from quakecd.train.policy.reward_model import RewardModel, cut_traces
from quakecd.train.policy.tokens import NO_TOKEN

MASK, TRACE = "mask", "trace"


class Rollout(NamedTuple):
    """One sampled answer, as a reward term sees it."""

    mask: Bool[Array, "side side"]
    """Empty if the answer could not be parsed."""
    true_mask: Bool[Array, "side side"]
    status: Int[Array, ""]
    """A `quakecd.codec.Status`."""
    pair: UInt8[Array, "2 side side 3"]
    ids: Int[Array, "length"]
    """Its tokens, padded at the end."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class RewardTerm:
    """Adds `weight * function(rollout)` to GRPO's reward, and is logged as `reward/NAME`.

    The function takes one `Rollout` and returns a scalar. It runs under `jit` and `vmap`.
    """

    name: str
    function: Callable[[Rollout], Float[Array, ""]]
    weight: float = 1.0

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[\w-]+", self.name) or self.name in (MASK, TRACE) or not math.isfinite(self.weight):
            raise InputError(
                f"A reward term needs a finite weight, and a name of letters, digits, '_' and '-' other than "
                f"{MASK!r} and {TRACE!r}. This one has {self.weight} and {self.name!r}."
            )

    def of(self, rollouts: Rollout) -> Float[Array, "prompts group"]:
        """For every answer. A group shares its pair and its true mask."""
        values = jax.vmap(jax.vmap(self.function, (Rollout(0, None, 0, None, 0),)))(rollouts)  # type: ignore[arg-type]
        if values.shape != rollouts.status.shape:
            raise InputError(f"The reward term {self.name!r} must return a scalar, not shape {values.shape[2:]}.")
        return values.astype(jnp.float32)


def parse(
    phases: Phases, ids: Int[Array, "prompts group length"], pairs: Pairs, true_masks: Bool[Array, "prompts side side"]
) -> Rollout:
    masks, status = phases.codec.decode(phases.tokens.vocabulary.to_symbols(ids))
    return Rollout(masks, true_masks, status, pairs, ids)


def mask_part(phases: Phases, rollouts: Rollout, alpha: float, beta: float) -> Float[Array, "prompts group"]:
    symbols = phases.tokens.vocabulary.to_symbols(rollouts.ids)
    return mask_reward(phases.codec, symbols, rollouts.true_mask[:, None], alpha, beta)


def trace_part(phases: Phases, rollouts: Rollout, reward_model: RewardModel) -> Float[Array, "prompts group"]:
    scores = reward_model.score(rollouts.pair, cut_traces(rollouts.ids, phases.tokens, phases.decoding.trace_budget))
    return jnp.where(was_parsed(rollouts), jax.nn.sigmoid(scores), 0)


def trace_lengths(phases: Phases, rollouts: Rollout) -> Int[Array, "prompts group"]:
    return (cut_traces(rollouts.ids, phases.tokens, phases.decoding.trace_budget) != NO_TOKEN).sum(-1)


def was_parsed(rollouts: Rollout) -> Bool[Array, "prompts group"]:
    return rollouts.status < int(Status.GRAMMAR_FAILURE)
