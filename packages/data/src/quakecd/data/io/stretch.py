"""Imagery of any depth as the 8 bits that a model sees."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Shaped, UInt8
from scipy import ndimage

PERCENTILES = (2, 98)
FAR = 1.4
"""Most of a cloud lies above the ground's ninth decile by so many times the range of its deciles."""
LEAST_CLOUD = 0.005
"""As a share of the pixels. Less hardly moves a percentile."""
MARGIN = 1 / 16
"""Cloud is looked for this far across, around each pixel, as a share of the scene's side."""
OVERCAST_DETAIL, OVERCAST_CORRELATION = 1 / 3, 0.5
"""A cloud deck has under this share of the ground's detail, and is less correlated with it than this."""


class Stretch(NamedTuple):
    """The values that become black and white. Adding to all of a date's values, or scaling them, changes nothing."""

    low: float = 0
    high: float = 255

    def __call__(self, values: Shaped[np.ndarray, "*shape"]) -> UInt8[np.ndarray, "*shape"]:
        if values.dtype == np.uint8 and self == Stretch():
            return values
        inside = np.nan_to_num(values.astype(np.float32)).clip(self.low, self.high) - self.low
        return (inside * (255 / (self.high - self.low or 1))).round().astype(np.uint8)


def fit_stretches(
    sample: Float[np.ndarray, "images 3 height width"], valid: Bool[np.ndarray, "height width"], *, alike: bool
) -> list[Stretch]:
    """For each date's red, green and blue. All count the same pixels, or equal ground would look different.

    If the dates are `alike` in depth and pixel size, an overcast one takes the other's. Its own would make the cloud's
    billows look like ground.
    """
    if len(sample) == 2 and valid.any():
        for own, other in (sample, sample[::-1]):
            if alike and _is_overcast(own, other, valid):
                return 2 * [_fit(band[valid]) for band in other]
        (before, after), cloud = map(_brightness, sample[..., valid]), np.zeros_like(valid)
        cloud[valid] = _cloud(before, after) | _cloud(after, before)
        # A cloud's thin edge is as dim as the ground's brightest, and is known only by where it lies.
        nearby = ndimage.uniform_filter(cloud.astype(np.float32), round(MARGIN * math.sqrt(valid.sum())) + 1) > 0.05
        valid = next(
            (clear for clear in (valid & ~cloud & ~nearby, valid & ~cloud) if clear.sum() > valid.sum() / 10), valid
        )
    return [_fit(band[valid]) for date in sample for band in date]


def _fit(values: Float[np.ndarray, "pixels"]) -> Stretch:
    if not len(values):
        return Stretch()
    low, high = np.percentile(values, PERCENTILES, method="inverted_cdf").tolist()
    return Stretch(low, high) if low < high else Stretch(values.min().item(), values.max().item())


def _is_overcast(
    own: Float[np.ndarray, "3 height width"],
    other: Float[np.ndarray, "3 height width"],
    valid: Bool[np.ndarray, "height width"],
) -> bool:
    """Whether most of a date outshines all of the other, and shows nothing of it.

    A larger scale of values makes a date brighter too, but gives it more detail. Haze leaves it correlated.
    """
    whites = np.array([_fit(band[valid]).high for band in other])
    bright = ndimage.binary_erosion(valid & (own > whites[:, None, None]).all(0), np.ones((3, 3)), border_value=1)
    if bright.sum() <= valid.sum() / 2:
        return False
    greys = [np.where(valid, date.mean(0), 0) for date in (own, other)]
    detail, grounds = (np.median(abs(grey - ndimage.uniform_filter(grey, 3))[bright]) for grey in greys)
    (variance, covariance), (_, grounds_variance) = np.cov([grey[bright] for grey in greys])
    is_correlated = covariance > OVERCAST_CORRELATION * math.sqrt(variance * grounds_variance)
    return bool(detail < OVERCAST_DETAIL * grounds and not is_correlated)


def _brightness(date: Float[np.ndarray, "3 pixels"]) -> Float[np.ndarray, "pixels"]:
    """That of a pixel's dimmest band, since cloud is bright in all. Each is scaled by its darker half."""
    low, middle = np.percentile(date, (PERCENTILES[0], 50), axis=1, keepdims=True)
    return ((date - middle) / np.where(middle > low, middle - low, 1)).min(0)


def _cloud(own: Float[np.ndarray, "pixels"], other: Float[np.ndarray, "pixels"]) -> Bool[np.ndarray, "pixels"]:
    """Pixels far brighter than the rest of their date, unless they are the other date's brightest too.

    Cloud, snow and glint come and go. Land beside a dark sea stays. The rest grows from the darker half, to
    take in whatever lies above its ninth decile by less than the range of its deciles.
    """
    ordered = np.sort(own)
    count = len(own) // 2 + 1
    while count < (1 - LEAST_CLOUD) * len(own):
        low, high = (ordered[count * percent // 100] for percent in (10, 90))
        if (reach := int(np.searchsorted(ordered, high + (high - low), "right"))) > count:
            count = reach
            continue
        bright, count = own > ordered[count - 1], (count + len(own) + 1) // 2
        far = high + FAR * (high - low)
        if low < high and ordered[count - 1] > far and bright.any() and not _is_brightest(bright, other):
            return bright & (
                own > max(far, high + (ordered[count - 1] - high) / 3)
            )  # Without the ground's white roofs.
    return np.zeros(len(own), bool)


def _is_brightest(some: Bool[np.ndarray, "pixels"], brightness: Float[np.ndarray, "pixels"]) -> bool:
    """Whether they agree with as many of the brightest pixels, by a Cohen's kappa of a half or more."""
    share = some.mean()
    return bool(np.mean(brightness[some] >= np.quantile(brightness, 1 - share)) >= (1 + share) / 2)
