"""What is scored: the windows of one split of a corpus or a data set."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Shaped

from quakecd.data.corpus.ground import record_of
from quakecd.data.corpus.sources import SPLITS, find_scenes
from quakecd.data.corpus.splits import split_in
from quakecd.data.corpus.storage import Corpus, Entry
from quakecd.data.corpus.tiling import LabelledWindow
from quakecd.data.errors import InputError, listing
from quakecd.data.io.options import AS_IS, ImageryProfile, ReadOptions, SinglePair, Source
from quakecd.data.io.windows import Label
from quakecd.data.traces import captions
from quakecd.data.work import WORKERS, Tell, Track, quietly, tell_nobody
from quakecd.maps.prediction import Corner, Images, Indexes

if TYPE_CHECKING:  # A corpus is scored without the libraries that these need.
    from quakecd.data.corpus.scenes import LabelledPair
    from quakecd.data.io.grids import Grid

ALL = "all"


class Footprint(NamedTuple):
    """The pixels of a scene that a window answers for. They are the window's own unless the imagery is resampled."""

    label: Label
    in_scene: Indexes
    """Where they lie."""
    in_window: Indexes
    """The window's pixel for each of them."""
    under_window: Indexes
    """The scene's pixel for each of the window's."""

    def of(self, plane: Shaped[np.ndarray, "side side"]) -> Shaped[np.ndarray, "rows columns"]:
        """A window's mask or confidence, as a map would show it."""
        return plane[self.in_window[0]][:, self.in_window[1]]


class Case(NamedTuple):
    """A window with its label. One with no labelled pixel is not scored, but a model may need its imagery."""

    source: str
    scene: str
    """With its source, as in `levir/test/test_1`."""
    top: int
    left: int
    window: LabelledWindow
    valid: Bool[np.ndarray, "side side"]
    """Where it has imagery."""
    footprint: Footprint
    """What scores are counted on."""
    shape: tuple[int, ...]
    """The least size that the scene can have."""
    slack: int = 0
    """By how much it may be larger: a corpus keeps only whole windows."""
    trace: str | None = None
    grid: "Grid | None" = None
    """The scene's, unless it comes from a corpus."""
    target: str | None = None
    """What a corpus says that its label marks."""
    prompt: str | None = None
    """What its row of a manifest asks."""
    captions: tuple[str, ...] = ()
    is_review: bool = False
    resolution: float | None = None
    """What a data set's scene was resampled to."""

    @property
    def id(self) -> str:
        return f"{self.scene}@{self.top},{self.left}"

    @property
    def corner(self) -> Corner:
        return self.top, self.left

    @property
    def seen(self) -> tuple[Images, Bool[np.ndarray, "side side"]]:
        return self.window.pair, self.valid

    @property
    def wanted(self) -> Bool[np.ndarray, "rows columns"]:
        return self.footprint.label.known


def scored(cases: Iterable[Case]) -> Iterator[Case]:
    return (case for case in cases if case.wanted.any())


class Cases(NamedTuple):
    each: Iterator[Case]
    labels: dict[str, Any] | None
    """What the labels of each source were taken to mean. A corpus of format 1 may not say."""
    resolutions: Callable[[ImageryProfile | None], list[float | None]] = lambda trained: []
    """What each scene would be resampled to, for a model of that profile."""
    has_8_bit: bool = False
    """Whether some scene is stretched for some models, and not for others."""


class Row(NamedTuple):
    """What is known of a scene before it is opened."""

    split: str
    imagery: str
    """Rows that ask different things of one image share this name, and are resampled together in a bootstrap."""
    prompt: str | None
    target: str | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Split:
    name: str
    data: str
    rows: Mapping[str, Row]
    """By the scene's id."""
    images: int
    side: int | None
    """A corpus is already cut. A data set can be cut to any size."""
    open: Callable[[int, ImageryProfile | None, Sequence[str]], Cases]
    """Takes the side of a window, how the model's own imagery was prepared, and the scenes to read."""
    has_own_bands: bool = True
    """False if the windows are read by that profile's bands, since no option overrules them."""

    @property
    def scenes(self) -> list[str]:
        return list(self.rows)


def find_split(
    data: Source,
    name: str | None,
    options: ReadOptions = AS_IS,
    track: Track = quietly,
    tell: Tell = tell_nobody,
    *,
    registers: bool = False,
) -> Split:
    """With no `name`, the test split, or all of a data set that is not divided. No image is opened yet."""
    if isinstance(data, SinglePair) or not Corpus.is_at(data):
        return _of_data_set(data, name, options.registering() if registers else options, track, tell)
    for note in options.notes_on_corpus(data):
        tell(note)
    return of_corpus(Corpus(data), name, track)


def find_validation(
    data: Source, options: ReadOptions = AS_IS, track: Track = quietly, tell: Tell = tell_nobody
) -> Split:
    """The validation split, or all of a data set that is not divided. It is never a test or a training split."""
    whole = find_split(data, ALL, options, track, tell, registers=True)
    if rows := {scene: row for scene, row in whole.rows.items() if row.split == "val"}:
        return dataclasses.replace(whole, name="val", rows=rows)
    is_named = whole.side is not None or split_in(Path(whole.data).stem)
    if is_named or any(row.split != "train" for row in whole.rows.values()):
        raise InputError(f"{data} has no val split. Give labelled scenes that are for neither training nor testing.")
    return whole


def of_corpus(
    corpus: Corpus, name: str | None, track: Track = quietly, *, targets: Mapping[str, str] | None = None
) -> Split:
    """`targets` are what some sources' labels mark, in place of what the corpus says."""
    marked = {source: each.target for source, each in corpus.sources.items()} | dict(targets or {})
    name = _choose(corpus.folder, name, {entry.split for entry in corpus.entries})
    entries: dict[str, list[Entry]] = collections.defaultdict(list)
    for entry in corpus.entries:
        if name in (ALL, entry.split):
            entries[f"{entry.source}/{entry.scene}"].append(entry)
    shapes: dict[tuple[str, str], tuple[int, int]] = collections.defaultdict(lambda: (0, 0))
    for entry in corpus.entries:
        height, width = shapes[entry.source, entry.scene]
        shapes[entry.source, entry.scene] = max(height, entry.top + 1), max(width, entry.left + 1)

    def cases(wanted: Sequence[str]) -> Iterator[Case]:
        traces, pixels = corpus.read_traces(), np.arange(corpus.side)
        own = [entry for scene in wanted for entry in sorted(entries[scene], key=lambda it: (it.top, it.left))]
        for entry in track(own, len(own), "scoring"):
            window, in_scene = corpus.window(entry), (entry.top + pixels, entry.left + pixels)
            footprint = Footprint(Label(window.change, window.known), in_scene, (pixels, pixels), in_scene)
            place = entry.source, f"{entry.source}/{entry.scene}", entry.top, entry.left
            shape, trace = shapes[entry.source, entry.scene], traces[entry.id]
            yield Case(
                *place,
                window,
                window.has_imagery,
                footprint,
                shape,
                slack=corpus.side - 1,
                trace=trace.trace,
                captions=trace.texts if trace.origin == captions.ORIGIN else (),
                target=marked[entry.source],
                prompt=entry.prompt,
                is_review=corpus.sources[entry.source].reviewed,
            )

    def open_cases(side: int, trained: ImageryProfile | None, wanted: Sequence[str]) -> Cases:
        if side != corpus.side:
            raise InputError(
                f"{corpus.folder} has windows of {corpus.side} px, and the model reads {side}. Give its sources."
            )
        return Cases(cases(wanted), corpus.manifest.get("labels"))

    return Split(
        name=name,
        data=str(corpus.folder),
        rows=_rows_of(entries, marked),
        images=corpus.images,
        side=corpus.side,
        open=open_cases,
    )


def _rows_of(scenes: Mapping[str, Sequence[Entry]], targets: Mapping[str, str | None]) -> dict[str, Row]:
    """Scenes share imagery if a window of each has its pixels in one record."""
    rows, owners = dict[str, Row](), dict[int, str]()
    for scene, entries in scenes.items():
        records = [*map(record_of, entries)]
        imagery = next((owners[record] for record in records if record in owners), scene)
        owners.update(dict.fromkeys(records, imagery))
        rows[scene] = Row(entries[0].split, imagery, entries[0].prompt, targets[entries[0].source])
    return rows


def _of_data_set(data: Source, name: str | None, options: ReadOptions, track: Track, tell: Tell) -> Split:
    from quakecd.data.corpus.scenes import open_scenes
    from quakecd.data.io.notes import notes_on_findings, notes_on_imagery
    from quakecd.data.io.pairs import Finding
    from quakecd.data.io.resampling import choose_resolution

    def require_none(faults: Sequence[str]) -> None:
        if faults:
            raise InputError(f"A score of part of {data} would mislead. Mend these files:{listing(faults)}")

    found = find_scenes([data], options.unchanged)
    require_none(found.faults)
    for note in found.notes:
        tell(note)
    name = _choose(data, name, {scene.split for scene in found.scenes})
    chosen = [scene for scene in found.scenes if name in (ALL, scene.split)]
    scenes = {scene.id: Row(scene.split, scene.imagery, scene.prompt) for scene in chosen}
    if len({scene.images for scene in chosen}) > 1:
        raise InputError(f"{data} mixes single images with pairs, and a model reads one of the two. Divide it.")

    def cases(pairs: Sequence["LabelledPair"], side: int) -> Iterator[Case]:
        findings = list[Finding]()
        for each in track(pairs, len(pairs), "scoring"):
            yield from _cases_of(each, side, findings.append, track)
        for note in notes_on_findings(findings):
            tell(note)

    def open_cases(side: int, trained: ImageryProfile | None, wanted: Sequence[str]) -> Cases:
        # The labels of the other splits are read too, since all of them decide what the values mean.
        opened = open_scenes(found.scenes, options.for_model(trained), WORKERS, track, tell)
        require_none([fault for scene, fault in opened.faults.items() if scene in scenes])
        pairs = [each for each in opened.pairs if each.scene.id in scenes]
        for note in notes_on_imagery([each.pair for each in pairs]):
            tell(note)
        own, legends = set(wanted), {source: legend.stored() for source, legend in opened.legends.items()}

        def resolutions(other: ImageryProfile | None) -> list[float | None]:
            return [choose_resolution(it.pair.dates, it.pair.overlap, options.for_model(other)) for it in pairs]

        has_8_bit = any(each.pair.is_8_bit for each in pairs)
        return Cases(cases([each for each in pairs if each.scene.id in own], side), legends, resolutions, has_8_bit)

    return Split(
        name=name,
        data=str(data),
        rows=scenes,
        images=chosen[0].images,
        side=None,
        open=open_cases,
        has_own_bands=bool(options.bands),
    )


def _cases_of(scene: "LabelledPair", side: int, on_finding: Callable[..., object], track: Track) -> Iterator[Case]:
    grid = scene.pair.grid
    for cutout, window in scene.windows(side, on_finding, track):
        rows, columns = (np.arange(*span) for span in cutout.place.toranges())
        change, known = scene.truth.at(rows, columns)
        label = Label(change & known & cutout.wanted, known & cutout.wanted)
        footprint = Footprint(label, (rows, columns), cutout.in_window, cutout.in_map)
        place = scene.scene.source, scene.scene.id, *cutout.corner
        assert cutout.seen is not None
        yield Case(
            *place,
            window,
            cutout.seen.valid,
            footprint,
            grid.shape,
            grid=grid,
            prompt=scene.scene.prompt,
            is_review=scene.truth.is_review,
            resolution=scene.pair.resolution,
        )


def _choose(data: object, name: str | None, present: set[str]) -> str:
    if not present:
        raise InputError(f"{data} lists no scenes. Check the file.")
    if name == ALL or (name is None and present != {"test"} and len(present) == 1):
        return ALL
    if (split := SPLITS.get((name or "test").casefold())) not in present:
        raise InputError(f"{data} has no {name or 'test'} split. Give --split {' or '.join([*sorted(present), ALL])}.")
    return split
