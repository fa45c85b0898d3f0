"""A corpus on disk: ArrayRecord shards of pixels, an index, traces and a manifest. This imports no raster library."""

import contextlib
import dataclasses
import functools
import itertools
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

FORMAT = 3
"""2 added change types and reviews. 3 added prompts, single images, shared pixels, and imagery on unknown ground."""
MANIFEST, INDEX, TRACES = "corpus.json", "tiles.jsonl", "traces.jsonl"
UNFINISHED = "unfinished"
"""Marks a corpus of format 1 whose build was stopped."""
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
    """The CRC-32 of the window's images and masks. An old index may have none."""
    prompt: str | None = None
    """What a manifest's row asks. `changed` and the window's mask are its answer."""
    image_record: int | None = None
    """If `record` holds only masks: the record in the same shard that begins with the images."""


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Trace:
    """One line of the traces. An origin is `template`, `imported`, `captions` or `teacher:MODEL`."""

    id: str
    trace: str
    origin: str
    flag: str | None = None
    """How the trace seems to contradict the mask."""
    negative: str | None = None
    """A fluent trace that is false; the windows of the RL subset have one."""
    negative_origin: str | None = None
    others: tuple[str, ...] = ()
    """More traces that are as true as the first."""

    @property
    def texts(self) -> tuple[str, ...]:
        return self.trace, *self.others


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
    images: Literal[1, 2] = 2
    unknown_ground: bool | None = None
    imagery: ImageryProfile | None = None
    index_checksum: int | None = None
    sources: dict[str, SourceMetadata] = dataclasses.field(default_factory=dict)


class Shards:
    """Random access to windows."""

    def __init__(self, folder: epath.PathLike, side: int, images: int) -> None:
        self.folder, self.side, self.images = epath.Path(folder), side, images
        self._reader = functools.lru_cache(OPEN_SHARDS)(self._open)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker opens readers of its own."""
        return type(self), (self.folder, self.side, self.images)

    def path(self, shard: int) -> epath.Path:
        return self.folder / f"tiles-{shard:05}.arrayrecord"

    @contextlib.contextmanager
    def writing(self, shard: int) -> Iterator[Callable[[bytes], int]]:
        """Yields a function that appends a record, and gives its number."""
        numbers = itertools.count()

        def append(record: bytes) -> int:
            writer.write(record)
            return next(numbers)

        try:
            options = "group_size:1,uncompressed,max_parallelism:1"
            with contextlib.closing(ArrayRecordWriter(str(self.path(shard)), options)) as writer:
                yield append
        except RuntimeError as error:  # ArrayRecord gives the system's error only as text.
            raise WriteError(str(error).partition(";")[0]) from error

    def read(self, entry: Entry) -> LabelledWindow:
        try:
            (content,) = self._reader(entry.shard).read([entry.record])
            if entry.image_record is not None:
                (first,) = self._reader(entry.shard).read([entry.image_record])
                content = first[: 3 * self.images * self.side**2] + content
        except (RuntimeError, IndexError) as error:
            raise damaged(self.path(entry.shard), str(error).partition(";")[0]) from error
        if entry.checksum not in (None, zlib.crc32(content)):
            raise damaged(self.path(entry.shard), f"{entry.id} does not match its checksum")
        return LabelledWindow.from_bytes(content, self.side, self.images)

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
        if self.manifest.get("format") not in range(1, FORMAT + 1):
            raise InputError(
                f"{folder} has format {self.manifest.get('format')}; this release reads 1 to {FORMAT}. Upgrade."
            )
        checked = _parse(_Manifest, folder / MANIFEST, content)
        self.side, self.profile, self._unknown_ground = checked.side, checked.imagery, checked.unknown_ground
        self.images: int = checked.images
        self.entries = _read_lines(Entry, folder / INDEX, checked.tiles, checked.index_checksum)
        self.sources = {entry.source: SourceMetadata() for entry in self.entries} | checked.sources
        self.window = Shards(folder, self.side, self.images).read

    @functools.cached_property
    def has_unknown_ground(self) -> bool:
        """Whether some training window has imagery that is unlabelled. Before format 3, only a review's could."""
        if self._unknown_ground is not None:
            return self._unknown_ground
        reviewed = (entry for entry in self.training("all") if self.sources[entry.source].reviewed)
        return any(self.window(entry).has_unknown_ground for entry in reviewed)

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
            raise damaged(self.folder / TRACES, f"it has no trace for {lacking}")
        return traces


def write_lines(path: epath.PathLike, records: Iterable[Entry | Trace]) -> None:
    with replacing(path) as draft, draft.open("w", encoding="utf-8") as file:
        for record in map(dataclasses.asdict, records):
            # A run knows its traces by their bytes, so a window with one trace has no key for more.
            file.write(json.dumps({key: value for key, value in record.items() if value != ()}) + "\n")


def index_checksum(folder: Path) -> int:
    return zlib.crc32((folder / INDEX).read_bytes())


def stored_manifest(folder: Path) -> dict[str, Any]:
    """Empty if it is missing or damaged."""
    with contextlib.suppress(InputError, FileNotFoundError):
        return _parse(dict, folder / MANIFEST, (folder / MANIFEST).read_bytes())
    return {}


def has_whole_traces(folder: Path, ids: set[str]) -> bool:
    with contextlib.suppress(InputError):
        return {trace.id for trace in _read_lines(Trace, folder / TRACES, len(ids))} == ids
    return False


def remove_strays(folder: Path, shards: int) -> None:
    """Removes what an earlier build left in the folder of a corpus that now has so many shards."""
    for path in [folder / UNFINISHED, *sorted(folder.glob("tiles-*.arrayrecord"))[shards:]]:
        path.unlink(missing_ok=True)


def _read_lines[T](schema: type[T], path: epath.PathLike, count: int, checksum: int | None = None) -> list[T]:
    try:
        content = epath.Path(path).read_bytes()
    except FileNotFoundError as error:
        raise damaged(path, "it is missing") from error
    records = [_parse(schema, path, line) for line in content.splitlines()]
    if len(records) != count or checksum not in (None, zlib.crc32(content)):
        raise InputError(f"{path} is cut off or was edited. {_REBUILD}")
    return records


_adapter = functools.cache(pydantic.TypeAdapter)


def _parse[T](schema: type[T], path: epath.PathLike, content: bytes) -> T:
    try:
        return _adapter(schema).validate_json(content)  # type: ignore[arg-type]
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise damaged(path, " ".join(map(str, (*first["loc"], first["msg"])))) from error


def damaged(path: epath.PathLike, cause: str) -> InputError:
    return InputError(f"{path} is damaged ({cause}). {_REBUILD}")
