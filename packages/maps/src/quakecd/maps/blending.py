"""Overlapping windows, blended so that a map does not depend on where its grid of windows lies."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, UInt8
from rasterio.windows import Window

from quakecd.data.io.grids import Grid
from quakecd.data.io.pairs import Read
from quakecd.data.io.windows import padded
from quakecd.maps.windows import upsampled

SHIFTS = ((43, 107), (85, 214), (126, 45), (172, 153), (215, 84))
"""Of five more grids, in 256ths of a window. Each also cuts the tiles and the leaves in other places."""

type Corner = tuple[int, int]
type Leaves = Float[np.ndarray, "2 leaves leaves"]
"""A window's confidence, and its logits for built against removed."""


class Extra(NamedTuple):
    """A window that only lends its answer to those of the map."""

    corner: Corner
    images: UInt8[np.ndarray, "2 side side 3"]


def extra_windows(read: Read, grid: Grid, side: int, top: int) -> Iterator[Extra]:
    """Those that begin in the row of windows at `top`. One that would pass the scene's edge is pushed back inside."""

    def starts(shift: int, length: int) -> list[int]:
        unclipped = np.arange(shift * side // 256 - side, length, side)
        return np.unique(unclipped.clip(0, max(length - side, 0))).tolist()

    height, width = grid.shape
    corners = {
        (row, column) for down, right in SHIFTS for row in starts(down, height) for column in starts(right, width)
    }
    for row, column in sorted(corners):
        if top <= row < top + side and (row % side or column % side):
            images, valid = read(grid.part(Window(column, row, min(side, width), min(side, height))))
            if valid.any():
                yield Extra((row, column), np.stack([padded(image, side) for image in images]))


class Blender:
    """Holds the leaves of the extra windows that reach the current row."""

    def __init__(self, side: int) -> None:
        self._side = side
        self._extras: dict[Corner, Leaves] = {}

    def add(self, corner: Corner, leaves: Leaves) -> None:
        self._extras[corner] = leaves

    def blend(self, corner: Corner, leaves: Leaves) -> Float[np.ndarray, "2 side side"]:
        """For a window of the map, in raster order. Each answer counts most at its own window's centre."""
        side, (top, left) = self._side, corner
        self._extras = {at: each for at, each in self._extras.items() if at[0] + side > top}
        total, weights = np.zeros((2, side, side), np.float32), np.zeros((1, side, side), np.float32)
        for (row, column), each in [(corner, leaves), *self._extras.items()]:
            if abs(row - top) < side and abs(column - left) < side:
                here = slice(None), *(slice(max(it, 0), side + min(it, 0)) for it in (row - top, column - left))
                there = slice(None), *(slice(max(it, 0), side + min(it, 0)) for it in (top - row, left - column))
                total[here] += upsampled(each, side)[there] * _taper(side)[there]
                weights[here] += _taper(side)[there]
        return total / weights


@functools.cache
def _taper(side: int) -> Float[np.ndarray, "1 side side"]:
    ramp = np.minimum(np.minimum(np.arange(side), np.arange(side)[::-1]) + 1, side / 4).astype(np.float32)
    return np.outer(ramp, ramp)[None]
