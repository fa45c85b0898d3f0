"""Scenes of any size, predicted as non-overlapping windows at their own resolution."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, UInt8

from quakecd.codec import Status
from quakecd.data.io.windows import cut, grid

WINDOWS_AT_ONCE = 256


class Windows(NamedTuple):
    masks: Bool[np.ndarray, "windows side side"]
    status: Int[np.ndarray, "windows"]
    traces: Sequence[str]
    probabilities: Float[np.ndarray, "windows rows columns"] | None = None
    """For each tile of 32 pixels, the mean probability of the tokens that wrote it."""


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


def detect_scene(
    predict: Predict, before: UInt8[np.ndarray, "height width 3"], after: UInt8[np.ndarray, "height width 3"], side: int
) -> Detection:
    """Windows that cross the right or bottom edge are padded with black, and their answers cropped."""
    shape = before.shape[:2]
    change, answered, statuses, traces = np.zeros(shape, bool), np.zeros(shape, bool), [], []
    for windows in itertools.batched(grid(shape, side), WINDOWS_AT_ONCE):
        pairs = np.array([[cut(date, window) for date in (before, after)] for window in windows])
        answers = predict(pairs)
        for window, mask, status, trace in zip(windows, answers.masks, answers.status, answers.traces, strict=True):
            height, width = change[window].shape
            change[window], answered[window] = mask[:height, :width], status < Status.GRAMMAR_FAILURE
            statuses.append(status)
            traces.append(trace)
    columns = -(-shape[1] // side)
    by_row = [list(row) for row in itertools.batched(traces, columns)]
    return Detection(
        change=change, answered=answered, status=np.reshape(statuses, (-1, columns)), traces=by_row, window=side
    )
