"""Whether a region of change was built or removed."""

import numpy as np
from jaxtyping import Bool, Float, Int8
from scipy import ndimage


def region_kinds(
    mask: Bool[np.ndarray, "side side"], built: Float[np.ndarray, "leaves leaves"] | None
) -> Int8[np.ndarray, "side side"] | None:
    """Each region is all BUILT or all REMOVED, by the sum of a model's logits over it. They are 0 if it cannot tell.

    >>> region_kinds(np.array([[1, 1], [0, 0]], bool), np.array([[3.0, -1.0], [-9.0, -9.0]])).tolist()
    [[1, 1], [0, 0]]
    """
    if built is None:
        return None
    labels, leaf = ndimage.label(mask)[0], len(mask) // len(built)
    totals = np.bincount(labels.ravel(), built.repeat(leaf, 0).repeat(leaf, 1).ravel())
    return np.sign(totals).astype(np.int8)[labels] * mask
