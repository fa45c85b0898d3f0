"""The ground that a stretch is fitted on: that which is under cloud in neither date."""

import math

import numpy as np
from jaxtyping import Bool, Float
from scipy import ndimage

FAR = 1.4
"""Most of a cloud lies above the ground's ninth decile by so many times the range of its deciles."""
LEAST_CLOUD = 0.005
"""As a share of the pixels. Less hardly moves a percentile."""
LEAST_GROUND = 0.05
"""The share of the pixels that must remain, for cloud to be left out."""
MARGIN = 1 / 16
"""Cloud is looked for this far across, around each pixel, as a share of the scene's side."""
TEXTURE_SIDE = 15
"""In pixels. Texture is the mean detail over a square of this side."""

type _Values = Float[np.ndarray, "pixels"]


def clear_ground(
    sample: Float[np.ndarray, "dates 3 height width"],
    valid: Bool[np.ndarray, "height width"],
    known_cloud: Bool[np.ndarray, "height width"],
) -> Bool[np.ndarray, "height width"]:
    """Among much cloud, the margin narrows to leave enough ground."""
    dates, cloud = [*map(brightness, sample[..., valid])], known_cloud.copy()
    textures = [_texture(date, valid) for date in sample]
    for own in dates:
        cloud[valid] |= _cloud(own, [other for other in dates if other is not own], textures)
    clear, least = valid & ~cloud, int(LEAST_GROUND * valid.sum())
    if not cloud.any() or clear.sum() <= least:
        return valid
    # A cloud's thin edge is as dim as the ground's brightest, and is known only by where it lies.
    nearby = ndimage.uniform_filter(cloud.astype(np.float32), round(MARGIN * math.sqrt(valid.sum())) + 1)
    return clear & (nearby <= max(0.05, np.partition(nearby[clear], least)[least]))


def brightness(date: Float[np.ndarray, "3 pixels"]) -> _Values:
    """That of a pixel's dimmest band, since cloud is bright in all. Each is scaled by its darker half."""
    low, middle = np.percentile(date, (2, 50), axis=1, keepdims=True)
    return ((date - middle) / np.where(middle > low, middle - low, 1)).min(0)


def _texture(date: Float[np.ndarray, "3 height width"], valid: Bool[np.ndarray, "height width"]) -> _Values:
    grey = np.where(valid, date, 0).mean(0)
    detail = abs(grey - ndimage.uniform_filter(grey, 3)) * ndimage.minimum_filter(valid, 3)
    return ndimage.uniform_filter(detail, TEXTURE_SIDE)[valid]


def _cloud(own: _Values, others: list[_Values], textures: list[_Values]) -> Bool[np.ndarray, "pixels"]:
    """Pixels far brighter than their date's ground, unless they are land beside a dark sea.

    Cloud, snow and glint come and go. Land is the other date's brightest too or, if the sea is turbid then, has the
    most texture in each. The ground starts as the darker half, and takes in whatever lies above its ninth decile by
    less than the range of its deciles.
    """

    def is_land(some: Bool[np.ndarray, "pixels"]) -> bool:
        return any(are_highest(some, it) for it in others) or all(are_highest(some, it) for it in textures)

    ordered = np.sort(own)
    count = len(own) // 2 + 1
    while count < (1 - LEAST_CLOUD) * len(own):
        low, high = (ordered[count * percent // 100] for percent in (10, 90))
        if (reach := int(np.searchsorted(ordered, high + (high - low), "right"))) > count:
            count = reach
            continue
        bright = own > ordered[count - 1]
        count = (count + len(own) + 1) // 2  # To the bright pixels' median, where the search goes on if they are land.
        far = high + FAR * (high - low)
        if low < high and ordered[count - 1] > far and bright.any() and not is_land(bright):
            above_white_roofs = max(far, high + (ordered[count - 1] - high) / 3)
            return bright & (own > above_white_roofs)
    return np.zeros(len(own), bool)


def are_highest(some: Bool[np.ndarray, "pixels"], values: _Values) -> bool:
    """Whether they agree with as many of the highest values, by a Cohen's kappa of a half or more."""
    share = some.mean()
    return bool(np.mean(values[some] >= np.quantile(values, 1 - share)) >= (1 + share) / 2)
