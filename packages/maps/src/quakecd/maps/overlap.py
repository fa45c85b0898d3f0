"""The windows that overlap the first grid, so that a map does not depend on where that grid lies.

They are cut from two rows of the grid's own windows, so files, arrays and a corpus are treated alike.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Bool

from quakecd.data.io.windows import resized
from quakecd.maps.filling import with_gaps_filled
from quakecd.maps.prediction import Corner, Images, Prediction, SceneWindow, extent

type Turn = tuple[int, bool]
"""Quarter turns, and whether a flip follows them."""

SHIFTS = ((51, 102), (102, 205), (154, 51), (205, 154))
"""Of four more grids, in 256ths of a window. Fifths of a window also cut its tiles and leaves in fifths."""
TURNS = ((1, False), (2, False), (3, True), (0, True))
"""One for each of those grids."""
UPRIGHT = 0, False
OVERHANG, LEAST_INSIDE = 1 / 8, 1 / 4
"""In shares of a window's side, at the imagery's edge. See `_starts`."""
LEAST_CONFIDENCE = 0.1
"""A shifted window is skipped unless the grid's own answers pass this somewhere under it."""
CLOSE_UP, CLOSE_UP_TURN = 5 / 8, (1, True)
"""The share of a window's side that a close-up shows, enlarged to a whole window."""


class Square(NamedTuple):
    """Of ground, in the pixels of the first grid."""

    corner: Corner
    span: int

    def shared(self, other: "Square") -> tuple[tuple[slice, ...], tuple[slice, ...]]:
        """The ground that both hold, in the pixels of each."""
        here, there = (
            tuple(
                slice(*np.clip([start - origin, start + across.span - origin], 0, own.span))
                for origin, start in zip(own.corner, across.corner, strict=True)
            )
            for own, across in ((self, other), (other, self))
        )
        return here, there

    def meets(self, other: "Square") -> bool:
        return all(
            -other.span < there - here < self.span for here, there in zip(self.corner, other.corner, strict=True)
        )


class Shifted(NamedTuple):
    """A window that only lends its answer to those of the grid."""

    square: Square
    seen: tuple[Images, Bool[np.ndarray, "side side"]]
    wanted: Bool[np.ndarray, "span span"]
    turn: Turn

    @classmethod
    def of(cls, square: Square, images: Images, valid: Bool[np.ndarray, "span span"], turn: Turn, side: int) -> Self:
        quarters, step, shown = turn[0], -1 if turn[1] else 1, valid
        if square.span < side:
            nearest = np.arange(side) * square.span // side
            images, shown = np.stack([resized(image, side) for image in images]), valid[nearest][:, nearest]
        seen = np.rot90(images, quarters, (1, 2))[:, ::step], np.rot90(shown, quarters)[::step]
        return cls(square, seen, valid, turn)

    @property
    def corner(self) -> Corner:
        return self.square.corner

    def upright(self, answer: Prediction) -> Prediction:
        """The planes that are blended, as they lie on the ground."""
        quarters, step = self.turn[0], -1 if self.turn[1] else 1
        planes = {name: it for name in ("confidence", "built", "hidden") if (it := getattr(answer, name)) is not None}
        return answer._replace(**{name: np.rot90(it[::step], -quarters) for name, it in planes.items()})


def with_shifted_windows(
    answered: Iterable[SceneWindow[Any]], side: int, *, turns: bool, close_ups: bool
) -> Iterator[SceneWindow[Any]]:
    """Before each row of a scene's windows, the shifted ones that begin in it.

    With `turns`, each grid has its own orientation. A model's mistakes depend on that, so more of them average out.
    With `close_ups`, one more grid shows the ground enlarged, so its leaves are finer.
    """
    for _, scene in itertools.groupby(answered, lambda each: each.scene):
        rows = (list(row) for _, row in itertools.groupby(scene, lambda each: each.window.corner[0]))
        for row, below in itertools.pairwise(itertools.chain(rows, [[]])):
            yield from _shifted_windows([*row, *below], side, turns=turns, close_ups=close_ups)
            yield from row


def _shifted_windows(
    band: Sequence[SceneWindow[Any]], side: int, *, turns: bool, close_ups: bool
) -> Iterator[SceneWindow[Any]]:
    """Those that begin in the first of two rows. Past the imagery's edge, they see its mirror image."""
    first, grid = band[0], {each.window.corner: each for each in band if each.window.seen}
    top = first.window.corner[0]
    height, width = np.max([(0, 0), *(np.add(at, extent(each.window.seen[1])) for at, each in grid.items())], axis=0)
    for square, turn in _views(top, height, width, side, turns=turns, close_ups=close_ups):
        corner, span = square
        corners = itertools.product(*(range(start // side * side, start + span, side) for start in corner))
        under = [grid[at] for at in corners if at in grid]
        if any(_holds_a_find(each, square, side) for each in under):
            images = np.zeros((len(under[0].window.seen[0]), span, span, 3), np.uint8)
            valid = np.zeros((span, span), bool)
            for window in (each.window for each in under):
                here, there = square.shared(Square(window.corner, side))
                images[:, *here], valid[here] = window.seen[0][:, *there], window.seen[1][there]
            beyond = [
                (max(-at, 0), max(at + span - max(end, side), 0))
                for at, end in zip(corner, (height, width), strict=True)
            ]
            inside = with_gaps_filled(images, valid)[:, *(slice(before, span - after) for before, after in beyond)]
            images = np.pad(inside, [(0, 0), *beyond, (0, 0)], "reflect")
            yield SceneWindow(first.scene, Shifted.of(square, images, valid, turn, side), first.prompt)


def _views(top: int, height: int, width: int, side: int, *, turns: bool, close_ups: bool) -> list[tuple[Square, Turn]]:
    """Of every grid, those that begin in the row at `top`. None repeats the first grid's."""
    grids = [
        (_starts(down, height, side), _starts(right, width, side), side, turn)
        for (down, right), turn in zip(SHIFTS, TURNS, strict=True)
    ]
    if close_ups:
        span = int(CLOSE_UP * side)
        rows, columns = ([min(at, max(end - span, 0)) for at in range(0, end, span)] for end in (height, width))
        grids.append((rows, columns, span, CLOSE_UP_TURN))
    views = {
        (Square((row, column), span), turn if turns else UPRIGHT)
        for rows, columns, span, turn in grids
        for row in rows
        if top <= max(row, 0) < top + side
        for column in columns
        if row % side or column % side or span < side or turns
    }
    return sorted(views)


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


def _holds_a_find(answered: SceneWindow[Any], square: Square, side: int) -> bool:
    """Under the square. A model that gives no confidence has nothing to blend."""
    if answered.answer is None or (leaves := answered.answer.confidence) is None:
        return False
    # A white roof that fills one window is no cloud in the next. A close-up has no say in that.
    if answered.answer.hidden is not None and square.span == side:
        leaves = np.maximum(leaves, answered.answer.hidden)
    leaf, (there, _) = side // len(leaves), Square(answered.window.corner, side).shared(square)
    return bool(leaves[*(slice(span.start // leaf, -(-span.stop // leaf)) for span in there)].max() > LEAST_CONFIDENCE)
