"""Whether a region of change was built or removed."""

import numpy as np
from jaxtyping import Bool, Float, Int8
from scipy import ndimage


def region_kinds(
    mask: Bool[np.ndarray, "height width"], built: Float[np.ndarray, "rows columns"] | None
) -> Int8[np.ndarray, "height width"] | None:
    """Each region is all BUILT or all REMOVED, by the sum of a model's logits over it. They are 0 if it cannot tell.

    >>> region_kinds(np.array([[1, 1], [0, 0]], bool), np.array([[3.0, -1.0], [-9.0, -9.0]])).tolist()
    [[1, 1], [0, 0]]
    """
    if built is None:
        return None
    kinds, (rows, columns), leaf = np.zeros(mask.shape, np.int8), mask.nonzero(), len(mask) // len(built)
    regions = ndimage.label(mask)[0][mask]
    kinds[mask] = np.sign(np.bincount(regions, built[rows // leaf, columns // leaf]))[regions]
    return kinds
