"""The one way to write: beside the target, under a lock, and then moved into place. Output is whole or absent."""

import contextlib
import errno
import fcntl
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from quakecd.data.errors import InputError, OutputError, WriteError

SIDECARS = (".aux.xml", ".ovr", "-shm", "-wal")
"""What GDAL and QGIS keep beside a file. Left beside its replacement, they would show the old content."""
PARTIAL = ".partial"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def require_unused(path: Path, remedy: str = "Remove it, or choose another output.") -> None:
    """Refuses a path that holds anything: results are never overwritten unasked."""
    if path.exists() and not (path.is_dir() and all(inner.match(f".*{PARTIAL}") for inner in path.iterdir())):
        raise InputError(f"{path} already exists. {remedy}")


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "quakecd" / name


def nearest_folder(path: Path) -> Path:
    """The closest folder above `path` that exists."""
    return next(parent for parent in path.resolve().parents if parent.exists())


@contextlib.contextmanager
def staged(path: Path, *, overwrite: bool = False) -> Iterator[Path]:
    """Yields where to write a file or a folder, which moves to `path` if no error comes.

    `overwrite` replaces the files of the same names, and leaves the rest of a folder alone.
    """
    with staged_together([path], overwrite=overwrite) as (draft,):
        yield draft


@contextlib.contextmanager
def replacing(path: os.PathLike[str] | str) -> Iterator[Path]:
    """`staged`, for a file that the program keeps up to date. It waits for any other writer of that file."""
    with staged_together([Path(path)], overwrite=True, wait=True) as (draft,):
        yield draft


@contextlib.contextmanager
def staged_together(paths: Sequence[Path], *, overwrite: bool = False, wait: bool = False) -> Iterator[list[Path]]:
    """`staged`, for outputs that belong together: none moves until all of them are on the disk."""
    targets = [Path(path).resolve() for path in paths]
    with reporting_no_room(*paths), contextlib.ExitStack() as held:
        folders = [held.enter_context(_scratch_folder(target, wait)) for target in targets]
        for path in () if overwrite else paths:
            require_unused(path)
        yield [folder / target.name for folder, target in zip(folders, targets, strict=True)]
        for folder in folders:
            _flush(folder)
        for folder, target in zip(folders, targets, strict=True):
            _move_into(target.parent, folder)


@contextlib.contextmanager
def reporting_no_room(*outputs: object) -> Iterator[None]:
    """Says which outputs met a full disk, a quota, a size limit or a `WriteError`. None of those names a file."""
    try:
        yield
    except OSError as error:
        # An output's part may be staged by itself. The user knows only the name of the whole.
        cause = error.__cause__ if isinstance(error, OutputError) else error
        if not isinstance(cause, OSError) or not (isinstance(cause, WriteError) or cause.errno in _NO_ROOM):
            raise
        raise OutputError.of(" and ".join(map(str, outputs)), cause) from cause


@contextlib.contextmanager
def _scratch_folder(target: Path, wait: bool) -> Iterator[Path]:
    """An empty folder beside `target`. Its name is fixed, so a writer finds both a rival and what a killed one left."""
    if blocking := next((parent for parent in target.parents if parent.is_file()), None):
        raise InputError(f"{blocking} already exists, and is not a folder. Choose another output.")
    # Nothing can be moved into a mounted folder from beside it.
    home = target if target.is_dir() and (target.is_mount() or not os.access(target.parent, os.W_OK)) else target.parent
    scratch, lock = (home / f".{target.name}{suffix}" for suffix in (PARTIAL, f".lock{PARTIAL}"))
    with contextlib.ExitStack() as undo:
        for parent in reversed([parent for parent in target.parents if not parent.exists()]):
            parent.mkdir(exist_ok=True)
            undo.callback(_remove_if_empty, parent)
        undo.enter_context(_locked(lock, target, wait))
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        undo.callback(shutil.rmtree, scratch, ignore_errors=True)
        yield scratch


@contextlib.contextmanager
def _locked(lock: Path, target: Path, wait: bool) -> Iterator[None]:
    """The system releases the lock however the process ends."""
    while True:
        with lock.open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError as error:
                raise InputError(f"Another command is writing {target}. Wait, or choose another output.") from error
            if os.fstat(file.fileno()).st_nlink:  # Otherwise its last holder removed it as we took it.
                try:
                    yield
                finally:
                    lock.unlink(missing_ok=True)
                return


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def _flush(folder: Path) -> None:
    """Some file systems, such as NFS, report a full disk only now."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())


def _move_into(folder: Path, source: Path) -> None:
    for written in sorted(source.iterdir()):  # A file comes before its own sidecars.
        target = folder / written.name
        if written.is_dir() and target.is_dir() and any(target.iterdir()):
            _move_into(target, written)
        else:
            for suffix in SIDECARS if written.is_file() else ():
                target.with_name(target.name + suffix).unlink(missing_ok=True)
            written.replace(target)
