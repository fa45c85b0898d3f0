"""A recipe, run from start to end."""

import contextlib
import dataclasses
import pathlib
import shutil
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
from etils.epath import Path, PathLike

from quakecd.data.corpus.building import build_corpus
from quakecd.data.corpus.storage import Corpus, Trace
from quakecd.data.errors import InputError
from quakecd.data.traces import template
from quakecd.data.work import with_progress
from quakecd.train.checkpoints import run_folder as runs
from quakecd.train.checkpoints.model_folder import Manifest
from quakecd.train.distributed import hosts
from quakecd.train.distributed.folders import in_bucket
from quakecd.train.method.grpo import Grpo
from quakecd.train.method.preferences import Preferences
from quakecd.train.method.reward_model import Reward
from quakecd.train.method.rewards import RewardTerm
from quakecd.train.method.stage import PolicyTraining
from quakecd.train.planning.divisibility import require_fit
from quakecd.train.training.monitor import console
from quakecd.train.workflows import initial_models as start
from quakecd.train.workflows.claim import claimed, require_same_corpus
from quakecd.train.workflows.recipe import Recipe, load_recipe
from quakecd.train.workflows.stage_runner import Run


def train(
    recipe: PathLike,
    data: PathLike,
    output: PathLike,
    *,
    init: PathLike | None = None,
    overrides: Iterable[str] = (),
    change_values: Sequence[int] = (),
    rewards: Iterable[RewardTerm] = (),
) -> dict[str, Any]:
    """Runs each stage of a recipe in turn, and writes a run folder that `Detector.load` opens.

    On SIGTERM or Ctrl-C it saves, and raises `SystemExit`. The same call then goes on where it stopped.

    Args:
        recipe: A built-in recipe's name, or a TOML file.
        data: A corpus, or a data set's folder, zip file or CSV manifest.
        output: The run folder: new, empty, or left by the same call.
        init: A model to start from, in place of the recipe's. A tuned one keeps its tokenizer and its dialect, and a
            run also brings its preferences and its reward model.
        overrides: Recipe keys to change, as in `"stages.masks.steps=100"`.
        change_values: The label values that mean change, where a data set's labels leave that unclear.
        rewards: Terms to add to GRPO's reward.

    Returns:
        Under `"stages"`, each stage's steps and seconds, and the validation scores of its best checkpoint.

    Raises:
        ValueError: If an input is at fault. The message says how to mend it.
    """
    hosts.join()
    console.quiet = not hosts.is_lead()
    folder, plan, terms = Path(output), load_recipe(recipe, overrides), tuple(rewards)
    if not Path(data).exists():  # Before a download that could take an hour.
        raise InputError(f"{data} does not exist. Check the path.")
    if init is not None:
        named = init if isinstance(init, str) else str(Path(init).resolve())  # A path is never the shipped model.
        plan = dataclasses.replace(plan, base=named, scratch=None)
    plan, base = start.resolve(plan)
    plan.check()
    _require_inputs(plan, base, terms)
    require_fit(plan, start.model_config(plan, base), plan.mesh.sizes(jax.device_count()))
    mesh = plan.mesh.build()

    with claimed(folder, plan, terms), _open_corpus(data, plan.dialect.window, change_values, folder) as corpus:
        hosts.on_lead(lambda: require_same_corpus(folder, corpus))
        traces = corpus.read_traces()
        _review(plan, corpus, traces)
        run = Run(folder=folder, recipe=plan, base=base, mesh=mesh, corpus=corpus, traces=traces, terms=terms)
        stages = [(number, *named) for number, named in enumerate(plan.stages.items(), 1)]
        results = {name: run.stage(number, name, stage) for number, name, stage in stages if name in plan.active_stages}
    return {"run": str(folder), "stages": results}


def _require_inputs(recipe: Recipe, base: Path | None, terms: Sequence[RewardTerm]) -> None:
    """Each stage finds what it reads, in an earlier stage or in the run that this one starts from."""
    tuned = Manifest.read(base) if base else None
    writes_trace = tuned is not None and tuned.policy.decoding.trace_budget > 0
    outputs = (runs.PREFERENCES, runs.REWARD_MODEL)
    made = {marker for marker in outputs if recipe.base and runs.find_output(recipe.base, marker)}
    for name, stage in recipe.active_stages.items():
        lacks = None
        if isinstance(stage, Preferences | Reward) and not writes_trace:
            lacks = "a policy that writes traces. Put an SFT stage with target='trace_and_mask' before it"
        elif isinstance(stage, Reward) and runs.PREFERENCES not in made:
            lacks = "preferences. Put a stage that mines them before it, or give --init a run that has some"
        elif isinstance(stage, Reward) and stage.start == "base" and not (recipe.base and runs.first_base(recipe.base)):
            lacks = f"a base checkpoint, and this model began from scratch. Set stages.{name}.start=policy"
        elif isinstance(stage, Grpo) and stage.mu and not (writes_trace and runs.REWARD_MODEL in made):
            lacks = f"traces and a reward model, from an earlier stage or --init. Or set stages.{name}.mu=0"
        if lacks:
            raise InputError(f"stages.{name} needs {lacks}.")
        if isinstance(stage, PolicyTraining):
            writes_trace = stage.writes_trace(writes_trace)
        else:
            made.add(runs.REWARD_MODEL if isinstance(stage, Reward) else runs.PREFERENCES)
    if len({term.name for term in terms}) < len(terms):
        raise InputError("Each reward term needs a name of its own.")
    if terms and not any(isinstance(stage, Grpo) for stage in recipe.active_stages.values()):
        raise InputError("Reward terms were given, and the recipe runs no GRPO stage that could use them.")


@contextlib.contextmanager
def _open_corpus(data: PathLike, side: int, change_values: Sequence[int], run: Path) -> Iterator[Corpus]:
    """A data set becomes a corpus for the length of the run, on the run's own disk: /tmp may be held in memory."""
    if Corpus.is_at(data):
        yield Corpus(data)
        return
    if jax.process_count() > 1 or in_bucket(data) or in_bucket(run):
        raise InputError(
            f"Many hosts, and buckets, need a corpus. Build one on a disk: quakecd corpus {data} -o CORPUS"
        )
    source, built = pathlib.Path(data), pathlib.Path(run) / "corpus"
    try:
        yield build_corpus([source], built, side=side, change_values=change_values, track=with_progress)
    finally:
        shutil.rmtree(built, ignore_errors=True)


def _review(recipe: Recipe, corpus: Corpus, traces: dict[str, Trace]) -> None:
    """Refuses a corpus that the recipe cannot use, and says what the run will see."""
    if corpus.side != recipe.dialect.window:
        raise InputError(f"{corpus.folder} has tiles of {corpus.side} px. Set dialect.window to that.")
    for name, stage in recipe.active_stages.items():
        if not isinstance(stage, Reward) and not corpus.training(stage.subset):
            raise InputError(
                f"The data has no training tile in the subset {stage.subset!r}, which stages.{name} reads. "
                f"Give more training data, or set stages.{name}.subset=all."
            )
    validation = sum(entry.split == "val" for entry in corpus.entries)
    console.print(
        f"{len(corpus.training('sft'))} tiles for SFT, {len(corpus.training('rl'))} for RL and {validation} for "
        f"validation; {len(corpus.manifest['dropped'])} dropped as leaks or noise"
    )
    tracings = [stage.tracing() for stage in recipe.active_stages.values() if isinstance(stage, PolicyTraining)]
    templated = sum(traces[entry.id].origin == template.ORIGIN for entry in corpus.training("all"))
    if templated and any(tracing and tracing.expects_teacher for tracing in tracings):
        console.print(
            f"warning: {templated} training traces are the template's, and the paper's came from a teacher "
            "model. See `quakecd corpus --teacher`."
        )
