"""The stage of supervised fine-tuning."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Literal

import jax
import optax
from jaxtyping import PRNGKeyArray

from quakecd.data.corpus.storage import Entry
from quakecd.train.method.batch import Batch
from quakecd.train.method.leaves import with_pseudo_labels
from quakecd.train.method.sft import Examples, answer_loss, with_answers
from quakecd.train.method.update import Frozen, Learner, Metrics, Room, gradient_of, update
from quakecd.train.policy.settings import PolicySettings
from quakecd.train.stages.job import Job, Run, Work
from quakecd.train.stages.policy_training import check_crop, shape_of, training, window_task
from quakecd.train.training.batches import Tracing
from quakecd.train.training.bounds import Share, Weight
from quakecd.train.training.dealing import Prepared
from quakecd.train.training.packed_step import PackedStep
from quakecd.train.training.settings import PolicyTraining


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sft(PolicyTraining):
    kind: Literal["sft"] = "sft"
    target: Literal["mask", "trace_and_mask"] = "mask"
    trace_dropout: Share = 0.0
    trace_swap: Share = 0.0
    expects_teacher: bool = False
    leaf_weight: Weight = 0.0
    keep_start: bool = True


def build(stage: Sft) -> Job:
    shape, step, has_traces = shape_of(stage), functools.partial(_step, stage), stage.target == "trace_and_mask"

    def check(policy: PolicySettings) -> None:
        check_crop(stage, policy)
        if stage.leaf_weight:
            policy.tiles.require_head("leaf_weight")
        if has_traces and not policy.decoding.trace_budget:
            raise ValueError("its target has a trace, so decoding.trace_budget must be above 0")
        if stage.trace_dropout + stage.trace_swap >= 1:
            raise ValueError("trace_dropout and trace_swap must add up to less than 1, or no trace is learned")

    def prepare(run: Run) -> Work:
        model, tracing = run.policy(), Tracing(stage.trace_dropout, stage.trace_swap) if has_traces else None
        # A start that writes no trace cannot stand for a stage that teaches them, whatever its masks score.
        can_stand = stage.keep_start and run.tunes and (model.policy.settings.writes_trace or not has_traces)
        start = (lambda: run.policy().policy) if can_stand else None
        model.policy.settings = model.policy.settings.with_trace(has_traces)
        sized = functools.partial(_step, stage.over(len(run.data.training(stage.subset))))
        task = window_task(run, stage, shape, model, run.prompter(model), step=sized, tracing=tracing, start=start)
        return training(run, task, model)

    def changed_examples(windows: Sequence[Entry]) -> float:
        share = sum(entry.changed > 0 for entry in windows) / len(windows)
        return stage.step_count(len(windows)) * stage.batch * (share and stage.focus + (1 - stage.focus) * share)

    return Job(
        shape=shape,
        check=check,
        prepare=prepare,
        step=step,
        reads=stage.subset,
        writes_trace=has_traces,
        changed_examples=changed_examples,
        expects_teacher=has_traces and stage.expects_teacher,
        takes_reviews=True,
    )


def _step(stage: Sft, optimizer: optax.GradientTransformation) -> PackedStep:
    @jax.jit
    def prepare(learner: Learner, frozen: Frozen, batch: Batch, key: PRNGKeyArray) -> Prepared:
        policy, batch = frozen.model(learner.weights), with_pseudo_labels(batch, frozen.reference_model)
        examples, counts = with_answers(policy, batch, key)
        return Prepared.of(
            examples, batch.prompt, policy.lengths(examples.ids)[:, None], examples.ids.shape[-1], counts
        )

    def learn(learner: Learner, frozen: Frozen, examples: Examples, room: Room) -> tuple[Learner, Metrics]:
        loss = functools.partial(answer_loss, room=room, leaf_weight=stage.leaf_weight, batch_size=stage.batch)
        return update(gradient_of(loss, learner.weights, frozen), learner, examples, optimizer, stage.microbatches)

    return PackedStep(stage, prepare, learn)
