"""Narrow nodata, such as lost scan lines and masked specks. This imports no raster library."""

import numpy as np
from jaxtyping import Bool, Int
from scipy import ndimage


def find_gaps(valid: Bool[np.ndarray, "height width"], narrow: float) -> Bool[np.ndarray, "height width"]:
    """Nodata under `narrow` pixels across. That along the array's edge may go on beyond it, and so is no gap."""
    if valid.all():
        return ~valid
    side = round(narrow) | 1
    return ndimage.grey_closing(np.pad(valid, side), side)[side:-side, side:-side] & ~valid


def nearest_imagery(valid: Bool[np.ndarray, "height width"]) -> Int[np.ndarray, "2 height width"]:
    """Its row and column, for each pixel."""
    return ndimage.distance_transform_edt(~valid, return_distances=False, return_indices=True)
