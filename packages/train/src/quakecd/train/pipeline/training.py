"""A recipe, run from start to end."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from quakecd.data.corpus.building import build_corpus
from quakecd.data.corpus.storage import Corpus
from quakecd.data.errors import InputError
from quakecd.data.files import nearest_folder, require_unused
from quakecd.data.traces import template
from quakecd.data.work import with_progress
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
        data: A corpus, or a data set's folder, zip file or CSV manifest.
        output: The run folder, which must be new or empty.
        init: A model to start from, in place of the recipe's. A tuned one keeps its tokenizer and its dialect.
        overrides: Recipe keys to change, as in `"stages.masks.steps=100"`.
        change_values: The label values that mean change, where a data set's labels leave that unclear.

    Returns:
        Under `"stages"`, each stage's steps, seconds and last validation scores.

    Raises:
        ValueError: If an input is at fault. The message says how to mend it.
    """
    folder, plan = Path(output), load_recipe(recipe, overrides)
    require_unused(folder)
    if not Path(data).exists():  # Before a download that could take an hour.
        raise InputError(f"{data} does not exist. Check the path.")
    if init is not None:
        plan = dataclasses.replace(plan, base=str(init), scratch=None)
    base = locate(plan.base) if plan.base else None
    if base and (inherited := inherit(plan, base)) != plan:
        console.print(f"{plan.base} is tuned, and keeps its instruction, dialect and tile options over the recipe's.")
        plan = inherited
    plan.check()
    mesh = plan.mesh.build()
    _require_even_batches(plan, mesh)
    with _open_corpus(Path(data), plan.dialect.window, change_values, nearest_folder(folder)) as corpus:
        return {"run": str(folder), "stages": _run_stages(plan, base, corpus, mesh, folder)}


def _run_stages(recipe: Recipe, base: Path | None, corpus: Corpus, mesh: Mesh, folder: Path) -> dict[str, Any]:
    stored = corpus.read_traces()
    traces = {entry.id: stored[entry.id] for entry in corpus.training("all")}
    _review(recipe, corpus, sum(trace.origin == template.ORIGIN for trace in traces.values()))
    bundle = starting_policy(recipe, base, mesh, [trace.trace for trace in traces.values()])

    (folder / checkpoints.FOLDER).mkdir(parents=True)
    (folder / "recipe.toml").write_text(recipe.to_toml(), encoding="utf-8")
    bundle.describe(folder)
    run = Run(
        folder=folder,
        mesh=mesh,
        seed=recipe.seed,
        augment=recipe.augment,
        corpus=corpus,
        traces=traces,
        trace_budget=recipe.decoding.trace_budget,
        validation_tiles=recipe.validation_tiles,
    )
    results = {}
    for number, (name, stage) in enumerate(recipe.stages.items(), 1):
        if name in recipe.active_stages:
            bundle, results[name] = run_stage(run, bundle, name, number, stage)
    return results


@contextlib.contextmanager
def _open_corpus(data: Path, side: int, change_values: Sequence[int], scratch: Path) -> Iterator[Corpus]:
    """A data set becomes a corpus for the length of the run, on the run's own disk: /tmp may be held in memory."""
    if Corpus.is_at(data):
        yield Corpus(data)
        return
    with tempfile.TemporaryDirectory(dir=scratch, prefix=".corpus-") as folder:
        yield build_corpus([data], Path(folder), side=side, change_values=change_values, track=with_progress)


def _review(recipe: Recipe, corpus: Corpus, template_traces: int) -> None:
    """Refuses a corpus that the recipe cannot use, and says what the run will see."""
    if corpus.side != recipe.dialect.window:
        raise InputError(f"{corpus.folder} has tiles of {corpus.side} px. Set dialect.window to that.")
    for name, stage in recipe.active_stages.items():
        if not corpus.training(stage.subset):
            raise InputError(
                f"The data has no training tile in the subset {stage.subset!r}, which stages.{name} reads. "
                f"Give more training data, or set stages.{name}.subset=all."
            )
    validation = sum(entry.split == "val" for entry in corpus.entries)
    console.print(
        f"{len(corpus.training('sft'))} tiles for SFT, {len(corpus.training('rl'))} for RL and {validation} for "
        f"validation; {len(corpus.manifest['dropped'])} dropped as leaks or noise"
    )
    tracings = [tracing for stage in recipe.active_stages.values() if (tracing := stage.tracing())]
    if template_traces and any(tracing.expects_teacher for tracing in tracings):
        console.print(
            f"warning: {template_traces} training traces are the template's, and the paper's came from a teacher "
            "model. See `quakecd corpus --teacher`."
        )


def _require_even_batches(recipe: Recipe, mesh: Mesh) -> None:
    for name, stage in recipe.active_stages.items():
        if stage.batch % (unit := shards("batch", mesh) * stage.microbatches):
            raise InputError(
                f"stages.{name}.batch is {stage.batch}, and must be a multiple of {unit}: "
                f"{stage.microbatches} microbatch(es) on each of {shards('batch', mesh)} device(s)."
            )
