"""The offset between two dates, by phase correlation in blocks across the scene."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Complex, Float, Int
from rasterio.windows import Window
from scipy import ndimage

from quakecd.data.io.bands import Pixels

SIDE, SMALLEST_SIDE = 256, 64
BLOCKS, PLACES_A_SIDE = 16, 8
"""So many blocks are used, from a lattice of places, since much of a mosaic may be empty."""
CUT_OFF = 0.12
"""In cycles a pixel. Finer detail is mostly noise and compression."""
SIGNIFICANT = 6.5
"""A peak's height, in standard deviations of the correlation. Pairs of unrelated images reach 5.7."""
NEGLIGIBLE = 6
"""In pixels. The models shrug off less, and tall buildings lean by as much."""

type Spectrum = Complex[np.ndarray, "side side"]


class Offset(NamedTuple):
    """Where the later date lies against the earlier one, in pixels. It is 0 unless the dates are to be moved."""

    file: str
    down: int = 0
    right: int = 0
    metres: float | None = None
    is_measured: bool = True
    is_even: bool = True
    """False if parts of the scene are offset in different ways."""


def measure_offset(
    read: Callable[[Window], Sequence[Pixels]], shape: tuple[int, int], file: str, pixel_size: float | None
) -> Offset:
    """The blocks' correlations are added up, so ground that changed entirely is outvoted by ground that did not."""
    side = min(SIDE, *shape)
    usable = (_cross_power(*dates) for dates in map(read, _places(shape, side)) if _is_usable(*dates))
    spectra = list(itertools.islice(usable, BLOCKS)) if side >= SMALLEST_SIDE else []
    shift, height = _peak(np.sum(spectra, axis=0)) if spectra else (np.zeros(2, int), 0)
    if not height >= SIGNIFICANT:
        return Offset(file, is_measured=False)
    by_block = np.array([own for own, height in map(_peak, spectra) if height >= SIGNIFICANT] or [shift])
    apart_now, apart_after = (np.linalg.norm(by_block - moved[None], axis=1) for moved in (0 * shift, shift))
    if math.hypot(*shift) < NEGLIGIBLE or np.median(apart_after) > np.median(apart_now) / 2:
        return Offset(file, is_even=bool(np.mean(apart_now < 2 * NEGLIGIBLE) > 2 / 3))
    (down, right), metres = shift.tolist(), pixel_size and pixel_size * math.hypot(*shift)
    return Offset(file, down, right, metres, is_even=bool(np.mean(apart_after < 2 * NEGLIGIBLE) > 2 / 3))


def _places(shape: tuple[int, int], side: int) -> Iterator[Window]:
    """Every other row and column of the lattice comes first, so that the first blocks already span the scene."""
    tops, lefts = (
        np.linspace(0, length - side, min(-(-length // side), PLACES_A_SIDE)).round().astype(int).tolist()
        for length in shape
    )
    for row, column in ((1, 1), (0, 0), (0, 1), (1, 0)):
        yield from (Window(left, top, side, side) for top in tops[row::2] for left in lefts[column::2])


def _is_usable(*dates: Pixels) -> bool:
    return all(date.valid.mean() > 0.5 and np.ptp(date.values[1][date.valid]) > 0 for date in dates)


def _cross_power(before: Pixels, after: Pixels) -> Spectrum:
    """Only the phases count, so the dates may differ in depth and in contrast."""
    from scipy import fft

    def spectrum(date: Pixels) -> Spectrum:
        grey = np.where(date.valid, date.values.sum(0, dtype=np.float32), 0)
        return fft.fft2((grey - grey.mean(where=date.valid)) * _taper(date.valid.astype(np.float32)))

    product, frequencies = spectrum(after) * spectrum(before).conj(), fft.fftfreq(len(before.valid))
    passed = np.exp(-0.5 * (frequencies / CUT_OFF) ** 2).astype(np.float32)
    return product / np.abs(product).clip(1e-20) * np.outer(passed, passed)


def _taper(valid: Float[np.ndarray, "side side"]) -> Float[np.ndarray, "side side"]:
    """The edges of a block, and those of missing imagery, would match at no offset."""
    return valid * (2 * ndimage.uniform_filter(valid, len(valid) // 4 + 1, mode="constant") - 1).clip(0) ** 2


def _peak(spectrum: Spectrum) -> tuple[Int[np.ndarray, "2"], float]:
    """Its place, and its height as `SIGNIFICANT` has it."""
    from skimage.registration import phase_cross_correlation

    shift, error, _ = phase_cross_correlation(spectrum, np.ones_like(spectrum), space="fourier", normalization=None)
    return shift.astype(int), math.sqrt(max(1 - float(error) ** 2, 0) * spectrum.size)
