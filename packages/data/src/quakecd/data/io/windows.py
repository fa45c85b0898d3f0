"""Cutting arrays into square windows. This imports no raster library."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Shaped
from PIL import Image

WINDOW = 256

type Slices = tuple[slice, slice]


class Label(NamedTuple):
    change: Bool[np.ndarray, "height width"]
    known: Bool[np.ndarray, "height width"]
    """False where the ground is unlabelled, which is never change."""


def grid(shape: tuple[int, ...], side: int) -> list[Slices]:
    """Windows in raster order that cover each pixel once. The last of a row or a column may reach past the edge."""
    tops, lefts = range(0, shape[0], side), range(0, shape[1], side)
    return [(slice(top, top + side), slice(left, left + side)) for top in tops for left in lefts]


def cut(scene: Shaped[np.ndarray, "height width *bands"], window: Slices) -> Shaped[np.ndarray, "rows columns *bands"]:
    """A window's pixels, with zeros beyond the scene's edge."""
    inside = scene[window]
    whole = np.zeros((*(part.stop - part.start for part in window), *scene.shape[2:]), scene.dtype)
    whole[: inside.shape[0], : inside.shape[1]] = inside
    return whole


def padded(part: Shaped[np.ndarray, "height width *bands"], side: int) -> Shaped[np.ndarray, "side side *bands"]:
    """The upper left of a window, made whole with zeros."""
    return cut(part, (slice(0, side), slice(0, side)))


def resized(image: np.ndarray, side: int) -> np.ndarray:
    """A square of RGB bytes, or of float32."""
    return np.asarray(Image.fromarray(image).resize((side, side), Image.Resampling.BICUBIC))
