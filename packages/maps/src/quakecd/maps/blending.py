"""Overlapping windows, blended so that a map does not depend on where its grid of windows lies.

They are cut from two rows of the grid's own windows, so files, arrays and a corpus are blended alike.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from quakecd.data.io.windows import Slices
from quakecd.maps.prediction import Corner, Images, Prediction, SceneWindow, upsampled

SHIFTS = ((43, 107), (85, 214), (126, 45), (172, 153), (215, 84))
"""Of five more grids, in 256ths of a window. Each also cuts the tiles and the leaves in other places."""


class _Shifted(NamedTuple):
    """A window that only lends its answer to those of the grid."""

    corner: Corner
    seen: tuple[Images, Bool[np.ndarray, "side side"]]
    wanted: Bool[np.ndarray, "side side"]


def with_shifted_windows(answered: Iterable[SceneWindow[Any]], side: int) -> Iterator[SceneWindow[Any]]:
    """Before each row of a scene's windows, the shifted ones that begin in it."""
    for _, scene in itertools.groupby(answered, lambda each: each.scene):
        rows = (list(row) for _, row in itertools.groupby(scene, lambda each: each.window.corner[0]))
        for row, below in itertools.pairwise(itertools.chain(rows, [[]])):
            yield from _shifted_windows([*row, *below], side)
            yield from row


def blended(answered: Iterable[SceneWindow[Any]], side: int) -> Iterator[SceneWindow[Any]]:
    """The grid's windows, each with the weighted mean of the answers that reach it."""
    for _, scene in itertools.groupby(answered, lambda each: each.scene):
        shifted = dict[Corner, Prediction]()
        for each in scene:
            corner, answer = each.window.corner, each.answer
            if isinstance(each.window, _Shifted):
                shifted |= {corner: answer} if answer and not answer.failed else {}
            else:
                shifted = {at: other for at, other in shifted.items() if at[0] + side > corner[0]}
                yield each._replace(answer=_blend(corner, answer, shifted, side)) if answer else each


def _shifted_windows(band: Sequence[SceneWindow[Any]], side: int) -> Iterator[SceneWindow[Any]]:
    """Those that begin in the first of two rows. One that would pass the imagery's edge is pushed back inside."""

    def starts(shift: int, length: int) -> list[int]:
        return np.arange(shift * side // 256 - side, length, side).clip(0, max(length - side, 0)).tolist()

    first, grid = band[0], {each.window.corner: each for each in band if each.window.seen}
    top = first.window.corner[0]
    height, width = np.max([(0, 0), *(np.add(at, _extent(each.window.seen[1])) for at, each in grid.items())], axis=0)
    corners = {
        (row, column)
        for down, right in SHIFTS
        for row in starts(down, height)
        if top <= row < top + side
        for column in starts(right, width)
        if row % side or column % side
    }
    for corner in sorted(corners):
        spans = (range(start // side * side, start + side, side) for start in corner)
        under = [grid[at] for at in itertools.product(*spans) if at in grid]
        if any(each.answer and each.answer.confidence is not None for each in under):
            images, valid = map(np.zeros_like, under[0].window.seen)
            for window in (each.window for each in under):
                here, there = _shared(corner, window.corner, side)
                images[:, *here], valid[here] = window.seen[0][:, *there], window.seen[1][there]
            yield SceneWindow(first.scene, _Shifted(corner, (images, valid), valid), first.prompt)


def _blend(corner: Corner, own: Prediction, shifted: dict[Corner, Prediction], side: int) -> Prediction:
    """Each answer counts most at its own window's centre."""
    near = {at: each for at, each in shifted.items() if max(abs(at[0] - corner[0]), abs(at[1] - corner[1])) < side}

    def mean(field: str) -> Float[np.ndarray, "side side"] | None:
        if getattr(own, field) is None:
            return None
        total, weights = np.zeros((2, side, side), np.float32)
        for at, each in ({corner: own} | near).items():
            here, there = _shared(corner, at, side)
            total[here] += upsampled(getattr(each, field), side)[there] * _taper(side)[there]
            weights[here] += _taper(side)[there]
        return total / weights

    return own._replace(confidence=mean("confidence"), built=mean("built"))


def _extent(valid: Bool[np.ndarray, "side side"]) -> list[int]:
    """The height and the width that hold all of its imagery."""
    return [len(np.trim_zeros(valid.any(axis), "b")) for axis in (1, 0)]


def _shared(corner: Corner, other: Corner, side: int) -> tuple[Slices, Slices]:
    """The ground that two windows share, in the pixels of each."""

    def span(offset: int) -> slice:
        return slice(max(offset, 0), side + min(offset, 0))

    down, right = other[0] - corner[0], other[1] - corner[1]
    return (span(down), span(right)), (span(-down), span(-right))


@functools.cache
def _taper(side: int) -> Float[np.ndarray, "side side"]:
    ramp = np.minimum(np.minimum(np.arange(side), np.arange(side)[::-1]) + 1, side / 4).astype(np.float32)
    return np.outer(ramp, ramp)
