"""Finding the same ground in two splits, by content.

An image's landmarks are its strongest blobs. Each is described by which of 36 points around it are brighter than their
surroundings, in the orientation that gives the least number. That survives compression, flips, quarter turns and any
crop. Two images share ground if several different landmarks match under one and the same displacement.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Int, Shaped, UInt8
from scipy import ndimage

from quakecd.data.corpus.tiling import LabelledWindow

LANDMARKS_PER_IMAGE = 32
MARGIN = 24
"""How far a landmark's description reaches, blur included."""
FINE, COARSE = 5, 13
GREY_LEVEL = 3 * FINE**2 * COARSE**2
"""Also the least contrast of a landmark."""
MOST_REPEATS = 16
"""A description that is commoner than this is a texture, not a place."""
VOTES = 3
SLACK = 2

LANDMARK = np.dtype([("key", np.int64), ("place", np.int16, 2), ("turn", np.int8)])
type Landmarks = Shaped[np.ndarray, "landmarks"]

_TURNS = np.array([np.diag([down, right])[::swap] for swap in (1, -1) for down in (1, -1) for right in (1, -1)])
_POINTS = np.einsum("tij,jp->tip", _TURNS, np.mgrid[-15:16:6, -15:16:6].reshape(2, -1))


def landmarks(window: LabelledWindow) -> Landmarks:
    """Those of every image."""
    # Every edge of missing ground looks the same.
    clear = window.known if window.known.all() else ndimage.minimum_filter(window.known, 2 * MARGIN + 1)
    return np.concatenate([_describe(_blobs(image), clear) for image in window.pair])


def _blobs(image: UInt8[np.ndarray, "side side 3"]) -> Int[np.ndarray, "side side"]:
    """A fine blur less a coarse one, in steps of 1 / GREY_LEVEL. It is 0 where the blur would pass the edge."""
    fine = _over_squares(np.add, image[..., 0].astype(np.int16) + image[..., 1] + image[..., 2], FINE).astype(np.int32)
    inset = slice(COARSE // 2, -(COARSE // 2))
    return np.pad(COARSE**2 * fine[inset, inset] - _over_squares(np.add, fine, COARSE), FINE // 2 + COARSE // 2)


def _over_squares(combine: np.ufunc, array: Int[np.ndarray, "side side"], size: int) -> Int[np.ndarray, "less less"]:
    """The sum or the greatest of each whole square. By doubling, it is several times faster than SciPy's filters."""
    for _ in range(2):
        total, width = array, 1
        for bit in f"{size:b}"[1:]:
            total, width = combine(total[:-width], total[width:]), 2 * width
            if bit == "1":
                total, width = combine(total[:-1], array[width:]), width + 1
        array = total.T
    return array


def _describe(blobs: Int[np.ndarray, "side side"], clear: Bool[np.ndarray, "side side"]) -> Landmarks:
    inner, around_inner = ((slice(margin, -margin),) * 2 for margin in (MARGIN, MARGIN - FINE // 2))
    strength = abs(blobs[inner])
    is_peak = (strength == _over_squares(np.maximum, abs(blobs[around_inner]), FINE)) & clear[inner]
    peaks = np.flatnonzero(is_peak & (strength > GREY_LEVEL))
    strongest = peaks[np.argsort(-strength.ravel()[peaks], kind="stable")[:LANDMARKS_PER_IMAGE]]
    places = np.column_stack(np.divmod(strongest, len(strength))) + MARGIN

    around = places[:, None, :, None] + _POINTS
    keys = (blobs[around[:, :, 0], around[:, :, 1]] > 0) @ (1 << np.arange(_POINTS.shape[-1]))
    found = np.empty(len(places), LANDMARK)
    found["key"], found["place"], found["turn"] = keys.min(-1), places, keys.argmin(-1)
    return found


class Index:
    """The landmarks of held-out windows."""

    def __init__(self, windows: Sequence[tuple[str, int, int, Landmarks]]) -> None:
        """Each window comes as its scene, its top, its left and its landmarks."""
        self._scenes, scenes = np.unique([scene for scene, *_ in windows], return_inverse=True)
        corners = np.array([(top, left) for _, top, left, _ in windows], np.int32).reshape(-1, 2)
        found = np.concatenate([np.empty(0, LANDMARK), *(marks for *_, marks in windows)])
        owner = np.repeat(np.arange(len(windows)), [len(marks) for *_, marks in windows]).astype(int)
        order = np.argsort(found["key"], kind="stable")
        self._keys, self._turns, self._scene = found["key"][order], found["turn"][order], scenes[owner[order]]
        self._places = (found["place"] + corners[owner])[order]

    def find(self, query: Landmarks) -> str | None:
        """A scene that shows the same ground, if there is one."""
        starts, stops = (np.searchsorted(self._keys, query["key"], side) for side in ("left", "right"))
        counts = np.where(stops - starts > MOST_REPEATS, 0, stops - starts)
        if np.count_nonzero(counts) < VOTES:
            return None
        ours = query.repeat(counts)
        theirs = np.concatenate([np.arange(start, start + count) for start, count in zip(starts, counts, strict=True)])
        turns = _TURNS[self._turns[theirs]] @ _TURNS[ours["turn"]].swapaxes(1, 2)
        shifts = self._places[theirs] - np.einsum("mij,mj->mi", turns, ours["place"])
        for scene, turn, shift in zip(self._scene[theirs], turns, shifts, strict=True):
            agree = (self._scene[theirs] == scene) & (turns == turn).all((1, 2)) & (abs(shifts - shift) <= SLACK).all(1)
            if len(set(ours["key"][agree])) >= VOTES:
                return str(self._scenes[scene])
        return None
