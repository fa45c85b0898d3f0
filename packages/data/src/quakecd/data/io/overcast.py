"""Whether a date is mostly cloud. It is judged by contrast, which needs no scale that the dates share."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy import ndimage

FINEST, COARSEST = 3, 7
"""Detail is the difference between means over squares of these sides. The smaller removes the sensor's noise."""
EDGES = 98
"""The percentile of detail that stands for a date's edges. Contrast is their share of its brightness."""
MOST_CONTRAST, MOST_OF_GROUND = 0.035, 1 / 4
"""A cloud deck's contrast is under the first, and under the second times the other date's."""
NOISE = 0.004
"""The contrast of a sensor's noise. The range and the colour of a date with no more than that say nothing."""
MOST_OF_RANGE = 0.08
"""A deck's edges are under this share of its date's range. Ground with an offset is faint, but not smooth."""
MOST_COLOUR = 1 / 8
"""Cloud is lighter or darker in all bands at once. At most this share of its variation is of another kind."""
MOST_OF_GROUNDS_EDGES, MOST_TINT = 1 / 3, 0.55
"""A date that is brighter than all of the other, with edges this much weaker, may have this much colour."""
MOST_SATURATED = 0.02
"""A band that is at its maximum in more of the deck has stopped following the others."""
MOST_CORRELATION = 0.15
"""Ground under haze is more correlated than this with the other date's detail."""
OPENING_SIDE, OPENING_CONTRAST = 15, 0.02
"""In an opening, detail averages over this share of the brightness, across a square of this side."""


class Overcast(NamedTuple):
    """A date that was taken for overcast, to be reported."""

    file: str


class _Layers(NamedTuple):
    level: Float[np.ndarray, "height width"]
    detail: Float[np.ndarray, "height width"]


def openings_if_overcast(
    own: Float[np.ndarray, "3 height width"],
    other: Float[np.ndarray, "3 height width"],
    valid: Bool[np.ndarray, "height width"],
    scale: float,
) -> Bool[np.ndarray, "height width"] | None:
    """Where ground shows through, if the brighter half of `own` has no edges and nothing of `other`.

    Edges are `scale` times as wide as those of sharp imagery.
    """
    finest, coarsest, opening_side = (round(side * scale) | 1 for side in (FINEST, COARSEST, OPENING_SIDE))
    inside = ndimage.minimum_filter(valid, finest + coarsest - 1, mode="constant")
    if inside.sum() < opening_side**2:
        return None
    cloud, ground = (_layers(np.where(valid, date, 0).mean(0), finest, coarsest) for date in (own, other))
    darkest, middle, brightest = np.percentile(cloud.level[inside], (1, 50, 99))
    deck = inside & (cloud.level >= middle)
    contrast = _contrast(cloud, deck)
    if middle <= 0 or not contrast < min(MOST_CONTRAST, MOST_OF_GROUND * _contrast(ground, deck)):
        return None
    if contrast > NOISE + MOST_OF_RANGE * (brightest - darkest) / middle:
        return None
    most_colour = MOST_TINT if _outshines(cloud, ground, deck) else MOST_COLOUR
    if contrast > NOISE and _colour(np.where(valid, own, 0), deck, coarsest) > most_colour:
        return None
    (variance, covariance), (_, grounds_variance) = np.cov(cloud.detail[deck], ground.detail[deck])
    if covariance > MOST_CORRELATION * np.sqrt(variance * grounds_variance):
        return None
    is_textured = ndimage.uniform_filter(abs(cloud.detail) * inside, opening_side) > OPENING_CONTRAST * cloud.level
    # A cloud's rim has detail too, so an opening keeps its distance from anything half as bright.
    return inside & is_textured & (ndimage.maximum_filter(cloud.level * inside, opening_side) < (darkest + middle) / 2)


def _layers(grey: Float[np.ndarray, "height width"], finest: int, coarsest: int) -> _Layers:
    fine = ndimage.uniform_filter(grey, finest)
    level = ndimage.uniform_filter(fine, coarsest)
    return _Layers(level, fine - level)


def _contrast(date: _Layers, where: Bool[np.ndarray, "height width"]) -> float:
    """Zero for values that are not amounts of light, such as decibels."""
    level = np.median(date.level[where])
    return float(np.percentile(abs(date.detail[where]), EDGES) / level) if level > 0 else 0


def _outshines(cloud: _Layers, ground: _Layers, where: Bool[np.ndarray, "height width"]) -> bool:
    """Brighter than all the ground, with far weaker edges. A larger scale of values would strengthen them too."""
    edges, grounds_edges = (np.percentile(abs(date.detail[where]), EDGES) for date in (cloud, ground))
    is_brighter = cloud.level[where].min() > np.percentile(ground.level[where], 98)
    return bool(is_brighter and edges < MOST_OF_GROUNDS_EDGES * grounds_edges)


def _colour(date: Float[np.ndarray, "3 height width"], where: Bool[np.ndarray, "height width"], side: int) -> float:
    """The deviation off the first principal axis of the standardised bands, so no gain or offset changes it."""
    unsaturated = [band for band in date if np.mean(band[where] == band.max()) <= MOST_SATURATED]
    if len(unsaturated) < 2:
        return 0
    bands = np.array([ndimage.uniform_filter(band, side)[where] for band in unsaturated], np.float64)
    bands = (bands - bands.mean(1, keepdims=True)) / bands.std(1, keepdims=True).clip(1e-30)
    return math.sqrt(max(np.linalg.eigvalsh(np.cov(bands))[:-1].sum() / len(bands), 0))
