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
from quakecd.train.method.batch import Batch
from quakecd.train.method.grpo import Rewards
from quakecd.train.method.reward_model import RewardModel
from quakecd.train.policy.conditioners import Labels
from quakecd.train.policy.grammar import AnswerGrammar
from quakecd.train.policy.prompt import Prompt
from quakecd.train.policy.sampler import Samples

MASK, TRACE = "mask", "trace"

type Parts = Mapping[str, tuple[Float[ArrayLike, ""], Float[ArrayLike, "prompts group"]]]
"""Terms of the reward by name, each with its weight."""


def mask_rewards(
    grammar: AnswerGrammar, samples: Samples, labels: Labels, alpha: float = 0.3, beta: float = 0.7, gate: bool = True
) -> Rewards:
    """`R_q = gate * TP / (TP + alpha FP + beta FN)` on known ground, where the gate is 1, 0.5 after a repair, or 0."""
    symbols = grammar.tokens.vocabulary.to_symbols(samples.ids)
    masks, known = jax.tree.map(lambda plane: plane[:, None], (labels.masks, labels.known))
    return mask_reward(grammar.codec, symbols, masks, alpha, beta, known=known, gate=gate)


def trace_rewards(reward_model: RewardModel, samples: Samples, prompt: Prompt, gate: bool = True) -> Rewards:
    """`R_t = [gate > 0] * sigmoid(score)`. The paper's whole reward is `R_q + mu * R_t`."""
    return jnp.where(samples.parsed | (not gate), jax.nn.sigmoid(reward_model.score(prompt, samples.traces)), 0)


class Rollout(NamedTuple):
    """One sampled answer, as a reward term sees it."""

    mask: Bool[Array, "side side"]
    """Empty if the answer could not be parsed."""
    true_mask: Bool[Array, "side side"]
    status: Int[Array, ""]
    """A `quakecd.codec.Status`."""
    pair: UInt8[Array, "images side side 3"]
    ids: Int[Array, "length"]
    """Its tokens, padded at the end."""
    known: Bool[Array, "side side"] | None = None
    """Where `true_mask` is a label. A term is always given it."""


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
        """For every answer. A group shares its images and its true mask."""
        true_masks, images = jnp.asarray(batch.labels.masks), jnp.asarray(batch.prompt.images)
        rollouts = Rollout(samples.masks, true_masks, samples.status, images, samples.ids, batch.labels.known_pixels)
        values = jax.vmap(jax.vmap(self.function, (Rollout(0, None, 0, None, 0, None),)))(rollouts)  # type: ignore[arg-type]
        if values.shape != rollouts.status.shape:
            raise InputError(f"The reward term {self.name!r} must return a scalar, not shape {values.shape[2:]}.")
        return values.astype(jnp.float32)


def require_valid_term(name: str, weight: float) -> None:
    if not re.fullmatch(r"[\w-]+", name) or name in (MASK, TRACE) or not math.isfinite(weight):
        raise InputError(
            f"A reward term needs a finite weight, and a name of letters, digits, '_' and '-' other than "
            f"{MASK!r} and {TRACE!r}. This one has {weight} and {name!r}."
        )
