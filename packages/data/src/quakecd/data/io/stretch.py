"""Imagery of any depth as the 8 bits that a model sees."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Shaped, UInt8

from quakecd.data.io.clear_ground import clear_ground
from quakecd.data.io.overcast import openings_if_overcast
from quakecd.data.io.samples import Samples
from quakecd.data.io.soft_cloud import soft_cloud

PERCENTILES = (2, 98)
LEAST_OPEN = 0.002
"""The share of an overcast date that must show ground, for a stretch to be fitted on it."""


class Stretch(NamedTuple):
    """The values that become black and white."""

    low: float = 0
    high: float = 255

    def __call__(self, values: Shaped[np.ndarray, "*shape"]) -> UInt8[np.ndarray, "*shape"]:
        if values.dtype == np.uint8 and self == Stretch():
            return values
        inside = np.nan_to_num(values.astype(np.float32)).clip(self.low, self.high) - self.low
        return (inside * (255 / (self.high - self.low or 1))).round().astype(np.uint8)


class Fitted(NamedTuple):
    stretches: list[Stretch]
    """For each date's red, green and blue."""
    overcast: int | None = None
    """Which date is."""


def fit_stretches(samples: Samples, scale: float) -> Fitted:
    """All bands count the same pixels, or equal ground would look different.

    An overcast date is not stretched by its percentiles, which would make the cloud's billows look like ground.
    Edges are `scale` times as wide as those of sharp imagery.
    """
    (sample, valid), (patches, in_patches) = samples
    if len(sample) != 2 or not valid.any():
        return Fitted([_fit(band[valid]) for date in sample for band in date])
    for date, (own, other) in enumerate((patches, patches[::-1])):
        if (openings := openings_if_overcast(own, other, in_patches, scale)) is not None:
            clear, openings = _fit_on_clear_ground(samples, [1 - date], scale), openings[in_patches]
            seen = (stretch(band) for stretch, band in zip(clear, other[:, in_patches], strict=True))
            cloudy = [_fit_overcast(band, openings, twin) for band, twin in zip(own[:, in_patches], seen, strict=True)]
            return Fitted(clear + cloudy if date else cloudy + clear, date)
    return Fitted(_fit_on_clear_ground(samples, [0, 1], scale))


def _fit_on_clear_ground(samples: Samples, dates: list[int], scale: float) -> list[Stretch]:
    """Soft cloud is found in the patches, so if there is any, they are the sample."""
    values, valid = samples.patches
    cloud = np.zeros_like(valid)
    for date in dates:
        cloud |= soft_cloud(values[date], values[1 - date], valid, scale)
    if not cloud.any():
        (values, valid), cloud = samples.spread, np.zeros_like(samples.spread.valid)
    clear = clear_ground(values[dates], valid, cloud)
    return [_fit(band[clear]) for date in dates for band in values[date]]


def _fit(values: Float[np.ndarray, "pixels"]) -> Stretch:
    if not len(values):
        return Stretch()
    low, high = np.percentile(values, PERCENTILES, method="inverted_cdf").tolist()
    return Stretch(low, high) if low < high else Stretch(values.min().item(), values.max().item())


def _fit_overcast(
    own: Float[np.ndarray, "pixels"], openings: Bool[np.ndarray, "pixels"], seen_in_other: UInt8[np.ndarray, "pixels"]
) -> Stretch:
    """So that the openings look as they do in the other date. With too few to go by, it is guessed from the deck."""
    if openings.sum() >= LEAST_OPEN * openings.size:
        (low, high), (dark, light) = (np.percentile(band[openings], (25, 75)).tolist() for band in (own, seen_in_other))
        if low < high and dark < light:
            gain = (high - low) / (light - dark)
            return Stretch(low - dark * gain, low + (255 - dark) * gain)
    # Ground is seldom half as bright as thick cloud, so an opening that the sample missed still shows.
    darkest, middle = np.percentile(own, (1, 50)).tolist()
    return Stretch(0, min(darkest, middle / 2))
