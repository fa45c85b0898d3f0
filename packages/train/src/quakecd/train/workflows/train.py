"""A recipe, run from start to end."""

import contextlib
import dataclasses
import pathlib
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import starmap
from typing import Any

import jax
from etils.epath import Path, PathLike

from quakecd.data.corpus.metadata import target_name
from quakecd.data.corpus.storage import Corpus
from quakecd.data.errors import InputError
from quakecd.data.io.files import reporting_no_room
from quakecd.data.io.options import ImageryProfile, ReadOptions, SinglePair
from quakecd.data.traces import template
from quakecd.data.work import with_progress
from quakecd.train.checkpoints import run_folder
from quakecd.train.checkpoints.model_folder import Manifest
from quakecd.train.distributed import hosts
from quakecd.train.distributed.folders import in_bucket
from quakecd.train.method.rewards import RewardTerm
from quakecd.train.method.stage import Artifact
from quakecd.train.models.backbone import ModelConfig
from quakecd.train.models.hub import GENERAL
from quakecd.train.planning.divisibility import require_divisible
from quakecd.train.training.callbacks import Callback, Callbacks
from quakecd.train.training.data import TrainingData
from quakecd.train.training.monitor import report
from quakecd.train.training.python_rewards import PythonReward
from quakecd.train.workflows import initial_models
from quakecd.train.workflows.claim import claimed, require_same_corpus
from quakecd.train.workflows.plan import with_sampling_layout
from quakecd.train.workflows.recipe import Recipe
from quakecd.train.workflows.sources import require_weighted, with_targets
from quakecd.train.workflows.stage_runner import StageRunner


def train(
    recipe: Recipe | PathLike,
    data: PathLike | tuple[PathLike | None, ...],
    output: PathLike,
    *,
    init: PathLike | None = None,
    overrides: Iterable[str] = (),
    bands: str | Sequence[int | str] | None = None,
    resolution: float | None = None,
    nodata: float | str | None = None,
    change_values: Sequence[float | str] = (),
    ignore_values: Sequence[float | str] = (),
    unchanged: PathLike | None = None,
    register: bool | None = None,
    labels_on: str | None = None,
    find: str | None = None,
    rewards: Iterable[RewardTerm | PythonReward | Callable[..., Any]] = (),
    callbacks: Iterable[Callback] = (),
) -> dict[str, Any]:
    """Runs each stage of a recipe in turn, and writes a run folder that `Detector.load` opens.

    On SIGTERM or Ctrl-C it saves, and raises `SystemExit`. The same call then goes on where it stopped.

    Args:
        recipe: A `Recipe`, a built-in recipe's name, or a TOML file.
        data: A corpus, or a data set's folder, zip file or CSV manifest; or a single pair, as the files
            `(before, after, labels)`, which the area where the labels are complete may follow.
        output: The run folder: new, empty, or left by the same call.
        init: A model to start from, in place of the recipe's. A tuned one keeps its tokenizer and its dialect, and a
            run also brings its preferences and its reward model.
        overrides: Recipe keys to change, as in `"stages.masks.steps=100"`.
        bands: Red, green and blue, as in `"3,2,1"` or `("B04", "B03", "B02")`. The model remembers them.
        resolution: Resamples the imagery to this many metres a pixel. The model remembers it.
        nodata: A value that marks missing imagery, or `"none"` to take nothing for fill.
        change_values: The label values that mean change, where a data set's labels leave that unclear.
        ignore_values: Those that mark unlabelled ground.
        unchanged: A mask of ground known to be unchanged, or a folder of them. What is in neither is unlabelled.
        register: Corrects an offset between the dates. By default it is done only for reviewed polygons.
        labels_on: `"before"` or `"after"`: the date that the labels fit, which registration leaves in place.
        find: What the labels mark, where a corpus does not say: `"buildings"`, `"any"`, or words of your own.
        rewards: Terms to add to GRPO's reward. A bare function is a `PythonReward` of weight 1.
        callbacks: They hear of each step, validation and set of rollouts, and may stop the run.

    Returns:
        Under `"stages"`, each stage's steps and seconds, and the validation scores of its best checkpoint.
        `"stopped"` names the stage in which a callback stopped the run, or is None.

    Raises:
        InputError: A `ValueError`, if an input is at fault. The message says how to mend it.
    """
    hosts.join()
    folder, terms, listeners = Path(output), tuple(map(_as_term, rewards)), Callbacks(callbacks)
    is_tune, overrides = recipe == "tune", tuple(overrides)
    recipe = recipe.override(*overrides) if isinstance(recipe, Recipe) else Recipe.load(recipe, overrides)
    options = ReadOptions.parse(bands, resolution, nodata, change_values, ignore_values, unchanged, register, labels_on)
    find = None if find is None else target_name(find)
    source = _source(data)  # Before a download that could take an hour.
    if is_tune and init is None and not any(key.startswith("base") for key in overrides) and _is_review(source):
        report(f"The labels are a review, so tuning starts from {GENERAL}. If another model drew them, give --init.")
        init = GENERAL
    recipe, base, config = initial_models.resolve(recipe, init=init)
    _require_needs_met(recipe, base)
    python_rewards = _python_rewards(terms, recipe)
    require_divisible(recipe.active_stages, config, recipe.mesh.sizes(jax.device_count()))
    mesh = recipe.mesh.build()
    options = options.for_model(_inherited_reading(base))
    report(hosts.describe_devices())

    with (
        reporting_no_room(folder),
        claimed(folder, recipe, terms),
        _open_corpus(source, recipe.dialect.window, options, folder) as corpus,
    ):
        hosts.on_lead(lambda: require_same_corpus(folder, corpus, find))
        require_weighted(recipe, corpus)
        settings = recipe.to_dict()
        recipe, targets = with_targets(recipe, corpus, find)
        used = TrainingData(
            targets=targets,
            weights=recipe.sources,
            corpus=corpus,
            traces=corpus.read_traces(),
            most_training=recipe.training_windows,
            most_validation=recipe.validation_tiles,
        )
        _review(recipe, used)
        runner = StageRunner(
            folder=folder,
            recipe=recipe,
            base=base,
            mesh=mesh,
            data=used,
            terms=tuple(term for term in terms if isinstance(term, RewardTerm)),
            python_rewards=python_rewards,
            callbacks=listeners,
        )
        with listeners.following(str(folder), settings):
            return {"run": str(folder), **_run_stages(runner, config)}


def _run_stages(runner: StageRunner, config: ModelConfig) -> dict[str, Any]:
    recipe, results = runner.recipe, {}
    for number, (name, stage) in enumerate(recipe.stages.items(), 1):
        if name in recipe.active_stages:
            laid_out = with_sampling_layout(recipe, config, name, runner.mesh)
            if result := dataclasses.replace(runner, recipe=laid_out).run(number, name, stage):
                results[name] = result
            if runner.callbacks.stop(runner.mesh):
                report(f"A callback stopped the run in {name}. The same call goes on from here.")
                return {"stages": results, "stopped": name}
    return {"stages": results, "stopped": None}


def _source(data: PathLike | tuple[PathLike | None, ...]) -> Path | SinglePair:
    if not isinstance(data, tuple):
        if not Path(data).exists():
            raise InputError(f"{data} does not exist. Check the path.")
        return Path(data)
    files = [str(file) for file in data if file is not None]
    if len(files) not in (3, 4):
        raise InputError(f"A single pair is (before, after, labels), not {data}.")
    return SinglePair(*files)


def _is_review(source: Path | SinglePair) -> bool:
    if not isinstance(source, SinglePair):
        return Corpus.is_at(source) and any(meaning.reviewed for meaning in Corpus(source).sources.values())

    from quakecd.data.io.polygons import is_review

    return is_review(source.labels)


def _inherited_reading(base: Path | None) -> ImageryProfile | None:
    """A tuned model's bands and resampling hold for its next data too. Other pixel sizes are what tuning is for."""
    tuned = Manifest.read(base) if base else None
    return dataclasses.replace(tuned.imagery, pixel_size=None, stretched=False) if tuned and tuned.imagery else None


def _require_needs_met(recipe: Recipe, base: Path | None) -> None:
    """Each stage finds what it needs, in an earlier stage or in the run that this one starts from."""
    available = _inherited(recipe.base, base) if recipe.base and base else set()
    for name, stage in recipe.active_stages.items():
        for artifact, words in stage.needs(name).items():
            if artifact not in available:
                raise InputError(f"stages.{name} needs {words}.")
        writes_trace = stage.writes_trace(before=Artifact.TRACING_POLICY in available)
        available -= {Artifact.TRACING_POLICY}
        available |= {stage.makes, Artifact.TRACING_POLICY} if writes_trace else {stage.makes}


def _inherited(name: str, base: Path) -> set[Artifact]:
    tuned = Manifest.read(base)
    found = {
        Artifact.PRETRAINED_BASE: run_folder.first_base(name),
        Artifact.TRACING_POLICY: tuned and tuned.policy.writes_trace,
        Artifact.PREFERENCES: run_folder.find_output(name, run_folder.PREFERENCES),
        Artifact.REWARD_MODEL: run_folder.find_output(name, run_folder.REWARD_MODEL),
    }
    return {artifact for artifact, is_there in found.items() if is_there}


def _as_term(reward: Any) -> RewardTerm | PythonReward:
    if isinstance(reward, RewardTerm | PythonReward):
        return reward
    return PythonReward(getattr(reward, "__name__", type(reward).__name__).strip("<>"), reward)


def _python_rewards(terms: Sequence[RewardTerm | PythonReward], recipe: Recipe) -> dict[str, list[PythonReward]]:
    """For each stage, those that the caller gave and those that the recipe names."""
    if terms and not any(stage.takes_reward_terms for stage in recipe.active_stages.values()):
        raise InputError("Reward terms were given, and the recipe runs no GRPO stage that could use them.")
    found = {}
    for name, stage in recipe.active_stages.items():
        own = [*(terms if stage.takes_reward_terms else ()), *starmap(PythonReward.named, stage.named_rewards.items())]
        if len({term.name for term in own}) < len(own):
            raise InputError("Each reward term needs a name of its own.")
        found[name] = [term for term in own if isinstance(term, PythonReward)]
    return found


@contextlib.contextmanager
def _open_corpus(data: Path | SinglePair, side: int, options: ReadOptions, run: Path) -> Iterator[Corpus]:
    """A data set becomes a corpus for the length of the run, on the run's own disk: /tmp may be held in memory."""
    if not isinstance(data, SinglePair) and Corpus.is_at(data):
        for note in options.notes_on_corpus(data):
            report(note)
        yield Corpus(data)
        return
    if jax.process_count() > 1 or in_bucket(str(data)) or in_bucket(run):
        given = "--before {} --after {} --labels {}".format(*data) if isinstance(data, SinglePair) else data
        raise InputError(
            f"Many hosts, and buckets, need a corpus. Build one on a disk: quakecd corpus {given} -o CORPUS"
        )

    from quakecd.data.corpus.building import build_corpus  # A corpus that is built needs no raster library.

    source, built = data if isinstance(data, SinglePair) else pathlib.Path(data), pathlib.Path(run) / "corpus"
    try:
        yield build_corpus([source], built, side=side, options=options, track=with_progress, tell=report)
    finally:
        shutil.rmtree(built, ignore_errors=True)


def _review(recipe: Recipe, data: TrainingData) -> None:
    """Refuses a corpus that the recipe cannot use, and says what the run will train on."""
    corpus = data.corpus
    if corpus.side != recipe.dialect.window:
        raise InputError(f"{corpus.folder} has windows of {corpus.side} px. Set dialect.window to that.")
    for name, stage in recipe.active_stages.items():
        if data.has_reviews and not stage.takes_reviews:
            raise InputError(
                f"stages.{name} needs labels for whole windows, and a review leaves ground unknown. "
                f"Use the recipe tune, or set stages.{name}.steps=0."
            )
        if stage.reads and not data.training(stage.reads):
            raise InputError(
                f"The data has no training window in the subset {stage.reads!r}, which stages.{name} reads. "
                f"Give more training data, or set stages.{name}.subset=all."
            )
    validation = sum(entry.split == "val" for entry in corpus.entries)
    report(
        f"{len(data.training('sft'))} windows for SFT, {len(data.training('rl'))} for RL and {validation} for "
        f"validation; {len(corpus.manifest['dropped'])} dropped as leaks or noise"
    )
    tracings = [stage.tracing for stage in recipe.active_stages.values()]
    templated = sum(data.traces[entry.id].origin == template.ORIGIN for entry in data.training("all"))
    if templated and any(tracing and tracing.expects_teacher for tracing in tracings):
        report(
            f"warning: {templated} training traces are the template's, and the paper's came from a teacher "
            "model. See `quakecd corpus --teacher`."
        )
