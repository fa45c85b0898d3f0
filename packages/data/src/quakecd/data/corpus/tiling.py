"""A labelled window, as a corpus stores it and as training reads it. This imports no raster library."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Int8, UInt8

BUILT, REMOVED = 1, -1
KINDS = {"built": BUILT, "removed": REMOVED}


def has_imagery(
    images: UInt8[np.ndarray, "images side side 3"], known: Bool[np.ndarray, "side side"]
) -> Bool[np.ndarray, "side side"]:
    """Missing imagery is black. Other ground that is not known, such as unlabelled ground, keeps its pixels."""
    return known | images.any((0, -1))


class LabelledWindow(NamedTuple):
    """One window of a labelled pair, or a batch of them."""

    pair: UInt8[np.ndarray, "*batch images side side 3"]
    """Both dates, or one image."""
    change: Bool[np.ndarray, "*batch side side"]
    known: Bool[np.ndarray, "*batch side side"]
    """Where every image and the label have a value."""
    kinds: Int8[np.ndarray, "*batch side side"] | None = None
    """BUILT or REMOVED where a changed pixel is known to be so, and elsewhere 0."""
    hidden: Bool[np.ndarray, "*batch side side"] | None = None
    """Where augmentation put thick cloud. It is never stored."""

    def blacked_out(self) -> Self:
        """With unlabelled ground black in every image."""
        return self if self.known.all() else self._replace(pair=self.pair * self.known[None, ..., None])

    @property
    def has_imagery(self) -> Bool[np.ndarray, "side side"]:
        return has_imagery(self.pair, self.known)

    @property
    def has_unknown_ground(self) -> bool:
        """Whether some imagery is unlabelled. Black is no imagery, and "nothing" is the right answer there."""
        return not self.known.all() and bool((self.pair.any((-4, -1)) & ~self.known).any())

    def to_bytes(self) -> bytes:
        return self.pair.tobytes() + self.packed_masks()

    def packed_masks(self) -> bytes:
        kinds = [self.kinds == BUILT, self.kinds == REMOVED] if self.kinds is not None and self.kinds.any() else []
        return np.packbits([self.change, self.known, *kinds]).tobytes()

    @classmethod
    def from_bytes(cls, content: bytes, side: int, images: int = 2) -> Self:
        pixels, bits = np.split(np.frombuffer(content, np.uint8), [3 * images * side**2])
        change, known, *kinds = np.unpackbits(bits).view(bool).reshape(-1, side, side)
        signs = np.subtract(*kinds, dtype=np.int8) if kinds else np.zeros((side, side), np.int8)
        return cls(pixels.reshape(images, side, side, 3), change, known, signs)


def spread[T](items: Sequence[T], most: int) -> list[T]:
    """At most so many items, evenly spaced."""
    return [items[index] for index in np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int)]
