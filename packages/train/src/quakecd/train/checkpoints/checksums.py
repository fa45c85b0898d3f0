"""A checkpoint's checksums. Orbax checks its own index, but not the arrays.

Those of arrays are taken where the arrays lie, so a save reads nothing back. At a load each host checks a share.
"""

import functools
import itertools
import json
import math
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils.epath import Path
from jaxtyping import ArrayLike

from quakecd.data.work import Team
from quakecd.train.distributed.folders import children, write_json

FILE, FORMAT = "checksums.json", 2
CHUNK_BYTES, THREADS = 2**24, 4
DATA = "d"
"""TensorStore's folders of array data."""
_DAMAGE = ("DATA_LOSS", "NOT_FOUND", "OUT_OF_RANGE", "INVALID_ARGUMENT", "FAILED_PRECONDITION")
"""Its errors that a second try would not cure."""

type Sums = Mapping[str, Mapping[str, ArrayLike]]


def array_checksums(parts: Mapping[str, Mapping[str, Any]]) -> Sums:
    """By part and name. Accelerators are not waited for."""
    if all(it.is_fully_addressable and next(iter(it.device_set)).platform == "cpu" for it in _shardings(parts)):
        return jax.tree.map(lambda array: _checksum(np.asarray(array), np), parts)  # It needs no compilation.
    return _on_devices(parts)


def write_checksums(checkpoint: Path, sums: Sums) -> None:
    files = {name: _crc32(checkpoint / name) for name in _small_files(checkpoint)}
    write_json(checkpoint / FILE, {"format": FORMAT, "crc32": files, "arrays": jax.tree.map(int, sums)})


def find_damage(checkpoint: Path, parts: Collection[str], team: Team) -> str | None:
    """What is wrong with the checkpoint's own files, or with those `parts`. One that has no checksums passes."""

    def in_own_share() -> str | None:
        if not (checkpoint / FILE).exists():
            return None
        try:
            checks = _checks(checkpoint, json.loads((checkpoint / FILE).read_bytes()), parts)
        except (AttributeError, KeyError, TypeError, ValueError):
            return f"{FILE} cannot be read"

        def run(name: str) -> str | None:
            compute, expected = checks[name]
            found = compute()
            return (
                None
                if found == expected
                else f"{name} {'is unreadable' if found is None else 'does not match its checksum'}"
            )

        with ThreadPoolExecutor(THREADS) as threads:
            return next(filter(None, threads.map(run, sorted(checks)[team.index :: team.size])), None)

    return next(filter(None, team.each(in_own_share)), None)


def _checks(checkpoint: Path, stored: Any, parts: Collection[str]) -> dict[str, tuple[Callable[[], int | None], int]]:
    """Format 1 has no arrays, and lists every file."""
    checks = {
        name: (functools.partial(_crc32, checkpoint / name), expected)
        for name, expected in stored["crc32"].items()
        if "/" not in name or name.partition("/")[0] in parts
    }
    return checks | {
        f"{part}/{name}": (functools.partial(_stored_checksum, checkpoint / part, name), expected)
        for part, arrays in (stored["arrays"] if stored["format"] > 1 else {}).items()
        for name, expected in arrays.items()
        if part in parts
    }


def _checksum(array: Any, xp: Any, corner: Sequence[int] = (), whole: Sequence[int] = ()) -> Any:
    """The sum of each element's folded bits times `2 * index + 1`, modulo 2**32. It may be a piece of a `whole`.

    A change to any one element changes it, and pieces add up, so it does not depend on the mesh.
    """
    array = xp.atleast_1d(array)
    bits = array.view(f"uint{8 * array.dtype.itemsize}").astype(np.uint32)
    factors: Any = np.uint32(1)
    for axis, index in enumerate(xp.indices(array.shape, np.uint32, sparse=True)):
        stride = np.uint32(2 * math.prod((whole or array.shape)[axis + 1 :]) % 2**32)
        factors = factors + (index + np.uint32(corner[axis] if corner else 0)) * stride
    return ((bits ^ bits >> 16) * factors).sum(dtype=np.uint32)


@jax.jit
def _on_devices(parts: Any) -> Sums:
    return jax.tree.map(lambda array: _checksum(array, jnp), parts)


def _stored_checksum(folder: Path, name: str) -> int | None:
    """It is read a chunk at a time."""
    import tensorstore
    from orbax.checkpoint._src.serialization.tensorstore_utils import build_kvstore_tspec

    base = build_kvstore_tspec(str(folder))["base"]  # Orbax knows which driver a bucket needs.
    spec = {"driver": "zarr3", "kvstore": {"driver": "ocdbt", "base": base, "path": f"{name}/"}}
    try:
        array: Any = tensorstore.open(spec, read=True).result()
        if not array.ndim:
            return int(_checksum(array.read().result(), np))
        total, chunk = 0, array.chunk_layout.read_chunk.shape
        for corner in itertools.product(*map(range, [0] * array.ndim, array.shape, chunk)):
            spans = (slice(at, min(at + side, end)) for at, side, end in zip(corner, chunk, array.shape, strict=True))
            piece = array[tuple(spans)].read().result()
            rows = max(CHUNK_BYTES // piece[0].nbytes, 1)  # The sum's own arrays are thrice what it is given.
            for row in range(0, len(piece), rows):
                total += int(_checksum(piece[row : row + rows], np, (corner[0] + row, *corner[1:]), array.shape))
        return total % 2**32
    except ValueError as error:
        if str(error).startswith(_DAMAGE):
            return None
        raise OSError(f"{folder} could not be read: {str(error).partition(' [')[0]}") from error


def _shardings(parts: Any) -> list[Any]:
    return [array.sharding for array in jax.tree.leaves(parts) if isinstance(array, jax.Array)]


def _small_files(folder: Path, prefix: str = "") -> Iterator[str]:
    for path in children(folder):
        if path.name != DATA:
            yield from _small_files(path, f"{prefix}{path.name}/") if path.is_dir() else [prefix + path.name]


def _crc32(path: Path) -> int | None:
    if not path.exists():
        return None
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
    return checksum
