"""One stage's checkpoints, by orbax. Each is atomic, and is tied to no mesh and no number of hosts."""

import contextlib
import dataclasses
import glob
import logging
import re
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import jax
from etils.epath import Path
from jax.sharding import Mesh

from quakecd.data.errors import InputError
from quakecd.train.checkpoints.checksums import array_checksums, find_damage, write_checksums
from quakecd.train.distributed import hosts
from quakecd.train.distributed.folders import absolute, children
from quakecd.train.distributed.sharding import weight_shardings

WEIGHTS, TRAINING = "weights", "training"
LONGEST_SAVE_SECONDS = 6 * 3600
_COMMITTED = "commit_success.txt"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Progress:
    """Where a stage stood at a checkpoint. Random keys and the place in the data follow from the step."""

    step: int = 0
    seconds: float = 0.0
    best_step: int | None = None
    best_scores: dict[str, float] = dataclasses.field(default_factory=dict)
    start_scores: dict[str, float] = dataclasses.field(default_factory=dict)
    """Before the first step."""
    totals: dict[str, float] = dataclasses.field(default_factory=dict)
    kept_start: bool = False
    """Whether the weights are those that the stage began with."""

    @property
    def chosen(self) -> int:
        """The checkpoint that stands for the stage: the best by validation, or the latest if there was none."""
        return self.step if self.best_step is None else self.best_step


class _DamageError(InputError):
    def __str__(self) -> str:
        return f"{self.args[0]} Restore it, or remove its stage's folder and run the training command again."


def saved_steps(folder: Path) -> list[int]:
    return sorted(int(path.name) for path in children(folder) if path.name.isdecimal() and (path / _COMMITTED).exists())


def read_progress(folder: Path, step: int | None = None) -> Progress:
    """At a checkpoint, or else at the latest."""
    if not (step := step or max(saved_steps(folder), default=0)):
        return Progress()

    from orbax.checkpoint import v1 as orbax  # Slow to import.

    require_sound(folder, step)
    with _reading(path := _path(folder, step)):
        stored: Any = orbax.checkpointables_metadata(path).custom_metadata
        return Progress(**stored)


def require_sound(folder: Path, step: int, *parts: str) -> None:
    """Checks a checkpoint's own files, and these parts of it, against their checksums."""
    if damage := find_damage(_path(folder, step), parts, hosts.team()):
        raise _DamageError(f"{_path(folder, step)} is damaged ({damage}).")


def resume_from(folder: Path, warn: Callable[[str], object]) -> Progress:
    """The latest checkpoint that is sound, as is the best one that it names. Whatever came later is removed."""
    progress, steps = Progress(), saved_steps(folder)
    for step in reversed(steps):
        try:
            require_sound(folder, step, WEIGHTS, TRAINING)
            if (progress := read_progress(folder, step)).chosen != step:
                require_sound(folder, progress.chosen, WEIGHTS)
            break
        except _DamageError as error:
            if step == steps[0]:
                raise
            warn(f"warning: {error.args[0]} The stage goes back to an earlier checkpoint.")
    hosts.on_lead(lambda: _keep_steps(folder, {step for step in steps if step <= progress.step}))
    return progress


def restore[Tree](folder: Path, step: int, part: str, shapes: Tree, mesh: Mesh, dtype: str | None = None) -> Tree:
    """A tree like `shapes`, on the mesh, in `dtype` or else as it was saved."""
    from orbax.checkpoint import v1 as orbax

    shardings = by_name(weight_shardings(shapes, mesh))
    with _reading(path := _path(folder, step)):
        saved: Any = orbax.metadata(path, part).metadata
        wanted = {
            name: jax.ShapeDtypeStruct(array.shape, dtype or saved[name].dtype, sharding=shardings[name])
            for name, array in by_name(shapes).items()
        }
        restored: Any = orbax.load(path, wanted, checkpointable_name=part)
    return jax.tree.unflatten(jax.tree.structure(shapes), [restored[name] for name in wanted])


class Saver:
    """Saves in the background, one checkpoint at a time. A failure raises.

    The latest and the best are kept. So is the one before, to fall back on, until the stage ends.
    """

    def __init__(self, folder: Path, resumed: Progress | None = None) -> None:
        self._folder, self._previous, self._thread = folder, resumed or Progress(), ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None

    def __enter__(self) -> Self:
        logging.getLogger("absl").addFilter(_has_no_traceback)
        return self

    def __exit__(self, *error: object) -> None:
        try:
            with self._thread:
                self._wait()
        finally:
            logging.getLogger("absl").removeFilter(_has_no_traceback)

    def save(self, progress: Progress, weights: Any, training: Any = None) -> None:
        """Returns once the arrays are copied. `training` is what else a resume needs."""
        from orbax.checkpoint import v1 as orbax

        # Orbax's barriers give up after minutes, so the hosts first meet at one that does not.
        hosts.team().each(self._wait)
        parts = {name: by_name(tree) for name, tree in ((WEIGHTS, weights), (TRAINING, training)) if tree is not None}
        path = _path(self._folder, progress.step)
        sums, context = array_checksums(parts), orbax.Context()
        context.asynchronous.timeout_secs = LONGEST_SAVE_SECONDS
        with _writing(path), jax.set_mesh(None), context:
            response = orbax.save_checkpointables_async(path, parts, custom_metadata=dataclasses.asdict(progress))

        kept, self._previous = [progress] if training is None else [progress, self._previous], progress

        def finish() -> None:
            with _writing(path):
                response.result()
                if hosts.is_lead():
                    write_checksums(path, sums)
                    keep_only(self._folder, *kept)

        self._saving = self._thread.submit(finish)

    def check(self) -> None:
        """Raises now if the save under way has failed."""
        if self._saving and self._saving.done():
            self._wait()

    def _wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()


def keep_only(folder: Path, *kept: Progress) -> None:
    """Removes every checkpoint but these, and the best as of each."""
    _keep_steps(folder, {step for progress in kept for step in (progress.step, progress.chosen)})


def _keep_steps(folder: Path, steps: set[int]) -> None:
    """What a killed save left is removed too."""
    for path in children(folder):
        if path.name[0].isdecimal() and path.name not in map(str, steps):
            path.rmtree()


def require_plain_path(folder: Path) -> None:
    """Orbax reads a path as a glob, so under such a name it would save, and then never load."""
    if glob.has_magic(str(whole := absolute(folder))):
        raise InputError(f"{whole} has one of * ? [ in its path, where checkpoints cannot be read. Use another path.")


def _path(folder: Path, step: int) -> Path:
    require_plain_path(folder)
    return absolute(folder) / str(step)


def by_name(tree: Any) -> dict[str, Any]:
    """A tree's arrays under the dotted names that they are stored by. A conditioner's go by their layers' alone."""
    paths = {jax.tree_util.keystr(path, simple=True, separator="."): at for path, at in jax.tree.leaves_with_path(tree)}
    return {path.removesuffix(".value").replace("conditioner.", ""): array for path, array in paths.items()}


def _has_no_traceback(record: logging.LogRecord) -> bool:
    """Orbax logs the traceback of a failed save, and then raises the error, which we report."""
    return not record.exc_info


def _brief(error: Exception) -> str:
    """TensorStore follows the cause with its source locations and its whole specification."""
    return re.split(r" \[source locations| \[tensorstore_spec|\. See full TensorStore", str(error))[0]


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax raises the bare class for an unreadable array.
        raise InputError(f"{path} is damaged, or is not this model's ({_brief(error)}). Restore it.") from error


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise InputError(
            f"{path} could not be saved ({_brief(error)}). Earlier checkpoints are intact. "
            "If the disk is full, make room, and run the same command again."
        ) from error
