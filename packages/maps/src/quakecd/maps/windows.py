"""Scenes of any size, predicted as non-overlapping windows at their own resolution."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Int8, UInt8

from quakecd.codec import Status
from quakecd.data.io.windows import cut, grid
from quakecd.data.traces.kinds import region_kinds

WINDOWS_AT_ONCE = 256


class Windows(NamedTuple):
    masks: Bool[np.ndarray, "windows side side"]
    status: Int[np.ndarray, "windows"]
    traces: Sequence[str]
    probabilities: Float[np.ndarray, "windows rows columns"] | None = None
    """For each tile of 32 pixels, the mean probability of the tokens that wrote it."""
    built: Float[np.ndarray, "windows leaves leaves"] | None = None
    """For each leaf, the logit that change there is built and not removed. It is 0 if the model cannot tell."""
    confidence: Float[np.ndarray, "windows leaves leaves"] | None = None
    """For each leaf, the model's own probability that it changed."""
    work: Int[np.ndarray, "windows 2"] | None = None
    """The tokens of each answer, and the positions that the decoder ran for it."""

    def leaves(self, index: int) -> Float[np.ndarray, "2 leaves leaves"]:
        """A window's `confidence` and `built`. A model that gives no confidence is sure of each pixel."""
        if self.confidence is None:
            return np.stack([self.masks[index], self.built_by_pixel(index)], dtype=np.float32)
        return np.stack(
            [self.confidence[index], 0 * self.confidence[index] if self.built is None else self.built[index]]
        )

    def built_by_pixel(self, index: int) -> Float[np.ndarray, "side side"]:
        if self.built is None:
            return np.zeros(self.masks.shape[1:], np.float32)
        leaf = self.masks.shape[1] // self.built.shape[1]
        return self.built[index].repeat(leaf, 0).repeat(leaf, 1)


def upsampled(
    leaves: Float[np.ndarray, "planes leaves leaves"], side: int
) -> Float[np.ndarray, "planes {side} {side}"]:
    """Bilinear, between the centres of the leaves."""
    weights = _interpolation(leaves.shape[1], side)
    return leaves if leaves.shape[1] == side else weights @ leaves @ weights.T


@functools.cache
def _interpolation(leaves: int, side: int) -> Float[np.ndarray, "{side} {leaves}"]:
    places = ((np.arange(side) + 0.5) * leaves / side - 0.5).clip(0, leaves - 1)
    return (1 - np.abs(places[:, None] - np.arange(leaves)[None])).clip(0).astype(np.float32)


type Predict = Callable[[UInt8[np.ndarray, "windows 2 side side 3"]], Windows]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Detection:
    change: Bool[np.ndarray, "height width"]
    answered: Bool[np.ndarray, "height width"]
    """False in a window whose answer could not be parsed. `change` is false there too."""
    status: Int[np.ndarray, "rows columns"]
    """The `Status` of each window's answer."""
    traces: list[list[str]]
    """Each window's reasoning, by row and column. Empty if the model writes none."""
    window: int
    """The side of a window in pixels."""
    kinds: Int8[np.ndarray, "height width"] | None = None
    """1 in a region that was built, and -1 in one that was removed. It is 0 elsewhere, and if the model cannot tell."""


def detect_scene(
    predict: Predict, before: UInt8[np.ndarray, "height width 3"], after: UInt8[np.ndarray, "height width 3"], side: int
) -> Detection:
    """Windows that cross the right or bottom edge are padded with black, and their answers cropped."""
    shape = before.shape[:2]
    change, answered, statuses, traces = np.zeros(shape, bool), np.zeros(shape, bool), [], []
    built = np.zeros(shape, np.float16)  # Its pages take no memory until they are written.
    for windows in itertools.batched(grid(shape, side), WINDOWS_AT_ONCE):
        pairs = np.array([[cut(date, window) for date in (before, after)] for window in windows])
        answers = predict(pairs)
        for index, (window, mask, status, trace) in enumerate(zip(windows, *answers[:3], strict=True)):
            height, width = change[window].shape
            change[window], answered[window] = mask[:height, :width], status < Status.GRAMMAR_FAILURE
            if answers.built is not None:
                built[window] = answers.built_by_pixel(index)[:height, :width]
            statuses.append(status)
            traces.append(trace)
    columns = -(-shape[1] // side)
    by_row = [list(row) for row in itertools.batched(traces, columns)]
    return Detection(
        change=change,
        answered=answered,
        status=np.reshape(statuses, (-1, columns)),
        traces=by_row,
        window=side,
        kinds=region_kinds(change, built),
    )
