"""The stage of GRPO. A step is three compiled programs: sampling, the rewards and the update."""

import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray
from pydantic import Field

from quakecd.codec import Status
from quakecd.data.corpus.tiling import spread
from quakecd.data.errors import InputError
from quakecd.train.method.batch import Batch
from quakecd.train.method.grpo import (
    LossType,
    PerToken,
    Rewards,
    TokenMask,
    clipped_surrogate,
    group_advantages,
    grpo_loss,
    importance_ratio,
    kl_estimate,
    mean_length,
)
from quakecd.train.method.rewards import MASK, TRACE, Parts, RewardTerm, mask_rewards, trace_rewards
from quakecd.train.method.update import Frozen, Gradient, Learner, Metrics, Room, gradient_of, update
from quakecd.train.models.attention import best_kernel
from quakecd.train.policy.grammar import AnswerGrammar
from quakecd.train.policy.policy import Policy
from quakecd.train.policy.prompt import Prompt
from quakecd.train.policy.sampler import Samples, generate
from quakecd.train.policy.settings import PolicySettings
from quakecd.train.policy.tokens import NO_TOKEN, Tokens
from quakecd.train.stages.job import NEEDS_TRACES, Artifact, Job, Objective, Run, Work
from quakecd.train.stages.policy_training import check_crop, shape_of, training, window_task
from quakecd.train.training.bounds import Count, Positive, Weight
from quakecd.train.training.dealing import Prepared
from quakecd.train.training.logs import StageLog
from quakecd.train.training.packed_step import PackedStep
from quakecd.train.training.python_rewards import HostScorer, NamedReward, PythonReward
from quakecd.train.training.settings import PolicyTraining, Subset
from quakecd.train.training.validation import PICTURED_WINDOWS, picture_rollouts

AGREEMENT = "quakecd.train.training.python_rewards:agreement"
_NEEDS_REWARD_MODEL = dict.fromkeys(
    [Artifact.TRACING_POLICY, Artifact.REWARD_MODEL],
    "traces and a reward model, from an earlier stage or --init. Or set stages.{name}.mu=0",
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Grpo(PolicyTraining):
    kind: Literal["grpo"] = "grpo"
    subset: Subset = "rl"
    group: Annotated[int, Field(ge=2)] = 8
    temperature: Positive = 1.0
    constrained: bool | None = None
    updates: Count = 1
    loss_type: LossType = "grpo"
    ratio_clip: Positive = 0.2
    upper_clip: Positive | None = None
    skip_unfinished: bool = False
    scale_rewards: bool = True
    kl: Weight = 0.04
    entropy_coef: Weight = 0.0
    mask_weight: Weight = 1.0
    gate: bool = True
    alpha: Weight = 0.3
    beta: Weight = 0.7
    mu: Weight = 0.0
    agreement: Weight = 0.0
    keep_start: bool = True
    rewards: dict[str, NamedReward] = dataclasses.field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if self.agreement and "agreement" in self.rewards:
            raise ValueError("rewards.agreement has the name of the built-in reward; give it another")


def build(stage: Grpo) -> Job:
    shape = shape_of(
        stage,
        answers=stage.group,
        samples=True,
        updates=stage.updates,
        keeps_reference=stage.kl > 0,
        scores_traces=stage.mu > 0,
    )
    agreement = {"agreement": NamedReward(function=AGREEMENT, weight=stage.agreement)} if stage.agreement else {}

    def check(policy: PolicySettings) -> None:
        check_crop(stage, policy)
        if stage.agreement and not policy.decoding.trace_budget:
            raise ValueError("its reward reads traces, so decoding.trace_budget must be above 0")

    def prepare(run: Run) -> Work:
        model, terms, mesh = run.policy(), run.objective.rewards, run.site.mesh
        steps, prompter = GrpoStep(stage.over(len(run.data.training(stage.subset))), run.objective), run.prompter(model)
        on_host = [term for term in terms if isinstance(term, PythonReward)]
        on_host += itertools.starmap(PythonReward.named, (agreement | stage.rewards).items())
        # Other rewards and losses may be meant to trade F1 for something else.
        can_stand = stage.keep_start and not (run.objective or on_host)
        task = window_task(
            run,
            stage,
            dataclasses.replace(shape, keeps_reference=steps.needs_reference),
            model,
            prompter,
            step=functools.partial(steps.build, score=HostScorer(on_host, model, mesh) if on_host else None),
            reward_model=run.reward_model(model.policy, prompter) if stage.mu else None,
            terms=tuple(term for term in terms if isinstance(term, RewardTerm)),
            start=(lambda: run.policy().policy) if can_stand else None,
            objective="reward",  # It favours recall, so F1 can fall a little where GRPO works.
        )

        def validate(policy: Policy, step: int, log: StageLog) -> dict[str, float]:
            if entries := run.data.validation:
                shown = spread([entry for entry in entries if entry.changed] or entries, PICTURED_WINDOWS)
                sampling = {"temperature": stage.temperature, "constrained": stage.constrained}
                log.show(step, *picture_rollouts(policy, prompter.windows(shown), mesh, model.detokenize, **sampling))
            return task.validate(policy, step, log)

        return training(run, dataclasses.replace(task, validate=validate), model)

    return Job(
        shape=shape,
        check=check,
        prepare=prepare,
        step=GrpoStep(stage).build,
        needs=_NEEDS_REWARD_MODEL if stage.mu else NEEDS_TRACES if stage.agreement else {},
        reads=stage.subset,
        takes_objective=True,
        named_rewards=agreement | stage.rewards,
    )


class Experience(NamedTuple):
    """Rollouts, ready to learn from."""

    prompt: Prompt
    advantages: Rewards
    ids: Int[Array, "prompts group length"]
    old_log_probs: PerToken
    """The sampler's own. So the ratio also corrects for any rounding between the sampler and the trainer."""
    token_mask: TokenMask
    lengths: Float[Array, "prompts 2"]
    """The whole batch's mean length and its padded one, which a microbatch cannot tell."""

    @classmethod
    def of(
        cls,
        prompt: Prompt,
        advantages: Rewards,
        ids: Int[Array, "prompts group length"],
        old: PerToken,
        mask: TokenMask,
    ) -> Self:
        lengths = jnp.tile(jnp.array([mean_length(mask), ids.shape[-1]]), (len(ids), 1))
        return cls(prompt, advantages, ids, old, mask, lengths)

    def cut(self, length: int) -> Self:
        ids, old, mask = (array[..., :length] for array in (self.ids, self.old_log_probs, self.token_mask))
        return self._replace(ids=ids, old_log_probs=old, token_mask=mask)

    def only(self, kept: Bool[Array, "prompts group"]) -> Self:
        return self._replace(token_mask=self.token_mask & kept[..., None])


@dataclasses.dataclass(frozen=True)
class GrpoStep:
    """From prompts to an update: rollouts, rewards, advantages, and the loss."""

    stage: Grpo
    objective: Objective = dataclasses.field(default_factory=Objective)

    @property
    def needs_reference(self) -> bool:
        return self._takes("reference_log_probs") if self.objective.loss else self.stage.kl > 0

    def build(
        self, optimizer: optax.GradientTransformation, score: Callable[[Samples, Batch], Parts] | None = None
    ) -> PackedStep:
        """With `score`, the hosts add rewards of their own."""
        roll_out, assess = jax.jit(self.roll_out), jax.jit(self.assess)

        def prepare(learner: Learner, frozen: Frozen, batch: Batch, key: PRNGKeyArray) -> Prepared:
            batch, samples = roll_out(learner, frozen, batch, key)
            return assess(learner, frozen, batch, samples, score(samples, batch) if score else {})

        return PackedStep(self.stage, prepare, functools.partial(self.learn, optimizer))

    def roll_out(self, learner: Learner, frozen: Frozen, batch: Batch, key: PRNGKeyArray) -> tuple[Batch, Samples]:
        """The batch gains the features of a tower that is not trained, so that the update need not run it again."""
        stage, policy = self.stage, frozen.model(learner.weights)
        prompt = policy.encode(batch.prompt)
        samples = generate(
            policy, prompt, key=key, group=stage.group, temperature=stage.temperature, constrained=stage.constrained
        )
        return batch if "vision" in stage.trains else batch._replace(prompt=prompt), samples

    def assess(self, learner: Learner, frozen: Frozen, batch: Batch, samples: Samples, scored: Parts) -> Prepared:
        policy = frozen.model(learner.weights)
        rewards, metrics = self.reward(policy.grammar(batch.prompt.side), samples, batch, frozen, scored)
        token_mask = self.token_mask(samples.ids, policy.tokens)
        experience = Experience.of(batch.prompt, self.advantages(rewards), samples.ids, samples.log_probs, token_mask)
        metrics |= _rollout_metrics(samples, batch, policy.tokens)
        lengths = policy.lengths(jnp.where(token_mask, samples.ids, policy.tokens.pad))
        prepared = Prepared.of(experience, batch.prompt, lengths, samples.ids.shape[-1], metrics)
        return dataclasses.replace(prepared, divisible=self.divides_groups(policy), fused=_is_fused(policy))

    def divides_groups(self, policy: Policy) -> bool:
        """A user's loss may compare a group's answers. A trained tower and plain attention would pay for each copy."""
        return _is_fused(policy) and self.objective.loss is None and "vision" not in self.stage.trains

    def learn(
        self,
        optimizer: optax.GradientTransformation,
        learner: Learner,
        frozen: Frozen,
        examples: Experience,
        room: Room,
    ) -> tuple[Learner, Metrics]:
        pad = frozen.model(learner.weights).tokens.pad  # What is left out must take no room.
        examples = examples._replace(ids=jnp.where(examples.token_mask, examples.ids, pad))

        def once(learner: Learner, _: None) -> tuple[Learner, Metrics]:
            gradient = self.gradient(learner.weights, frozen, room.tokens)
            return update(gradient, learner, examples.cut(room.longest), optimizer, self.stage.microbatches)

        learner, by_update = jax.lax.scan(once, learner, length=self.stage.updates)
        return learner, jax.tree.map(jnp.mean, by_update)

    def reward(
        self, grammar: AnswerGrammar, samples: Samples, batch: Batch, frozen: Frozen, scored: Parts | None = None
    ) -> tuple[Rewards, Metrics]:
        stage = self.stage
        of_masks = mask_rewards(grammar, samples, batch.labels, stage.alpha, stage.beta, stage.gate)
        parts: dict[str, tuple[Any, Any]] = {MASK: (stage.mask_weight, of_masks)}
        if stage.mu:
            parts[TRACE] = stage.mu, trace_rewards(frozen.reward_model, samples, batch.prompt, stage.gate)
        parts |= {term.name: (term.weight, term.of(samples, batch)) for term in frozen.terms} | {**(scored or {})}
        total = functools.reduce(jnp.add, (weight * part for weight, part in parts.values()))
        tied, masks_tied = (jnp.ptp(values, axis=-1) == 0 for values in (total, of_masks))
        return total, {f"reward/{name}": _finite_mean(part) for name, (_, part) in parts.items()} | {
            "reward": _finite_mean(total),
            "rewards_not_finite": (~jnp.isfinite(total)).sum(),
            "tied_groups": tied.mean(),
            # In such a group, scaled advantages do not depend on mu or on any other weight.
            "groups_decided_without_mask": (masks_tied & ~tied).mean(),
        }

    def advantages(self, rewards: Rewards) -> Rewards:
        if self.objective.advantages is None:
            return group_advantages(rewards, scaled=self.stage.scale_rewards)
        advantages = jnp.asarray(self.objective.advantages(rewards), jnp.float32)
        if advantages.shape != rewards.shape:
            raise InputError(f"`advantages` must return the rewards' shape, {rewards.shape}, not {advantages.shape}.")
        # A reward that failed would otherwise end the run, through any mean over its group.
        return jnp.where(jnp.isfinite(rewards).all(-1, keepdims=True), advantages, 0)

    def token_mask(self, ids: Int[Array, "prompts group length"], tokens: Tokens) -> TokenMask:
        is_kept = (ids == tokens.end).any(-1, keepdims=True) | (not self.stage.skip_unfinished)
        return (ids != tokens.pad) & is_kept

    def loss(
        self, policy: Policy, experience: Experience, reference: Policy | None, room: int | None = None
    ) -> tuple[Array, Metrics]:
        """These prompts' part of the whole batch's loss, so that microbatches add up."""
        stage, (prompt, advantages, ids, old_log_probs, token_mask, lengths) = self.stage, experience
        (mean, longest), share = lengths[0], len(ids) / stage.batch
        scoring = ids, policy.grammar(prompt.side, stage.constrained), stage.temperature, room
        extras: dict[str, Any] = {
            "reference_log_probs": reference and reference.log_probs(reference.context(prompt), *scoring)
        }
        if stage.entropy_coef or self._takes("entropy"):
            log_probs, extras["entropy"] = policy.log_probs_and_entropy(policy.context(prompt), *scoring)
        else:
            log_probs = policy.log_probs(policy.context(prompt), *scoring)

        def token_mean(values: Array) -> Array:
            return values.sum(-1, where=token_mask).mean() / mean * share

        arguments = log_probs, old_log_probs, advantages, token_mask
        metrics = {"log_prob_gap": token_mean(abs(log_probs - old_log_probs))}
        if self.objective.loss:
            loss = self.objective.loss(*arguments, **{name: it for name, it in extras.items() if self._takes(name)})
            if jnp.shape(loss):
                raise InputError(f"`loss` must return a scalar, not shape {jnp.shape(loss)}.")
        else:
            loss = grpo_loss(
                *arguments,
                reference_log_probs=extras["reference_log_probs"],
                kl=stage.kl,
                ratio_clip=stage.ratio_clip,
                upper_clip=stage.upper_clip,
                loss_type=stage.loss_type,
                length=longest if stage.loss_type == "dr_grpo" else mean,
            )
            ratio = importance_ratio(log_probs, old_log_probs, token_mask, stage.loss_type)
            metrics["clipped"] = token_mean(clipped_surrogate(ratio, advantages, stage.ratio_clip, stage.upper_clip)[1])
        if extras["reference_log_probs"] is not None:
            metrics["kl"] = token_mean(kl_estimate(log_probs, extras["reference_log_probs"]))
        bonus = stage.entropy_coef * token_mean(extras["entropy"]) if stage.entropy_coef else 0
        return loss * share - bonus, metrics

    def gradient(self, weights: nnx.State, frozen: Frozen, room: int | None = None) -> Gradient:
        reference = frozen.reference_model if self.needs_reference else None
        return gradient_of(functools.partial(self.loss, reference=reference, room=room), weights, frozen)

    def _takes(self, keyword: str) -> bool:
        """Whether the caller's loss asks for it by name. Each costs a pass."""
        return self.objective.loss is not None and keyword in inspect.signature(self.objective.loss).parameters


def _rollout_metrics(samples: Samples, batch: Batch, tokens: Tokens) -> Metrics:
    metrics = {f"status/{status.name}": (samples.status == int(status)).mean() for status in Status}
    if samples.positions_run is not None:
        metrics["useful_share"] = samples.token_mask.sum() / samples.positions_run.sum()
    return metrics | {
        "entropy": samples.entropy.sum() / samples.token_mask.sum(),
        "answer_length": samples.token_mask.sum(-1).mean(),
        "trace_length": (samples.traces != NO_TOKEN).sum(-1).mean(),
        "unfinished": 1 - (samples.ids == tokens.end).any(-1).mean(),
        "predicted_change": samples.masks.mean(),
        "true_change": jnp.mean(batch.labels.masks),
    }


def _is_fused(policy: Policy) -> bool:
    compute = policy.model.compute
    return best_kernel(jnp.zeros(policy.model.config.text.head_dim, compute.dtype), compute.attention) != "xla"


def _finite_mean(values: Rewards) -> Float[Array, ""]:
    return jnp.nan_to_num(values.mean(where=jnp.isfinite(values)))
