"""A corpus on disk: ArrayRecord shards of pixels, an index, traces, and a manifest that is written last."""

import dataclasses
import functools
import json
from collections.abc import Iterable
from typing import Any, Literal

import pydantic
from array_record.python.array_record_module import ArrayRecordReader, ArrayRecordWriter
from etils import epath

from quakecd.data.corpus.tiling import LabelledWindow
from quakecd.data.errors import InputError
from quakecd.data.io.files import replacing

FORMAT = 1
MANIFEST, INDEX, TRACES, UNFINISHED = "corpus.json", "tiles.jsonl", "traces.jsonl", "unfinished"
OPEN_SHARDS = 200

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


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Trace:
    """One line of the traces. An origin is `template`, `imported` or `teacher:MODEL`."""

    id: str
    trace: str
    origin: str
    flag: str | None = None
    """How the trace seems to contradict the mask."""
    negative: str | None = None
    """A fluent trace that is false; RL tiles have one."""
    negative_origin: str | None = None


class Shards:
    """Random access to tiles."""

    def __init__(self, folder: epath.PathLike, side: int) -> None:
        self.folder, self.side = epath.Path(folder), side
        self._reader = functools.lru_cache(OPEN_SHARDS)(self._open)

    def path(self, shard: int) -> epath.Path:
        return self.folder / f"tiles-{shard:05}.arrayrecord"

    def write(self, shard: int, tiles: Iterable[LabelledWindow]) -> None:
        with replacing(self.path(shard)) as partial:
            writer = ArrayRecordWriter(str(partial), "group_size:1,uncompressed,max_parallelism:1")
            try:
                for tile in tiles:
                    writer.write(tile.to_bytes())
            finally:
                writer.close()

    def read(self, entry: Entry) -> LabelledWindow:
        try:
            return LabelledWindow.from_bytes(self._reader(entry.shard).read([entry.record])[0], self.side)
        except (RuntimeError, IndexError) as error:
            raise InputError(f"{self.path(entry.shard)} is damaged ({error}). Build the corpus again.") from error

    def _open(self, shard: int) -> ArrayRecordReader:
        return ArrayRecordReader(str(self.path(shard)), "readahead_buffer_size:0,max_parallelism:0")


class Corpus:
    """A finished corpus, on a disk or in a bucket."""

    def __init__(self, location: epath.PathLike) -> None:
        folder = epath.Path(location)
        if not (folder / MANIFEST).exists():
            cause = "was not finished" if (folder / UNFINISHED).exists() else "is not a corpus"
            raise InputError(f"{folder} {cause}. Run `quakecd corpus SOURCE... -o {folder}` to its end.")
        self.folder = folder
        self.manifest: dict[str, Any] = _parse(dict, folder / MANIFEST, (folder / MANIFEST).read_bytes())
        if self.manifest.get("format") != FORMAT:
            raise InputError(
                f"{folder} has format {self.manifest.get('format')}; this release reads {FORMAT}. Upgrade."
            )
        self.side: int = self.manifest["side"]
        self.entries = self._read_lines(Entry, INDEX)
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
        return {trace.id: trace for trace in self._read_lines(Trace, TRACES)}

    def _read_lines[T](self, kind: type[T], name: str) -> list[T]:
        with (self.folder / name).open("rb") as lines:
            records = [_parse(kind, self.folder / name, line) for line in lines]
        if len(records) != self.manifest["tiles"]:
            raise InputError(f"{self.folder / name} is cut off or was edited. Restore it, or build the corpus again.")
        return records


def write_lines(path: epath.PathLike, records: Iterable[Entry | Trace]) -> None:
    with replacing(path) as partial, partial.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(dataclasses.asdict(record)) + "\n" for record in records)


_adapter = functools.cache(pydantic.TypeAdapter)


def _parse[T](kind: type[T], path: epath.Path, content: bytes | str) -> T:
    try:
        return _adapter(kind).validate_json(content)  # type: ignore[arg-type]
    except pydantic.ValidationError as error:
        raise InputError(f"{path} is damaged ({error.errors()[0]['msg']}). Build the corpus again.") from error
