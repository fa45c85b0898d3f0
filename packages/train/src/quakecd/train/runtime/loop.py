"""The one training loop."""

import dataclasses
import math
from pathlib import Path

import jax
from jax.sharding import Mesh

from quakecd.data.datasets import Tiles
from quakecd.data.errors import InputError
from quakecd.train.policy import checkpoints
from quakecd.train.policy.policy import Policy
from quakecd.train.runtime.augment import Augment, jitter_colours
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
    training: Tiles
    validation: Tiles | None
    validation_limit: int


def run_stage(run: Run, policy: Policy, name: str, number: int, stage: Stage) -> tuple[Policy, dict[str, float]]:
    """Trains through one stage, using up `policy`. Gives the new policy and its last validation scores."""
    settings = policy.settings
    batches = Batches(
        tiles=run.training, stage=stage, augment=run.augment, codec=settings.dialect.codec(), seed=(run.seed, number)
    )
    steps = len(batches)
    optimizer = build_optimizer(stage, steps)
    step_function = stage.step(optimizer)
    graph, weights, rest = split(policy, stage.trains)
    learner = Learner(weights, create_sharded(optimizer.init, run.mesh, weights))
    frozen = Frozen(graph, rest, stage.reference(weights))
    stage_key = jax.random.fold_in(jax.random.key(run.seed), number)
    scores: dict[str, float] = {}
    left_out = 0.0

    with jax.set_mesh(run.mesh), Monitor(run.folder, name, steps, stage.batch) as monitor:
        unread: list[tuple[int, Metrics]] = []
        for step, batch in enumerate(batches.on(run.mesh), 1):
            colour_key, step_key = _keys(stage_key, step)
            batch = batch._replace(pairs=jitter_colours(batch.pairs, colour_key, run.augment.jitter))
            learner, metrics = step_function(learner, frozen, batch, step_key)
            unread.append((step, metrics))

            pauses = step == steps or step % (stage.validate_every or steps) == 0
            while len(unread) > (0 if pauses else 1):  # Metrics are read a step late, to keep the device busy.
                done, metrics = unread.pop(0)
                values = {key: float(value) for key, value in jax.device_get(metrics).items()}
                _require_finite(values, name, done)
                monitor.stepped(done, values)
                left_out += values.get("over_budget", 0)
            if pauses:
                policy = frozen.policy(learner.weights)
                checkpoints.save(run.folder, policy, number, step)
                if run.validation:
                    scores = validate(policy, stage.decoding(settings), run.validation, run.validation_limit, run.mesh)
                    monitor.validated(step, scores)
    if left_out:
        console.print(f"{name}: {left_out:.0f} examples were left out, as longer than decoding.mask_budget. Raise it.")
    return policy, scores | {"steps": steps, "seconds": round(monitor.seconds, 1)}


@jax.jit
def _keys(stage_key: jax.Array, step: int) -> tuple[jax.Array, ...]:
    return tuple(jax.random.split(jax.random.fold_in(stage_key, step)))


def _require_finite(metrics: dict[str, float], name: str, step: int) -> None:
    if broken := [key for key, value in metrics.items() if not math.isfinite(value)]:
        raise InputError(
            f"Training diverged at step {step} of stage {name}: {', '.join(broken)} not finite. "
            f"Earlier checkpoints are intact. Lower stages.{name}.learning_rate."
        )
