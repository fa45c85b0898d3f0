"""Random changes to a training window. They come before its mask is encoded and its trace is written."""

import dataclasses
import re
from typing import Annotated, Self

import numpy as np
from jaxtyping import UInt8
from pydantic import Field

from quakecd.data.corpus.clouds import under_cloud
from quakecd.data.corpus.decoys import DECOYS, MOVES_GROUND, Decoy, resized, with_decoy
from quakecd.data.corpus.tiling import LabelledWindow
from quakecd.train.training.settings import Share

THICK_CLOUD = 0.1
_DIRECTION = re.compile(
    r"\b(left|right|top|bottom|upper|lower|above|below|north|south|east|west|horizontal|vertical)", re.IGNORECASE
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Augment:
    turns: bool = False
    """Flips and quarter turns."""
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
    thick_cloud: Share | None = None
    """The probability that it hides ground on one date. By default, THICK_CLOUD for a model that looks for it."""

    @property
    def never_repeats(self) -> bool:
        zooms = max(self.zoom, self.zoom_out or 1) > 1
        return zooms or any([self.jitter, self.thick_cloud, *self.decoys.values()])

    def under(self, prompt: str | None) -> Self:
        """What keeps a window's own prompt or caption true of its label. Any text may speak of the order of the dates.

        >>> [Augment(turns=True).under(text).turns for text in (None, "Lakes.", "The northern lake.", "北の湖")]
        [True, True, False, False]
        """
        if prompt is None:
            return self
        may_give_direction = _DIRECTION.search(prompt) or any(each.isalpha() and not each.isascii() for each in prompt)
        return dataclasses.replace(self, reverse=0.0, turns=self.turns and not may_give_direction)

    def view(self, rng: np.random.Generator, window: LabelledWindow, crop: int, *, on_change: bool) -> LabelledWindow:
        """A crop, which holds a changed pixel if `on_change`, in one of the eight orientations, and recoloured."""
        side, wanted = len(window.change), crop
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
        kinds = np.zeros((side, side), np.int8) if window.kinds is None else window.kinds
        change, known, kinds = map(move, (window.change, window.known, kinds))
        if crop != wanted:
            nearest = (2 * np.arange(wanted) + 1) * crop // (2 * wanted)
            change, known, kinds = (plane[nearest][:, nearest] for plane in (change, known, kinds))
            pair = np.stack([resized(image, wanted) for image in pair])
        for decoy in DECOYS:
            moves = decoy in MOVES_GROUND
            if self.decoys.get(decoy) and (not moves or len(pair) == 2) and rng.random() < self.decoys[decoy]:
                date = 0 if moves else rng.integers(len(pair))
                pair = np.stack([with_decoy(decoy, rng, it) if at == date else it for at, it in enumerate(pair)])
        if self.reverse and len(pair) == 2 and rng.random() < self.reverse:
            pair, kinds = pair[::-1], -kinds
        view = LabelledWindow(self._recolour(rng, pair) if self.jitter else pair, change, known, kinds)
        return _clouded(rng, view) if self.thick_cloud and rng.random() < self.thick_cloud else view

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


def _clouded(rng: np.random.Generator, view: LabelledWindow) -> LabelledWindow:
    """Hidden ground is taught as no change, so that neither the mask nor the trace speaks of it."""
    pair, date = view.pair.copy(), rng.integers(len(view.pair))
    clouded, hidden = under_cloud(rng, pair[date])
    pair[date], hidden = clouded * view.has_imagery[..., None], hidden & view.has_imagery
    assert view.kinds is not None
    return LabelledWindow(pair, view.change & ~hidden, view.known | hidden, view.kinds * ~hidden, hidden)
