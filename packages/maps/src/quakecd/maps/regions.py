"""Connected change, followed across the borders of windows."""

from __future__ import annotations

import dataclasses
from collections import Counter
from typing import NamedTuple

import numpy as np
import shapely
from jaxtyping import Float, Int
from rasterio.windows import Window
from scipy import ndimage, sparse

from quakecd.maps.prediction import Prediction
from quakecd.maps.rasters import outlines

NONE = -1


class Means(NamedTuple):
    """Over the pixels of a region."""

    built: float
    confidence: float
    row: float
    column: float


@dataclasses.dataclass
class Region:
    """Changed pixels that share edges. Those that only meet at a corner are apart, which keeps polygons valid."""

    pieces: list[shapely.Polygon]
    """One or more from each window, in the map's pixels; or none, if no outline is wanted."""
    sums: Float[np.ndarray, "means"]
    windows: Counter[tuple[int, int, str, bool | None]]
    """Its pixels in each window, by that window's top, left, trace, and whether that agrees."""

    @property
    def means(self) -> Means:
        return Means(*(self.sums / self.pixels).tolist())

    @property
    def change_type(self) -> str:
        built = self.means.built
        return "other" if not built else "built" if built > 0 else "removed"

    @property
    def pixels(self) -> int:
        return self.windows.total()

    @property
    def trace(self) -> tuple[str, bool | None]:
        """That of the window that holds most of it, and whether it agrees with the map there."""
        return self.windows.most_common(1)[0][0][2:]

    def outline(self) -> shapely.Polygon:
        return self.pieces[0] if len(self.pieces) == 1 else shapely.union_all(self.pieces).simplify(0)

    def absorb(self, other: Region) -> None:
        self.pieces += other.pieces
        self.sums = self.sums + other.sums
        self.windows.update(other.windows)


class RegionFinder:
    """Takes a map's windows in raster order. It holds only the regions that reach the current row of them."""

    def __init__(self, shape: tuple[int, int], *, outlined: bool = True) -> None:
        self._shape, self._outlined = shape, outlined
        self._regions: list[Region] = []
        self._touching: list[Int[np.ndarray, "2 pixels"]] = []
        self._above = np.full(shape[1], NONE)  # The region of the last pixel seen in each column, and in each row.
        self._beside = np.zeros(0, int)

    def add(self, place: Window, answer: Prediction, trace_agrees: bool | None = None) -> list[Region]:
        """`answer` is on the map's grid. Returns the regions that are now whole."""
        rows, columns = place.toslices()
        numbers = self._begin_regions(place, answer, trace_agrees)
        self._touching.append(np.stack([self._above[columns], numbers[0]]))
        if columns.start:
            self._touching.append(np.stack([self._beside, numbers[:, 0]]))
        self._above[columns], self._beside = numbers[-1], numbers[:, -1]
        if columns.stop < self._shape[1]:
            return []
        if rows.stop == self._shape[0]:
            self._above[:] = NONE
        return self._end_row()

    def _begin_regions(
        self, place: Window, answer: Prediction, trace_agrees: bool | None
    ) -> Int[np.ndarray, "rows columns"]:
        """One for each piece in the window. Returns the number of each pixel's."""
        if not (mask := answer.mask).any():
            return np.full(mask.shape, NONE)
        (labels, count), (left, top, *_) = ndimage.label(mask), place.flatten()
        first, changed, (rows, columns) = len(self._regions), labels[mask], mask.nonzero()
        built = np.zeros(len(changed)) if answer.built is None else answer.built[mask]
        confidence = np.ones(len(changed)) if answer.confidence is None else answer.confidence[mask]
        values = built, confidence, rows + top + 0.5, columns + left + 0.5
        sizes, sums = np.bincount(changed), np.stack([np.bincount(changed, each) for each in values], axis=1)
        pieces = {label: [piece] for piece, label in outlines(labels, place)} if self._outlined else {}
        window = top, left, answer.trace, trace_agrees
        self._regions += [
            Region(pieces.get(label, []), sums[label], Counter({window: int(sizes[label])}))
            for label in range(1, count + 1)
        ]
        return np.where(mask, labels + (first - 1), NONE)

    def _end_row(self) -> list[Region]:
        touching = np.concatenate(self._touching, axis=1)
        one, other = touching[:, (touching != NONE).all(0)]
        links = sparse.coo_array((np.ones(len(one), bool), (one, other)), shape=(len(self._regions),) * 2)
        _, groups = sparse.csgraph.connected_components(links, directed=False)
        merged: dict[int, Region] = {}
        for group, region in zip(groups.tolist(), self._regions, strict=True):
            if merged.setdefault(group, region) is not region:
                merged[group].absorb(region)
        goes_on = self._above != NONE
        unfinished, self._above[goes_on] = np.unique(groups[self._above[goes_on]], return_inverse=True)
        self._regions, self._touching = [merged.pop(group) for group in unfinished.tolist()], []
        return list(merged.values())
