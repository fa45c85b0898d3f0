"""The one record of what a model says, from the compiled program to a map, a score or a page."""

import functools
from typing import Any, NamedTuple, Protocol, Self

import jax
import numpy as np
from jaxtyping import Bool, Float, Int, Int8, UInt8

from quakecd.codec import Status
from quakecd.data.corpus.tiling import LabelledWindow
from quakecd.data.traces import claims
from quakecd.data.traces.kinds import region_kinds

type Corner = tuple[int, int]
type Images = UInt8[np.ndarray, "images side side 3"]
type Indexes = tuple[Int[np.ndarray, "_"], Int[np.ndarray, "_"]]
"""Some rows, and some columns."""


class Attention(NamedTuple):
    """Where a model looked as it chose each token."""

    symbols: Int[np.ndarray, "*batch tokens"]
    tiles: Int[np.ndarray, "*batch tokens"]
    """The raster index of the tile that each symbol describes; -1 for a token outside the mask."""
    weights: Float[np.ndarray, "*batch tokens images tiles"]
    """The mean over layers and heads. What is missing from a sum of 1 went to text."""
    peaks: Int[np.ndarray, "*batch tokens layers heads"]
    """The tile that each head attends to most, summed over the images."""


class Prediction(NamedTuple):
    """For one window, or for a batch of them.

    A model gives `confidence` and `built` for each leaf, and `predict_windows` for each pixel.
    """

    mask: Bool[np.ndarray, "*batch height width"]
    status: Any = None
    """A `Status`. None for a mask that was never text."""
    trace: Any = ""
    """Text; or token ids, on the devices."""
    confidence: Float[np.ndarray, "*batch rows columns"] | None = None
    """The probability that the mask should be set."""
    built: Float[np.ndarray, "*batch rows columns"] | None = None
    """The logit that change is built and not removed. It is 0 if the model cannot tell."""
    work: Int[np.ndarray, "*batch 2"] | None = None
    """The answer's tokens, and the positions that the decoder ran for it."""
    attention: Attention | None = None
    unblended: Bool[np.ndarray, "side side"] | None = None
    """The mask that its own tokens drew, if other windows were blended in."""
    in_scene: Bool[np.ndarray, "_ _"] | None = None
    """Another program's mask on the window's ground, at the scene's own resolution."""
    text: Any = None
    """The whole answer, as `trace` is."""
    hidden: Any = None
    """Where cloud hides the ground: a model's probability for each leaf, and from `predict_windows` a mask."""

    def at(self, index: int) -> Self:
        """One window of a batch."""
        return jax.tree.map(lambda rows: rows[index], self, is_leaf=lambda field: isinstance(field, list))

    @property
    def failed(self) -> bool:
        """Whether the answer could not be parsed."""
        return self.status is not None and self.status >= Status.GRAMMAR_FAILURE

    @property
    def change_types(self) -> Int8[np.ndarray, "height width"] | None:
        """BUILT or REMOVED in each region of the mask."""
        return region_kinds(self.mask, self.built)

    def trace_agrees(self, images: Images, valid: Bool[np.ndarray, "side side"]) -> bool | None:
        """With the mask, in the part of the window that the scene reaches. None if that cannot be told."""
        shown = LabelledWindow(images, self.mask & valid, valid, self.change_types)
        return claims.agrees(self.trace, shown, extent(valid))

    def on_map(self, pixels: Indexes, wanted: Bool[np.ndarray, "rows columns"]) -> Self:
        """On a map's grid. `pixels` has the window's row and column for each of the map's."""
        planes = self.mask, self.confidence, self.built, self.hidden
        mask, confidence, built, hidden = jax.tree.map(lambda it: it.take(pixels[0], 0).take(pixels[1], 1), planes)
        hidden = np.zeros_like(wanted) if hidden is None else hidden & wanted
        return self._replace(mask=mask & wanted, confidence=confidence, built=built, hidden=hidden)


class Window(Protocol):
    """A square of a scene, as a model sees it."""

    @property
    def corner(self) -> Corner:
        """Its top and left."""

    @property
    def seen(self) -> tuple[Images, Bool[np.ndarray, "side side"]] | None:
        """Its images, and where they hold imagery."""

    @property
    def wanted(self) -> Bool[np.ndarray, "rows columns"]:
        """With no pixel wanted, it gets no answer, and only lends its imagery to overlapping windows."""


class SceneWindow[W: Window](NamedTuple):
    """A window on its way through `predict_windows`."""

    scene: int | str
    window: W
    prompt: str | None = None
    """In place of the model's own."""
    answer: Prediction | None = None


def extent(valid: Bool[np.ndarray, "side side"]) -> list[int]:
    """The height and the width that hold all of its imagery."""
    return [len(np.trim_zeros(valid.any(axis), "b")) for axis in (1, 0)]


def upsampled(leaves: Float[np.ndarray, "rows columns"], side: int) -> Float[np.ndarray, "{side} {side}"]:
    """Bilinear, between the centres of the leaves."""
    weights = interpolation(len(leaves), side)
    return leaves if len(leaves) == side else weights @ leaves @ weights.T


@functools.cache
def interpolation(leaves: int, side: int) -> Float[np.ndarray, "{side} {leaves}"]:
    """The weight of each leaf at each pixel, along one axis."""
    places = ((np.arange(side) + 0.5) * leaves / side - 0.5).clip(0, leaves - 1)
    return (1 - np.abs(places[:, None] - np.arange(leaves)[None])).clip(0).astype(np.float32)
