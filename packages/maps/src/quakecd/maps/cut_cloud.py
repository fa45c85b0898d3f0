"""Cloud that the imagery's edge cuts. Against the black beyond that edge, it has the straight outline of a roof."""

import numpy as np
from jaxtyping import Bool
from scipy import ndimage

from quakecd.data.corpus.tiling import has_imagery
from quakecd.maps.prediction import Images, Prediction

RIM = 8
"""In pixels: how far from missing imagery cloud is looked for, and the side of the smallest patch of it."""
DARKEST, MOST_RANGE = 150, 12
"""In grey levels. A patch that is darker, or varies more, is not worth a second answer."""
FRINGE = 2
"""In pixels. A close-up blurs the imagery's edge, and its mirror image would show that as a dark line."""


def may_cut_cloud(images: Images, valid: Bool[np.ndarray, "side side"]) -> bool:
    """Whether either date is bright and smooth beside missing imagery."""
    if valid.all():
        return False
    missing, grey, patch = _missing(images, valid), images.min(-1), (1, RIM, RIM)
    darkest = ndimage.minimum_filter(np.where(missing, 255, grey), patch)
    brightest = ndimage.maximum_filter(np.where(missing, 0, grey), patch)
    rim = ndimage.maximum_filter(missing, 2 * RIM + 1) & ~missing
    return bool((rim & (darkest >= DARKEST) & (brightest - darkest <= MOST_RANGE)).any())


def mirrored(images: Images, valid: Bool[np.ndarray, "side side"]) -> Images:
    """With the mirror image of the nearest imagery where there is none."""
    images, missing, places = images.copy(), _missing(images, valid), np.indices(valid.shape)
    while missing.any():  # Each round reaches as far again as the imagery is wide.
        distance, nearest = ndimage.distance_transform_edt(missing, return_indices=True)
        source = np.where(distance < 2, nearest, 2 * nearest - places)
        inside = source.clip(0, len(missing) - 1)
        reached = missing & (source == inside).all(0) & ~missing[*inside]
        images[:, reached], missing = images[:, *inside[:, reached]], missing & ~reached
    return images


def with_cloud_of(mirror: Prediction, answer: Prediction) -> Prediction:
    """Only the cloud is taken from the answer to a mirrored window, whose trace would count regions twice."""
    assert answer.confidence is not None
    cloud = mirror.hidden > 0.5
    return answer._replace(hidden=np.where(cloud, mirror.hidden, answer.hidden), confidence=answer.confidence * ~cloud)


def _missing(images: Images, valid: Bool[np.ndarray, "side side"]) -> Bool[np.ndarray, "side side"]:
    """Never all of the window. A shifted window's overhang is not valid either, but is mirrored already."""
    black = ~has_imagery(images, valid)
    with_fringe = ndimage.maximum_filter(black, 2 * FRINGE + 1)
    if not with_fringe.all():
        return with_fringe
    # A sliver keeps its fringe, or there would be nothing to mirror.
    return black if valid.any() else np.zeros_like(black)
