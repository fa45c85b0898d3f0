"""Random changes to a training window. They come before its mask is encoded and its trace is written."""

import dataclasses
import re
from typing import Annotated, Self, TypedDict

import numpy as np
from jaxtyping import UInt8
from PIL import Image
from pydantic import Field

from quakecd.data.corpus.buildings import with_drawn_buildings, with_standing_buildings
from quakecd.data.corpus.clouds import Form, under_cloud
from quakecd.data.corpus.decoys import DECOYS, MOVES_GROUND, Decoy, with_decoy, with_noise
from quakecd.data.corpus.metadata import ANY, BUILDINGS
from quakecd.data.corpus.tiling import LabelledWindow
from quakecd.data.io.windows import resized
from quakecd.train.training.bounds import Share

THICK_CLOUD = 0.1
_DIRECTION = re.compile(
    r"\b(left|right|top|bottom|upper|lower|above|below|north|south|east|west|horizontal|vertical)", re.IGNORECASE
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Augment:
    turns: bool = False
    """Flips and quarter turns."""
    rotate: Share = 0.0
    """The probability of a turn by any angle and a shift. Beyond the window, the ground is its mirror image."""
    reverse: Share = 0.0
    """The probability that the dates change places, so that what was built is seen as removed."""
    jitter: Share = 0.0
    """How far brightness, contrast and tint stray, for each date by itself."""
    zoom: Annotated[float, Field(ge=1, le=4)] = 1.0
    """In half of the views both dates are enlarged or shrunk, by up to this factor. Only a crop can shrink."""
    zoom_out: Annotated[float, Field(ge=1, le=4)] | None = None
    """The most by which they are shrunk, if that is not `zoom`."""
    decoys: dict[Decoy, Share] = dataclasses.field(default_factory=dict, hash=False)
    """The probability of each, on one of the dates."""
    drawn_buildings: Share = 0.0
    """The probability that houses and towers are drawn on a pair. Those on one date only are labelled as change."""
    white_halls: Share = 0.0
    """The share of those pairs on which they are all large white halls, which are not cloud."""
    standing_buildings: Share = 0.0
    """The probability that some of what was built is copied to the earlier date, and so is no change."""
    thick_cloud: Share | None = None
    """The probability that it hides ground on one date. By default, THICK_CLOUD for a model that looks for it."""
    small_cloud: Share = 0.0
    """The share of that cloud which is in streaks, or in puffs of a building's size."""
    round_cloud: Share = 0.4
    """The share of the rest which is in round puffs. What is left is ragged."""
    clipped_cloud: Share = 0.0
    """The share of all that cloud which is overexposed to flat white."""
    noise: Share = 0.0
    """The probability of sensor or JPEG noise on each date. It comes last, so it also covers what was drawn."""

    @property
    def never_repeats(self) -> bool:
        zooms = max(self.zoom, self.zoom_out or 1) > 1
        buildings = self.drawn_buildings, self.standing_buildings
        return zooms or any([self.rotate, self.jitter, self.noise, self.thick_cloud, *buildings, *self.decoys.values()])

    def under(self, prompt: str | None, target: str | None = None) -> Self:
        """What keeps a window's label true of its own prompt or caption, or else of its target.

        Any text may speak of the order of the dates, and only some targets take a new building for change.

        >>> [Augment(turns=True).under(text).turns for text in (None, "Lakes.", "The northern lake.", "北の湖")]
        [True, True, False, False]
        >>> [Augment(drawn_buildings=1).under(None, name).drawn_buildings for name in ("any", "ponds", None)]
        [1, 0.0, 0.0]
        """
        if prompt is None:
            return self if target in (BUILDINGS, ANY) else dataclasses.replace(self, drawn_buildings=0.0)
        may_give_direction = _DIRECTION.search(prompt) or any(each.isalpha() and not each.isascii() for each in prompt)
        turns = self.turns and not may_give_direction
        return dataclasses.replace(
            self, turns=turns, rotate=0.0, reverse=0.0, drawn_buildings=0.0, standing_buildings=0.0
        )

    def view(self, rng: np.random.Generator, window: LabelledWindow, crop: int, *, on_change: bool) -> LabelledWindow:
        """A crop, which holds a changed pixel if `on_change`, in one of the eight orientations, and recoloured."""
        side, wanted = len(window.change), crop
        if window.kinds is None:
            window = window._replace(kinds=np.zeros((side, side), np.int8))
        if _happens(rng, self.rotate):
            rotated = _rotated(rng, window)
            window = rotated if (rotated.change if on_change else rotated.known).any() else window
        least, most = 1 / self.zoom, self.zoom_out or self.zoom
        if least < most and rng.random() < 0.5:
            crop = min(round(crop * least * (most / least) ** rng.random()), side)
        corner = rng.integers(side - crop + 1, size=2)
        if on_change and crop < side:
            pixel = np.array(divmod(rng.choice(np.flatnonzero(window.change)), side))
            corner = (pixel - rng.integers(crop, size=2)).clip(0, side - crop)
        rows, columns = (slice(start, start + crop) for start in corner)
        swap, down, across = 1 - 2 * rng.integers(2, size=3) * self.turns

        def move(plane: np.ndarray) -> np.ndarray:
            plane = plane[..., rows, columns][..., ::down, ::across]
            return np.ascontiguousarray(plane.swapaxes(-1, -2) if swap < 0 else plane)

        # As one item, a pixel's three bytes are copied several times faster.
        pair = move(window.pair.view("V3")[..., 0])[..., None].view(np.uint8)
        assert window.kinds is not None
        change, known, kinds = map(move, (window.change, window.known, window.kinds))
        if crop != wanted:
            nearest = (2 * np.arange(wanted) + 1) * crop // (2 * wanted)
            change, known, kinds = (plane[nearest][:, nearest] for plane in (change, known, kinds))
            pair = np.stack([resized(image, wanted) for image in pair])
        view = self._disturbed(rng, LabelledWindow(pair, change, known, kinds))
        if len(pair) == 2 and _happens(rng, self.reverse):
            assert view.kinds is not None
            view = view._replace(pair=view.pair[::-1], kinds=-view.kinds)
        if self.jitter:
            view = view._replace(pair=self._recolour(rng, view.pair))
        if _happens(rng, self.thick_cloud):
            view = _clouded(rng, view, self._cloud_form(rng), clipped=_happens(rng, self.clipped_cloud))
        if self.noise:
            noisy = (with_noise(rng, image) if _happens(rng, self.noise) else image for image in view.pair)
            view = view._replace(pair=np.stack([*noisy]) * (view.pair > 0))  # Black stays no imagery.
        return view

    def _cloud_form(self, rng: np.random.Generator) -> Form:
        if _happens(rng, self.small_cloud):
            return "small"
        return "round" if _happens(rng, self.round_cloud) else "ragged"

    def _disturbed(self, rng: np.random.Generator, view: LabelledWindow) -> LabelledWindow:
        is_pair = len(view.pair) == 2
        if is_pair and _happens(rng, self.standing_buildings):
            view = with_standing_buildings(rng, view)
        if is_pair and _happens(rng, self.drawn_buildings):
            view = with_drawn_buildings(rng, view, removals=self.reverse > 0, halls=_happens(rng, self.white_halls))
        images = list(view.pair)
        for decoy in DECOYS:
            moves = decoy in MOVES_GROUND
            if (is_pair or not moves) and _happens(rng, self.decoys.get(decoy)):
                date = 0 if moves else rng.integers(len(images))
                images[date] = with_decoy(decoy, rng, images[date])
        return view._replace(pair=np.stack(images))

    def _recolour(
        self, rng: np.random.Generator, pair: UInt8[np.ndarray, "images side side 3"]
    ) -> UInt8[np.ndarray, "images side side 3"]:
        brightness, contrast = 1 + rng.uniform(-self.jitter, self.jitter, (2, len(pair), 1, 1))
        gain = brightness + rng.uniform(-self.jitter, self.jitter, (len(pair), 1, 3)) / 3
        side = pair.shape[2]
        # Whole rows at a time: NumPy is slow along an axis of three.
        scale, offset = (
            np.tile(part, side).astype(np.float32) for part in (gain * contrast, 128 * gain * (1 - contrast))
        )
        return (
            (pair.reshape(len(pair), side, -1) * scale + offset + 0.5).clip(0, 255).astype(np.uint8).reshape(pair.shape)
        )


AugmentKeys = TypedDict("AugmentKeys", Augment.__annotations__, total=False)  # type: ignore[misc]
"""Some of its keys, which a stage sets otherwise than its recipe."""


def _happens(rng: np.random.Generator, probability: float | None) -> bool:
    """What is turned off draws no random number."""
    return bool(probability and rng.random() < probability)


def _rotated(rng: np.random.Generator, window: LabelledWindow) -> LabelledWindow:
    side, turn = len(window.change), np.exp(2j * np.pi * rng.random())
    margin = side // 2
    start = complex(*rng.uniform(-0.25, 0.25, 2)) * side + (1 + 1j) * (margin + side / 2 - turn * side / 2)
    matrix = turn.real, -turn.imag, start.real, turn.imag, turn.real, start.imag

    def moved(image: UInt8[np.ndarray, "side side 3"], resample: Image.Resampling) -> UInt8[np.ndarray, "side side 3"]:
        mirrored = Image.fromarray(np.pad(image, [(margin, margin)] * 2 + [(0, 0)], mode="symmetric"))
        return np.asarray(mirrored.transform((side, side), Image.Transform.AFFINE, matrix, resample))

    assert window.kinds is not None
    labels = np.stack([window.change, window.known, window.kinds], axis=-1).view(np.uint8)
    change, known, kinds = np.moveaxis(moved(labels, Image.Resampling.NEAREST), -1, 0)
    pair = np.stack([moved(image, Image.Resampling.BICUBIC) for image in window.pair])
    return LabelledWindow(pair, change > 0, known > 0, kinds.view(np.int8))


def _clouded(rng: np.random.Generator, view: LabelledWindow, form: Form, *, clipped: bool) -> LabelledWindow:
    """Hidden ground is taught as no change, so that neither the mask nor the trace speaks of it."""
    pair, date = view.pair.copy(), rng.integers(len(view.pair))
    clouded, hidden = under_cloud(rng, pair[date], form, clipped=clipped)
    pair[date], hidden = clouded * view.has_imagery[..., None], hidden & view.has_imagery
    assert view.kinds is not None
    return LabelledWindow(pair, view.change & ~hidden, view.known | hidden, view.kinds * ~hidden, hidden)
