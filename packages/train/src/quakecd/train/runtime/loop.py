"""The one training loop."""

import collections
import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path

import jax
from jax.sharding import Mesh

from quakecd.data.corpus.storage import Corpus, Trace
from quakecd.data.errors import InputError
from quakecd.train.policy import checkpoints
from quakecd.train.policy.bundle import Bundle
from quakecd.train.runtime.augment import Augment
from quakecd.train.runtime.batches import Batches
from quakecd.train.runtime.monitor import Monitor, console
from quakecd.train.runtime.optimizer import build_optimizer, split
from quakecd.train.runtime.stage import Stage
from quakecd.train.runtime.update import Frozen, Learner, Metrics
from quakecd.train.runtime.validation import validate
from quakecd.train.sharding import create_sharded


@dataclasses.dataclass(frozen=True, kw_only=True)
class Run:
    """What all stages share."""

    folder: Path
    mesh: Mesh
    seed: int
    augment: Augment
    corpus: Corpus
    traces: Mapping[str, Trace]
    trace_budget: int
    validation_tiles: int


def run_stage(run: Run, bundle: Bundle, name: str, number: int, stage: Stage) -> tuple[Bundle, dict[str, float]]:
    """Trains through one stage, using up the policy. Gives the new one and its last validation scores."""
    policy = bundle.policy
    writes_trace = stage.writes_trace(before=policy.settings.decoding.trace_budget > 0)
    policy.settings = policy.settings.with_trace_budget(run.trace_budget if writes_trace else 0)
    batches = Batches(
        corpus=run.corpus,
        traces=run.traces,
        tokenize=bundle.tokenize,
        stage=stage,
        augment=run.augment,
        policy=policy.settings,
        seed=(run.seed, number),
    )
    steps = len(batches)
    optimizer = build_optimizer(stage, steps)
    step_function = stage.step(optimizer)
    graph, weights, rest = split(policy, stage.trains)
    learner = Learner(weights, create_sharded(optimizer.init, run.mesh, weights))
    frozen = Frozen(graph, rest, stage.reference(weights))
    stage_key = jax.random.fold_in(jax.random.key(run.seed), number)
    totals: collections.Counter[str] = collections.Counter()

    with jax.set_mesh(run.mesh), Monitor(run.folder, name, steps, stage.batch) as monitor:
        unread: list[tuple[int, Metrics]] = []
        for step, batch in enumerate(batches.on(run.mesh), 1):
            learner, metrics = step_function(learner, frozen, batch, jax.random.fold_in(stage_key, step))
            unread.append((step, metrics))

            pauses = step == steps or step % (stage.validate_every or steps) == 0
            while len(unread) > (0 if pauses else 1):  # Metrics are read a step late, to keep the device busy.
                done, metrics = unread.pop(0)
                values = {key: float(value) for key, value in jax.device_get(metrics).items()}
                _require_finite(values, name, done)
                monitor.stepped(done, values)
                totals.update(values)
            if pauses:
                bundle = dataclasses.replace(bundle, policy=frozen.policy(learner.weights))
                checkpoints.save(run.folder, bundle.policy, number, step)
                bundle.write_manifest(run.folder)
                if scores := validate(bundle, run.corpus, run.validation_tiles, run.mesh, head=stage.validates_head):
                    monitor.validated(step, scores)
    for part in ("trace", "mask"):
        if count := totals[f"{part}s_over_budget"]:
            console.print(f"warning: {name} left out {count:.0f} {part}s for being longer than decoding.{part}_budget.")
    return bundle, scores | {"steps": steps, "seconds": round(monitor.seconds, 1)}


def _require_finite(metrics: dict[str, float], name: str, step: int) -> None:
    if broken := [key for key, value in metrics.items() if not math.isfinite(value)]:
        raise InputError(
            f"Training diverged at step {step} of stage {name}: {', '.join(broken)} not finite. "
            f"Earlier checkpoints are intact. Lower stages.{name}.learning_rate."
        )
