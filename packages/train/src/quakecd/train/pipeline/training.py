"""A recipe, run from start to end."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from jax.sharding import Mesh
from rich.progress import track

from quakecd.data.datasets import read_splits
from quakecd.data.errors import InputError
from quakecd.data.files import require_unused
from quakecd.train.model.hub import locate
from quakecd.train.pipeline.recipe import Recipe, load_recipe
from quakecd.train.pipeline.start import inherit, starting_policy
from quakecd.train.policy import checkpoints
from quakecd.train.runtime.loop import Run, run_stage
from quakecd.train.runtime.monitor import console
from quakecd.train.sharding import shards


def train(
    recipe: str | Path,
    data: str | Path,
    output: str | Path,
    *,
    init: str | Path | None = None,
    overrides: Iterable[str] = (),
    change_values: Sequence[int] = (),
) -> dict[str, Any]:
    """Runs each stage of a recipe in turn, and writes a run folder that `Detector.load` opens.

    Args:
        recipe: A built-in recipe's name, or a TOML file.
        data: A folder of `{train,val}/{A,B,label}`.
        output: The run folder, which must be new or empty.
        init: A model to start from, in place of the recipe's. A tuned one keeps its tokenizer and its dialect.
        overrides: Recipe keys to change, as in `"stages.masks.steps=100"`.
        change_values: The label values that mean change, where the labels leave that unclear.

    Returns:
        Under `"stages"`, each stage's steps, seconds and last validation scores.

    Raises:
        ValueError: If an input is at fault. The message says how to mend it.
    """
    folder, plan = Path(output), load_recipe(recipe, overrides)
    require_unused(folder)
    if not (Path(data) / "train").is_dir():  # Before a download that could take an hour.
        raise InputError(f"{Path(data) / 'train'} does not exist. Give a folder of {{train,val}}/{{A,B,label}}.")
    if init is not None:
        plan = dataclasses.replace(plan, base=str(init), scratch=None)
    base = locate(plan.base) if plan.base else None
    if base and (inherited := inherit(plan, base)) != plan:
        console.print(f"{plan.base} is tuned, and keeps its instruction, dialect and tile options over the recipe's.")
        plan = inherited
    plan.check()
    mesh = plan.mesh.build()
    _require_even_batches(plan, mesh)

    reading = functools.partial(
        track, description="reading", console=console, transient=True, disable=not console.is_terminal
    )
    training, validation = read_splits(Path(data), plan.dialect.window, change_values, reading)
    console.print(f"{len(training)} training tiles, {len(validation or ())} for validation")
    bundle = starting_policy(plan, base, mesh)

    (folder / checkpoints.FOLDER).mkdir(parents=True)
    (folder / "recipe.toml").write_text(plan.to_toml(), encoding="utf-8")
    bundle.describe(folder)
    run = Run(
        folder=folder,
        mesh=mesh,
        seed=plan.seed,
        augment=plan.augment,
        training=training,
        validation=validation,
        validation_limit=plan.validation_tiles,
    )
    policy, results = bundle.policy, {}
    for number, (name, stage) in enumerate(plan.stages.items(), 1):
        if name in plan.active_stages:
            policy, results[name] = run_stage(run, policy, name, number, stage)
    return {"run": str(folder), "stages": results}


def _require_even_batches(recipe: Recipe, mesh: Mesh) -> None:
    for name, stage in recipe.active_stages.items():
        if stage.batch % (unit := shards("batch", mesh) * stage.microbatches):
            raise InputError(
                f"stages.{name}.batch is {stage.batch}, and must be a multiple of {unit}: "
                f"{stage.microbatches} microbatch(es) on each of {shards('batch', mesh)} device(s)."
            )
