"""A corpus on disk: ArrayRecord shards of pixels, an index, traces and a manifest. This imports no raster library."""

import contextlib
import dataclasses
import functools
import json
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

import pydantic
from array_record.python.array_record_module import ArrayRecordReader, ArrayRecordWriter
from etils import epath

from quakecd.data.corpus.metadata import SourceMetadata
from quakecd.data.corpus.tiling import LabelledWindow
from quakecd.data.errors import InputError, WriteError
from quakecd.data.io.files import replacing
from quakecd.data.io.options import ImageryProfile

FORMAT, FORMAT_WITH_KINDS = 1, 2
"""In the second, a record may also say where its change is built or removed, and unknown ground may not be black."""
MANIFEST, INDEX, TRACES = "corpus.json", "tiles.jsonl", "traces.jsonl"
UNFINISHED = "unfinished"
"""The first release built in place, and left this file until it was done."""
OPEN_SHARDS = 200
_REBUILD = "Run the `quakecd corpus` command that built it again, which replaces what is damaged."

type Subset = Literal["sft", "rl", "all"]


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Entry:
    """One line of the index."""

    id: str
    source: str
    scene: str
    top: int
    left: int
    split: str
    rl: bool
    changed: int
    """In pixels."""
    shard: int
    record: int
    checksum: int | None = None
    """The CRC-32 of the record. The first release stored none."""


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Trace:
    """One line of the traces. An origin is `template`, `imported` or `teacher:MODEL`."""

    id: str
    trace: str
    origin: str
    flag: str | None = None
    """How the trace seems to contradict the mask."""
    negative: str | None = None
    """A fluent trace that is false; the windows of the RL subset have one."""
    negative_origin: str | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Manifest:
    """The keys that readers rely on."""

    fingerprint: str
    side: int
    seed: int
    tiles: int
    skipped: list[str]
    dropped: list[dict[str, str]]
    leaks: list[dict[str, Any]]
    imagery: ImageryProfile | None = None
    index_checksum: int | None = None
    sources: dict[str, SourceMetadata] = dataclasses.field(default_factory=dict)


class Shards:
    """Random access to windows."""

    def __init__(self, folder: epath.PathLike, side: int) -> None:
        self.folder, self.side = epath.Path(folder), side
        self._reader = functools.lru_cache(OPEN_SHARDS)(self._open)

    def path(self, shard: int) -> epath.Path:
        return self.folder / f"tiles-{shard:05}.arrayrecord"

    @contextlib.contextmanager
    def writing(self, shard: int) -> Iterator[Callable[[LabelledWindow], None]]:
        """Yields a function that appends a window."""
        try:
            options = "group_size:1,uncompressed,max_parallelism:1"
            with contextlib.closing(ArrayRecordWriter(str(self.path(shard)), options)) as writer:
                yield lambda window: writer.write(window.to_bytes())
        except RuntimeError as error:  # ArrayRecord gives the system's error only as text.
            raise WriteError(str(error).partition(";")[0]) from error

    def read(self, entry: Entry) -> LabelledWindow:
        try:
            (content,) = self._reader(entry.shard).read([entry.record])
        except (RuntimeError, IndexError) as error:
            raise _damaged(self.path(entry.shard), str(error).partition(";")[0]) from error
        if entry.checksum not in (None, zlib.crc32(content)):
            raise _damaged(self.path(entry.shard), f"{entry.id} does not match its checksum")
        return LabelledWindow.from_bytes(content, self.side)

    def _open(self, shard: int) -> ArrayRecordReader:
        return ArrayRecordReader(str(self.path(shard)), "readahead_buffer_size:0,max_parallelism:0")


class Corpus:
    """A finished corpus, on a disk or in a bucket."""

    def __init__(self, location: epath.PathLike) -> None:
        folder = epath.Path(location)
        if not (folder / MANIFEST).exists():
            cause = "was not finished" if (folder / UNFINISHED).exists() else "is not a corpus"
            raise InputError(f"{folder} {cause}. Run `quakecd corpus SOURCE... -o {folder}` to its end.")
        self.folder, content = folder, (folder / MANIFEST).read_bytes()
        self.manifest: dict[str, Any] = _parse(dict, folder / MANIFEST, content)
        if self.manifest.get("format") not in (FORMAT, FORMAT_WITH_KINDS):
            raise InputError(f"{folder} has format {self.manifest.get('format')}; this release reads 1 and 2. Upgrade.")
        checked = _parse(_Manifest, folder / MANIFEST, content)
        self.side, self.profile = checked.side, checked.imagery
        self.entries = _read_lines(Entry, folder / INDEX, checked.tiles, checked.index_checksum)
        self.sources = {entry.source: SourceMetadata() for entry in self.entries} | checked.sources
        self.window = Shards(folder, self.side).read

    @staticmethod
    def is_at(folder: epath.PathLike) -> bool:
        """Finished or not."""
        return any((epath.Path(folder) / name).exists() for name in (MANIFEST, UNFINISHED))

    def training(self, subset: Subset) -> list[Entry]:
        """The RL subset is held out of SFT."""
        wanted = {"sft": (False,), "rl": (True,), "all": (False, True)}[subset]
        return [entry for entry in self.entries if entry.split == "train" and entry.rl in wanted]

    def read_traces(self) -> dict[str, Trace]:
        traces = {trace.id: trace for trace in _read_lines(Trace, self.folder / TRACES, len(self.entries))}
        if lacking := next((entry.id for entry in self.entries if entry.id not in traces), None):
            raise _damaged(self.folder / TRACES, f"it has no trace for {lacking}")
        return traces


def write_lines(path: epath.PathLike, records: Iterable[Entry | Trace]) -> None:
    with replacing(path) as draft, draft.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(dataclasses.asdict(record)) + "\n" for record in records)


def index_checksum(folder: Path) -> int:
    return zlib.crc32((folder / INDEX).read_bytes())


def stored_fingerprint(folder: Path) -> str | None:
    """None if the manifest is damaged."""
    with contextlib.suppress(InputError):
        return str(_parse(dict, folder / MANIFEST, (folder / MANIFEST).read_bytes()).get("fingerprint"))
    return None


def has_whole_traces(folder: Path, ids: set[str]) -> bool:
    with contextlib.suppress(InputError):
        return {trace.id for trace in _read_lines(Trace, folder / TRACES, len(ids))} == ids
    return False


def remove_strays(folder: Path, shards: int) -> None:
    """Removes what an earlier build left in the folder of a corpus that now has so many shards."""
    for path in [folder / UNFINISHED, *sorted(folder.glob("tiles-*.arrayrecord"))[shards:]]:
        path.unlink(missing_ok=True)


def _read_lines[T](kind: type[T], path: epath.PathLike, count: int, checksum: int | None = None) -> list[T]:
    try:
        content = epath.Path(path).read_bytes()
    except FileNotFoundError as error:
        raise _damaged(path, "it is missing") from error
    records = [_parse(kind, path, line) for line in content.splitlines()]
    if len(records) != count or checksum not in (None, zlib.crc32(content)):
        raise InputError(f"{path} is cut off or was edited. {_REBUILD}")
    return records


_adapter = functools.cache(pydantic.TypeAdapter)


def _parse[T](kind: type[T], path: epath.PathLike, content: bytes) -> T:
    try:
        return _adapter(kind).validate_json(content)  # type: ignore[arg-type]
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise _damaged(path, " ".join(map(str, (*first["loc"], first["msg"])))) from error


def _damaged(path: epath.PathLike, cause: str) -> InputError:
    return InputError(f"{path} is damaged ({cause}). {_REBUILD}")
