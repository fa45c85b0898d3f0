"""Recall by the size of the true objects, which are whole across window borders though no scene is ever held."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Int
from scipy import ndimage, sparse, spatial

from quakecd.eval.metrics import sum_by

LEAST_PIXELS = (1, 64, 256, 1024, 4096)
"""Where each size class starts. A leaf of 8 px is 64 pixels, and a tile 1,024."""


class Objects:
    """An object is an 8-connected region of the label. Its pieces are counted by window, and joined at the end."""

    def __init__(self) -> None:
        self._pieces: list[Int[np.ndarray, "pieces columns"]] = []
        self._rims: list[Int[np.ndarray, "pixels 4"]] = []
        self._count = 0

    def add(
        self,
        place: tuple[int, int, int],
        true: Bool[np.ndarray, "side side"],
        predicted: Sequence[Bool[np.ndarray, "side side"]],
    ) -> None:
        """`place` is the number of the window's scene, its top and its left."""
        pieces, count = ndimage.label(true, np.ones((3, 3)))
        self._pieces.append(
            np.transpose([np.bincount(pieces[on], minlength=count + 1)[1:] for on in (true, *predicted)])
        )
        pieces[1:-1, 1:-1] = 0
        (scene, top, left), (rows, columns) = place, np.nonzero(pieces)
        apart = np.full_like(rows, 2 * scene)  # So that no pixel touches one of another scene.
        self._rims.append(np.stack([apart, top + rows, left + columns, self._count + pieces[rows, columns] - 1], -1))
        self._count += count

    def joined(self) -> Int[np.ndarray, "objects columns"]:
        """Each object's size, and how many of its pixels each method found."""
        rims = np.concatenate(self._rims)
        touching = rims[spatial.KDTree(rims[:, :3]).query_pairs(1, p=np.inf, output_type="ndarray"), 3]
        graph = sparse.coo_array((np.ones(len(touching)), tuple(touching.T)), (self._count, self._count))
        return sum_by(sparse.csgraph.connected_components(graph)[1], np.concatenate(self._pieces))


def recall_by_size(sizes: Int[np.ndarray, "objects"], hits: Int[np.ndarray, "objects"]) -> list[dict[str, Any]]:
    """For each size class: the share of pixels recalled, and of objects at least half recalled."""

    def summary(least: int, limit: int | None) -> dict[str, Any]:
        within = (sizes >= least) & (sizes < (limit or np.inf))
        return {
            "least_pixels": least,
            "most_pixels": limit and limit - 1,
            "objects": int(within.sum()),
            "recall": float(hits[within].sum() / sizes[within].sum()) if within.any() else None,
            "found": float(np.mean(2 * hits[within] >= sizes[within])) if within.any() else None,
        }

    return [summary(*ends) for ends in itertools.zip_longest(LEAST_PIXELS, LEAST_PIXELS[1:])]
