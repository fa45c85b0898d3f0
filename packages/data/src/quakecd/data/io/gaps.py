"""Narrow nodata, such as lost scan lines and masked specks. This imports no raster library."""

import numpy as np
from jaxtyping import Bool, Int
from scipy import ndimage

NARROW = 15
"""In pixels. Landsat 7's scan gaps are up to 14 wide."""


def find_gaps(valid: Bool[np.ndarray, "height width"], narrow: float = NARROW) -> Bool[np.ndarray, "height width"]:
    """Nodata that no square of side `narrow` fits in.

    Nodata along the array's edge may be where the imagery ends, so it counts only if there are other gaps.
    """
    side = round(narrow) | 1

    def gaps(*, imagery_beyond: bool) -> Bool[np.ndarray, "height width"]:
        closed = ndimage.grey_closing(np.pad(valid, side, constant_values=imagery_beyond), side)
        return closed[side:-side, side:-side] & ~valid

    has_gaps = not valid.all() and gaps(imagery_beyond=False).any()
    return gaps(imagery_beyond=True) if has_gaps else np.zeros(valid.shape, bool)


def nearest_imagery(valid: Bool[np.ndarray, "height width"]) -> Int[np.ndarray, "2 height width"]:
    """The row and the column of the valid pixel that is nearest to each pixel."""
    return ndimage.distance_transform_edt(~valid, return_distances=False, return_indices=True)
