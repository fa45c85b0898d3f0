"""Scores of mask files."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from quakecd.data.io.grids import Grid
from quakecd.data.io.labels import LabelSet
from quakecd.data.io.layers import burn, open_layer
from quakecd.data.io.rasters import match_by_name, open_raster
from quakecd.eval.metrics import Counts, summarise
from quakecd.maps.rasters import failed_ground

PIXELS_AT_ONCE = 2**25


def score_files(
    predictions: Path, labels: Path, change_values: Sequence[int] = (), unchanged: Path | None = None
) -> dict[str, Any]:
    """Files, or folders matched by name. A failed window counts as no change; missing imagery or labels are left out.

    With `unchanged`, only the pixels that are set in it or in `labels` are labelled.
    """
    scenes = match_by_name(predictions, labels, *([unchanged] if unchanged else []))
    sets = [LabelSet(paths, change_values if role else ()) for role, paths in enumerate(zip(*scenes, strict=True))]
    return summarise(Counts(*np.sum(list(_count_strips(paths, sets)), axis=0).tolist()) for paths in scenes)


def _count_strips(paths: Sequence[Path], sets: Sequence[LabelSet]) -> Iterator[Counts]:
    """On the prediction's grid."""
    with open_raster(paths[0], whole=False) as raster:
        grid, failed = Grid.of(raster), failed_ground(raster)
    strips = list(grid.blocks(max(1, PIXELS_AT_ONCE // grid.shape[1]), grid.shape[1]))
    layers = [open_layer(*layer, grid, paths[0], at_once=len(strips) == 1) for layer in zip(paths, sets, strict=True)]
    for strip in strips:
        predicted, true, *unchanged = (layer(strip) for layer in layers)
        known = true.known & (true.change | unchanged[0].change) if unchanged else true.known
        if failed is not None and not predicted.known.all():  # Another program's nodata might be a failure: it counts.
            known = known & (predicted.known | burn(failed, grid.part(strip)))
        yield Counts.of(predicted.change, true.change, known)
