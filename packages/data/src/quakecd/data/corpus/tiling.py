"""Cutting a scene into square windows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Bool, Shaped, UInt8

    from quakecd.data.io.labels import Label
    from quakecd.data.io.rasters import Image

WINDOW = 256
type Window = tuple[slice, slice]


class LabelledWindow(NamedTuple):
    """One window of a labelled pair."""

    pair: UInt8[np.ndarray, "2 side side 3"]
    change: Bool[np.ndarray, "side side"]
    known: Bool[np.ndarray, "side side"]
    """Where both dates and the label have a value."""

    def to_bytes(self) -> bytes:
        return self.pair.tobytes() + np.packbits([self.change, self.known]).tobytes()

    @classmethod
    def from_bytes(cls, content: bytes, side: int) -> LabelledWindow:
        pixels, bits = np.split(np.frombuffer(content, np.uint8), [6 * side**2])
        return cls(pixels.reshape(2, side, side, 3), *np.unpackbits(bits).view(bool).reshape(2, side, side))


class Placed(NamedTuple):
    top: int
    left: int
    tile: LabelledWindow


def grid(shape: tuple[int, ...], side: int) -> list[Window]:
    """Windows in raster order that cover each pixel once. The last of a row or a column may reach past the edge."""
    tops, lefts = range(0, shape[0], side), range(0, shape[1], side)
    return [(slice(top, top + side), slice(left, left + side)) for top in tops for left in lefts]


def cut(scene: Shaped[np.ndarray, "height width *bands"], window: Window) -> Shaped[np.ndarray, "rows columns *bands"]:
    """A window's pixels, with zeros beyond the scene's edge."""
    inside = scene[window]
    whole = np.zeros((*(part.stop - part.start for part in window), *scene.shape[2:]), scene.dtype)
    whole[: inside.shape[0], : inside.shape[1]] = inside
    return whole


def spread[T](items: Sequence[T], most: int) -> list[T]:
    """At most so many items, evenly spaced."""
    return [items[index] for index in np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int)]


def cut_tiles(before: Image, after: Image, label: Label, side: int) -> Iterator[Placed]:
    """The tiles with any known ground. The rest of each is blacked out, so that "no change" is right there."""
    all_known = before.valid & after.valid & label.known
    for window in grid(all_known.shape, side):
        if (known := cut(all_known, window)).any():
            pair = np.stack([cut(before.pixels, window), cut(after.pixels, window)])
            if not known.all():
                pair *= known[None, ..., None]
            yield Placed(
                window[0].start, window[1].start, LabelledWindow(pair, cut(label.change, window) & known, known)
            )
