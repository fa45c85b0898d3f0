"""Output that appears whole or not at all."""

import contextlib
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

from quakecd.data.errors import InputError


def require_unused(path: Path) -> None:
    """Refuses a path that holds anything: results are never overwritten."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} already exists. Remove it, or choose another output.")


def nearest_folder(path: Path) -> Path:
    """The closest folder above `path` that exists."""
    return next(parent for parent in path.resolve().parents if parent.exists())


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields where to write a file of our own, which takes the place of `path` if no error comes."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yields where to write a file or a folder, which moves to `path` if no error comes."""
    require_unused(path)
    path = path.resolve()
    with tempfile.TemporaryDirectory(dir=nearest_folder(path), prefix=".partial-") as scratch:
        yield Path(scratch) / path.name
        path.parent.mkdir(parents=True, exist_ok=True)
        for written in Path(scratch).iterdir():  # A raster may come with a sidecar file.
            written.replace(path.with_name(written.name))
