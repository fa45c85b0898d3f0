"""Cutting a scene into square windows."""

import numpy as np
from jaxtyping import Shaped

type Window = tuple[slice, slice]


def grid(shape: tuple[int, ...], side: int) -> list[Window]:
    """Windows in raster order that cover each pixel once. The last of a row or a column may reach past the edge."""
    tops, lefts = range(0, shape[0], side), range(0, shape[1], side)
    return [(slice(top, top + side), slice(left, left + side)) for top in tops for left in lefts]


def cut(scene: Shaped[np.ndarray, "height width *bands"], window: Window) -> Shaped[np.ndarray, "rows columns *bands"]:
    """A window's pixels, with zeros beyond the scene's edge."""
    inside = scene[window]
    whole = np.zeros((*(part.stop - part.start for part in window), *scene.shape[2:]), scene.dtype)
    whole[: inside.shape[0], : inside.shape[1]] = inside
    return whole
