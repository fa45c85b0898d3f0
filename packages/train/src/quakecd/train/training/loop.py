"""The one training loop."""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from etils.epath import Path
from flax import nnx
from jax.sharding import Mesh

from quakecd.data.errors import InputError
from quakecd.train.checkpoints import saving
from quakecd.train.checkpoints.saving import Progress, Saver
from quakecd.train.distributed import hosts
from quakecd.train.distributed.batching import Examples
from quakecd.train.distributed.sharding import create_sharded
from quakecd.train.method.reward_model import RewardModel
from quakecd.train.method.rewards import RewardTerm
from quakecd.train.method.update import Frozen, Learner, Step
from quakecd.train.planning.work import StepShape, Workload
from quakecd.train.policy.parts import split_policy
from quakecd.train.policy.policy import Policy
from quakecd.train.training.callbacks import Callbacks
from quakecd.train.training.interruption import Interruptions
from quakecd.train.training.logs import TENSORBOARD, StageLog
from quakecd.train.training.monitor import Monitor, report, shown_score
from quakecd.train.training.optimizer import build_optimizer
from quakecd.train.training.reading import read_ahead
from quakecd.train.training.settings import Training

WARNINGS = {
    "traces_over_budget": "left out {:.0f} trace(s) for being longer than decoding.trace_budget",
    "masks_over_budget": "left out {:.0f} mask(s) for being longer than decoding.mask_budget",
    "rewards_not_finite": "left out {:.0f} answer(s) whose reward was not finite",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class StageSite:
    """Where a stage runs."""

    run: Path
    folder: Path
    name: str
    seed: tuple[int, int]
    """The run's seed and the stage's number."""
    mesh: Mesh
    interruptions: Interruptions
    callbacks: Callbacks
    peak_flops: float | None
    """Of all the devices together, if it is known."""
    workers: int | None = None
    """The processes that read examples."""

    def key(self, step: int) -> jax.Array:
        return jax.random.fold_in(jax.random.fold_in(jax.random.key(self.seed[0]), self.seed[1]), step)

    def monitor(self, steps: int, batch: int, start: int, seconds: float = 0) -> Monitor:
        log = StageLog(self.run, self.name, start, self.callbacks)
        return Monitor(log, self.name, steps, batch, start, seconds, self.peak_flops)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task:
    """What the loop is given, besides the model."""

    stage: Training
    shape: StepShape
    step: Callable[[optax.GradientTransformation], Step]
    examples: Examples
    """In order: step `n` takes the `n`th batch of them."""
    workload: Workload
    validate: Callable[[Any, int, StageLog], dict[str, float]]
    """Of the model, at a step."""
    metric: str
    """The validation score that picks the best checkpoint."""
    reward_model: RewardModel | None = None
    terms: tuple[RewardTerm, ...] = ()
    has_reviews: bool = False
    start: Callable[[], Policy] | None = None
    """Loads the model as it began, if that is to be handed on where no checkpoint scores as well."""
    objective: str | None = None
    """The validation score that the stage is meant to raise, if that may come at the metric's cost."""


def train_stage(site: StageSite, task: Task, model: Policy) -> dict[str, Any] | None:
    """Trains from the stage's latest checkpoint, or else from `model`, whose arrays are donated.

    Gives the scores of the best checkpoint, or None if it was told to stop first.
    """
    stage, steps = task.stage, len(task.examples) // task.stage.batch
    optimizer, progress = build_optimizer(stage, steps * task.shape.updates), saving.resume_from(site.folder, report)
    if progress.step == steps:
        hosts.on_lead(lambda: saving.keep_only(site.folder, progress))
        return _result(site.name, task.metric, progress)
    learner, frozen = _resume(site, task, model, optimizer.init, progress.step)
    take_step, totals = task.step(optimizer), collections.Counter(progress.totals)
    monitor = site.monitor(steps, stage.batch, progress.step, progress.seconds)

    unlogged: list[tuple[int, Any]] = []

    def log_metrics(leaving: int = 0) -> None:
        while len(unlogged) > leaving:
            step, metrics = unlogged.pop(0)
            values = {key: float(value) for key, value in jax.device_get(metrics).items()}
            _require_finite(values, site.name, step)
            monitor.stepped(step, values, task.workload.step(task.shape, values.get("answer_length", 0)))
            totals.update({key: values[key] for key in WARNINGS if key in values})

    with (
        read_ahead(task.examples, stage.batch, progress.step, site.mesh, site.workers) as batches,
        jax.set_mesh(site.mesh),
        monitor,
        Saver(site.folder, progress) as saver,
        _profiler(site, stage) as profile,
    ):
        if not progress.step and (scores := task.validate(frozen.model(learner.weights), 0, monitor.log)):
            monitor.validated(0, scores)  # What the stage has to beat.
            progress = dataclasses.replace(progress, start_scores=scores)
        if site.callbacks.stop(site.mesh):
            return None
        for step, batch in enumerate(monitor.waiting_for(batches), progress.step + 1):
            profile(step, learner)
            learner, metrics = take_step(learner, frozen, batch, site.key(step))
            saver.check()
            unlogged.append((step, metrics))
            # A step is logged while the next one runs, to keep the devices busy. A callback must see it first.
            log_metrics(leaving=0 if site.callbacks else 1)
            saves, stops = site.interruptions.after_step(metrics)
            validates = step == steps or step % (stage.validate_every or steps) == 0
            if not (saves or validates or site.callbacks.stop(site.mesh)):
                continue

            log_metrics()
            model = frozen.model(learner.weights)
            if validates and (scores := task.validate(model, step, monitor.log)):
                monitor.validated(step, scores)
                if scores[task.metric] >= progress.best_scores.get(task.metric, -math.inf):
                    progress = dataclasses.replace(progress, best_step=step, best_scores=scores)
            is_worse = all(_is_lowered(it, progress) for it in (task.metric, task.objective) if it)
            if step == steps and task.start and is_worse:
                report(f"No checkpoint of {site.name} beat the model that it started from, so that model is kept.")
                jax.tree.map(lambda array: array.delete(), learner.optimizer_state)  # The start needs its room.
                model = task.start()
                progress = dataclasses.replace(
                    progress, best_step=step, best_scores=progress.start_scores, kept_start=True
                )
            progress = dataclasses.replace(progress, step=step, seconds=monitor.seconds, totals=dict(totals))
            with monitor.waits.of("save_wait"):
                saver.save(progress, model, (learner.optimizer_state, frozen.reference) if step < steps else None)
            site.interruptions.saved()
            if stops or site.callbacks.stop(site.mesh):
                break
    return _result(site.name, task.metric, progress) if progress.step == steps else None


def _resume(site: StageSite, task: Task, model: Policy, initialise: Any, step: int) -> tuple[Learner, Frozen]:
    keeps_reference = task.shape.keeps_reference or task.has_reviews

    def fresh(weights: nnx.State) -> tuple[Any, nnx.State | None]:
        return initialise(weights), jax.tree.map(jnp.copy, weights) if keeps_reference else None

    if step:
        report(f"{site.name} goes on from step {step}")
        given, model = model, jax.eval_shape(lambda model: model, model)
        jax.tree.map(lambda weight: weight.delete(), given)  # The checkpoint's weights need their room.
        model = saving.restore(site.folder, step, saving.WEIGHTS, model, site.mesh)
    graph, weights, rest = split_policy(model, task.stage.trains)
    if step:
        shapes = jax.eval_shape(fresh, weights)
        state, reference = saving.restore(site.folder, step, saving.TRAINING, shapes, site.mesh)
    else:
        state, reference = create_sharded(fresh, site.mesh, weights)
    return Learner(weights, state), Frozen(graph, rest, reference, task.reward_model, task.terms)


@contextlib.contextmanager
def _profiler(site: StageSite, stage: Training) -> Iterator[Callable[[int, Any], None]]:
    """Yields what to call before each step, with the results of the last."""
    with contextlib.ExitStack() as tracing:

        def before(step: int, results: Any) -> None:
            if stage.profile and hosts.is_lead() and step in (stage.profile[0], stage.profile[1] + 1):
                jax.block_until_ready(results)
                tracing.close()
                if step == stage.profile[0]:
                    tracing.enter_context(jax.profiler.trace(str(site.run / TENSORBOARD / site.name)))

        yield before


def _is_lowered(metric: str, progress: Progress) -> bool:
    return progress.start_scores.get(metric, -math.inf) > progress.best_scores.get(metric, math.inf)


def _result(name: str, metric: str, progress: Progress) -> dict[str, Any]:
    for key, count in progress.totals.items():
        if count:
            report(f"warning: {name} {WARNINGS[key].format(count)}.")
    if _is_lowered(metric, progress):
        start, best = (shown_score(metric, scores[metric]) for scores in (progress.start_scores, progress.best_scores))
        report(f"warning: {name} lowered the validation {metric} from {start} to {best}.")
    facts = {"steps": progress.step, "chosen_step": progress.chosen, "seconds": round(progress.seconds, 1)}
    return (
        progress.best_scores
        | facts
        | {"start": progress.start_scores}
        | ({"kept_start": True} if progress.kept_start else {})
    )


def _require_finite(metrics: dict[str, float], name: str, step: int) -> None:
    if broken := [key for key, value in metrics.items() if not math.isfinite(value)]:
        raise InputError(
            f"Training diverged at step {step} of stage {name}: {', '.join(broken)} not finite. Earlier checkpoints "
            f"are intact. Start from them with --init and a new output, and lower stages.{name}.learning_rate."
        )
