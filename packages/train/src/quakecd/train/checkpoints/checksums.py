"""The checksums of a checkpoint's files. Orbax checks its own index, but not the arrays."""

import json
import zlib
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor

from etils.epath import Path

from quakecd.train.distributed.folders import children, write_json

FILE, FORMAT = "checksums.json", 1
CHUNK_BYTES, THREADS = 2**24, 8


def write_checksums(checkpoint: Path) -> None:
    write_json(checkpoint / FILE, {"format": FORMAT, "crc32": _checksums(checkpoint, list(_names(checkpoint)))})


def find_damage(checkpoint: Path, parts: Collection[str] | None = None) -> str | None:
    """What is wrong with the checkpoint's own files, or with those in the folders `parts`; by default, in any.

    A checkpoint that has no checksums passes.
    """
    if not (checkpoint / FILE).exists():
        return None
    try:
        stored = dict(json.loads((checkpoint / FILE).read_bytes())["crc32"])
    except (KeyError, TypeError, ValueError):
        return f"{FILE} cannot be read"
    names = [name for name in stored if parts is None or "/" not in name or name.partition("/")[0] in parts]
    for name, found in _checksums(checkpoint, names).items():
        if found != stored[name]:
            return f"{name} is missing" if found is None else f"{name} does not match its checksum"
    return None


def _names(folder: Path, prefix: str = "") -> Iterator[str]:
    for path in children(folder):
        yield from _names(path, f"{prefix}{path.name}/") if path.is_dir() else [prefix + path.name]


def _checksums(checkpoint: Path, names: list[str]) -> dict[str, int | None]:
    def crc32(name: str) -> int | None:
        if not (checkpoint / name).exists():
            return None
        checksum = 0
        with (checkpoint / name).open("rb") as file:
            while chunk := file.read(CHUNK_BYTES):
                checksum = zlib.crc32(chunk, checksum)
        return checksum

    with ThreadPoolExecutor(THREADS) as threads:
        return dict(zip(names, threads.map(crc32, names), strict=True))
