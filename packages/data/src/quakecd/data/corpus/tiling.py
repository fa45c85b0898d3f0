"""A labelled window, as a corpus stores it and as training reads it. This imports no raster library."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Int8, UInt8

BUILT, REMOVED = 1, -1
KINDS = {"built": BUILT, "removed": REMOVED}


class LabelledWindow(NamedTuple):
    """One window of a labelled pair, or a batch of them."""

    pair: UInt8[np.ndarray, "*batch images side side 3"]
    """Both dates, or one image."""
    change: Bool[np.ndarray, "*batch side side"]
    known: Bool[np.ndarray, "*batch side side"]
    """Where every image and the label have a value."""
    kinds: Int8[np.ndarray, "*batch side side"] | None = None
    """BUILT or REMOVED where a changed pixel is known to be so, and elsewhere 0."""

    def blacked_out(self) -> Self:
        """With unlabelled ground black in both dates, so that "no change" is the right answer there."""
        return self if self.known.all() else self._replace(pair=self.pair * self.known[None, ..., None])

    def to_bytes(self) -> bytes:
        kinds = [self.kinds == BUILT, self.kinds == REMOVED] if self.kinds is not None and self.kinds.any() else []
        return self.pair.tobytes() + np.packbits([self.change, self.known, *kinds]).tobytes()

    @classmethod
    def from_bytes(cls, content: bytes, side: int) -> Self:
        pixels, bits = np.split(np.frombuffer(content, np.uint8), [6 * side**2])
        change, known, *kinds = np.unpackbits(bits).view(bool).reshape(-1, side, side)
        signs = np.subtract(*kinds, dtype=np.int8) if kinds else np.zeros((side, side), np.int8)
        return cls(pixels.reshape(2, side, side, 3), change, known, signs)


def spread[T](items: Sequence[T], most: int) -> list[T]:
    """At most so many items, evenly spaced."""
    return [items[index] for index in np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int)]
