"""Gaps of nodata: what a model is shown in them, and how a region crosses them."""

import numpy as np
from jaxtyping import Bool
from scipy import ndimage

from quakecd.data.corpus.tiling import has_imagery
from quakecd.data.io.gaps import NARROW, find_gaps, nearest_imagery
from quakecd.maps.prediction import Images

FILLED = 41
"""In pixels: the width below which nodata is filled for a model. Filling wider holes found no more change."""


def with_gaps_filled(images: Images, valid: Bool[np.ndarray, "side side"]) -> Images:
    """A model misses a building that black lines cross. All dates take the same pixel, so no change is made up."""
    if valid.all():
        return images
    shown = has_imagery(images, valid)
    gaps = find_gaps(shown, FILLED)
    return np.where(gaps[..., None], images[:, *nearest_imagery(shown)], images) if gaps.any() else images


def across_gaps(
    mask: Bool[np.ndarray, "rows columns"], valid: Bool[np.ndarray, "rows columns"], scale: float
) -> Bool[np.ndarray, "rows columns"]:
    """The mask, with the gaps that lie between its parts. One of the model's pixels spans `scale` of these."""
    side = round(NARROW * scale) | 1
    if not mask.any() or not (gaps := find_gaps(valid, side)).any():
        return mask
    between = gaps & mask[*nearest_imagery(valid)] & ndimage.grey_closing(mask, side)
    return ndimage.binary_propagation(mask, mask=mask | between)
