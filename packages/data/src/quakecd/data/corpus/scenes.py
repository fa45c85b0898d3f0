"""Scenes opened: both dates aligned, and their labels on the same grid with one meaning for each source."""

import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from quakecd.data.corpus.sources import Scene
from quakecd.data.corpus.tiling import LabelledWindow
from quakecd.data.errors import InputError
from quakecd.data.io.labels import Layer, Truth, label_set, mask_set
from quakecd.data.io.legend import Legend
from quakecd.data.io.marks import Marks
from quakecd.data.io.options import ReadOptions
from quakecd.data.io.pairs import Cutout, OnFinding, Pair
from quakecd.data.io.rasters import gdal_settings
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
                change, labelled = (padded(part, side) for part in self.truth.at(*cutout.in_map))
                known = labelled & cutout.seen.valid
                yield cutout, LabelledWindow(cutout.seen.images, change & known, known)


class Opened(NamedTuple):
    pairs: list[LabelledPair]
    faults: dict[str, str]
    """Why a scene could not be opened, by its id."""
    legends: dict[str, Legend]
    """By source."""


class _Read(NamedTuple):
    scene: Scene
    pair: Pair
    labels: Marks
    unchanged: Marks | None
    labelled: Marks | None


def open_scenes(scenes: Sequence[Scene], options: ReadOptions, workers: int, track: Track, tell: Tell) -> Opened:
    """Reads every label, and the headers of the imagery."""
    chunks = itertools.batched(scenes, max(1, len(scenes) // CHUNKS))
    results = in_parallel(functools.partial(_read_some, options), chunks, workers, processes=len(scenes) >= MANY_SCENES)
    opened, by_source = Opened([], {}, {}), defaultdict(list)
    for scene, result in zip(
        scenes, track(itertools.chain.from_iterable(results), len(scenes), "checking"), strict=True
    ):
        if isinstance(result, str):
            opened.faults[scene.id] = result
        else:
            by_source[scene.source].append(result)
    for source, members in by_source.items():
        _, pairs, labels, unchanged, labelled = zip(*members, strict=True)
        name = members[0].scene.label if len(members) == 1 else source
        layers, opened.legends[source] = label_set(labels, name, options, tell)
        truths = map(Truth, layers, _masks(unchanged), _masks(labelled))
        opened.pairs.extend(map(LabelledPair, (member.scene for member in members), pairs, truths))
    order = {scene: number for number, scene in enumerate(scenes)}
    opened.pairs.sort(key=lambda each: order[each.scene])
    return opened


def _read_some(options: ReadOptions, scenes: Sequence[Scene]) -> list[_Read | str]:
    """Each scene, or its fault."""

    def read(scene: Scene) -> _Read | str:
        try:
            pair = Pair.find(scene.before, scene.after, options)
            labels = Marks.read(scene.label, pair.grid, scene.before, options)
            if labels.census.is_review:  # Its polygons were drawn on dates that `predict` had registered.
                pair = dataclasses.replace(pair, options=options.registering())
            unchanged, labelled = (
                Marks.read(file, pair.grid, scene.before) if file else None
                for file in (scene.unchanged, scene.labelled)
            )
            return _Read(scene, pair, labels, unchanged, labelled)
        except InputError as error:
            return str(error)

    with gdal_settings():
        return [read(scene) for scene in scenes]


def _masks(marks: Sequence[Marks | None]) -> Sequence[Layer | None]:
    """The scenes of one source all have such a mask, or none has."""
    given = [each for each in marks if each]
    return mask_set(given) if given else [None] * len(marks)
