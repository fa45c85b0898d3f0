"""Scores of mask files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from quakecd.data.io.labels import Layer, Truth, indexes_of, label_set, mask_set
from quakecd.data.io.marks import Marks
from quakecd.data.io.names import match_by_name
from quakecd.data.io.options import AS_IS, ReadOptions
from quakecd.data.io.polygons import burn
from quakecd.data.io.rasters import open_raster
from quakecd.data.work import Tell, tell_nobody
from quakecd.eval.metrics import Counts, summarise
from quakecd.maps.rasters import failed_ground

PIXELS_AT_ONCE = 2**22


def score_files(
    predictions: Path, labels: Path, options: ReadOptions = AS_IS, tell: Tell = tell_nobody
) -> dict[str, Any]:
    """Files, or folders matched by name, compared on each prediction's grid.

    A failed window and hidden ground count as no change. Missing imagery and unlabelled ground are left out.
    """
    scenes = match_by_name(predictions, labels, *([options.unchanged] if options.unchanged else []))
    failures = [_failed_ground(files[0]) for files in scenes]
    predicted = mask_set([Marks.read(files[0]) for files in scenes])

    def on_their_grids(column: int, options: ReadOptions) -> list[Marks]:
        return [
            Marks.read(files[column], layer.marks.grid, files[0], options)
            for files, layer in zip(scenes, predicted, strict=True)
        ]

    layers = [label_set(on_their_grids(1, options), labels, options, tell).layers]
    if options.unchanged:
        layers.append(mask_set(on_their_grids(2, AS_IS)))
    strips = map(_count_strips, predicted, map(Truth, *layers), failures)
    return summarise(Counts(*np.sum(list(counts), axis=0).tolist()) for counts in strips)


def _failed_ground(path: Path) -> shapely.STRtree | None:
    with open_raster(path) as raster:
        return failed_ground(raster)


def _count_strips(mask: Layer, truth: Truth, failed: shapely.STRtree | None) -> Iterator[Counts]:
    grid = mask.marks.grid
    for strip in grid.blocks(max(1, PIXELS_AT_ONCE // grid.shape[1]), grid.shape[1]):
        predicted, (change, known) = mask.at(*indexes_of(strip)), truth.at(*indexes_of(strip))
        if failed is not None and not predicted.known.all():  # Another program's nodata might be a failure: it counts.
            known = known & (predicted.known | burn(failed, grid.part(strip)))
        yield Counts.of(predicted.change, change, known)
