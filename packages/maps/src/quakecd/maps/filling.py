"""What a model is shown in gaps of nodata. Black lines through a building would make it miss the building."""

import numpy as np
from jaxtyping import Bool

from quakecd.data.io.gaps import find_gaps, nearest_imagery
from quakecd.maps.prediction import Images

NARROW = 41
"""In pixels. Nodata that is less wide is filled."""


def with_gaps_filled(images: Images, valid: Bool[np.ndarray, "side side"]) -> Images:
    """All dates take the same nearest pixel, so they agree there if they do beside it."""
    if valid.all():
        return images
    shown = valid | images.any((0, 3))  # A corpus's unlabelled ground is not valid, but has its pixels.
    gaps = find_gaps(shown, NARROW)
    return np.where(gaps[..., None], images[:, *nearest_imagery(shown)], images) if gaps.any() else images
