"""Random changes to a training window. They come before its mask is encoded and its trace is written."""

import dataclasses

import numpy as np
from jaxtyping import UInt8

from quakecd.data.corpus.tiling import LabelledWindow
from quakecd.train.method.stage import Share


@dataclasses.dataclass(frozen=True, kw_only=True)
class Augment:
    turns: bool = False
    """Flips and quarter turns."""
    reverse: Share = 0.0
    """How often the dates change places, so that what was built is seen as removed."""
    jitter: Share = 0.0
    """How far brightness, contrast and tint stray, for each date by itself."""

    def view(self, rng: np.random.Generator, window: LabelledWindow, crop: int, *, on_change: bool) -> LabelledWindow:
        """A crop, which holds a changed pixel if `on_change`, in one of the eight orientations, and recoloured."""
        side = len(window.change)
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
        if self.reverse and rng.random() < self.reverse:
            pair = pair[::-1]
        return LabelledWindow(
            self._recolour(rng, pair) if self.jitter else pair, move(window.change), move(window.known)
        )

    def _recolour(
        self, rng: np.random.Generator, pair: UInt8[np.ndarray, "2 side side 3"]
    ) -> UInt8[np.ndarray, "2 side side 3"]:
        brightness, contrast = 1 + rng.uniform(-self.jitter, self.jitter, (2, 2, 1, 1))
        gain = brightness + rng.uniform(-self.jitter, self.jitter, (2, 1, 3)) / 3
        side = pair.shape[2]
        # Whole rows at a time: NumPy is slow along an axis of three.
        scale, offset = (
            np.tile(part, side).astype(np.float32) for part in (gain * contrast, 128 * gain * (1 - contrast))
        )
        return (pair.reshape(2, side, -1) * scale + offset + 0.5).clip(0, 255).astype(np.uint8).reshape(pair.shape)
