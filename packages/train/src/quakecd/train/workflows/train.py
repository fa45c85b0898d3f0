"""A recipe, run from start to end."""

import contextlib
import dataclasses
import inspect
import pathlib
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import starmap
from typing import Any

import jax
from etils.epath import Path, PathLike
from jax.sharding import Mesh

from quakecd.data.corpus.metadata import BUILDINGS, target_name
from quakecd.data.corpus.storage import Corpus
from quakecd.data.errors import InputError
from quakecd.data.io.files import reporting_no_room
from quakecd.data.io.options import ImageryProfile, ReadOptions, SinglePair
from quakecd.data.io.review_settings import ReviewSettings, read_settings
from quakecd.data.work import with_progress
from quakecd.train.checkpoints import run_folder
from quakecd.train.checkpoints.manifest import Manifest
from quakecd.train.distributed import hosts
from quakecd.train.distributed.folders import in_bucket
from quakecd.train.method.rewards import RewardTerm
from quakecd.train.planning.accelerators import peak_flops
from quakecd.train.planning.divisibility import require_divisible
from quakecd.train.policy.targets import target_index
from quakecd.train.stages.job import OPTIONAL_ARRAYS, Artifact, Objective
from quakecd.train.training.callbacks import Callback, Callbacks
from quakecd.train.training.data import TrainingData
from quakecd.train.training.interruption import Interruptions
from quakecd.train.training.loop import StageSite
from quakecd.train.training.monitor import report
from quakecd.train.training.python_rewards import PythonReward
from quakecd.train.workflows import initial_models
from quakecd.train.workflows.claim import RECIPE, claimed, require_same_corpus
from quakecd.train.workflows.plan import with_layout
from quakecd.train.workflows.recipe import Recipe
from quakecd.train.workflows.sources import note_unknown_targets, require_weighted, with_targets
from quakecd.train.workflows.stage_runner import StageRunner
from quakecd.train.workflows.suitability import require_suitable
from quakecd.train.workflows.tuning import finish_tuning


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
    loss: Callable[..., Any] | None = None,
    advantages: Callable[..., Any] | None = None,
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
        loss: In place of `grpo_loss`, with its four arrays, and `reference_log_probs` or `entropy` if it names them.
        advantages: In place of `group_advantages`: from `rewards[prompts, group]` to an array of that shape.
        callbacks: They hear of each step, validation and set of rollouts, and may stop the run.

    Returns:
        Under `"stages"`, each stage's steps and seconds, and the validation scores of its best checkpoint.
        `"stopped"` names the stage in which a callback stopped the run, or is None.

    Raises:
        InputError: A `ValueError`, if an input is at fault. The message says how to mend it.
    """
    hosts.join()
    folder, listeners = Path(output), Callbacks(callbacks)
    objective = Objective(rewards=tuple(map(_as_term, rewards)), loss=loss, advantages=advantages)
    runs = [folder] if isinstance(recipe, Recipe) or Path(recipe).name != RECIPE else [folder, Path(recipe).parent]
    recipe = recipe.override(*overrides) if isinstance(recipe, Recipe) else Recipe.load(recipe, overrides)
    options = ReadOptions.parse(bands, resolution, nodata, change_values, ignore_values, unchanged, register, labels_on)
    find = None if find is None else target_name(find)
    source = _source(data)  # Before a download that could take an hour.
    if init is None and recipe.names_no_model and (init := _settings_behind(source).model):
        report(f"The review was drawn by {init}, so training starts from that. For another model, give --init.")
    recipe, base, config = initial_models.resolve(recipe, init=initial_models.init_as_begun(recipe, init, runs))
    _require_needs_met(recipe, base)
    _require_usable(objective, recipe)
    require_divisible(recipe.shapes, config, recipe.mesh.sizes(jax.device_count()))
    mesh = recipe.mesh.build()
    profile = _inherited_profile(base, find or _settings_behind(source).find)
    options = dataclasses.replace(options, trained=profile, training=True)
    report(hosts.describe_devices())
    initial_models.tell_terms(recipe, base)

    with (
        reporting_no_room(folder),
        claimed(folder, recipe, objective),
        _open_corpus(source, recipe.dialect.window, options, folder) as corpus,
    ):
        hosts.on_lead(lambda: require_same_corpus(folder, corpus, find))
        require_weighted(recipe, corpus)
        settings = recipe.to_dict()
        recipe, targets = with_targets(recipe, corpus, find)
        note_unknown_targets(recipe)
        used = TrainingData(
            targets=targets,
            weights=recipe.sources,
            corpus=corpus,
            traces=corpus.read_traces(),
            most_training=recipe.training_windows,
            most_validation=recipe.validation_tiles,
        )
        require_suitable(recipe, used, is_tuned=bool(base and Manifest.read(base)))
        with listeners.following(str(folder), settings):
            results: dict[str, Any] = {}
            for number, name in enumerate(recipe.stages, 1):
                if job := recipe.jobs.get(name):
                    site = _site(folder, number, name, recipe, mesh, listeners)
                    laid_out = with_layout(recipe, config, name, mesh)
                    runner = StageRunner(site=site, recipe=laid_out, base=base, data=used, objective=objective)
                    results |= {name: result} if (result := runner.run(job)) else {}
                    if listeners.stop(mesh):
                        report(f"A callback stopped the run in {name}. The same call goes on from here.")
                        return {"run": str(folder), "stages": results, "stopped": name}
            finish_tuning(base, folder, used)
            return {"run": str(folder), "stages": results, "stopped": None}


def _site(run: Path, number: int, name: str, recipe: Recipe, mesh: Mesh, callbacks: Callbacks) -> StageSite:
    return StageSite(
        run=run,
        folder=run_folder.stage_folder(run, number, name),
        name=name,
        seed=(recipe.seed, number),
        mesh=mesh,
        interruptions=Interruptions(mesh, recipe.save_seconds),
        callbacks=callbacks,
        peak_flops=peak_flops(),
        workers=0 if recipe.cache_features else recipe.workers,  # The cache is filled on this process's devices.
    )


def _source(data: PathLike | tuple[PathLike | None, ...]) -> Path | SinglePair:
    if not isinstance(data, tuple):
        if not Path(data).exists():
            raise InputError(f"{data} does not exist. Check the path.")
        return Path(data)
    files = [str(file) for file in data if file is not None]
    if len(files) not in (3, 4):
        raise InputError(f"A single pair is (before, after, labels), not {data}.")
    return SinglePair(*files)


def _settings_behind(source: Path | SinglePair) -> ReviewSettings:
    """Those that predicted the polygons which are the labels, if they say."""
    return (read_settings(source.labels) if isinstance(source, SinglePair) else None) or ReviewSettings()


def _inherited_profile(base: Path | None, find: str | None) -> ImageryProfile | None:
    """Training reads imagery as `predict` does with the model that it starts from. A new target has no pixel size."""
    if not (tuned := Manifest.read(base) if base else None):
        return None
    profile, targets = tuned.imagery or ImageryProfile(pixel_size=tuned.policy.resolution), tuned.policy.targets
    if find not in (None, *([target.name for target in targets] or [BUILDINGS])):
        profile = dataclasses.replace(profile, pixel_size=None, pixel_range=None)
    elif targets:
        profile = targets[target_index(targets, find)].imagery(profile)
    return profile


def _require_needs_met(recipe: Recipe, base: Path | None) -> None:
    """Each stage finds what it needs, in an earlier stage or in the run that this one starts from."""
    available = _inherited(recipe.base, base) if recipe.base and base else set()
    for name, job in recipe.jobs.items():
        for artifact, words in job.needs.items():
            if artifact not in available:
                raise InputError(f"stages.{name} needs {words.format(name=name)}.")
        if job.writes_trace is False:
            available.discard(Artifact.TRACING_POLICY)
        available |= {job.makes, Artifact.TRACING_POLICY} if job.writes_trace else {job.makes}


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


def _require_usable(objective: Objective, recipe: Recipe) -> None:
    """Before any stage runs. It imports the rewards that the recipe names."""
    takers = [job for job in recipe.jobs.values() if job.takes_objective]
    if objective and not takers:
        raise InputError("Rewards, a loss or advantages were given, and the recipe runs no GRPO stage to use them.")
    for job in takers:
        names = [term.name for term in (*objective.rewards, *starmap(PythonReward.named, job.named_rewards.items()))]
        if len(set(names)) < len(names):
            raise InputError("Each reward term needs a name of its own.")
    for name, function, arrays in (("loss", objective.loss, 4), ("advantages", objective.advantages, 1)):
        try:
            if function is not None:
                signature = inspect.signature(function)
                signature.bind(*[None] * arrays, **{it: None for it in OPTIONAL_ARRAYS if it in signature.parameters})
        except (TypeError, ValueError) as error:
            raise InputError(f"`{name}` must be a function that takes {arrays} array(s), and {error}.") from error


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
