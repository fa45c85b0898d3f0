"""Step 4, group relative policy optimisation (Shao et al. 2024). A whole step is one compiled program.

Rewards in plain Python cut it in two, between sampling and the update.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray
from pydantic import Field

from quakecd.codec import Status
from quakecd.train.method.rewards import MASK, TRACE, Parts, Rewards, mask_rewards, trace_rewards
from quakecd.train.method.stage import (
    NEEDS_TRACES,
    Artifact,
    Batch,
    Count,
    NamedReward,
    PolicyTraining,
    Positive,
    Sampling,
    Step,
    Subset,
    Weight,
)
from quakecd.train.method.update import Frozen, Gradient, Learner, Metrics, gradient_of, update
from quakecd.train.method.workload import Work, Workload
from quakecd.train.models.backbone import ImageFeatures
from quakecd.train.policy.grammar import AnswerGrammar
from quakecd.train.policy.policy import Find, Pairs, Policy
from quakecd.train.policy.sampler import Samples, generate
from quakecd.train.policy.settings import PolicySettings
from quakecd.train.policy.tokens import NO_TOKEN, Tokens

SHORTEST_BUCKET = 256
"""Below this, a length saves less time than it takes to compile."""
AGREEMENT = "quakecd.train.training.python_rewards:agreement"

PerToken = Float[Array, "prompts group length"]
TokenMask = Bool[Array, "prompts group length"]


def group_advantages(rewards: Rewards, *, scaled: bool = True) -> Rewards:
    """`(R - mean) / (sample std + 1e-4)` within each group, or `R - mean`. A reward that is not finite gets 0.

    >>> group_advantages(jnp.array([[0.0, 0.5, 1.0]]), scaled=False).tolist()
    [[-0.5, 0.0, 0.5]]
    """
    finite = jnp.isfinite(rewards)
    # Exactly 0 in a tied group, whose mean could be off by a rounding.
    relative = rewards - rewards.max(-1, keepdims=True, where=finite, initial=-jnp.inf)
    relative = jnp.where(finite, relative, jnp.nan)
    unit = jnp.nanstd(relative, -1, ddof=1, keepdims=True) + 1e-4 if scaled else 1
    return jnp.nan_to_num((relative - jnp.nanmean(relative, -1, keepdims=True)) / unit)


def grpo_loss(
    log_probs: PerToken,
    old_log_probs: PerToken,
    advantages: Rewards,
    token_mask: TokenMask,
    *,
    reference_log_probs: PerToken | None = None,
    kl: float = 0.04,
    ratio_clip: float = 0.2,
    upper_clip: float | None = None,
) -> Float[Array, ""]:
    """`-min(r A, clip(r) A) + kl * KL`, as a mean over each answer's tokens and then over answers.

    `r` is a token's probability over that which it was sampled with. It is clipped to `1 - ratio_clip` and
    `1 + upper_clip`, which defaults to `ratio_clip`. With no `reference_log_probs` there is no KL term.
    """
    losses, _ = clipped_surrogate(log_probs, old_log_probs, advantages, ratio_clip, upper_clip)
    if reference_log_probs is not None:
        losses += kl * kl_estimate(log_probs, reference_log_probs)
    return (losses * token_weights(token_mask)).sum(where=token_mask)


def clipped_surrogate(
    log_probs: PerToken, old_log_probs: PerToken, advantages: Rewards, lower: float, upper: float | None
) -> tuple[PerToken, TokenMask]:
    """Each token's `-min(r A, clip(r) A)`, and whether the clip decided it."""
    ratio = jnp.exp(log_probs - old_log_probs)
    gain, clipped_gain = (r * advantages[..., None] for r in (ratio, ratio.clip(1 - lower, 1 + (upper or lower))))
    return -jnp.minimum(gain, clipped_gain), clipped_gain < gain


def kl_estimate(log_probs: PerToken, reference_log_probs: PerToken) -> PerToken:
    """Schulman's k3 estimate of the divergence from the reference. It is never negative."""
    gap = reference_log_probs - log_probs
    return jnp.expm1(gap) - gap


def token_weights(token_mask: TokenMask, loss_type: str = "grpo") -> PerToken:
    """`grpo` takes a mean over each answer's tokens and then over answers; `dapo`, one over all tokens."""
    lengths = token_mask.sum(-1, keepdims=True)
    return token_mask / jnp.maximum(token_mask.sum() if loss_type == "dapo" else lengths * lengths.size, 1)


class Experience(NamedTuple):
    """Rollouts, ready to learn from."""

    pairs: Pairs
    advantages: Rewards
    ids: Int[Array, "prompts group length"]
    old_log_probs: PerToken
    """The sampler's own. So the ratio also corrects for any rounding between the sampler and the trainer."""
    weights: PerToken
    """Each token's share of the whole batch's loss."""
    features: ImageFeatures | None = None
    find: Find = None

    def cut(self, length: int) -> Self:
        ids, old_log_probs, weights = (array[..., :length] for array in (self.ids, self.old_log_probs, self.weights))
        return self._replace(ids=ids, old_log_probs=old_log_probs, weights=weights)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Grpo(PolicyTraining):
    takes_reward_terms: ClassVar[bool] = True

    kind: Literal["grpo"] = "grpo"
    subset: Subset = "rl"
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
    agreement: Weight = 0.0
    rewards: dict[str, NamedReward] = dataclasses.field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if self.agreement and "agreement" in self.rewards:
            raise ValueError("rewards.agreement has the name of the built-in reward; give it another")

    def needs(self, name: str) -> dict[Artifact, str]:
        if not self.mu:
            return NEEDS_TRACES if self.agreement else {}
        words = f"traces and a reward model, from an earlier stage or --init. Or set stages.{name}.mu=0"
        return dict.fromkeys([Artifact.TRACING_POLICY, Artifact.REWARD_MODEL], words)

    def check(self, policy: PolicySettings) -> None:
        super().check(policy)
        if self.agreement and not policy.decoding.trace_budget:
            raise ValueError("its reward reads traces, so decoding.trace_budget must be above 0")

    @property
    def named_rewards(self) -> Mapping[str, NamedReward]:
        built_in = {"agreement": NamedReward(function=AGREEMENT, weight=self.agreement)} if self.agreement else {}
        return built_in | self.rewards

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.group, self.temperature, self.constrained)

    @property
    def updates_per_step(self) -> int:
        return self.updates

    @property
    def keeps_reference(self) -> bool:
        return self.kl > 0

    def work(self, load: Workload, length: float) -> Work:
        forward, learning = load.forward(self.group, length), load.forward(self.group, length, self.trains)
        scoring = load.forward(self.group, load.trace, head=False).flops if self.mu else 0
        each_update = learning.flops + self.keeps_reference * forward.flops
        return Work(forward.tokens, forward.flops + scoring + self.updates * each_update)

    def step(self, optimizer: optax.GradientTransformation) -> Step:
        @jax.jit(donate_argnames="learner")
        def step(learner: Learner, frozen: Frozen, batch: Batch, key: PRNGKeyArray) -> tuple[Learner, Metrics]:
            samples, features = self.roll_out(learner, frozen, batch, key)
            return self.learn(optimizer, learner, frozen, batch, samples, {}, features)

        return step

    def split_step(self, optimizer: optax.GradientTransformation, score: Callable[[Samples, Batch], Parts]) -> Step:
        """The same step as two programs, between which the hosts score the rollouts."""
        roll_out = jax.jit(self.roll_out)
        learn = jax.jit(functools.partial(self.learn, optimizer), donate_argnums=0)

        def step(learner: Learner, frozen: Frozen, batch: Batch, key: PRNGKeyArray) -> tuple[Learner, Metrics]:
            samples, features = roll_out(learner, frozen, batch, key)
            return learn(learner, frozen, batch, samples, score(samples, batch), features)

        return step

    def roll_out(
        self, learner: Learner, frozen: Frozen, batch: Batch, key: PRNGKeyArray
    ) -> tuple[Samples, ImageFeatures | None]:
        """Also gives the features of a tower that is not trained, so that the update need not run it again."""
        policy = frozen.model(learner.weights)
        features, _ = policy.encode_images(batch.pairs, batch.features)
        samples = generate(policy, batch.pairs, features, batch.find, key=key, **self.sampling._asdict())
        return samples, batch.features if "vision" in self.trains else features

    def learn(
        self,
        optimizer: optax.GradientTransformation,
        learner: Learner,
        frozen: Frozen,
        batch: Batch,
        samples: Samples,
        scored: Parts,
        features: ImageFeatures | None = None,
    ) -> tuple[Learner, Metrics]:
        experience, rollout_metrics = self.experience(frozen.model(learner.weights), frozen, batch, samples, scored)
        experience = experience._replace(features=features or batch.features)

        def once(learner: Learner, _: None) -> tuple[Learner, Metrics]:
            return update(self.gradient(learner.weights, frozen), learner, experience, optimizer, self.microbatches)

        learner, metrics = jax.lax.scan(once, learner, length=self.updates)
        return learner, jax.tree.map(jnp.mean, metrics) | rollout_metrics

    def experience(
        self, policy: Policy, frozen: Frozen, batch: Batch, samples: Samples, scored: Parts
    ) -> tuple[Experience, Metrics]:
        rewards, metrics = self.reward(policy.grammar(batch.pairs.shape[2]), samples, batch, frozen, scored)
        advantages = group_advantages(rewards, scaled=self.scale_rewards)
        weights = self.weights(samples.ids, policy.tokens)
        metrics |= {f"status/{status.name}": (samples.status == int(status)).mean() for status in Status}
        metrics |= {
            "entropy": samples.entropy.sum() / samples.token_mask.sum(),
            "answer_length": samples.token_mask.sum(-1).mean(),
            "trace_length": (samples.traces != NO_TOKEN).sum(-1).mean(),
            "unfinished": 1 - (samples.ids == policy.tokens.end).any(-1).mean(),
            "predicted_change": samples.masks.mean(),
            "true_change": batch.masks.mean(),
        }
        if samples.positions_run is not None:
            metrics["useful_share"] = samples.token_mask.sum() / samples.positions_run.sum()
        answers = samples.ids, samples.log_probs, weights
        return Experience(batch.pairs, advantages, *answers, batch.features, batch.find), metrics

    def reward(
        self, grammar: AnswerGrammar, samples: Samples, batch: Batch, frozen: Frozen, scored: Parts | None = None
    ) -> tuple[Rewards, Metrics]:
        parts: dict[str, tuple[Any, Any]] = {
            MASK: (1.0, mask_rewards(grammar, samples, batch.masks, self.alpha, self.beta))
        }
        if self.mu:
            parts[TRACE] = self.mu, trace_rewards(frozen.reward_model, samples, batch)
        parts |= {term.name: (term.weight, term.of(samples, batch)) for term in frozen.terms} | {**(scored or {})}
        total = functools.reduce(jnp.add, (weight * part for weight, part in parts.values()))
        tied, masks_tied = (jnp.ptp(values, axis=-1) == 0 for values in (total, parts[MASK][1]))
        return total, {f"reward/{name}": _finite_mean(part) for name, (_, part) in parts.items()} | {
            "reward": _finite_mean(total),
            "rewards_not_finite": (~jnp.isfinite(total)).sum(),
            "tied_groups": tied.mean(),
            # In such a group, scaled advantages do not depend on mu or on any other weight.
            "groups_decided_without_mask": (masks_tied & ~tied).mean(),
        }

    def weights(self, ids: Int[Array, "prompts group length"], tokens: Tokens) -> PerToken:
        token_mask = ids != tokens.pad
        if self.skip_unfinished:
            token_mask &= (ids == tokens.end).any(-1, keepdims=True)
        return token_weights(token_mask, self.loss_type)

    def loss(self, policy: Policy, experience: Experience, reference: Policy | None) -> tuple[Array, Metrics]:
        """`grpo_loss`, with weights from the whole batch, so that microbatches add up."""
        pairs, advantages, ids, old_log_probs, weights, features, find = experience
        grammar = policy.grammar(pairs.shape[2], self.constrained)

        def log_probs_of(model: Policy) -> PerToken:
            return model.log_probs(model.prefill(pairs, features, find), ids, grammar, self.temperature)

        log_probs = log_probs_of(policy)
        losses, clipped = clipped_surrogate(log_probs, old_log_probs, advantages, self.ratio_clip, self.upper_clip)
        loss = (losses * weights).sum()
        metrics = {
            "clipped": (clipped * weights).sum(),
            "log_prob_gap": (abs(log_probs - old_log_probs) * weights).sum(),
        }
        if reference is None:
            return loss, metrics
        kl = (kl_estimate(log_probs, log_probs_of(reference)) * weights).sum()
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


def _finite_mean(values: Rewards) -> Float[Array, ""]:
    return jnp.nan_to_num(values.mean(where=jnp.isfinite(values)))
