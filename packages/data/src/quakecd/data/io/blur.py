"""Labels that JPEG or resizing has blurred, made sharp again."""

import itertools

import numpy as np
from jaxtyping import Bool, Shaped
from scipy import ndimage

MOST_CLASSES = 16
"""A label with no more values than this is not blurred."""
FLAT_SHARE = 1 / 3
"""Of the pixels of a real class, at least this share equal their neighbours. Of noise and of edges, few do."""


def is_blurred(keys: Shaped[np.ndarray, "height width"], distinct: Shaped[np.ndarray, "values"]) -> bool:
    """Whether its many values are noise and edges, and not classes or a number for each building."""
    if len(distinct) <= MOST_CLASSES:
        return False
    values, counts = np.unique(keys, return_counts=True)
    others = ~np.isin(keys[:-1, :-1], values[counts.argsort()[-2:]])
    flat = (keys[:-1, :-1] == keys[1:, :-1]) & (keys[:-1, :-1] == keys[:-1, 1:])
    return bool(np.count_nonzero(flat & others) < FLAT_SHARE * np.count_nonzero(others))


def sharpened(
    bands: Shaped[np.ndarray, "bands height width"], known: Bool[np.ndarray, "height width"], *, lossy: bool
) -> Shaped[np.ndarray, "bands height width"] | None:
    """Each pixel as the nearest pure colour that the label uses. None if some patch of it is far from all of them."""
    levels = np.where(known[None], bands, 0).astype(np.float32)
    white = 1 if levels.max() <= 1 and not lossy else 255 if levels.max() <= 255 else 65535
    if levels.min() < 0 or levels.max() > white:
        return None
    # JPEG stores colour at half the resolution of brightness, so coloured edges are wider and less exact.
    margin, patch = (white / 8, 3) if len(bands) == 1 else (white / 4, 5)
    corners = np.array(list(itertools.product((0, white), repeat=len(bands))), np.float32)
    gaps = np.stack([np.abs(levels - corner[:, None, None]).max(0) for corner in corners])
    used = (gaps <= margin).any((1, 2)) | (len(bands) == 1)
    if ndimage.binary_erosion(gaps.min(0) > margin, np.ones((patch, patch))).any() or not used.any():
        return None
    return np.moveaxis(corners[used][gaps[used].argmin(0)], -1, 0).astype(bands.dtype)
