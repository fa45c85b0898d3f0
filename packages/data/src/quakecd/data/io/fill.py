"""Fill: ground with no imagery that a file does not tag as missing."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, Shaped
from rasterio.windows import Window
from scipy import ndimage

from quakecd.data.io.bands import Pixels
from quakecd.data.io.windows import centres

SENTINELS = (-999, -9999, -99999, -32767, -32768)
"""Values that mean "missing" wherever they stand, as does any beyond `HUGE`."""
HUGE = 1e30
WHITES = (1, 255, 999, 1023, 2047, 4095, 9999, 10000, 16383, 32767, 65535, 99999)
"""What a border may be in imagery that is not 8-bit, besides 0 or less."""
PROBE = 16
CORNERS = (0, -1), (-1, -1), (-1, 0), (0, 0)
"""Clockwise from the upper right, as a row and a column."""
SHORTEST, LONGEST = 32, 512
"""A border runs along the frame for half of the image's shorter side, within these bounds in pixels."""
JPEG_NOISE, JPEG_BLOCK = 4, 8


class Fill(NamedTuple):
    """A value that was taken for fill, to be reported."""

    file: str
    value: float


@dataclasses.dataclass(frozen=True)
class Border:
    """Fill that reaches in from the frame of an image. It is held as depths, so it is small at any size."""

    value: float
    frame: Window
    top: Int[np.ndarray, "width"]
    right: Int[np.ndarray, "height"]
    bottom: Int[np.ndarray, "width"]
    left: Int[np.ndarray, "height"]

    def covers(self, window: Window, shape: tuple[int, ...]) -> Bool[np.ndarray, "rows columns"]:
        """The centres of the window's pixels, when it is read at that shape."""
        height, width = len(self.left), len(self.top)
        down, right = map(centres, shape, (window.height, window.width))
        rows = (down + window.row_off - self.frame.row_off).clip(0, height - 1)[:, None]
        columns = (right + window.col_off - self.frame.col_off).clip(0, width - 1)[None]
        from_above_or_below = (rows < self.top[columns]) | (rows >= height - self.bottom[columns])
        return from_above_or_below | (columns < self.left[rows]) | (columns >= width - self.right[rows])


def holding(values: Shaped[np.ndarray, "bands height width"], value: float) -> Bool[np.ndarray, "height width"]:
    """Where a value marks a pixel as missing. One band of integers may hold it by chance, so all of them must."""
    if values.dtype.kind != "f":
        return (values == value).all(0)
    with np.errstate(over="ignore"):
        return (values == values.dtype.type(value)).any(0)


def sentinels_in(values: Shaped[np.ndarray, "bands height width"], *, untagged: bool) -> list[float]:
    """The values here that no imagery has."""
    if values.dtype == np.uint16:
        return [0] if untagged else []  # Sentinel-2 fills the ground beyond its swath with 0, and does not say so.
    if values.dtype.kind == "u":
        return []
    suspects = np.unique(values[(values <= max(SENTINELS)) | (values >= HUGE)])
    return suspects[np.isin(suspects, SENTINELS) | (np.abs(suspects) >= HUGE)].tolist()


def find_borders(
    read: Callable[[Window], Pixels], frame: Window, blocks: Callable[[], Iterable[Window]], *, lossy: bool
) -> Iterator[Border]:
    """Stretches of one value that take in a corner of the frame, and run far along it. A white roof does neither.

    Only the corners are read, unless one of them is flat. Then `blocks` are, which cover the frame.
    """
    noise = JPEG_NOISE if lossy else 0
    by_corner = [_corner_value(read, frame, corner, noise) for corner in CORNERS]
    for value in sorted({it for it in by_corner if it is not None}):
        parts = ((block, read(block)) for block in blocks())
        depths = _depths(((block, _is_near(part.values, value, noise) | ~part.valid) for block, part in parts), frame)
        kept = _along_long_stretches(depths, [it == value for it in by_corner])
        if any(depth.any() for depth in kept):
            ringing = JPEG_BLOCK if lossy else 0
            yield Border(value, frame, *(np.where(depth, depth + ringing, 0) for depth in kept))


def _corner_value(read: Callable[[Window], Pixels], frame: Window, corner: tuple[int, int], noise: int) -> float | None:
    """If the corner is black or white, and stays so for a while along an edge."""
    (row, column), height, width = corner, min(PROBE, frame.height), min(PROBE, frame.width)
    top, left = frame.height - height if row else 0, frame.width - width if column else 0
    values, valid = read(Window(frame.col_off + left, frame.row_off + top, width, height))
    for value in (0, 255) if values.dtype == np.uint8 else [values[0, row, column].item()]:
        if abs(values[0, row, column].item() - value) > noise:
            continue
        flat = _is_near(values, value, noise) & valid
        if (value <= 0 or value in WHITES) and (flat[row].all() or flat[:, column].all()):
            return value
    return None


def _is_near(
    values: Shaped[np.ndarray, "bands height width"], value: float, noise: int
) -> Bool[np.ndarray, "height width"]:
    return ((values >= value - noise) & (values <= value + noise)).all(0)


def _depths(
    parts: Iterable[tuple[Window, Bool[np.ndarray, "rows columns"]]], frame: Window
) -> tuple[Int[np.ndarray, "_"], ...]:
    """How far the flat ground reaches in from the top, the right, the bottom and the left."""
    height, width = frame.height, frame.width
    (top, bottom), (left, right) = np.full((2, width), height), np.full((2, height), width)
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
    return top, right, bottom, left


def _along_long_stretches(
    depths: tuple[Int[np.ndarray, "_"], ...], is_fill: list[bool]
) -> tuple[Int[np.ndarray, "_"], ...]:
    """The same depths, kept only along the long stretches of the frame that take in one of CORNERS that `is_fill`."""
    top, right, bottom, left = depths
    ring, corners = np.concatenate([top, right, bottom[::-1], left[::-1]]), np.cumsum([len(side) for side in depths])
    stretches, _ = ndimage.label(ring > 0)
    stretches[stretches == stretches[-1]] = stretches[0]  # The ring closes at the upper left pixel.
    is_long = np.bincount(stretches) >= np.clip(min(len(top), len(left)) // 2, SHORTEST, LONGEST)
    kept = ring * (is_long[stretches] & np.isin(stretches, stretches[corners - 1][is_fill]))
    top, right, bottom, left = np.split(kept, corners[:-1])
    return top, right, bottom[::-1], left[::-1]
