"""The offset between two dates, by correlating the directions of their edges in blocks across the scene.

Each level of a pyramid proposes an offset. A proposal counts only if the dates, read again at that offset, give one
peak that stands clear of noise and of every other. Coarse levels cover more ground, and so cost more to read: they are
tried only while no proposal has held.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Complex, Float
from rasterio.windows import Window
from scipy import fft, ndimage

from quakecd.data.errors import InputError
from quakecd.data.io.bands import Pixels
from quakecd.data.io.grids import Grid

SIDE, SMALLEST_SIDE = 256, 64
BLOCKS, PLACES_A_SIDE = 16, 8
"""So many blocks are used, from a lattice of places, since much of a mosaic may be empty."""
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
NEGLIGIBLE = 3
"""In pixels."""

type Shift = tuple[float, float]
"""Down and right, in the scene's pixels."""
type ReadBoth = Callable[[Grid, Grid], Sequence[Pixels]]
"""Reads the earlier date on the first grid, and the later one on the second."""
type Field = Complex[np.ndarray, "height width"]
type Surface = Float[np.ndarray, "height width"]
"""A value for each shift, in the order of an FFT."""


class Offset(NamedTuple):
    """Where the later date lies against the earlier one, in pixels. It is 0 unless the dates are to be moved."""

    file: str
    down: int = 0
    right: int = 0
    metres: float | None = None
    is_measured: bool = True
    is_related: bool = True
    """False if the scene is large, and yet nothing in the dates matches at any offset."""


class _Correlation(NamedTuple):
    values: Surface
    variance: Surface
    """What it would be between unrelated dates."""
    repeats: bool


class _Peak(NamedTuple):
    shift: Shift
    height: float = 0
    rival: float = 0
    """The height of the highest other one."""

    @property
    def is_clear(self) -> bool:
        return self.height >= SIGNIFICANT and self.rival < RIVAL * self.height


class _Match(NamedTuple):
    """The blocks' correlations are added up, so ground that changed is outvoted by ground that did not."""

    peak: _Peak
    by_block: list[_Peak]

    def distances(self, shift: Shift) -> Float[np.ndarray, "blocks"]:
        """From the offset of each block that has one of its own."""
        return np.array([math.dist(peak.shift, shift) for peak in self.by_block if peak.is_clear], float)

    def require_even(self, shift: Shift, shrink: int, file: str) -> None:
        """Refuses a scene if much of it would still lie apart after the shift. A few blocks may, where towers lean."""
        distances = self.distances(shift)
        if (distances >= NEAR * shrink).sum() >= max(2, len(distances) / 3, len(self.by_block) / 4):
            raise InputError(
                f"The offset of {file} from the earlier date differs across the scene, and parts would stay "
                f"{distances.max():.0f} px apart, so their edges would be marked as change. Warp it onto the earlier "
                "date by control points, or cut the scene into parts. --no-register maps it as it lies."
            )

    def improves(self, shift: Shift) -> bool:
        """Whether most blocks come closer to their own offsets."""
        after, before = self.distances(shift), self.distances((0, 0))
        return not len(after) or bool(np.median(after) <= np.median(before) / 2)


def measure_offset(read: ReadBoth, scene: Grid, shrinks: Sequence[int], file: str) -> Offset:
    """`shrinks` are the pyramid's levels, finest first."""
    finest, match = shrinks[0], functools.cache(functools.partial(_match, read, scene))
    for level in shrinks:
        proposal = match(level, (0, 0)).peak.shift
        for shrink in dict.fromkeys((finest, level)):
            # Blocks that nearly coincide need no second look. Whole pixels are read with no blur.
            start = (0, 0) if math.hypot(*proposal) < NEAR * shrink else _rounded(proposal)
            found = match(shrink, start)
            if not found.peak.is_clear or math.dist(found.peak.shift, proposal) > max(NEAR, 2 * level):
                continue
            shift = _rounded(found.peak.shift)
            least = max(NEGLIGIBLE, finest) * shrink / finest  # A coarse level is less exact.
            if math.hypot(*shift) < least or not found.improves(shift):
                shift = 0, 0
            for each in {finest, shrink}:  # A coarse level takes offsets that differ a little for one.
                match(each, start).require_even(shift, each, file)
            if shift == (0, 0):
                return Offset(file)
            return Offset(file, *shift, scene.resolution and scene.resolution * math.hypot(*shift))
    first = match(finest, (0, 0))
    first.require_even((0, 0), finest, file)
    is_related = len(first.by_block) < BLOCKS or any(match(it, (0, 0)).peak.height >= SIGNIFICANT for it in shrinks)
    return Offset(file, is_measured=False, is_related=is_related)


def pyramid(shape: tuple[int, int], finest: int, coarsest: int) -> list[int]:
    """Each level halves the one before, until a block spans the scene or its shorter side is too small."""
    shrinks = [finest]
    while max(shape) > SIDE * shrinks[-1] and 2 * shrinks[-1] <= min(coarsest, min(shape) / SMALLEST_SIDE):
        shrinks.append(2 * shrinks[-1])
    return shrinks


def _rounded(shift: Shift) -> tuple[int, int]:
    return round(shift[0]), round(shift[1])


def _match(read: ReadBoth, scene: Grid, shrink: int, start: Shift) -> _Match:
    """With the later date read at `start`."""
    height, width = scene.shape
    level = scene.resized((-(-height // shrink), -(-width // shrink)))
    moved = level.moved(*scene.step(*start))
    # The coarser the level, the fewer blocks, so that the ground that is read grows slowly.
    places = itertools.islice(spread_blocks(level.shape), max(PLACES_A_SIDE**2 // shrink, 4))
    blocks = (read(level.part(place), moved.part(place)) for place in places if min(level.shape) >= SMALLEST_SIDE)
    parts = list(itertools.islice((_correlate(*dates) for dates in blocks if all(map(_is_usable, dates))), BLOCKS))

    def peak(some: Sequence[_Correlation]) -> _Peak:
        values, variance, repeats = (np.sum(each, axis=0) for each in zip(*some, strict=True))
        (down, right), *heights = _highest(values / np.sqrt(variance.clip(variance.max() / 8)))
        shift = start[0] + down * height / level.shape[0], start[1] + right * width / level.shape[1]
        # What is left of a repeating pattern makes false peaks up to twice as high as noise does.
        return _Peak(shift, *(each / float(1 + repeats / len(some)) for each in heights))

    return _Match(peak(parts) if parts else _Peak(start), [peak([part]) for part in parts])


def spread_blocks(shape: tuple[int, int]) -> Iterator[Window]:
    """Every other row and column of the lattice comes first, so that the first blocks already span the scene.

    They start at multiples of their side, as a file's own tiles do.
    """
    height, width = (min(SIDE, length) for length in shape)
    tops, lefts = (
        np.minimum(SIDE * np.linspace(0, count - 1, min(count, PLACES_A_SIDE)).round(), length - side).astype(int)
        for length, side in zip(shape, (height, width), strict=True)
        for count in [-(-length // SIDE)]
    )
    for row, column in ((1, 1), (0, 0), (0, 1), (1, 0)):
        for top, left in itertools.product(tops[row::2].tolist(), lefts[column::2].tolist()):
            yield Window(left, top, width, height)


def _is_usable(date: Pixels) -> bool:
    return bool(date.valid.mean() > 0.25 and date.values[1][date.valid].min() < date.values[1][date.valid].max())


def _correlate(before: Pixels, after: Pixels) -> _Correlation:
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
    return _Correlation(aperiodic, (noise**2 * overlap / overlap.mean()).clip(1e-12), repeats)


def _directions(date: Pixels) -> Field:
    """The gradient, with its length squashed below 1. So depth and contrast do not count, nor does one bright edge."""
    grey = np.where(date.valid, date.values.mean(0, dtype=np.float32), 0).clip(-1e15, 1e15)
    down, right = np.gradient(ndimage.gaussian_filter(grey, 0.8, radius=2))
    gradient = (right + 1j * down) * (date.valid.all() or ndimage.minimum_filter(date.valid, 7))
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


def _highest(surface: Surface) -> _Peak:
    """Of a surface in standard deviations. Its place is that of a parabola through its neighbours."""
    scores, half = (surface - surface.mean()) / max(surface.std(), 1), np.array(surface.shape) // 2
    place = (np.unravel_index(scores.argmax(), scores.shape) + half) % scores.shape - half
    around = _centred(scores)[NEAR - 1 : NEAR + 2, NEAR - 1 : NEAR + 2]
    low, top, high = np.stack([around[:, 1], around[1]], axis=1)
    down, right = (place + (high - low) / (2 * (2 * top - low - high)).clip(1e-6)).tolist()
    return _Peak((down, right), float(scores.max()), float(_without_peak(scores).max()))
