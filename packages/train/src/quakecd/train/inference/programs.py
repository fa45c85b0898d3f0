"""Traced programs, kept on disk. JAX keeps compiled ones, but traces and lowers a function before it looks for them."""

import contextlib
import functools
import hashlib
import importlib.metadata
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from quakecd.data.errors import InputError
from quakecd.data.io.files import cache_folder, replacing

LIBRARIES = ("jax", "jaxlib", "flax", "numpy")
MOST_KEPT = 32

_loaded: dict[str, Callable[..., Any]] = {}


def run_cached(function: Callable[..., Any], settings: str, *arguments: Any) -> Any:
    """`function(*arguments)`, compiled for one device. It returns plain tuples of arrays.

    `settings` must spell out all that it depends on, but for the source, the libraries and its arguments' shapes.
    """
    arrays, structure = jax.tree.flatten(arguments)
    shapes = [(array.shape, array.dtype) for array in arrays]
    context = _source_digest(), jax.devices()[0].device_kind, sorted(jax.config.values.items(), key=str)
    key = hashlib.sha256(repr((settings, shapes, context)).encode()).hexdigest()
    if key not in _loaded:
        path = cache_folder("traced") / key
        if (program := _read(path)) is None:
            flat = jax.jit(lambda *arrays: function(*jax.tree.unflatten(structure, arrays)))
            _write(path, program := jax.export.export(flat)(*arrays).serialize())
        _loaded[key] = jax.jit(jax.export.deserialize(program).call)
    return _loaded[key](*arrays)


def _read(path: Path) -> bytearray | None:
    """None unless it is whole, and was stored under this name."""
    with contextlib.suppress(OSError):
        content = path.read_bytes()
        if content[:32] == _checksum(path, content[32:]):
            return bytearray(content[32:])
    return None


def _write(path: Path, program: bytearray) -> None:
    with contextlib.suppress(OSError, InputError):  # With no cache, the next call only takes longer.
        with replacing(path) as draft:
            draft.write_bytes(_checksum(path, program) + program)
        for old in sorted(path.parent.glob("[!.]*"), key=lambda each: each.stat().st_mtime)[:-MOST_KEPT]:
            old.unlink()


def _checksum(path: Path, program: bytes | bytearray) -> bytes:
    return hashlib.sha256(path.name.encode() + program).digest()


@functools.cache
def _source_digest() -> str:
    import quakecd

    digest = hashlib.sha256(repr([importlib.metadata.version(name) for name in LIBRARIES]).encode())
    for file in sorted(file for folder in quakecd.__path__ for file in Path(folder).rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()
