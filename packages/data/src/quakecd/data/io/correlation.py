"""How well blocks of two dates match at each shift, by correlating the directions of their edges."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Complex, Float
from scipy import fft, ndimage

from quakecd.data.io.bands import Pixels
from quakecd.data.io.gaps import find_gaps, nearest_imagery

CUT_OFF = 0.2
"""In cycles a pixel. Finer detail is mostly noise and compression."""
SPECTRAL_LINE = 4
"""A frequency this much stronger than those around it belongs to a repeating pattern."""
SIGNIFICANT = 6.5
"""A peak's height, in standard deviations of the correlation."""
RIVAL = 0.7
"""A second peak of this share of the highest leaves the offset in doubt."""
REPEATS = 0.5
"""A significant second peak of this share of the highest shows a repeating pattern in a block."""
NEAR = 12
"""In pixels. Closer peaks are one match, since roofs lean by as much against the ground."""

type Shift = tuple[float, float]
"""Down and right, in pixels."""
type Field = Complex[np.ndarray, "height width"]
type Surface = Float[np.ndarray, "height width"]
"""A value for each shift, in the order of an FFT."""


class Correlation(NamedTuple):
    values: Surface
    variance: Surface
    """What it would be between unrelated dates."""
    repeats: bool


class Peak(NamedTuple):
    shift: Shift
    height: float = 0
    rival: float = 0
    """The height of the highest other one."""

    @property
    def is_clear(self) -> bool:
        return self.height >= SIGNIFICANT and self.rival < RIVAL * self.height


def common_peak(blocks: Sequence[Correlation]) -> Peak:
    """The correlations are added up, so ground that changed is outvoted by ground that did not."""
    values, variance, repeats = (np.sum(each, axis=0) for each in zip(*blocks, strict=True))
    shift, *heights = _highest(values / np.sqrt(variance.clip(variance.max() / 8)))
    # What is left of a repeating pattern makes false peaks up to twice as high as noise does.
    return Peak(shift, *(each / float(1 + repeats / len(blocks)) for each in heights))


def correlate(before: Pixels, after: Pixels) -> Correlation:
    """Rows of trees or of houses match at many shifts, so their spectral lines are taken out.

    A little of them is always left, so the block has no say on the shifts at which they match.
    """
    first, second = _directions(before), _directions(after)
    # Squared, a direction is the same where a dark field beside a bright one has become the brighter.
    powers = [fft.fft2(second**n) * fft.fft2(first**n).conj() for n in (1, 2)]
    whole, aperiodic = _surface(powers), _surface([power * ~_spectral_lines(power) for power in powers])
    noise = aperiodic.std()
    if repeats := bool(_without_peak(whole).max() >= max(REPEATS * whole.max(), SIGNIFICANT * noise)):
        aperiodic[ndimage.maximum_filter(whole, 5, mode="wrap") > REPEATS / 2 * whole.max()] = 0
    overlap = fft.irfft2(fft.rfft2(np.abs(second) ** 2) * fft.rfft2(np.abs(first) ** 2).conj(), first.shape).clip(1e-6)
    return Correlation(aperiodic, (noise**2 * overlap / overlap.mean()).clip(1e-12), repeats)


def grey_of(date: Pixels) -> Float[np.ndarray, "height width"]:
    """0 where it is missing, since fill may be large enough to overflow a sum."""
    return np.where(date.valid, date.values, 0).mean(0, dtype=np.float32).clip(-1e15, 1e15)


def _directions(date: Pixels) -> Field:
    """The gradient, with its length squashed below 1. So depth and contrast do not count, nor does one bright edge."""
    grey = grey_of(date)
    if (gaps := find_gaps(date.valid)).any():  # Or the margins around them would leave no gradient.
        grey = grey[*nearest_imagery(date.valid)]
    down, right = np.gradient(ndimage.gaussian_filter(grey, 0.8, radius=2))
    gradient = (right + 1j * down) * (date.valid.all() or ndimage.minimum_filter(date.valid | gaps, 7))
    length = np.abs(gradient)
    return gradient * (1 / (length + np.median(length[length > 0][::7]))) if length.any() else gradient


def _spectral_lines(power: Field) -> Bool[np.ndarray, "height width"]:
    size = np.abs(power).clip(1e-12)
    around = np.exp(ndimage.uniform_filter(np.log(size), 17, mode="wrap"))
    return ndimage.uniform_filter(size, 3, mode="wrap") > SPECTRAL_LINE * around


def _surface(powers: Sequence[Field]) -> Surface:
    """From cross-power spectra, whitened halfway to phase correlation."""
    whitened = np.sum([power * (1 / np.sqrt(np.abs(power).clip(1e-12))) for power in powers], axis=0)
    rows, columns = (np.exp(-0.5 * (fft.fftfreq(it) / CUT_OFF) ** 2).astype(np.float32) for it in whitened.shape)
    surface = fft.ifft2(whitened * np.outer(rows, columns)).real
    return surface - surface.mean()


def _centred(surface: Surface) -> Surface:
    """With its highest value at row and column `NEAR`."""
    down, right = np.unravel_index(surface.argmax(), surface.shape)
    return np.roll(surface, (NEAR - down, NEAR - right), (0, 1))


def _without_peak(surface: Surface) -> Surface:
    rest = _centred(surface)
    rest[: 2 * NEAR + 1, : 2 * NEAR + 1] = 0
    return rest


def _highest(surface: Surface) -> Peak:
    """Of a surface in standard deviations. Its place is that of a parabola through its neighbours."""
    scores, half = (surface - surface.mean()) / max(surface.std(), 1), np.array(surface.shape) // 2
    place = (np.unravel_index(scores.argmax(), scores.shape) + half) % scores.shape - half
    around = _centred(scores)[NEAR - 1 : NEAR + 2, NEAR - 1 : NEAR + 2]
    low, top, high = np.stack([around[:, 1], around[1]], axis=1)
    down, right = (place + (high - low) / (2 * (2 * top - low - high)).clip(1e-6)).tolist()
    return Peak((down, right), float(scores.max()), float(_without_peak(scores).max()))
