"""The reward of sampled answers, computed on the devices: the paper's two terms, and any of the user's."""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, UInt8

from quakecd.codec import mask_reward
from quakecd.data.errors import InputError
from quakecd.train.method.reward_model import RewardModel
from quakecd.train.method.stage import Batch
from quakecd.train.policy.grammar import AnswerGrammar
from quakecd.train.policy.sampler import Samples

MASK, TRACE = "mask", "trace"

Rewards = Float[Array, "prompts group"]
type Parts = Mapping[str, tuple[Float[ArrayLike, ""], Float[ArrayLike, "prompts group"]]]
"""Terms of the reward by name, each with its weight."""


def mask_rewards(
    grammar: AnswerGrammar,
    samples: Samples,
    true_masks: Bool[Array, "prompts side side"],
    alpha: float = 0.3,
    beta: float = 0.7,
) -> Rewards:
    """`R_q = gate * TP / (TP + alpha FP + beta FN)`, where the gate is 1, 0.5 after a repair, or 0."""
    symbols = grammar.tokens.vocabulary.to_symbols(samples.ids)
    return mask_reward(grammar.codec, symbols, true_masks[:, None], alpha, beta)


def trace_rewards(reward_model: RewardModel, samples: Samples, batch: Batch) -> Rewards:
    """`R_t = [gate > 0] * sigmoid(score)`. The paper's whole reward is `R_q + mu * R_t`."""
    scores = reward_model.score(batch.pairs, samples.traces, batch.features, batch.find)
    return jnp.where(samples.parsed, jax.nn.sigmoid(scores), 0)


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
        require_valid_term(self.name, self.weight)

    def of(self, samples: Samples, batch: Batch) -> Rewards:
        """For every answer. A group shares its pair and its true mask."""
        rollouts = Rollout(samples.masks, batch.masks, samples.status, batch.pairs, samples.ids)
        values = jax.vmap(jax.vmap(self.function, (Rollout(0, None, 0, None, 0),)))(rollouts)  # type: ignore[arg-type]
        if values.shape != rollouts.status.shape:
            raise InputError(f"The reward term {self.name!r} must return a scalar, not shape {values.shape[2:]}.")
        return values.astype(jnp.float32)


def require_valid_term(name: str, weight: float) -> None:
    if not re.fullmatch(r"[\w-]+", name) or name in (MASK, TRACE) or not math.isfinite(weight):
        raise InputError(
            f"A reward term needs a finite weight, and a name of letters, digits, '_' and '-' other than "
            f"{MASK!r} and {TRACE!r}. This one has {weight} and {name!r}."
        )
