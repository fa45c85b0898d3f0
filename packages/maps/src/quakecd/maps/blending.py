"""Overlapping windows, blended so that a map does not depend on where its grid of windows lies.

They are cut from two rows of the grid's own windows, so files, arrays and a corpus are blended alike.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float

from quakecd.maps.prediction import Corner, Images, Prediction, SceneWindow, extent, interpolation

SHIFTS = ((51, 102), (102, 205), (154, 51), (205, 154))
"""Of four more grids, in 256ths of a window. Fifths of a window also cut its tiles and leaves in fifths."""
TURNS = ((1, False), (2, False), (3, True), (0, True))
"""For each of those grids, its windows' quarter turns, and whether they are then flipped."""
UPRIGHT = 0, False
TAPER = 1 / 16
"""The share of a window's side, at each edge, over which its weight rises."""
OVERHANG, LEAST_INSIDE = 1 / 8, 1 / 4
"""In shares of a window's side, at the imagery's edge. See `_starts`."""
LEAST_CONFIDENCE = 0.1
"""A shifted window is skipped unless the grid's own answers pass this somewhere under it."""


class _Shifted(NamedTuple):
    """A window that only lends its answer to those of the grid."""

    corner: Corner
    seen: tuple[Images, Bool[np.ndarray, "side side"]]
    wanted: Bool[np.ndarray, "side side"]
    turn: tuple[int, bool]

    @classmethod
    def of(cls, corner: Corner, images: Images, valid: Bool[np.ndarray, "side side"], turn: tuple[int, bool]) -> Self:
        quarters, step = turn[0], -1 if turn[1] else 1
        seen = np.rot90(images, quarters, (1, 2))[:, ::step], np.rot90(valid, quarters)[::step]
        return cls(corner, seen, valid, turn)

    def upright(self, answer: Prediction) -> Prediction:
        """The planes that are blended, as they lie on the ground."""
        quarters, step = self.turn[0], -1 if self.turn[1] else 1
        planes = {name: it for name in ("confidence", "built", "hidden") if (it := getattr(answer, name)) is not None}
        return answer._replace(**{name: np.rot90(it[::step], -quarters) for name, it in planes.items()})


def with_shifted_windows(answered: Iterable[SceneWindow[Any]], side: int, *, turns: bool) -> Iterator[SceneWindow[Any]]:
    """Before each row of a scene's windows, the shifted ones that begin in it.

    With `turns`, each grid has its own orientation. A model's mistakes depend on that, so more of them average out.
    """
    for _, scene in itertools.groupby(answered, lambda each: each.scene):
        rows = (list(row) for _, row in itertools.groupby(scene, lambda each: each.window.corner[0]))
        for row, below in itertools.pairwise(itertools.chain(rows, [[]])):
            yield from _shifted_windows([*row, *below], side, TURNS if turns else [UPRIGHT] * len(SHIFTS))
            yield from row


def blended(answered: Iterable[SceneWindow[Any]], side: int) -> Iterator[SceneWindow[Any]]:
    """The grid's windows, each with the weighted mean of the answers that reach it."""
    for _, scene in itertools.groupby(answered, lambda each: each.scene):
        shifted = list[tuple[Corner, Prediction]]()
        for each in scene:
            corner, answer = each.window.corner, each.answer
            if isinstance(each.window, _Shifted):
                shifted += [(corner, each.window.upright(answer))] if answer and not answer.failed else []
            else:
                shifted = [(at, other) for at, other in shifted if at[0] + side > corner[0]]
                yield each._replace(answer=_blend(corner, answer, shifted, side)) if answer else each


def _shifted_windows(
    band: Sequence[SceneWindow[Any]], side: int, turns: Sequence[tuple[int, bool]]
) -> Iterator[SceneWindow[Any]]:
    """Those that begin in the first of two rows. Past the imagery's edge, they see its mirror image."""
    first, grid = band[0], {each.window.corner: each for each in band if each.window.seen}
    top = first.window.corner[0]
    height, width = np.max([(0, 0), *(np.add(at, extent(each.window.seen[1])) for at, each in grid.items())], axis=0)
    views = {
        ((row, column), turn)
        for (down, right), turn in zip(SHIFTS, turns, strict=True)
        for row in _starts(down, height, side)
        if top <= max(row, 0) < top + side
        for column in _starts(right, width, side)
        if row % side or column % side or turn != UPRIGHT
    }
    for corner, turn in sorted(views):
        spans = (range(start // side * side, start + side, side) for start in corner)
        under = [grid[at] for at in itertools.product(*spans) if at in grid]
        if any(_holds_a_find(each, corner, side) for each in under):
            images, valid = map(np.zeros_like, under[0].window.seen)
            for window in (each.window for each in under):
                here, there = _shared(corner, window.corner, side)
                images[:, *here], valid[here] = window.seen[0][:, *there], window.seen[1][there]
            beyond = [
                (max(-at, 0), max(at + side - max(end, side), 0))
                for at, end in zip(corner, (height, width), strict=True)
            ]
            inside = images[:, *(slice(before, side - after) for before, after in beyond)]
            images = np.pad(inside, [(0, 0), *beyond, (0, 0)], "reflect")
            yield SceneWindow(first.scene, _Shifted.of(corner, images, valid, turn), first.prompt)


def _starts(shift: int, length: int, side: int) -> list[int]:
    """Of one grid, along one axis. A window that would lie far past the edge is dropped, or is pushed back inside.

    It is pushed by whole tiles. Were all flush with the edge, they would cut the ground there into the same leaves.
    """
    if length <= side:
        return [0]
    starts, tile = np.arange(shift * side // 256 - side, length, side), int(OVERHANG * side)
    starts = starts[np.minimum(starts + side, length - starts) >= LEAST_INSIDE * side]
    before, after = np.maximum(-starts, 0), np.maximum(starts + side - length, 0)
    return (starts + before // tile * tile - after // tile * tile).tolist()


def _holds_a_find(answered: SceneWindow[Any], corner: Corner, side: int) -> bool:
    """Under the window at `corner`. A model that gives no confidence has nothing to blend."""
    if answered.answer is None or (leaves := answered.answer.confidence) is None:
        return False
    if answered.answer.hidden is not None:  # A white roof that fills one window is no cloud in the next.
        leaves = np.maximum(leaves, answered.answer.hidden)
    leaf, (there, _) = side // len(leaves), _shared(answered.window.corner, corner, side)
    return bool(leaves[*(slice(span.start // leaf, -(-span.stop // leaf)) for span in there)].max() > LEAST_CONFIDENCE)


def _blend(corner: Corner, own: Prediction, shifted: Sequence[tuple[Corner, Prediction]], side: int) -> Prediction:
    """Each answer counts most at its own window's centre."""
    near = [(at, each) for at, each in shifted if max(abs(at[0] - corner[0]), abs(at[1] - corner[1])) < side]
    if not near:
        return own
    corners, answers = zip((corner, own), *near, strict=True)
    shared = [_shared(corner, at, side) for at in corners]
    taper = np.minimum(np.minimum(np.arange(side), np.arange(side)[::-1]) + 1, TAPER * side).astype(np.float32)

    def mean(planes: Sequence[Any]) -> Float[np.ndarray, "side side"]:
        total, weights = np.zeros((2, side, side), np.float32)
        for (here, (rows, columns)), leaves in zip(shared, planes, strict=True):
            tapered = interpolation(len(leaves), side) * taper[:, None]
            total[here] += tapered[rows] @ leaves @ tapered[columns].T
            weights[here] += np.outer(taper[rows], taper[columns])
        return total / weights

    confidence = mean([each.confidence for each in answers])
    built = None if own.built is None else mean([each.built for each in answers])
    hidden = None if own.hidden is None else mean([each.hidden for each in answers])
    return own._replace(mask=confidence > 0.5, confidence=confidence, built=built, hidden=hidden, unblended=own.mask)


def _shared(corner: Corner, other: Corner, side: int) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
    """The ground that two windows share, in the pixels of each."""
    here, there = (
        tuple(slice(max(end - start, 0), side + min(end - start, 0)) for start, end in zip(own, across, strict=True))
        for own, across in ((corner, other), (other, corner))
    )
    return here, there
