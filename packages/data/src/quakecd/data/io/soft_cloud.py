"""Cloud that thins out gradually, and so leaves no gap between itself and the ground in a histogram."""

import numpy as np
from jaxtyping import Bool, Float
from scipy import ndimage

from quakecd.data.io.clear_ground import are_highest, brightness

SIDE = 15
"""In pixels. Ground has something dark in most squares of this side, and cloud lifts their minimum, the veil."""
CLEAREST = 25
"""The percentile of the veil below which pixels stand for the ground."""
LEAST_HEIGHT = 1.5
"""A cloud's core lies above the ground's ninth decile by so many times the ground's range."""
STEEPEST = 0.12
"""The share of its height that a cloud's rim climbs in a pixel. A roof's or a field's is steeper."""
MOST_OF_GROUNDS_DETAIL = 0.7
"""A cloud's core is smoother than the ground. A slope in the sun is not."""
THIN = (0.1, 0.15)
"""Cloud starts at the ground's ninth decile, but within these shares of its height: that ground may be in shadow,
or hold wisps."""
MOST_SPREAD = 2
"""A cloud's area over that of its part above half its height. Blurred fields come in every shade, and spread wider."""


def soft_cloud(
    date: Float[np.ndarray, "3 height width"],
    other: Float[np.ndarray, "3 height width"],
    valid: Bool[np.ndarray, "height width"],
    scale: float,
) -> Bool[np.ndarray, "height width"]:
    """What is the other date's brightest too is ground, such as sand.

    The dates must be at full resolution. Their edges are `scale` times as wide as those of sharp imagery.
    """
    side, light = round(SIDE * scale) | 1, np.zeros(valid.shape, np.float32)
    inside = ndimage.minimum_filter(valid, side + 2, mode="constant")
    if inside.sum() < side**2:
        return np.zeros_like(valid)
    light[valid] = brightness(date[:, valid])
    smooth = ndimage.uniform_filter(light, 3)
    veil = ndimage.minimum_filter(np.where(valid, smooth, np.inf), side)
    clearest, core = np.percentile(veil[inside], (CLEAREST, 97))
    is_ground, is_core = inside & (veil <= clearest), inside & (veil >= core)
    low, middle, high = np.percentile(light[is_ground], (2, 50, 90))
    detail = abs(smooth - ndimage.uniform_filter(smooth, round(5 * scale) | 1))
    is_smooth = detail[is_core].mean() < MOST_OF_GROUNDS_DETAIL * detail[is_ground].mean()
    if not is_smooth or core <= high + LEAST_HEIGHT * (high - low):
        return np.zeros_like(valid)
    halfway = (high + core) / 2
    is_near_core = ndimage.maximum_filter(inside & (veil > halfway), 2 * side + 1)
    rim = inside & is_near_core & (smooth > halfway) & (ndimage.minimum_filter(smooth, 3) <= halfway)
    is_soft = rim.any() and np.median(np.hypot(*np.gradient(smooth))[rim]) * scale < STEEPEST * (core - middle)
    if not is_soft or are_highest(veil[inside] > halfway, brightness(other[:, inside])):
        return np.zeros_like(valid)
    thin = np.clip(high, *(middle + share * (core - middle) for share in THIN))
    cloud, thick = (valid & ndimage.maximum_filter(valid & (veil > level), side) for level in (thin, halfway))
    return cloud if cloud.sum() < MOST_SPREAD * thick.sum() else np.zeros_like(valid)
