"""The offset between two dates: a shift, and where that is not enough, a rotation and a scale.

Each level of a pyramid proposes a shift. A proposal counts only if the dates, read again at that offset, give one
peak that stands clear of noise and of every other. Coarse levels cover more ground, and so cost more to read: they are
tried only while no proposal has held.
"""

import cmath
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from rasterio import Affine
from rasterio.windows import Window
from scipy import ndimage

from quakecd.data.errors import InputError
from quakecd.data.io.bands import Pixels
from quakecd.data.io.correlation import NEAR, SIGNIFICANT, Peak, Shift, common_peak, correlate, grey_of
from quakecd.data.io.grids import Grid

SIDE, SMALLEST_SIDE = 256, 64
BLOCKS, PLACES_A_SIDE = 16, 8
"""So many blocks are used, from a lattice of places, since much of a mosaic may be empty."""
NEGLIGIBLE, APART = 3, 16
"""In pixels: an offset that is left alone, and one that would spoil a map."""
TURNS = [cmath.rect(1, math.radians(degrees)) for degrees in np.linspace(-6, 6, 9) if degrees]
ZOOMS = [0.925, 0.95, 0.975, 1.025, 1.05, 1.075]
"""Between two of either, a block still matches."""
BETTER = 1.3
"""How much higher a rotation or a scale must raise the peak, to be applied."""

type ReadBoth = Callable[[Grid, Grid], Sequence[Pixels]]
"""Reads the earlier date on the first grid, and the later one on the second."""


class UnevenOffsetError(InputError):
    """No one shift, rotation and scale aligns the dates."""


class Offset(NamedTuple):
    """Where the later date lies against the earlier one, in pixels. It is 0 unless the dates are to be moved."""

    file: str
    down: int = 0
    right: int = 0
    metres: float | None = None
    is_measured: bool = True
    is_related: bool = True
    """False if the scene is large, and yet nothing in the dates matches at any offset."""
    degrees: float = 0
    """Clockwise, about the scene's centre."""
    scale: float = 1

    def motion(self, scene: Grid) -> Affine:
        """From the coordinates of some ground in the earlier date to those in the later."""
        return _motion(scene, (self.down, self.right), cmath.rect(self.scale, math.radians(self.degrees)))


class _Match(NamedTuple):
    peak: Peak
    """Of all the blocks together."""
    by_block: list[Peak]
    places: list[complex]
    """The blocks' centres, right and down of the scene's."""

    def distances(self, shift: Shift) -> Float[np.ndarray, "blocks"]:
        """From the offset of each block that has one of its own."""
        return np.array([math.dist(peak.shift, shift) for peak in self.by_block if peak.is_clear], float)

    def share_within(self, pixels: float) -> float:
        """Of the blocks, those whose own offset is so near the common one."""
        return float((self.distances(self.peak.shift) < pixels).sum() / max(len(self.by_block), 1))

    def improves(self, shift: Shift) -> bool:
        """Whether most blocks come closer to their own offsets."""
        after, before = self.distances(shift), self.distances((0, 0))
        return not len(after) or bool(np.median(after) <= np.median(before) / 2)

    def fitted_factor(self) -> complex:
        """The rotation and scale that the blocks' own offsets show: a median over pairs, which ignores a few."""
        clear = [
            (at, complex(*it.shift[::-1])) for at, it in zip(self.places, self.by_block, strict=True) if it.is_clear
        ]
        slopes = [(first[1] - second[1]) / (first[0] - second[0]) for first, second in itertools.combinations(clear, 2)]
        return 1 + complex(np.median(np.real(slopes)), np.median(np.imag(slopes))) if slopes else 1


class _Found(NamedTuple):
    shift: tuple[int, int] | None
    """None if no proposal held."""
    matches: dict[int, _Match]
    """By level, near that shift. The finest comes first."""

    @property
    def finest(self) -> _Match:
        return next(iter(self.matches.values()))


@dataclasses.dataclass(frozen=True)
class _Search:
    """For a shift, with the later date read through a rotation and a scale: the complex number `factor`."""

    read: ReadBoth
    scene: Grid
    shrinks: Sequence[int]
    factor: complex = 1
    known: dict[tuple[int, Shift], _Match] = dataclasses.field(default_factory=dict, init=False)

    @functools.cached_property
    def found(self) -> _Found:
        finest = self.shrinks[0]
        for level in self.shrinks:
            proposal = self.match(level).peak.shift
            for shrink in dict.fromkeys((finest, level)):
                # Blocks that nearly coincide need no second look. Whole pixels are read with no blur.
                start = (0, 0) if math.hypot(*proposal) < NEAR * shrink else _rounded(proposal)
                match = self.match(shrink, start)
                if not match.peak.is_clear or math.dist(match.peak.shift, proposal) > max(NEAR, 2 * level):
                    continue
                shift = _rounded(match.peak.shift)
                least = max(NEGLIGIBLE, finest) * shrink / finest  # A coarse level is less exact.
                is_worth_it = self.factor != 1 or (math.hypot(*shift) >= least and match.improves(shift))
                return _Found(shift if is_worth_it else (0, 0), {it: self.match(it, start) for it in (finest, shrink)})
        return _Found(None, {finest: self.match(finest)})

    def times(self, factor: complex) -> "_Search":
        return dataclasses.replace(self, factor=self.factor * factor)

    def match(self, shrink: int, start: Shift = (0, 0)) -> _Match:
        """With the later date read at `start`."""
        if (shrink, start) not in self.known:
            blocks = list(self.blocks(shrink, start))
            parts = [correlate(*dates) for _, dates in blocks]

            def in_scene(peak: Peak) -> Peak:
                down, right = start + peak.shift * np.divide(self.scene.shape, self._level(shrink).shape)
                return peak._replace(shift=(float(down), float(right)))

            peak, by_block = common_peak(parts) if parts else Peak((0, 0)), [common_peak([part]) for part in parts]
            self.known[shrink, start] = _Match(in_scene(peak), [*map(in_scene, by_block)], [at for at, _ in blocks])
        return self.known[shrink, start]

    def blocks(self, shrink: int, start: Shift = (0, 0)) -> Iterator[tuple[complex, Sequence[Pixels]]]:
        """Each one's place, and both dates there."""
        level = self._level(shrink)
        moved, centre = level.moved(_motion(self.scene, start, self.factor)), complex(*level.shape[::-1]) / 2
        # The coarser the level, the fewer blocks, so that the ground that is read grows slowly.
        count = max(PLACES_A_SIDE**2 // shrink, 4) if min(level.shape) >= SMALLEST_SIDE else 0
        blocks = (
            (
                (complex(at.col_off + at.width / 2, at.row_off + at.height / 2) - centre) * shrink,
                self.read(level.part(at), moved.part(at)),
            )
            for at in itertools.islice(spread_blocks(level.shape), count)
        )
        sparse, full = list[tuple[complex, Sequence[Pixels]]](), 0
        for place, dates in blocks:
            if all(_is_usable(date, date.valid.size / 4) for date in dates):
                yield place, dates
                if (full := full + 1) == BLOCKS:
                    return
            elif len(sparse) < BLOCKS and all(_is_usable(date, SMALLEST_SIDE**2) for date in dates):
                sparse.append((place, dates))
        if not full:  # A small parcel or a corridor fills no block.
            yield from sparse

    def _level(self, shrink: int) -> Grid:
        height, width = self.scene.shape
        return self.scene.resized((-(-height // shrink), -(-width // shrink)))


def measure_offset(read: ReadBoth, scene: Grid, shrinks: Sequence[int], file: str) -> Offset:
    """`shrinks` are the pyramid's levels, finest first."""
    search = _with_best_factor(_Search(read, scene, shrinks))
    shift, matches = search.found
    for shrink, match in matches.items():
        distances, least = match.distances(shift or (0, 0)), 2 if len(match.by_block) <= 4 else 3
        if (distances >= APART * shrink).sum() >= max(least, len(distances) / 3):  # Fewer may be towers that lean.
            raise UnevenOffsetError(
                f"The offset of {file} from the earlier date differs across the scene, as at a mosaic's seam or in "
                f"hills. Parts would stay {distances.max():.0f} px apart, and their edges be marked as change. Cut the "
                "scene into parts, or warp it by control points, as QGIS's Georeferencer does. --no-register maps it "
                "as it lies."
            )
    if shift is None:
        heights = (search.match(shrink).peak.height for shrink in shrinks)
        is_related = len(search.found.finest.by_block) < BLOCKS or any(height >= SIGNIFICANT for height in heights)
        return Offset(file, is_measured=False, is_related=is_related)
    (scale, angle), metres = cmath.polar(search.factor), scene.resolution and scene.resolution * math.hypot(*shift)
    return Offset(file, *shift, metres if any(shift) else None, degrees=math.degrees(angle), scale=scale)


def _with_best_factor(plain: _Search) -> _Search:
    """A small rotation shows in the blocks' offsets. A larger one smears their peaks, and is found by trial."""
    match, finest = plain.found.finest, plain.shrinks[0]
    if len(match.by_block) < 4 or match.share_within(NEGLIGIBLE * finest) > 0.75:
        return plain

    def is_felt(factor: complex) -> bool:
        return abs(factor - 1) * max(plain.scene.shape) / 2 >= NEGLIGIBLE * finest

    def refined(search: _Search) -> _Search:
        factor = search.found.finest.fitted_factor()
        return search.times(factor) if factor != 1 and is_felt(search.factor * factor) else search

    def height(search: _Search) -> float:
        return search.found.finest.peak.height * (search.found.shift is not None)

    best = refined(plain)
    if best.found.finest.share_within(NEAR / 2 * finest) < 0.5 and (tried := _factor_by_trial(plain)) != 1:
        best = max(best, refined(plain.times(tried)), key=height)
    if not is_felt(best.factor) or height(best) < BETTER * max(match.peak.height, SIGNIFICANT):
        return plain
    return max(best, refined(best), key=height)


def _factor_by_trial(search: _Search) -> complex:
    """On one block of the coarsest level, where most is in view."""
    if not (block := next(search.blocks(search.shrinks[-1]), None)):
        return 1
    before, after = block[1]
    grey, centre = np.where(after.valid, grey_of(after), np.nan), np.divide(after.valid.shape, 2)

    @functools.cache
    def height(factor: complex) -> float:
        matrix = np.array([[factor.real, factor.imag], [-factor.imag, factor.real]])
        turned = ndimage.affine_transform(grey, matrix, centre - matrix @ centre, order=1, cval=np.nan)
        return common_peak([correlate(before, Pixels(np.stack([turned] * 3), np.isfinite(turned)))]).height

    best = max([*TURNS, *ZOOMS], key=height)
    if height(best) < max(height(1), SIGNIFICANT / BETTER):
        return 1
    return max([best, *(best * other for other in (ZOOMS if best in TURNS else TURNS))], key=height)


def _motion(scene: Grid, shift: Shift, factor: complex) -> Affine:
    if factor == 1:
        return Affine.translation(*scene.step(*shift))
    x, y = scene.shape[1] / 2, scene.shape[0] / 2
    turn = Affine(factor.real, -factor.imag, x + shift[1], factor.imag, factor.real, y + shift[0])
    return scene.transform @ turn @ Affine.translation(-x, -y) @ ~scene.transform


def pyramid(shape: tuple[int, int], finest: int, coarsest: int) -> list[int]:
    """Each level halves the one before, until a block spans the scene or its shorter side is too small."""
    shrinks = [finest]
    while max(shape) > SIDE * shrinks[-1] and 2 * shrinks[-1] <= min(coarsest, min(shape) / SMALLEST_SIDE):
        shrinks.append(2 * shrinks[-1])
    return shrinks


def _rounded(shift: Shift) -> tuple[int, int]:
    return round(shift[0]), round(shift[1])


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


def _is_usable(date: Pixels, least: float) -> bool:
    return bool(date.valid.sum() > least and date.values[1][date.valid].min() < date.values[1][date.valid].max())
