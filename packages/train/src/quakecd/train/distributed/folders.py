"""Folders that may be on a disk or in a bucket."""

import contextlib
import json
import pathlib
import tempfile
from collections.abc import Collection, Iterator
from typing import Any

from etils.epath import Path, PathLike
from etils.epath.backend import fsspec_backend

from quakecd.data.errors import InputError
from quakecd.data.io.files import reporting_no_room, require_unused, staged

PARTIAL = ".partial"


def in_bucket(path: PathLike) -> bool:
    return "://" in str(path)


def absolute(path: PathLike) -> Path:
    """A path that means the same in any directory. `resolve` alone would turn gs://b/run into a local folder."""
    return Path(path) if in_bucket(path) else Path(path).resolve()


def children(folder: PathLike) -> list[Path]:
    """By name; none if there is no such folder. A glob would misread brackets in the folder's own name."""
    with _uncached(folder):
        return sorted(Path(folder).iterdir()) if Path(folder).is_dir() else []


@contextlib.contextmanager
def _uncached(folder: PathLike) -> Iterator[None]:
    """gcsfs keeps a listing for ever and answers `exists` from it too, which would hide what other hosts write."""
    forget_listings = fsspec_backend.fs(folder).invalidate_cache if in_bucket(folder) else lambda: None
    forget_listings()
    yield
    forget_listings()


def read_json(path: PathLike) -> dict[str, Any]:
    try:
        content = json.loads(Path(path).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read ({error}). Is {Path(path).parent} a whole model's folder?") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object. Restore it from the original.")
    return content


def write_json(path: PathLike, content: dict[str, Any]) -> None:
    write_whole(path, (json.dumps(content, indent=2) + "\n").encode())


def write_whole(path: PathLike, content: bytes) -> None:
    """A reader finds the old content or the new, whenever the writer is killed."""
    target = Path(path)
    if in_bucket(target):  # An object appears only when its upload ends.
        target.write_bytes(content)
        return
    partial = target.with_name(f".{target.name}{PARTIAL}")
    with reporting_no_room(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(content)
        except OSError:
            partial.unlink(missing_ok=True)
            raise
        partial.replace(target)


@contextlib.contextmanager
def on_disk(folder: PathLike, suffixes: Collection[str]) -> Iterator[pathlib.Path]:
    """The folder itself or, for a library that cannot read a bucket, a temporary copy of its files of these kinds."""
    if not in_bucket(folder):
        yield pathlib.Path(folder)
        return
    with tempfile.TemporaryDirectory() as copy:
        for path in children(folder):
            if path.suffix in suffixes:
                path.copy(Path(copy) / path.name)
        try:
            yield pathlib.Path(copy)
        except InputError as error:
            raise InputError(str(error).replace(copy, str(folder))) from error


@contextlib.contextmanager
def new_folder(folder: PathLike, *, last: str) -> Iterator[pathlib.Path]:
    """Yields a folder on a disk, whose files move to `folder` if no error comes.

    A bucket gets them one at a time, so the file named `last`, by which readers know the folder, goes after the rest.
    """
    if not in_bucket(folder):
        require_unused(pathlib.Path(folder))
        with staged(pathlib.Path(folder)) as local:
            local.mkdir()
            yield local
        return
    if children(folder) or Path(folder).exists():
        raise InputError(f"{folder} already exists. Remove it, or choose another output.")
    with tempfile.TemporaryDirectory() as scratch:
        yield pathlib.Path(scratch)
        files = (path for path in pathlib.Path(scratch).rglob("*") if path.is_file())
        for path in sorted(files, key=lambda path: (path.name == last, path)):
            Path(path).copy(Path(folder) / path.relative_to(scratch))
