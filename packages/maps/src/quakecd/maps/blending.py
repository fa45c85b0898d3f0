"""The answers of overlapping windows, blended into those of the first grid."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy import ndimage

from quakecd.maps.overlap import Shifted, Square
from quakecd.maps.prediction import Prediction, SceneWindow, interpolation

type _Lent = tuple[Square, Prediction]

TAPER = 1 / 16
"""The share of a window's side, at each edge, over which its weight rises."""
ENOUGH_CLEAR, LEAST_WEIGHT = 0.1, 0.1
"""An answer counts less if under this share of its window is clear: only an outline tells a white roof from cloud."""
CLOSE_UP_WEIGHT, EDGE_BLUR = 0.4, 4
"""How much close-ups count at a region's edge, and the deviation in pixels with which that falls off.

They are one grid, so with more weight a map would depend on where that grid lies.
"""


def blended(answered: Iterable[SceneWindow[Any]], side: int) -> Iterator[SceneWindow[Any]]:
    """The grid's windows, each with the weighted mean of the answers that reach it."""
    for _, scene in itertools.groupby(answered, lambda each: each.scene):
        lent = list[_Lent]()
        for each in scene:
            corner, answer = each.window.corner, each.answer
            if isinstance(each.window, Shifted):
                lent += [(each.window.square, each.window.upright(answer))] if answer and not answer.failed else []
            else:
                lent = [(square, other) for square, other in lent if square.corner[0] + square.span > corner[0]]
                yield each._replace(answer=_blend(Square(corner, side), answer, lent)) if answer else each


def _blend(window: Square, own: Prediction, lent: Sequence[_Lent]) -> Prediction:
    """Close-ups count only at the edges of what the others found. Alone, they take too many specks for change."""
    near = [(square, each) for square, each in lent if window.meets(square)]
    if not near:
        return own
    whole = [(window, own), *(it for it in near if it[0].span == window.span)]
    confidence = np.divide(*_weighted_sum(window, whole, "confidence"))
    built = None if own.built is None else np.divide(*_weighted_sum(window, whole, "built"))
    hidden = None if own.hidden is None else np.divide(*_weighted_sum(window, whole, "hidden"))
    if close := [it for it in near if it[0].span < window.span]:
        total, weights = _weighted_sum(window, close, "confidence")
        inside = ndimage.gaussian_filter((confidence > 0.5).astype(np.float32), EDGE_BLUR)
        at_edge = np.minimum(8 * inside * (1 - inside), 1)
        confidence += CLOSE_UP_WEIGHT * at_edge * (total - weights * confidence) / np.maximum(weights, 1)
    if hidden is not None:  # Ground that is not marked is "no change" only if more windows say so than hide it.
        hidden /= np.where(confidence > 0.5, 1, 1 - confidence)
    return own._replace(mask=confidence > 0.5, confidence=confidence, built=built, hidden=hidden, unblended=own.mask)


def _weighted_sum(window: Square, answers: Sequence[_Lent], plane: str) -> Float[np.ndarray, "2 side side"]:
    """Of one plane of the answers, and of the weights."""
    total, weights = sums = np.zeros((2, window.span, window.span), np.float32)
    for square, answer in answers:
        (here, (rows, columns)), leaves = window.shared(square), getattr(answer, plane)
        taper, tapered = _taper(len(leaves), square.span)
        weight = 1 if answer.hidden is None else np.clip((1 - answer.hidden.mean()) / ENOUGH_CLEAR, LEAST_WEIGHT, 1)
        total[here] += weight * tapered[rows] @ leaves @ tapered[columns].T
        weights[here] += weight * np.outer(taper[rows], taper[columns])
    return sums


@functools.cache
def _taper(leaves: int, span: int) -> tuple[Float[np.ndarray, "{span}"], Float[np.ndarray, "{span} {leaves}"]]:
    """An answer's weight along one axis, which is 1 and falls towards its rim; and its interpolation, so weighted."""
    from_rim = np.minimum(np.arange(span), np.arange(span)[::-1]) + 1
    taper = np.minimum(from_rim / (TAPER * span), 1).astype(np.float32)
    return taper, interpolation(leaves, span) * taper[:, None]
