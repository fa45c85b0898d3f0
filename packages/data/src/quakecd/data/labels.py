"""Change labels, in the many ways that they are saved."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Shaped
from rasterio.enums import ColorInterp
from scipy import ndimage

from quakecd.data.errors import InputError
from quakecd.data.rasters import open_raster, read_colours

MOST_CLASSES = 16
"""More distinct values than this are the noise of compression or smoothing, not classes."""


@dataclasses.dataclass(frozen=True)
class Label:
    change: Bool[np.ndarray, "height width"]
    known: Bool[np.ndarray, "height width"]
    """False at nodata, which is never change."""


def read_label(path: Path, change_values: Sequence[int] = ()) -> Label:
    """Reads a label or a predicted mask. `change_values` settles a file whose values are ambiguous."""
    with open_raster(path) as raster:
        values = read_colours(raster).max(0)
        if ColorInterp.alpha in raster.colorinterp:  # A label drawn on a transparent layer.
            values = np.where(raster.dataset_mask() > 0, values, 0)
        # Rasterising tools often tag their background, 0, as nodata; it still means no change.
        known = (raster.dataset_mask() > 0) | (values == 0) if raster.nodata is not None else np.ones_like(values, bool)
        lossy = raster.driver == "JPEG"
    known &= np.isfinite(values)
    change = np.isin(values, change_values) if change_values else _interpret(path, values, known, lossy)
    return Label(change & known, known)


def _interpret(
    path: Path, values: Shaped[np.ndarray, "height width"], known: Bool[np.ndarray, "height width"], lossy: bool
) -> Bool[np.ndarray, "height width"]:
    present = set(np.unique(values[known]).tolist())
    if present <= {0, 255}:
        return values == 255
    if not lossy and present in ({0, 1}, {1, 2}, {2}):
        return values == max(present)

    white = 1 if max(present) < 1 else 255 if max(present) <= 255 else 65535
    margin = white / 8 if lossy or len(present) > MOST_CLASSES else 0
    grey = known & (values > margin) & (values < white - margin)
    if min(present) >= 0 and present != {1} and not ndimage.binary_erosion(grey, np.ones((3, 3))).any():
        return values > white / 2  # The greys are edges or stray pixels, not a class of their own.
    if len(present) == 2 and min(present) == 0:
        return values > 0
    shown = ", ".join(f"{value:g}" for value in sorted(present)[:MOST_CLASSES])
    raise InputError(
        f"{path} holds the values {shown}{', ...' * (len(present) > MOST_CLASSES)}, so what means change is unclear. "
        "If it is a label, name the values that do with --change-value."
    )
