"""Fill: ground with no imagery that a file does not tag as missing. This finds the kinds that may lie anywhere."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Shaped
from scipy import ndimage

from quakecd.data.io.bands import Pixels

SENTINELS = (-999, -9999, -99999, -32767, -32768)
"""Values that mean "missing" wherever they stand, as does any beyond `HUGE`."""
HUGE = 1e30
LEAST_BLACK = 0.01
"""The share of a date that must be pure black, for that to be fill."""
SPIKE = 4
"""And it must be so many times as common as the next darkest value, or it is only the darkest of a grainy image."""
MOST_DIM = 0.5
"""Of the pixels beside black, the share that may be dim: a quarter are by chance, and nearly all by a shadow."""
JPEG_NOISE, JPEG_RINGING, JPEG_BLOCK = 4, 40, 8
"""How far compression moves a flat value; how far it does beside imagery; and how many pixels that reaches."""
SOLID = 25
"""The side of a square that black must fill in a lossy file, where less of it cannot be told from shadow."""


class Fill(NamedTuple):
    """A value that was taken for fill, to be reported."""

    file: str
    value: float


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


def without_black(pixels: Pixels) -> Pixels:
    return Pixels(pixels.values, pixels.valid & pixels.values.any(0))


def is_black_fill(sample: Iterable[Pixels]) -> bool:
    """Whether pure black was painted over the ground, as a mask is. A shadow fades into black."""
    black = next_darkest = total = dim = beside = 0
    for pixels in sample:
        ground = without_black(pixels).valid
        own = pixels.valid & ~ground
        black, total = black + own.sum(), total + pixels.valid.sum()
        if own.any() and ground.any():
            brightness = pixels.values.max(0)[ground]
            next_darkest += np.sum(brightness == brightness.min())
            rim = _is_dim(brightness)[ndimage.maximum_filter(own, 3)[ground]]
            dim, beside = dim + rim.sum(), beside + len(rim)
    return bool(black >= max(LEAST_BLACK * total, SPIKE * next_darkest) and dim < MOST_DIM * beside)


def is_blurred_black_fill(sample: Iterable[Pixels]) -> bool:
    """The same for a lossy file, in which only solid areas stay black, and ringing lies between them and the ground."""
    black = total = dim = beside = 0
    for values, valid in sample:
        if values.dtype != np.uint8:  # JPEG_NOISE is on that scale.
            return False
        brightness, total = values.max(0), total + valid.sum()
        if not (flat := valid & (brightness <= JPEG_NOISE)).any():
            continue
        is_uniform = ndimage.morphological_gradient(brightness, SOLID, mode="constant", cval=255) == 0  # A pond is not.
        own = ndimage.binary_propagation(flat & is_uniform, mask=flat)
        black += own.sum()
        if own.any() and (ground := valid & ~ndimage.maximum_filter(own, 7)).any():
            rim = _is_dim(brightness[ground])[ndimage.maximum_filter(own, 9)[ground]]
            dim, beside = dim + rim.sum(), beside + len(rim)
    return bool(black >= LEAST_BLACK * total and dim < MOST_DIM * beside)


def _is_dim(brightness: Shaped[np.ndarray, "pixels"]) -> Bool[np.ndarray, "pixels"]:
    dark, light = np.percentile(brightness, (25, 98))
    return brightness <= max(dark, light / 10)
