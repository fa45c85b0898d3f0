"""Imagery of any depth as the 8 bits that a model sees."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Shaped, UInt8

PERCENTILES = (2, 98)


class Stretch(NamedTuple):
    """The values that become black and white. Adding to all of a date's values, or scaling them, changes nothing."""

    low: float = 0
    high: float = 255

    def __call__(self, values: Shaped[np.ndarray, "*shape"]) -> UInt8[np.ndarray, "*shape"]:
        if values.dtype == np.uint8 and self == Stretch():
            return values
        inside = np.nan_to_num(values.astype(np.float32)).clip(self.low, self.high) - self.low
        return (inside * (255 / (self.high - self.low or 1))).round().astype(np.uint8)


class Histogram:
    """Of one band, taken in parts. Values keep 16 significant bits, so it is exact for integers and stays small."""

    def __init__(self) -> None:
        self._levels: Float[np.ndarray, "levels"] = np.zeros(0, np.float32)
        self._counts: Float[np.ndarray, "levels"] = np.zeros(0)

    def add(self, values: Shaped[np.ndarray, "pixels"]) -> None:
        rounded = (values.astype(np.float32).view(np.uint32) & 0xFFFFFF00).view(np.float32)
        levels, counts = np.unique(rounded, return_counts=True)
        self._levels, places = np.unique(np.concatenate([self._levels, levels]), return_inverse=True)
        self._counts = np.bincount(places, np.concatenate([self._counts, counts]))

    def stretch(self) -> Stretch:
        if not len(self._levels):
            return Stretch()
        low, high = np.percentile(self._levels, PERCENTILES, weights=self._counts, method="inverted_cdf").tolist()
        return Stretch(low, high) if low < high else Stretch(*self._levels[[0, -1]].tolist())
