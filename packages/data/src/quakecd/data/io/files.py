"""Output that appears whole or not at all."""

import contextlib
import tempfile
import uuid
from collections.abc import Iterator
from os import PathLike
from pathlib import Path

from quakecd.data.errors import InputError

SIDECARS = (".aux.xml", ".ovr", "-shm", "-wal")
"""What GDAL and QGIS keep beside a file. Left beside its replacement, they would show the old content."""


def require_unused(path: Path, remedy: str = "Remove it, or choose another output.") -> None:
    """Refuses a path that holds anything: results are never overwritten unasked."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} already exists. {remedy}")


def nearest_folder(path: Path) -> Path:
    """The closest folder above `path` that exists."""
    return next(parent for parent in path.resolve().parents if parent.exists())


@contextlib.contextmanager
def replacing(target: PathLike[str] | str) -> Iterator[Path]:
    """Yields where to write a file of our own, which takes the place of `target` if no error comes."""
    path = Path(target)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def staged(path: Path, *, overwrite: bool = False) -> Iterator[Path]:
    """Yields where to write a file or a folder, which moves to `path` if no error comes.

    `overwrite` replaces the files of the same names, and leaves the rest of a folder alone.
    """
    if not overwrite:
        require_unused(path)
    path = path.resolve()
    with tempfile.TemporaryDirectory(dir=nearest_folder(path), prefix=".partial-") as scratch:
        yield Path(scratch) / path.name
        path.parent.mkdir(parents=True, exist_ok=True)
        _move_into(path.parent, Path(scratch))


def _move_into(folder: Path, source: Path) -> None:
    for written in sorted(source.iterdir()):  # A file comes before its own sidecars.
        target = folder / written.name
        if written.is_dir() and target.is_dir() and any(target.iterdir()):
            _move_into(target, written)
        else:
            for suffix in SIDECARS if written.is_file() else ():
                target.with_name(target.name + suffix).unlink(missing_ok=True)
            written.replace(target)
