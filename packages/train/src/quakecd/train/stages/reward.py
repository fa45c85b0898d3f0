"""The stage that trains the reward model on mined preferences."""

import dataclasses
import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from jaxtyping import PRNGKeyArray

from quakecd.train.checkpoints import run_folder
from quakecd.train.method.preferences import RANKS
from quakecd.train.method.reward_model import TAGS, Comparisons, RewardModel, comparison_loss
from quakecd.train.method.update import Frozen, Learner, Metrics, Room, gradient_of, update
from quakecd.train.planning.work import StepShape, Workload
from quakecd.train.policy.parts import Part
from quakecd.train.policy.prompt import Prompt
from quakecd.train.policy.settings import PolicySettings
from quakecd.train.policy.tokens import NO_TOKEN
from quakecd.train.stages.job import NEEDS_TRACES, Artifact, Job, Run, Work
from quakecd.train.stages.policy_training import training
from quakecd.train.training.bounds import Share
from quakecd.train.training.comparisons import PreferenceData
from quakecd.train.training.dealing import Prepared
from quakecd.train.training.loop import Task
from quakecd.train.training.packed_step import PackedStep
from quakecd.train.training.settings import Training

_NEEDS_PAIRS = {
    Artifact.PREFERENCES: "preferences. Put a stage that mines them before it, or give --init a run that has some"
}
_NEEDS_BASE = {
    Artifact.PRETRAINED_BASE: "a base checkpoint, and this model began from scratch. Set stages.{name}.start=policy"
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reward(Training):
    kind: Literal["reward"] = "reward"
    trains: tuple[Part, ...] = ("decoder",)
    start: Literal["base", "policy"] = "base"
    fresh_pairs: Share = 0.0


def build(stage: Reward) -> Job:
    step = functools.partial(_step, stage)
    shape = StepShape(
        batch=stage.batch, microbatches=stage.microbatches, answers=len(RANKS), traces_only=True, trains=stage.trains
    )

    def check(policy: PolicySettings) -> None:
        if not policy.decoding.trace_budget:
            raise ValueError("it scores traces, so decoding.trace_budget must be above 0")
        if "decoder" not in stage.trains:
            raise ValueError("trains must hold 'decoder', which the scalar head goes with")

    def prepare(run: Run) -> Work:
        model = run.new_reward_model(from_policy=stage.start == "policy", trains=stage.trains)
        path, prompter = run.output(run_folder.PREFERENCES) / run_folder.PREFERENCES, run.prompter(model)
        preferences = PreferenceData(path, run.data, prompter, model.tokenize, model.policy.settings)
        task = Task(
            stage=stage,
            shape=shape,
            step=functools.partial(_step, stage.over(len(preferences.training))),
            examples=preferences.examples(stage, stage.fresh_pairs, run.augment, run.site.seed),
            workload=Workload.of(model.policy, words=prompter.longest, cached=prompter.cache is not None),
            validate=lambda model, *_: preferences.validate(model, run.site.mesh),
            metric="accuracy",
        )
        return training(run, task, model)

    return Job(
        shape=shape,
        check=check,
        prepare=prepare,
        step=step,
        model=RewardModel,
        random_batch=_random_batch,
        makes=Artifact.REWARD_MODEL,
        needs=NEEDS_TRACES | _NEEDS_PAIRS | (_NEEDS_BASE if stage.start == "base" else {}),
    )


def _step(stage: Reward, optimizer: optax.GradientTransformation) -> PackedStep:
    @jax.jit
    def prepare(learner: Learner, frozen: Frozen, batch: Comparisons, key: PRNGKeyArray) -> Prepared:
        examples = batch, batch.prefers / jnp.maximum(jnp.sum(batch.prefers), 1)
        lengths = jnp.not_equal(batch.traces, NO_TOKEN).sum(-1)
        metrics = {"answer_length": lengths.mean(), "traces_over_budget": jnp.sum(batch.over_budget)}
        return Prepared.of(examples, batch.prompt, lengths + TAGS, jnp.shape(batch.traces)[-1] + TAGS, metrics)

    def learn(learner: Learner, frozen: Frozen, examples: Any, room: Room) -> tuple[Learner, Metrics]:
        gradient = gradient_of(functools.partial(comparison_loss, room=room), learner.weights, frozen)
        return update(gradient, learner, examples, optimizer, stage.microbatches)

    return PackedStep(stage, prepare, learn)


def _random_batch(model: RewardModel, prompt: Prompt) -> Comparisons:
    shape, word = (len(jnp.asarray(prompt.ids)), len(RANKS)), model.tokens.template.tail[-1]
    prefers = jnp.triu(jnp.ones((*shape, len(RANKS)), bool), 1)
    traces = jnp.full((*shape, model.settings.decoding.trace_budget), word)
    return Comparisons(prompt, traces, prefers, jnp.zeros(shape[0], jnp.int32))
