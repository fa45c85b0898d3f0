"""Buildings that are added to a labelled pair, with the labels that follow. This imports no raster library."""

import cmath
import dataclasses
import itertools
from collections.abc import Iterable
from typing import Self

import numpy as np
from jaxtyping import Bool, Float, UInt8
from PIL import Image, ImageDraw, ImageFilter
from scipy import ndimage

from quakecd.data.corpus.decoys import shifted, with_decoy
from quakecd.data.corpus.tiling import BUILT, REMOVED, LabelledWindow
from quakecd.data.io.windows import resized

FINE = 2
"""Buildings are drawn at this scale and then reduced, for smooth edges."""
STANDS, HALL_STANDS = 0.55, 0.3
"""The share of drawn buildings that are there on both dates. Fewer halls are, as only a new one resembles cloud."""
ROOFS_GRAIN, CLOUDS_GRAIN = (3, 0.06), (1, 0.01)
"""Its size in pixels, and its greatest deviation. Most halls have cloud's, or a model tells the two apart by grain."""
VAST_HALLS, MOST_COVERED = 0.25, 0.9
"""The share of halls that are longer than a window, and how much of one they may cover: all white could be cloud."""
ROOFS = np.array([(128, 128, 128), (128, 128, 128), (150, 135, 115), (170, 100, 80), (110, 125, 150)], float)
FITTINGS = (-0.7, -0.6, 0.03, 0.08, 0.5), (0.7, 0.6, 0.25, 0.35, 1.4)
"""The least and the most of each value in `_Building.fittings`."""
MOST_LEAN = 5
"""How many pixels a copied building is moved."""

Colour = Float[np.ndarray, "3"]
Mask = Bool[np.ndarray, "side side"]


@dataclasses.dataclass(frozen=True)
class _Sight:
    """One date's view. Places and directions are complex numbers, in pixels."""

    lean: complex
    """How far a roof seems to slide, for each unit of its height."""
    shadow: complex
    darkness: float
    light: Colour

    @classmethod
    def random(cls, rng: np.random.Generator) -> Self:
        lean, shadow = (cmath.rect(rng.uniform(*span), rng.uniform(0, 2 * np.pi)) for span in ((0, 0.7), (0.2, 1.1)))
        return cls(lean, shadow, rng.uniform(80, 210), rng.uniform(0.8, 1.15) * rng.uniform(0.95, 1.05, 3))


@dataclasses.dataclass(frozen=True)
class _Building:
    centre: complex
    along: complex
    across: complex
    """Each is half of a side."""
    height: float
    roof: Colour
    wall: Colour
    slope: float
    """The brightness of one half of the roof."""
    storey: float
    bays: int
    fittings: Float[np.ndarray, "fittings 5"]
    """What stands on the roof: its place and size along and across, and its brightness."""

    @classmethod
    def random(cls, rng: np.random.Generator, side: int, *, stands: bool) -> Self:
        """Most towers stand, as in a real town. Some do not, so that a wall is no sign that nothing changed."""
        is_tall, heading = rng.random() < (0.6 if stands else 0.15), cmath.rect(1, rng.uniform(0, np.pi))
        length = float(np.exp(rng.uniform(np.log(18 if is_tall else 11), np.log(55 if is_tall else 36))))
        width, is_flat = max(length * rng.uniform(0.3, 0.9), 7.5), is_tall or rng.random() < 0.3
        return cls(
            centre=complex(*rng.uniform(0, side, 2)),
            along=length * heading,
            across=width * 1j * heading,
            height=rng.uniform(20, 120) if is_tall else rng.uniform(2, 10),
            roof=rng.choice(ROOFS) * rng.uniform(0.55, 1.9) + rng.normal(0, 4, 3),
            wall=rng.uniform(110, 240) * (1 + rng.uniform(-0.05, 0.15) * np.array([1, 0, -1])),
            slope=1 if is_flat else rng.uniform(0.65, 0.95),
            storey=rng.uniform(5, 9),
            bays=int(rng.integers(1, 9)),
            fittings=rng.uniform(*FITTINGS, (is_flat * rng.integers(7), 5)),
        )

    def as_hall(self, rng: np.random.Generator) -> Self:
        """Large, low and all but white. Its straight edges and its shadow tell it from a cloud."""
        heading = self.along / abs(self.along) if rng.random() < 0.75 else 1  # Many streets run north and south.
        along = heading * (rng.uniform(130, 320) if rng.random() < VAST_HALLS else rng.uniform(22, 130))
        ridge = np.array([[0, 0, 1, rng.uniform(0.005, 0.03), rng.uniform(0.8, 0.95)]])
        return dataclasses.replace(
            self,
            along=along,
            across=1j * along * rng.uniform(0.4, 0.95),
            height=rng.uniform(3, 14),
            roof=rng.uniform(190, 280) + rng.normal(0, 3, 3),
            slope=min(rng.uniform(0.88, 1.08), 1),
            fittings=ridge[: int(rng.random() < 0.3)],
        )

    def corners(self, along: float = 0, across: float = 0, length: float = 1, width: float = 1) -> list[complex]:
        """Of the footprint, or of a part of it."""
        signs = (1, 1), (1, -1), (-1, -1), (-1, 1)
        return [self.centre + (along + a * length) * self.along + (across + b * width) * self.across for a, b in signs]

    def draw(self, layer: Image.Image, sight: _Sight) -> None:
        pen, top = ImageDraw.Draw(layer), self.height * sight.lean

        def fill(corners: Iterable[complex], colour: Colour, shift: complex = 0) -> None:
            _fill(pen, (it + shift for it in corners), *(colour * sight.light).clip(0, 255), 255)

        for first, second in self._walls():
            outward = (first + second) / 2 - self.centre
            if (outward.conjugate() * top).real >= 0:
                continue  # It is under the roof.
            wall = self.wall * (0.72 - 0.28 * np.cos(cmath.phase(outward / sight.shadow)))
            fill([first, second, second + top, first + top], wall)
            bay, pane = (second - first) / self.bays, 0.45 * self.storey * sight.lean
            for level, at in itertools.product(np.arange(2, self.height - self.storey, self.storey), range(self.bays)):
                left, right = first + (at + 0.12) * bay, first + (at + 0.88) * bay
                fill([left, right, right + pane, left + pane], 0.5 * wall, level * sight.lean)
        fill(self.corners(), self.roof, top)
        fill(self.corners(across=0.5, width=0.5), self.roof * self.slope, top)
        for *box, brightness in self.fittings:
            fill(self.corners(*box), 0.45 * self.roof, top + 2 * sight.shadow)
            fill(self.corners(*box), brightness * self.roof, top)

    def sweep(self, layer: Image.Image, direction: complex, *colour: float) -> None:
        """Fills all that it covers, as seen or lit from a direction."""
        pen, top = ImageDraw.Draw(layer), self.height * direction
        _fill(pen, self.corners(), *colour)
        for first, second in self._walls():
            _fill(pen, [first, second, second + top, first + top], *colour)

    def outline(self, side: int, sight: _Sight) -> Mask:
        self.sweep(layer := Image.new("L", (FINE * side,) * 2), sight.lean, 1)
        return np.asarray(layer)[::FINE, ::FINE] > 0

    def _walls(self) -> Iterable[tuple[complex, complex]]:
        corners = self.corners()
        return itertools.pairwise([*corners, corners[0]])


def with_drawn_buildings(
    rng: np.random.Generator, window: LabelledWindow, *, removals: bool, halls: bool = False
) -> LabelledWindow:
    """Houses and towers, each date's under its own sun and from its own angle. Only those on one date are change.

    Without `removals`, none is on the earlier date alone: some labels mark only what is new.
    """
    assert window.kinds is not None
    side, sights = len(window.change), [_Sight.random(rng) for _ in window.pair]
    has_imagery = window.pair.any((0, -1))  # Black may be labelled as known, to teach "no change" there.
    taken, kinds, new = window.change | ~window.known | ~has_imagery, window.kinds.copy(), np.zeros_like(window.change)
    by_date: list[list[_Building]] = [[], []]
    for _ in range(rng.integers(2, 9)):
        stands = rng.random() < (HALL_STANDS if halls else STANDS)
        dates = (0, 1) if stands else (int(rng.integers(2)) if removals else 1,)
        building = _Building.random(rng, side, stands=stands)
        building = building.as_hall(rng) if halls else building
        outline = np.any([building.outline(side, sights[date]) for date in dates], axis=0)
        if (outline & taken).any() or outline.mean() > MOST_COVERED:
            continue
        taken |= outline
        for date in dates:
            by_date[date].append(building)
        if len(dates) == 1:
            new |= outline
            kinds[outline] = BUILT if dates[0] else REMOVED
    grain = CLOUDS_GRAIN if halls and rng.random() < 0.7 else ROOFS_GRAIN
    pair = np.stack([_drawn_on(rng, *each, grain) for each in zip(window.pair, by_date, sights, strict=True)])
    # Beside change that has no type, a trace would take the drawn buildings' types for the whole mask's.
    if (window.change & (window.kinds == 0)).any():
        kinds = window.kinds
    return window._replace(pair=pair * has_imagery[None, ..., None], change=window.change | new, kinds=kinds)


def with_standing_buildings(rng: np.random.Generator, window: LabelledWindow) -> LabelledWindow:
    """Copies some that were built to the earlier date, leaning and in another light. They are then no change.

    Labels seldom show a house that stays while all the ground around it changes, as in a flood or a felled wood.
    """
    assert window.kinds is not None
    regions, count = ndimage.label(window.kinds == BUILT)
    chosen = np.append(False, rng.random(count) < rng.uniform(0.3, 1))[regions]
    if not chosen.any():
        return window
    (before, after), lean = window.pair, rng.integers(-MOST_LEAN, MOST_LEAN + 1, size=2)
    for decoy in ("colour", "blur") if rng.random() < 0.3 else ("colour",):
        after = with_decoy(decoy, rng, after)
    roofs = ndimage.uniform_filter(ndimage.maximum_filter(chosen, 5).astype(np.float32), 3)[..., None]
    share, moved = (shifted(it, lean) for it in (roofs, after.astype(np.float32)))
    share = share * (window.pair.any((0, -1)) & (chosen | ~window.change))[..., None]
    before = (before + share * (moved - before) + 0.5).astype(np.uint8)
    pair = np.stack([before, window.pair[1]])
    return window._replace(pair=pair, change=window.change & ~chosen, kinds=window.kinds * ~chosen)


def _drawn_on(
    rng: np.random.Generator,
    image: UInt8[np.ndarray, "side side 3"],
    buildings: list[_Building],
    sight: _Sight,
    grain: tuple[int, float],
) -> UInt8[np.ndarray, "side side 3"]:
    side = len(image)
    layer = Image.new("RGBA", (FINE * side,) * 2)
    for building in buildings:
        building.sweep(layer, sight.shadow, 8, 12, 24, sight.darkness)
    for building in buildings:
        building.draw(layer, sight)
    # Premultiplied, so that blurring leaves no dark fringe.
    soft = layer.convert("RGBa").reduce(FINE).filter(ImageFilter.GaussianBlur(rng.uniform(0, 1)))
    drawn = np.frombuffer(soft.tobytes(), np.uint8).reshape(side, side, 4).astype(np.float32)
    size, most = grain
    gain = 1 + rng.uniform(0, most) * resized(rng.standard_normal((side // size,) * 2, np.float32), side)[..., None]
    return (image * (1 - drawn[..., 3:] / 255) + drawn[..., :3] * gain + 0.5).clip(0, 255).astype(np.uint8)


def _fill(pen: ImageDraw.ImageDraw, corners: Iterable[complex], *colour: float) -> None:
    pen.polygon([(FINE * it.real, FINE * it.imag) for it in corners], fill=tuple(map(round, colour)))
