"""Connected change, followed across the borders of windows."""

from __future__ import annotations

import dataclasses
from collections import Counter

import numpy as np
import shapely
from jaxtyping import Int
from scipy import ndimage, sparse

from quakecd.maps.patches import Patch
from quakecd.maps.rasters import outlines

NONE = -1


@dataclasses.dataclass
class Region:
    """Changed pixels that share edges. Those that only meet at a corner are apart, which keeps polygons valid."""

    pieces: list[shapely.Polygon]
    """One or more from each window, in the map's pixels."""
    total_probability: float
    windows: Counter[tuple[int, int, str]]
    """Its pixels in each window, by that window's top, left and trace."""
    total_built: float = 0.0
    """The sum of its pixels' logits for built against removed."""

    @property
    def kind(self) -> str:
        return "other" if not self.total_built else "built" if self.total_built > 0 else "removed"

    @property
    def pixels(self) -> int:
        return self.windows.total()

    @property
    def trace(self) -> str:
        """That of the window that holds most of it."""
        return self.windows.most_common(1)[0][0][2]

    def outline(self) -> shapely.Polygon:
        return self.pieces[0] if len(self.pieces) == 1 else shapely.union_all(self.pieces).simplify(0)

    def absorb(self, other: Region) -> None:
        self.pieces += other.pieces
        self.total_probability += other.total_probability
        self.total_built += other.total_built
        self.windows.update(other.windows)


class RegionFinder:
    """Takes a map's windows in raster order. It holds only the regions that reach the current row of them."""

    def __init__(self, shape: tuple[int, int]) -> None:
        self._shape = shape
        self._regions: list[Region] = []
        self._touching: list[Int[np.ndarray, "2 pixels"]] = []
        self._above = np.full(shape[1], NONE)  # The region of the last pixel seen in each column, and in each row.
        self._beside = np.zeros(0, int)

    def add(self, patch: Patch) -> list[Region]:
        """Returns the regions that are now whole."""
        rows, columns = patch.place.toslices()
        numbers = self._begin_regions(patch)
        self._touching.append(np.stack([self._above[columns], numbers[0]]))
        if columns.start:
            self._touching.append(np.stack([self._beside, numbers[:, 0]]))
        self._above[columns], self._beside = numbers[-1], numbers[:, -1]
        if columns.stop < self._shape[1]:
            return []
        if rows.stop == self._shape[0]:
            self._above[:] = NONE
        return self._end_row()

    def _begin_regions(self, patch: Patch) -> Int[np.ndarray, "rows columns"]:
        """One for each piece in the window. Returns the number of each pixel's."""
        labels, count = ndimage.label(patch.change)
        first, changed = len(self._regions), labels[patch.change]
        sizes, probabilities = np.bincount(changed), np.bincount(changed, patch.probabilities)
        built = np.zeros(count + 1) if patch.built is None else np.bincount(changed, patch.built)
        pieces = {label: piece for piece, label in outlines(labels, patch.place)} if count else {}
        window = patch.place.row_off, patch.place.col_off, patch.trace
        self._regions += [
            Region([pieces[label]], probabilities[label], Counter({window: int(sizes[label])}), built[label])
            for label in range(1, count + 1)
        ]
        return np.where(patch.change, labels + (first - 1), NONE)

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
