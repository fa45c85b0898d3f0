"""Borders of fill: black or white that reaches in from the frame of an image, as around a clipped scene."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Self

import numpy as np
from jaxtyping import Bool, Int, Shaped
from rasterio.windows import Window
from scipy import ndimage

from quakecd.data.io.bands import Pixels
from quakecd.data.io.fill import JPEG_BLOCK, JPEG_NOISE, JPEG_RINGING

WHITES = (1, 255, 999, 1023, 2047, 4095, 9999, 10000, 16383, 32767, 65535, 99999)
"""What a border may be in imagery that is not 8-bit, besides 0 or less."""
PROBE = 16
CORNERS = (0, -1), (-1, -1), (-1, 0), (0, 0)
"""Clockwise from the upper right, as a row and a column."""
SHORTEST, LONGEST = 32, 512
"""A border runs along the frame for half of the image's shorter side, within these bounds in pixels."""
THIN = 16
"""A border of a lossy file that is no wider may hold no flat block."""
CELL = 8
"""The side of the squares in which fill is followed around a bend. Blocks are read in multiples of it."""
RIM = 5
"""The side, in cells, of the square around a flat cell that its rim may reach."""

type Depths = tuple[Int[np.ndarray, "_"], ...]
"""From the top, the right, the bottom and the left."""
type Cells = Bool[np.ndarray, "cell_rows cell_columns"]


@dataclasses.dataclass(frozen=True)
class Border:
    """Fill of one value, held as depths from each side and as cells around bends, so that it is small at any size."""

    value: float
    frame: Window
    lossy: bool
    depths: Depths
    cells: Cells
    """In these, pixels of its value are part of it."""
    enclaves: Cells
    """Of the same value, but apart from the border. They may be roofs, so it does not cover them."""

    def with_enclaves(self) -> Self:
        return dataclasses.replace(self, cells=self.cells | self.enclaves)

    def covers(
        self, window: Window, values: Shaped[np.ndarray, "bands rows columns"]
    ) -> Bool[np.ndarray, "rows columns"]:
        rows = (np.arange(window.height) + window.row_off - self.frame.row_off).clip(0, self.frame.height - 1)
        columns = (np.arange(window.width) + window.col_off - self.frame.col_off).clip(0, self.frame.width - 1)
        straight = _within(self.depths, rows, columns)
        nearby = self.cells[np.ix_(rows // CELL, columns // CELL)]
        if not nearby.any():
            return straight
        return straight | (nearby & _is_near(values, self.value, JPEG_RINGING * self.lossy))


def find_borders(
    read: Callable[[Window], Pixels], frame: Window, blocks: Callable[[], Iterable[Window]], *, lossy: bool
) -> Iterator[Border]:
    """Areas of one value that take in a corner of the frame, and run far along it. A white roof does neither.

    Only the corners are read, unless one of them is flat. Then `blocks` are, which cover the frame.
    """
    noise = JPEG_NOISE * lossy
    by_corner = [_corner_value(read, frame, corner, noise) for corner in CORNERS]
    for value in sorted({it for it in by_corner if it is not None}):
        depths, cells = _measure(_flat_parts(read, blocks(), value, noise), frame)
        kept = _without_short_runs(depths, [it == value for it in by_corner])
        if any(depth.any() for depth in kept):
            past_ringing = tuple(np.where(depth, depth + JPEG_BLOCK * lossy, 0) for depth in kept)
            yield Border(value, frame, lossy, past_ringing, *_joined_and_apart(cells, kept))


def find_solid_black(read: Callable[[Window], Pixels], frame: Window, blocks: Iterable[Window]) -> Border:
    """Solid black anywhere in a lossy file, with the rim that compression blurs."""
    depths, cells = _measure(_flat_parts(read, blocks, 0, JPEG_NOISE), frame)
    solid = ndimage.binary_opening(cells, np.ones((2, 2)))
    areas = ndimage.maximum_filter(ndimage.binary_propagation(solid, mask=cells), RIM)
    return Border(0, frame, True, tuple(map(np.zeros_like, depths)), areas, np.zeros_like(areas))


def suspect_thin_border(read: Callable[[Window], Pixels], frame: Window) -> Iterator[Border]:
    """A lossy file's margin, if it is nearly black or white far along an edge, as a thin border is after ringing."""
    reach = int(np.clip(min(frame.height, frame.width) // 4, SHORTEST, LONGEST))
    values = (_corner_value(read, frame, corner, JPEG_RINGING, reach) for corner in CORNERS)
    if (value := next((it for it in values if it is not None), None)) is not None:
        depths = tuple(np.full(length, THIN) for length in (frame.width, frame.height) * 2)
        cells = np.zeros((-(-frame.height // CELL), -(-frame.width // CELL)), bool)
        yield Border(value, frame, True, depths, cells, cells)


def _corner_value(
    read: Callable[[Window], Pixels], frame: Window, corner: tuple[int, int], noise: int, reach: int = PROBE
) -> float | None:
    """If the corner is black or white, and stays so for `reach` pixels along an edge."""
    (row, column), height, width = corner, min(reach, frame.height), min(reach, frame.width)
    top, left = frame.height - height if row else 0, frame.width - width if column else 0
    values, valid = read(Window(frame.col_off + left, frame.row_off + top, width, height))
    for value in (0, 255) if values.dtype == np.uint8 else [values[0, row, column].item()]:
        flat = _is_near(values, value, noise) & valid
        if (value <= 0 or value in WHITES) and (flat[row].all() or flat[:, column].all()):
            return value
    return None


def _flat_parts(
    read: Callable[[Window], Pixels], blocks: Iterable[Window], value: float, noise: int
) -> Iterator[tuple[Window, Bool[np.ndarray, "rows columns"]]]:
    for block in blocks:
        values, valid = read(block)
        yield block, _is_near(values, value, noise) | ~valid


def _is_near(
    values: Shaped[np.ndarray, "bands height width"], value: float, noise: int
) -> Bool[np.ndarray, "height width"]:
    return ((values >= value - noise) & (values <= value + noise)).all(0)


def _measure(parts: Iterable[tuple[Window, Bool[np.ndarray, "rows columns"]]], frame: Window) -> tuple[Depths, Cells]:
    """How far the flat ground reaches in from each side, and the cells that are flat all over."""
    height, width = frame.height, frame.width
    (top, bottom), (left, right) = np.full((2, width), height), np.full((2, height), width)
    cells = np.zeros((-(-height // CELL), -(-width // CELL)), bool)
    for block, flat in parts:
        row, column = block.row_off - frame.row_off, block.col_off - frame.col_off
        rows, columns = slice(row, row + block.height), slice(column, column + block.width)
        for depth, lines, passed in (
            (top[columns], flat.T, row),
            (right[rows], flat[:, ::-1], width - columns.stop),
            (bottom[columns], flat[::-1].T, height - rows.stop),
            (left[rows], flat, column),
        ):
            np.minimum(depth, passed + lines.argmin(1), out=depth, where=~lines.all(1))
        down, across = (np.arange(0, length, CELL) for length in flat.shape)
        own = np.logical_and.reduceat(np.logical_and.reduceat(flat, down), across, axis=1)
        cells[row // CELL :, column // CELL :][: len(down), : len(across)] = own
    return (top, right, bottom, left), cells


def _within(
    depths: Depths, rows: Int[np.ndarray, "rows"], columns: Int[np.ndarray, "columns"]
) -> Bool[np.ndarray, "rows columns"]:
    (top, right, bottom, left), rows = depths, rows[:, None]
    from_above_or_below = (rows < top[columns]) | (rows >= len(left) - bottom[columns])
    return from_above_or_below | (columns < left[rows]) | (columns >= len(top) - right[rows])


def _joined_and_apart(flat: Cells, depths: Depths) -> tuple[Cells, Cells]:
    """The flat cells that join the depths, and the rest. Each takes in its rim."""
    reached = flat & _within(depths, *(np.arange(length) * CELL for length in flat.shape))
    joined = ndimage.binary_propagation(reached, mask=flat)
    return ndimage.maximum_filter(joined, RIM), ndimage.maximum_filter(flat & ~joined, RIM)


def _without_short_runs(depths: Depths, is_fill: list[bool]) -> Depths:
    """The depths along long runs of the frame that take in one of CORNERS that `is_fill`.

    If those are over half of the frame, short runs stay too: a clipped scene touches its frame, and cuts them off.
    """
    top, right, bottom, left = depths
    ring, corners = np.concatenate([top, right, bottom[::-1], left[::-1]]), np.cumsum([len(side) for side in depths])
    runs, _ = ndimage.label(ring > 0)
    runs[runs == runs[-1]] = runs[0]  # The ring closes at the upper left pixel.
    is_long = np.bincount(runs) >= np.clip(min(len(top), len(left)) // 2, SHORTEST, LONGEST)
    kept = ring * (is_long[runs] & np.isin(runs, runs[corners - 1][is_fill]))
    top, right, bottom, left = np.split(ring if np.count_nonzero(kept) > len(ring) / 2 else kept, corners[:-1])
    return top, right, bottom[::-1], left[::-1]
