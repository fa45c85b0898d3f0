"""Group relative policy optimisation (Shao et al. 2024) on the mask reward. A whole step runs on the devices."""

import dataclasses
from typing import Annotated, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray
from pydantic import Field

from quakecd.codec import Status, mask_reward
from quakecd.train.policy.phases import Phases
from quakecd.train.policy.policy import Pairs, Policy
from quakecd.train.policy.sampler import Answers, sample
from quakecd.train.runtime.stage import Batch, Positive, Stage, Step, Weight
from quakecd.train.runtime.update import Frozen, Learner, Metrics, update


class Rollouts(NamedTuple):
    pairs: Pairs
    answers: Answers
    reference_log_probs: Float[Array, "prompts group length"]
    advantages: Float[Array, "prompts group"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Grpo(Stage):
    kind: Literal["grpo"] = "grpo"
    subset: Literal["sft", "rl", "all"] = "rl"
    group: Annotated[int, Field(ge=2)] = 8
    temperature: Positive = 1.0
    ratio_clip: Positive = 0.2
    kl: Weight = 0.04
    alpha: Weight = 0.3
    beta: Weight = 0.7

    def reference(self, weights: nnx.State) -> nnx.State:
        return jax.tree.map(jnp.copy, weights)

    def phases(self, policy: Policy, pairs: Pairs) -> Phases:
        return policy.phases(pairs.shape[2], policy.settings.decoding)

    def roll_out(self, policy: Policy, reference: Policy, batch: Batch, key: PRNGKeyArray) -> tuple[Rollouts, Metrics]:
        phases = self.phases(policy, batch.pairs)
        answers = sample(
            policy, policy.read(batch.pairs), phases, key=key, group=self.group, temperature=self.temperature
        )
        symbols = policy.tokens.vocabulary.to_symbols(answers.ids)
        rewards = mask_reward(phases.codec, symbols, batch.masks[:, None], self.alpha, self.beta)
        reference_log_probs = reference.log_probs(reference.read(batch.pairs), answers.ids, phases, self.temperature)
        masks, status = phases.codec.decode(symbols)
        return Rollouts(batch.pairs, answers, reference_log_probs, group_advantages(rewards)), {
            "reward": rewards.mean(),
            "tied_groups": (jnp.ptp(rewards, axis=-1) == 0).mean(),
            "valid_share": (status == int(Status.VALID)).mean(),
            "answer_length": (answers.ids != policy.tokens.pad).sum(-1).mean(),
            "predicted_change": masks.mean(),
            "true_change": batch.masks.mean(),
        }

    def loss(self, policy: Policy, rollouts: Rollouts) -> tuple[Array, Metrics]:
        """The clipped surrogate plus the k3 estimate of KL: a mean over each answer's tokens, then over answers."""
        ids, phases = rollouts.answers.ids, self.phases(policy, rollouts.pairs)
        log_probs = policy.log_probs(policy.read(rollouts.pairs), ids, phases, self.temperature)
        ratio, advantages = jnp.exp(log_probs - rollouts.answers.log_probs), rollouts.advantages[..., None]
        gain = jnp.minimum(ratio * advantages, ratio.clip(1 - self.ratio_clip, 1 + self.ratio_clip) * advantages)
        gap = rollouts.reference_log_probs - log_probs
        kl = jnp.expm1(gap) - gap

        spoken = ids != policy.tokens.pad
        weights = spoken / (spoken.sum(-1, keepdims=True) * self.batch * self.group)
        return ((self.kl * kl - gain) * weights).sum(), {"kl": (kl * weights).sum()}

    def step(self, optimizer: optax.GradientTransformation) -> Step:
        @jax.jit(donate_argnames="learner")
        def step(learner: Learner, frozen: Frozen, batch: Batch, key: PRNGKeyArray) -> tuple[Learner, Metrics]:
            rollouts, seen = self.roll_out(frozen.policy(learner.weights), frozen.policy(frozen.reference), batch, key)
            learner, metrics = update(self.loss, learner, frozen, rollouts, optimizer, self.microbatches)
            return learner, metrics | seen

        return step


def group_advantages(rewards: Float[Array, "prompts group"]) -> Float[Array, "prompts group"]:
    """Each reward's distance from its group's mean, in sample standard deviations."""
    relative = rewards - rewards[:, :1]  # Exactly 0 in a tied group, whose mean could be off by a rounding.
    return (relative - relative.mean(-1, keepdims=True)) / (relative.std(-1, ddof=1, keepdims=True) + 1e-4)
