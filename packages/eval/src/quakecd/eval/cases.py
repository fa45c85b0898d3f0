"""What is scored: the windows of one split of a corpus or a data set."""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from quakecd.data.corpus.sources import SPLITS, FileScene, find_scenes
from quakecd.data.corpus.storage import Corpus
from quakecd.data.corpus.tiling import LabelledWindow, Placed, cut, cut_tiles
from quakecd.data.errors import InputError, listing
from quakecd.data.io.labels import Label
from quakecd.data.io.rasters import Image, read_pair, require_same_size
from quakecd.data.work import Track

ALL = "all"


class Case(NamedTuple):
    source: str
    scene: str
    """With its source, as in `levir/test/test_1`."""
    top: int
    left: int
    tile: LabelledWindow
    shape: tuple[int, ...]
    """The least size that the scene can have."""
    slack: int = 0
    """By how much it may be larger: a corpus keeps only whole windows."""
    trace: str | None = None

    @property
    def id(self) -> str:
        return f"{self.scene}@{self.top},{self.left}"

    @property
    def window(self) -> tuple[slice, slice]:
        side = len(self.tile.known)
        return slice(self.top, self.top + side), slice(self.left, self.left + side)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Split:
    name: str
    scenes: Sequence[str]
    side: int | None
    """A corpus is already cut. A data set can be cut to any size."""
    cases: Callable[[int, Track], Iterator[Case]]


def find_split(data: Path, name: str | None, change_values: Sequence[int] = ()) -> Split:
    """With no `name`, the test split, or all of a data set that is not divided. No image is opened yet."""
    return _of_corpus(Corpus(data), name) if Corpus.is_at(data) else _of_data_set(data, name, change_values)


def seen_windows(before: Image, after: Image, side: int) -> Iterator[Placed]:
    """Windows as a model sees them: black only where imagery is missing."""
    return cut_tiles(before, after, Label(before.valid, after.valid), side)


def _of_corpus(corpus: Corpus, name: str | None) -> Split:
    name = _choose(corpus.folder, name, {entry.split for entry in corpus.entries})
    entries = [entry for entry in corpus.entries if name in (ALL, entry.split)]
    shapes: dict[tuple[str, str], tuple[int, int]] = collections.defaultdict(lambda: (0, 0))
    for entry in corpus.entries:
        height, width = shapes[entry.source, entry.scene]
        shapes[entry.source, entry.scene] = max(height, entry.top + 1), max(width, entry.left + 1)

    def cases(side: int, track: Track) -> Iterator[Case]:
        if side != corpus.side:
            raise InputError(
                f"{corpus.folder} has tiles of {corpus.side} px, and the model reads {side}. Give the data set itself."
            )
        traces = corpus.read_traces()
        for entry in track(entries, len(entries), "scoring"):
            place = entry.source, f"{entry.source}/{entry.scene}", entry.top, entry.left
            yield Case(
                *place, corpus.window(entry), shapes[entry.source, entry.scene], side - 1, traces[entry.id].trace
            )

    scenes = list(dict.fromkeys(f"{entry.source}/{entry.scene}" for entry in entries))
    return Split(name=name, scenes=scenes, side=corpus.side, cases=cases)


def _of_data_set(data: Path, name: str | None, change_values: Sequence[int]) -> Split:
    found = find_scenes([data], change_values)
    if found.faults:
        raise InputError(f"A score of part of {data} would mislead. Mend these files:{listing(found.faults)}")
    name = _choose(data, name, {scene.split for scene in found.scenes})
    scenes = {
        f"{scene.source}/{scene.name}": scene
        for scene in found.scenes
        if isinstance(scene, FileScene) and name in (ALL, scene.split)
    }

    def cases(side: int, track: Track) -> Iterator[Case]:
        for scene_id, scene in track(scenes.items(), len(scenes), "scoring"):
            paths = [Path(file) for file in scene.files]
            (before, after), label = read_pair(*paths[:2]), scene.labels.read(paths[2])
            require_same_size(paths[1:], (after.valid.shape, label.known.shape))
            # Unlike training, this does not black out unlabelled ground, which would tell the model of the label.
            for top, left, seen in seen_windows(before, after, side):
                case = Case(scene.source, scene_id, top, left, seen, label.known.shape)
                if (known := seen.known & cut(label.known, case.window)).any():
                    yield case._replace(tile=LabelledWindow(seen.pair, cut(label.change, case.window) & known, known))

    return Split(name=name, scenes=list(scenes), side=None, cases=cases)


def _choose(data: Path, name: str | None, present: set[str]) -> str:
    if not present:
        raise InputError(f"{data} lists no scenes. Check the file.")
    if name == ALL or (name is None and present != {"test"} and len(present) == 1):
        return ALL
    if (split := SPLITS.get((name or "test").casefold())) not in present:
        raise InputError(f"{data} has no {name or 'test'} split. Give --split {' or '.join([*sorted(present), ALL])}.")
    return split
