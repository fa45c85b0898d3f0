"""What a model says of one window. This imports no raster library, so a model's code can use it."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Bool, Float, Int, Int8, UInt8

from quakecd.codec import Status
from quakecd.data.io.options import ImageryProfile


class Answer(NamedTuple):
    mask: Bool[np.ndarray, "side side"]
    status: Status | None = None
    """None for a mask that was never text."""
    trace: str = ""
    in_scene: Bool[np.ndarray, "rows columns"] | None = None
    """A mask that was made at the scene's own resolution, on the window's footprint."""
    kinds: Int8[np.ndarray, "side side"] | None = None
    """As in `LabelledWindow`."""


class Explanation(NamedTuple):
    """An answer, and where the model looked as it chose each token of the mask."""

    answer: Answer
    symbols: Int[np.ndarray, "tokens"]
    tiles: Int[np.ndarray, "tokens"]
    """The raster index of the tile that each symbol describes."""
    attention: Float[np.ndarray, "tokens 2 tiles"]
    """Over both dates. What is missing from a sum of 1 went to text."""


class Explain(Protocol):
    window: int
    profile: ImageryProfile

    def __call__(self, pairs: UInt8[np.ndarray, "windows 2 side side 3"]) -> Sequence[Explanation]: ...


def trace_of(answer: str) -> str:
    """The text before the mask, without its tags.

    >>> trace_of("<think> A new roof. </think><seg><FG></seg>")
    'A new roof.'
    """
    return answer.partition("<seg>")[0].partition("</think>")[0].replace("<think>", "").strip()
