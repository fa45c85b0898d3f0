"""The stage that trains the layers below the decoder through a conditioner's head."""

import dataclasses
import functools
from typing import Literal

import jax
import optax
from jaxtyping import Array, PRNGKeyArray

from quakecd.train.method.batch import Batch
from quakecd.train.method.leaves import leaf_losses, with_pseudo_labels
from quakecd.train.method.update import Frozen, Learner, Metrics, Step, gradient_of, update
from quakecd.train.policy.parts import Part
from quakecd.train.policy.policy import Policy
from quakecd.train.policy.settings import PolicySettings
from quakecd.train.stages.job import Job, Run, Work
from quakecd.train.stages.policy_training import check_crop, shape_of, training, window_task
from quakecd.train.training.bounds import Positive
from quakecd.train.training.settings import PolicyTraining
from quakecd.train.training.validation import head_scores


@dataclasses.dataclass(frozen=True, kw_only=True)
class Leaves(PolicyTraining):
    kind: Literal["leaves"] = "leaves"
    trains: tuple[Part, ...] = ("vision",)
    change_weights: dict[str, Positive] = dataclasses.field(default_factory=dict, hash=False)


def build(stage: Leaves) -> Job:
    shape, step = shape_of(stage, answers=0), functools.partial(_step, stage)

    def check(policy: PolicySettings) -> None:
        check_crop(stage, policy)
        policy.tiles.require_head("it")
        if stage.trains not in (("vision",), ("tiles",)):
            raise ValueError("it trains only 'vision' or only 'tiles'")

    def prepare(run: Run) -> Work:
        model = run.policy()
        model.policy.settings = _with_change_weights(model.policy.settings, stage.change_weights)
        task = window_task(
            run, stage, shape, model, run.prompter(model), step=step, scores=head_scores, metric="head_f1"
        )
        return training(run, task, model)

    return Job(
        shape=shape,
        check=check,
        prepare=prepare,
        step=step,
        reads=stage.subset,
        takes_reviews=True,
        named_targets=tuple(stage.change_weights),
    )


def _with_change_weights(policy: PolicySettings, weights: dict[str, float]) -> PolicySettings:
    """A target keeps its weight, so that later stages and tuning hold the same balance."""
    targets = [dataclasses.replace(it, change_weight=weights.get(it.name, it.change_weight)) for it in policy.targets]
    return dataclasses.replace(policy, targets=tuple(targets))


def _step(stage: Leaves, optimizer: optax.GradientTransformation) -> Step:
    def loss(policy: Policy, batch: Batch) -> tuple[Array, Metrics]:
        return leaf_losses(policy, policy.tile_features(batch.prompt), batch).sum() / stage.batch, {}

    @jax.jit(donate_argnames="learner")
    def step(learner: Learner, frozen: Frozen, batch: Batch, key: PRNGKeyArray) -> tuple[Learner, Metrics]:
        batch = with_pseudo_labels(batch, frozen.reference_model)
        return update(gradient_of(loss, learner.weights, frozen), learner, batch, optimizer, stage.microbatches)

    return step
