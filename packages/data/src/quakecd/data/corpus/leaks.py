"""Finding the same ground in two splits, by content.

An image's landmarks are its strongest blobs. Each is described by which of 36 points around it are brighter than their
surroundings, in the orientation that gives the least number. That survives compression, flips, quarter turns and any
crop. Two images share ground if several different landmarks match under one and the same displacement.
"""

import hashlib

import numpy as np
from jaxtyping import Bool, Int, Shaped, UInt8
from scipy import ndimage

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
type Landmarks = Shaped[np.ndarray, "_"]
PLACED = np.dtype([("key", "<i8"), ("place", "<i4", 2), ("turn", "i1"), ("scene", "<i8")])
type Placed = Shaped[np.ndarray, "_"]
"""Landmarks, at their places in their scenes."""
NO_GROUND = np.empty(0, PLACED)
DIGEST = -1
"""The turn of a row whose key is no landmark's, but the digest of a whole window."""

_TURNS = np.array([np.diag([down, right])[::swap] for swap in (1, -1) for down in (1, -1) for right in (1, -1)])
_POINTS = np.einsum("tij,jp->tip", _TURNS, np.mgrid[-15:16:6, -15:16:6].reshape(2, -1))


def landmarks(images: UInt8[np.ndarray, "images side side 3"], known: Bool[np.ndarray, "side side"]) -> Landmarks:
    """Those of every image; and last their digest, by which a copy is found however plain or small it is."""
    # Every edge of missing ground looks the same.
    clear = known if known.all() else ndimage.minimum_filter(known, 2 * MARGIN + 1)
    digest = np.array([(_digest(images.tobytes()), (0, 0), DIGEST)], LANDMARK)
    return np.concatenate([*(_describe(_blobs(image), clear) for image in images), digest])


def placed(scene: str, top: int, left: int, found: Landmarks) -> Placed:
    rows = np.empty(len(found), PLACED)
    rows["key"], rows["turn"], rows["scene"] = found["key"], found["turn"], scene_key(scene)
    rows["place"] = found["place"] + np.array([top, left], np.int32)
    return rows


def scene_key(name: str) -> int:
    return _digest(name.encode(errors="backslashreplace"))


def _digest(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)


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
    """The landmarks of some ground, to be searched."""

    def __init__(self, ground: Placed) -> None:
        self._digests, ground = set(ground["key"][ground["turn"] == DIGEST].tolist()), ground[ground["turn"] != DIGEST]
        order = np.argsort(ground["key"], kind="stable")
        self._keys, self._places, self._turns, self._scene = (
            ground[field][order] for field in ("key", "place", "turn", "scene")
        )

    def has_copy(self, query: Landmarks) -> bool:
        return not self._digests.isdisjoint(query["key"][query["turn"] == DIGEST].tolist())

    def find(self, query: Landmarks) -> int | None:
        """The key of a scene that shows the same ground, if there is one."""
        query = query[query["turn"] != DIGEST]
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
                return int(scene)
        return None
