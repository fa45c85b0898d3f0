"""Change labels, in the many ways that they are saved."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from jaxtyping import Bool, Shaped
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.windows import Window
from scipy import ndimage

from quakecd.data.errors import InputError
from quakecd.data.io.bands import apply_palette
from quakecd.data.io.rasters import open_raster

MOST_CLASSES = 16
"""More distinct values than this are the noise of compression or smoothing, not classes."""
OVERVIEW = 2048

type Values = Shaped[np.ndarray, "height width"]
type Mask = Bool[np.ndarray, "height width"]


@dataclasses.dataclass(frozen=True)
class Label:
    change: Mask
    known: Mask
    """False at nodata, which is never change."""


class LabelSet:
    """Reads labels that belong together. `change_values` settles those whose values are ambiguous.

    A label that is 1 all over is all change in a set of 0 and 1, and has none in a set of 1 and 2: the others decide.
    """

    def __init__(self, paths: Sequence[Path | str], change_values: Sequence[int] = ()) -> None:
        self._paths, self._change_values = paths, change_values

    def read(self, path: Path) -> Label:
        with open_raster(path) as raster:
            return self._interpret(raster, *_read(raster))

    def read_window(
        self, raster: rasterio.DatasetReader, window: Window, view: Any = None, covered: Any = True
    ) -> Label:
        """A window of a raster, or of a warped `view` of it that has values only where it is `covered`."""
        values, known = _read(view or raster, window=window)
        return self._interpret(raster, values, known & covered)

    def check_overview(self, raster: rasterio.DatasetReader) -> None:
        """Refuses a raster of several classes, though each of its windows might hold only one."""
        self._interpret(raster, *_read_overview(raster))

    @functools.cached_property
    def _ones_are_change(self) -> bool | None:
        for path in self._paths:
            with contextlib.suppress(InputError), open_raster(Path(path), whole=False) as raster:
                if (present := _distinct(*_read_overview(raster))) in ({0, 1}, {1, 2}):
                    return 0 in present
        return None

    def _interpret(self, raster: rasterio.DatasetReader, values: Values, known: Mask) -> Label:
        if self._change_values:
            return Label(np.isin(values, self._change_values) & known, known)
        present = _distinct(values, known)
        lossy = raster.driver == "JPEG"
        if present == {1} and not lossy and self._ones_are_change is not None:
            return Label(known & self._ones_are_change, known)
        if (change := _find_change(values, known, present, lossy=lossy)) is not None:
            return Label(change & known, known)
        shown = ", ".join(f"{value:g}" for value in sorted(present)[:MOST_CLASSES])
        raise InputError(
            f"{raster.name} holds the values {shown}{', ...' * (len(present) > MOST_CLASSES)}, so what means change "
            "is unclear. If it is a label, name the values that do with --change-value."
        )


def read_label(path: Path, change_values: Sequence[int] = ()) -> Label:
    """A label or a predicted mask, by itself."""
    return LabelSet([], change_values).read(path)


def _read(raster: rasterio.DatasetReader, **part: Any) -> tuple[Values, Mask]:
    """The brightest of the colours, and where any band has a value. `part` is rasterio's `window` or `out_shape`."""
    visible = [band for band, kind in enumerate(raster.colorinterp, 1) if kind != ColorInterp.alpha]
    has_palette, per_band = (
        raster.colorinterp[0] == ColorInterp.palette,
        raster.mask_flag_enums[0] == [MaskFlags.nodata],
    )
    values = (apply_palette(raster, **part) if has_palette else raster.read(visible, **part)).max(0)
    known = raster.read_masks(raster.indexes if per_band else [1], **part).any(0)
    if ColorInterp.alpha in raster.colorinterp:  # A label drawn on a transparent layer.
        return np.where(known, values, 0), np.ones_like(known)
    # Rasterising tools often tag their background, 0, as nodata; it still means no change.
    return values, (known | (values == 0)) & np.isfinite(values)


def _read_overview(raster: rasterio.DatasetReader) -> tuple[Values, Mask]:
    return _read(raster, out_shape=tuple(min(side, OVERVIEW) for side in raster.shape))


def _distinct(values: Values, known: Mask) -> set[float]:
    flat = values[known]
    return set(np.unique(np.append(flat[1:][flat[1:] != flat[:-1]], flat[:1])).tolist())  # Labels are long runs.


def _find_change(values: Values, known: Mask, present: set[float], *, lossy: bool) -> Mask | None:
    """None if the values leave it unclear."""
    if present <= {0, 255}:
        return values == 255
    if not lossy and present in ({0, 1}, {1, 2}, {1}, {2}):
        return None if present == {1} else values == max(present)

    white = 1 if max(present) <= 1 and not lossy else 255 if max(present) <= 255 else 65535
    margin = white / 8 if lossy or len(present) > MOST_CLASSES else 0
    grey = known & (values > margin) & (values < white - margin)
    if min(present) >= 0 and not ndimage.binary_erosion(grey, np.ones((3, 3))).any():
        return values > white / 2  # The greys are edges or stray pixels, not a class of their own.
    return values > 0 if len(present) == 2 and min(present) == 0 else None
