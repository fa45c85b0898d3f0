"""Group relative policy optimisation (Shao et al. 2024). A whole step is one compiled program."""

import dataclasses
import functools
from typing import Annotated, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray
from pydantic import Field

from quakecd.codec import Status
from quakecd.train.method import rewards
from quakecd.train.method.stage import Batch, Count, PolicyTraining, Positive, Step, Weight
from quakecd.train.method.update import Frozen, Gradient, Learner, Metrics, gradient_of, update
from quakecd.train.method.workload import Work, Workload
from quakecd.train.policy.grammar import Phases
from quakecd.train.policy.policy import Pairs, Policy
from quakecd.train.policy.sampler import sample

SHORTEST_BUCKET = 256
"""Below this, a length saves less time than it takes to compile."""

type Rewards = Float[Array, "prompts group"]
type PerToken = Float[Array, "prompts group length"]


class Experience(NamedTuple):
    """Rollouts, ready to learn from."""

    pairs: Pairs
    advantages: Rewards
    ids: Int[Array, "prompts group length"]
    old_log_probs: PerToken
    weights: PerToken
    """Each token's share of the whole batch's loss."""

    def cut(self, length: int) -> "Experience":
        return Experience(self.pairs, self.advantages, *(array[..., :length] for array in self[2:]))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Grpo(PolicyTraining):
    kind: Literal["grpo"] = "grpo"
    subset: Literal["sft", "rl", "all"] = "rl"
    group: Annotated[int, Field(ge=2)] = 8
    temperature: Positive = 1.0
    constrained: bool | None = None
    updates: Count = 1
    loss_type: Literal["grpo", "dapo"] = "grpo"
    ratio_clip: Positive = 0.2
    upper_clip: Positive | None = None
    skip_unfinished: bool = False
    scale_rewards: bool = True
    kl: Weight = 0.04
    alpha: Weight = 0.3
    beta: Weight = 0.7
    mu: Weight = 0.0

    @property
    def updates_per_step(self) -> int:
        return self.updates

    @property
    def keeps_reference(self) -> bool:
        return self.kl > 0

    def work(self, load: Workload, length: float) -> Work:
        forward, learning = load.read(self.group, length), load.read(self.group, length, self.trains)
        judging = load.read(self.group, load.trace, head=False).flops if self.mu else 0
        each_update = learning.flops + self.keeps_reference * forward.flops
        return Work(forward.tokens, forward.flops + judging + self.updates * each_update)

    def phases(self, policy: Policy, pairs: Pairs) -> Phases:
        return policy.phases(pairs.shape[2], policy.settings.decoding.held(self.constrained))

    def step(self, optimizer: optax.GradientTransformation) -> Step:
        @jax.jit(donate_argnames="learner")
        def step(learner: Learner, frozen: Frozen, batch: Batch, key: PRNGKeyArray) -> tuple[Learner, Metrics]:
            experience, seen = self.roll_out(frozen.model(learner.weights), frozen, batch, key)

            def learn(learner: Learner, _: None) -> tuple[Learner, Metrics]:
                return update(self.gradient(learner.weights, frozen), learner, experience, optimizer, self.microbatches)

            learner, each = jax.lax.scan(learn, learner, length=self.updates)
            return learner, jax.tree.map(jnp.mean, each) | seen

        return step

    def roll_out(self, policy: Policy, frozen: Frozen, batch: Batch, key: PRNGKeyArray) -> tuple[Experience, Metrics]:
        phases, context = self.phases(policy, batch.pairs), policy.read(batch.pairs)
        answers = sample(policy, context, phases, key=key, group=self.group, temperature=self.temperature)
        rollouts = rewards.parse(phases, answers.ids, batch.pairs, batch.masks)
        total, seen = self.reward(phases, rollouts, frozen)
        weights = self.token_weights(phases, answers.ids)
        spoken = answers.ids != policy.tokens.pad
        seen |= {f"status/{status.name}": (rollouts.status == int(status)).mean() for status in Status}
        advantages = group_advantages(total, scaled=self.scale_rewards)
        return Experience(batch.pairs, advantages, answers.ids, answers.log_probs, weights), seen | {
            "entropy": answers.entropy.sum() / spoken.sum(),
            "answer_length": spoken.sum(-1).mean(),
            "trace_length": rewards.trace_lengths(phases, rollouts).mean(),
            "unfinished": 1 - (answers.ids == policy.tokens.end).any(-1).mean(),
            "predicted_change": rollouts.mask.mean(),
            "true_change": batch.masks.mean(),
        }

    def reward(self, phases: Phases, rollouts: rewards.Rollout, frozen: Frozen) -> tuple[Rewards, Metrics]:
        parts = {rewards.MASK: (1.0, rewards.mask_part(phases, rollouts, self.alpha, self.beta))}
        if self.mu:
            assert frozen.reward_model is not None
            parts[rewards.TRACE] = self.mu, rewards.trace_part(phases, rollouts, frozen.reward_model)
        parts |= {term.name: (term.weight, term.of(rollouts)) for term in frozen.terms}
        total = functools.reduce(jnp.add, (weight * part for weight, part in parts.values()))
        tied, masks_tied = (jnp.ptp(values, axis=-1) == 0 for values in (total, parts[rewards.MASK][1]))
        return total, {f"reward/{name}": _finite_mean(part) for name, (_, part) in parts.items()} | {
            "reward": _finite_mean(total),
            "rewards_not_finite": (~jnp.isfinite(total)).sum(),
            "tied_groups": tied.mean(),
            # There, scaling cancels mu and every other weight.
            "groups_decided_without_mask": (masks_tied & ~tied).mean(),
        }

    def token_weights(self, phases: Phases, ids: Int[Array, "prompts group length"]) -> PerToken:
        """`grpo` takes a mean over each answer's tokens and then over answers; `dapo`, one over all tokens."""
        counted = ids != phases.tokens.pad
        if self.skip_unfinished:
            counted &= (ids == phases.tokens.end).any(-1, keepdims=True)
        each = counted.sum(-1, keepdims=True)
        return counted / jnp.maximum(counted.sum() if self.loss_type == "dapo" else each * each.size, 1)

    def loss(self, policy: Policy, experience: Experience, reference: Policy | None) -> tuple[Array, Metrics]:
        """The clipped surrogate, plus the k3 estimate of the KL divergence from the reference."""
        pairs, advantages, ids, old_log_probs, weights = experience

        def log_probs_of(model: Policy) -> PerToken:
            return model.log_probs(model.read(pairs), ids, self.phases(policy, pairs), self.temperature)

        log_probs = log_probs_of(policy)
        ratio = jnp.exp(log_probs - old_log_probs)
        bounded = ratio.clip(1 - self.ratio_clip, 1 + (self.upper_clip or self.ratio_clip))
        gain, bounded_gain = ratio * advantages[..., None], bounded * advantages[..., None]
        loss = -(jnp.minimum(gain, bounded_gain) * weights).sum()
        metrics = {"clipped": ((bounded_gain < gain) * weights).sum()}
        if reference is None:
            return loss, metrics
        gap = log_probs_of(reference) - log_probs
        kl = ((jnp.expm1(gap) - gap) * weights).sum()
        return loss + self.kl * kl, metrics | {"kl": kl}

    def gradient(self, weights: nnx.State, frozen: Frozen) -> Gradient:
        """Each microbatch runs at the least of a few lengths that holds it. The devices choose, not the host."""
        reference = frozen.model(frozen.reference) if self.keeps_reference else None
        whole = gradient_of(functools.partial(self.loss, reference=reference), weights, frozen)

        def gradient(experience: Experience) -> tuple[nnx.State, Metrics]:
            longest = experience.ids.shape[-1]
            lengths = [*(part for part in (longest // 2, longest * 3 // 4) if part >= SHORTEST_BUCKET), longest]
            needed = (experience.weights > 0).sum(-1).max()
            branches = [lambda length=length: whole(experience.cut(length)) for length in lengths]
            return jax.lax.switch((jnp.array(lengths) < needed).sum(), branches)

        return gradient


def group_advantages(rewards: Rewards, *, scaled: bool = True) -> Rewards:
    """Each reward's distance from its group's mean; if scaled, in sample deviations. One not finite is left out."""
    finite = jnp.isfinite(rewards)
    # Exactly 0 in a tied group, whose mean could be off by a rounding.
    relative = rewards - rewards.max(-1, keepdims=True, where=finite, initial=-jnp.inf)
    relative = jnp.where(finite, relative, jnp.nan)
    unit = jnp.nanstd(relative, -1, ddof=1, keepdims=True) + 1e-4 if scaled else 1
    return jnp.nan_to_num((relative - jnp.nanmean(relative, -1, keepdims=True)) / unit)


def _finite_mean(values: Rewards) -> Float[Array, ""]:
    return jnp.nan_to_num(values.mean(where=jnp.isfinite(values)))
