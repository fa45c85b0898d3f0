"""Imagery of any depth as the 8 bits that a model sees."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Shaped, UInt8
from scipy import ndimage

from quakecd.data.io.overcast import gaps_if_overcast

PERCENTILES = (2, 98)
FAR = 1.4
"""Most of a cloud lies above the ground's ninth decile by so many times the range of its deciles."""
LEAST_CLOUD = 0.005
"""As a share of the pixels. Less hardly moves a percentile."""
MARGIN = 1 / 16
"""Cloud is looked for this far across, around each pixel, as a share of the scene's side."""
LEAST_GAPS = 0.002
"""The share of an overcast date that must show ground, for a stretch to be fitted on it."""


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
    sample: Float[np.ndarray, "images 3 height width"], valid: Bool[np.ndarray, "height width"], blur: float
) -> list[Stretch]:
    """For each date's red, green and blue. All count the same pixels, or equal ground would look different.

    An overcast date is not stretched by its percentiles, which would make the cloud's billows look like ground.
    `blur` is the side of the coarser date's pixel, in the sample's.
    """
    if len(sample) == 2 and valid.any():
        for order in (1, -1):
            own, other = sample[::order]
            if (gaps := gaps_if_overcast(own, other, valid, blur)) is not None:
                clear = [_fit(band[valid]) for band in other]
                seen = (stretch(band) for stretch, band in zip(clear, other, strict=True))
                cloudy = [_fit_overcast(band, gaps, twin) for band, twin in zip(own, seen, strict=True)]
                return cloudy + clear if order == 1 else clear + cloudy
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


def _fit_overcast(
    own: Float[np.ndarray, "height width"],
    gaps: Bool[np.ndarray, "height width"],
    seen_in_other: UInt8[np.ndarray, "height width"],
) -> Stretch:
    """So that the gaps look as they do in the other date. With too few to go by, all is white."""
    if gaps.sum() >= LEAST_GAPS * gaps.size:
        (low, high), (dark, light) = (np.percentile(band[gaps], (25, 75)).tolist() for band in (own, seen_in_other))
        if low < high and dark < light:
            gain = (high - low) / (light - dark)
            return Stretch(low - dark * gain, low + (255 - dark) * gain)
    return Stretch(-1, 0)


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
