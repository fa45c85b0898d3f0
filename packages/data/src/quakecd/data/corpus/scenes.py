"""Scenes opened: their images aligned, and their labels on the same grid, read by the legend of their source."""

import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from quakecd.data.corpus.sources import Scene
from quakecd.data.corpus.tiling import LabelledWindow
from quakecd.data.errors import InputError
from quakecd.data.io.labels import Layer, Truth, mask_set
from quakecd.data.io.legend import Census, Legend, decide
from quakecd.data.io.marks import Marks
from quakecd.data.io.names import POLYGON_SUFFIXES, folded
from quakecd.data.io.options import ReadOptions
from quakecd.data.io.pairs import Cutout, OnFinding, Pair
from quakecd.data.io.rasters import gdal_settings
from quakecd.data.io.review_settings import read_settings
from quakecd.data.io.verdicts import SceneNames
from quakecd.data.io.windows import padded
from quakecd.data.work import Tell, Track, in_parallel, quietly

CHUNKS = 128
MANY_SCENES = 256
"""From here on, processes repay their start: opening small files holds Python's lock."""


class LabelledPair(NamedTuple):
    scene: Scene
    pair: Pair
    truth: Truth

    def windows(
        self, side: int, on_finding: OnFinding, track: Track = quietly
    ) -> Iterator[tuple[Cutout, LabelledWindow]]:
        """Those with any imagery, as a model sees them, with the labels at its resolution."""
        for cutout in self.pair.cutouts(side, on_finding, track):
            if cutout.seen:
                yield cutout, self.labelled(cutout)

    def labelled(self, cutout: Cutout) -> LabelledWindow:
        """A cutout that has imagery, with this scene's labels. It may be that of another scene with the same pair."""
        assert cutout.seen
        change, labelled = (padded(part, len(cutout.seen.valid)) for part in self.truth.at(*cutout.in_map))
        known = labelled & cutout.seen.valid
        return LabelledWindow(cutout.seen.images, change & known, known)


class Opened(NamedTuple):
    pairs: list[LabelledPair]
    faults: dict[str, str]
    """Why a scene could not be opened, by its id."""
    legends: dict[str, Legend]
    """By source; or by source and value, as in `dubai, value 2`, where rows pick their own class."""


class _Read(NamedTuple):
    scene: Scene
    pair: Pair
    labels: Marks
    unchanged: Marks | None
    labelled: Marks | None


class _Context(NamedTuple):
    """What reading one scene needs to know of the others."""

    options: ReadOptions
    values: dict[str, set[str]]
    """All that the scenes of a source pick from their labels."""
    peers: dict[str, set[str]]
    """The names of the scenes that a file of polygons labels."""


def open_scenes(scenes: Sequence[Scene], options: ReadOptions, workers: int, track: Track, tell: Tell) -> Opened:
    """Reads every label, and the headers of the imagery. A file that several rows name together is read once."""
    groups, context = defaultdict(list), _Context(options, defaultdict(set), defaultdict(set))
    for scene in scenes:
        groups[scene.imagery].append(scene)
        context.values[scene.source].update(_change_values(scene, options))
        if _is_polygons(scene.label):
            context.peers[scene.label].update(_names(scene))
    chunks = itertools.batched(groups.values(), max(1, len(groups) // CHUNKS))
    read = functools.partial(_read_some, context)
    results = in_parallel(read, chunks, workers, processes=len(groups) >= MANY_SCENES)
    opened, by_source = Opened([], {}, {}), defaultdict(list)
    for scene, result in track(itertools.chain.from_iterable(results), len(scenes), "checking"):
        if isinstance(result, str):
            opened.faults[scene.id] = result
        else:
            by_source[scene.source].append(result)
    for source, members in by_source.items():
        legends = _legends(source, members, options, tell)
        opened.legends.update({_title(source, value): legend for value, legend in legends.items()})
        _, pairs, _, unchanged, labelled = zip(*members, strict=True)
        distinct = {(id(it.labels), it.scene.value): Layer(it.labels, legends[it.scene.value]) for it in members}
        layers = (distinct[id(member.labels), member.scene.value] for member in members)
        truths = map(Truth, layers, _masks(unchanged), _masks(labelled))
        opened.pairs.extend(map(LabelledPair, (member.scene for member in members), pairs, truths))
    order = {scene.id: number for number, scene in enumerate(scenes)}
    opened.pairs.sort(key=lambda each: order[each.scene.id])
    return opened


def sharing_pixels(pairs: Iterable[LabelledPair]) -> list[list[LabelledPair]]:
    """Groups that one pass over the first one's `pair` serves."""
    groups = defaultdict(list)
    for each in pairs:
        groups[each.scene.imagery, each.pair.options].append(each)
    return list(groups.values())


def _read_some(context: _Context, groups: Sequence[Sequence[Scene]]) -> list[tuple[Scene, _Read | str]]:
    with gdal_settings():
        return [result for group in groups for result in _read_group(context, group)]


def _read_group(context: _Context, scenes: Sequence[Scene]) -> Iterator[tuple[Scene, _Read | str]]:
    """Each of the scenes that share some imagery, or its fault."""
    imagery, find_settings = scenes[0].before, functools.cache(read_settings)
    find_pair = functools.cache(functools.partial(Pair.find, imagery, scenes[0].after))

    @functools.cache
    def read_labels(file: str, options: ReadOptions, words: tuple[str, ...]) -> Marks:
        peers = frozenset(context.peers.get(file, ()))
        names = SceneNames(_names(scenes[0]), peers, lambda: find_pair(options).imagery_id)
        naming = dataclasses.replace(options, change_values=words)
        return Marks.read(file, find_pair(options).grid, imagery, naming, names=names)

    def read(scene: Scene) -> _Read:
        options, words = context.options, tuple(sorted(context.values[scene.source]))
        if _is_polygons(scene.label):  # They overlap, and those that are named win. A raster serves every value.
            words = _change_values(scene, options)
            if settings := find_settings(scene.label):  # They fit the imagery only as `predict` read it.
                options = settings.filling(options)
                scene = dataclasses.replace(scene, prompt=scene.prompt or settings.prompt, target=settings.find)
        pair, labels = find_pair(options), read_labels(scene.label, options, words)
        if labels.census.is_review:  # One that has no settings was registered, as by default.
            pair = dataclasses.replace(pair, options=options.registering())
        unchanged, labelled = (
            Marks.read(file, pair.grid, imagery) if file else None for file in (scene.unchanged, scene.labelled)
        )
        return _Read(scene, pair, labels, unchanged, labelled)

    for scene in scenes:
        try:
            yield scene, read(scene)
        except InputError as error:
            yield scene, str(error)


def _legends(source: str, members: Sequence[_Read], options: ReadOptions, tell: Tell) -> dict[str | None, Legend]:
    """For each value that the source's rows pick. One that any of its labels holds may be absent from the others."""

    def censuses(some: Iterable[_Read]) -> list[Census]:
        return list({id(member.labels): member.labels.census for member in some}.values())

    legends: dict[str | None, Legend] = {}
    every, name = censuses(members), members[0].scene.label if len(members) == 1 else source
    for value in dict.fromkeys(member.scene.value for member in members):
        if value:
            legends[value] = decide(every, dataclasses.replace(options, change_values=(value,)), f"{source}'s value")
        else:
            plain = [member for member in members if not member.scene.value]
            words = _change_values(plain[0].scene, options)
            legends[value] = decide(censuses(plain), dataclasses.replace(options, change_values=words))
    for value, legend in legends.items():
        legend.require_upright(_title(name, value))
        for note in legend.notes(_title(name, value)):
            tell(note)
    return legends


def _change_values(scene: Scene, options: ReadOptions) -> tuple[str, ...]:
    return (scene.value,) if scene.value else options.change_values or tuple(filter(None, [scene.usual_value]))


def _is_polygons(file: str) -> bool:
    return Path(file).suffix.lower() in POLYGON_SUFFIXES


def _names(scene: Scene) -> frozenset[str]:
    """What `predict` may have called the scene in a review."""
    return frozenset([folded(Path(scene.before).stem)])


def _title(source: str, value: str | None) -> str:
    return f"{source}, value {value}" if value else source


def _masks(marks: Sequence[Marks | None]) -> Sequence[Layer | None]:
    """The scenes of one source all have such a mask, or none has."""
    given = [each for each in marks if each]
    return mask_set(given) if given else [None] * len(marks)
