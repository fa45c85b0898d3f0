"""Which bands of a raster make a picture, and which of their pixels are missing."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import rasterio
from jaxtyping import Bool, Shaped, UInt8
from rasterio.enums import ColorInterp, MaskFlags, Resampling

COLOURS = ("red", "green", "blue")


class Pixels(NamedTuple):
    values: Shaped[np.ndarray, "3 height width"]
    valid: Bool[np.ndarray, "height width"]


def colour_bands(raster: rasterio.DatasetReader) -> tuple[int, ...] | None:
    """Red, green and blue, or the one grey band. None if there are others, and the file does not say which is which."""
    described = [(name or "").casefold() for name in raster.descriptions]
    # Descriptions first: GDAL tags the first three bands of any 8-bit TIFF as RGB unasked.
    for names in (described, [interp.name for interp in raster.colorinterp]):
        if all(colour in names for colour in COLOURS):
            return tuple(names.index(colour) + 1 for colour in COLOURS)
    visible = tuple(band for band, interp in enumerate(raster.colorinterp, 1) if interp != ColorInterp.alpha)
    return visible if len(visible) in (1, 3) else None


def palette_of(raster: rasterio.DatasetReader) -> UInt8[np.ndarray, "4 entries"] | None:
    """Red, green, blue and alpha for every index that the band could hold, if it has a colour table."""
    if raster.colorinterp[0] != ColorInterp.palette or raster.dtypes[0] not in ("uint8", "uint16"):
        return None
    palette = np.zeros((np.iinfo(raster.dtypes[0]).max + 1, 4), np.uint8)
    for index, colour in raster.colormap(1).items():
        palette[index] = colour
    return palette.T


class Bands:
    """Some bands of an open raster. `part` is rasterio's `window`, and an `out_shape` to average it down to."""

    def __init__(self, raster: rasterio.DatasetReader, indexes: Sequence[int]) -> None:
        self.raster, self._indexes = raster, list(indexes)
        self._flags, self._palette = raster.mask_flag_enums[indexes[0] - 1], palette_of(raster)
        self._bits = raster.tags(1, "IMAGE_STRUCTURE").get("NBITS")

    @property
    def marks_missing(self) -> bool:
        return bool(self._alpha) if MaskFlags.alpha in self._flags else self._flags != [MaskFlags.all_valid]

    def values(self, **part: Any) -> Shaped[np.ndarray, "bands height width"]:
        if self._palette is not None:
            return self._palette[:3, self.raster.read(1, **part)]
        values = self.raster.read(self._indexes, resampling=Resampling.average, **part)
        if values.dtype == np.uint8 and self._bits:
            values *= 255 // (2 ** int(self._bits) - 1)
        return values

    def valid(self, **part: Any) -> Bool[np.ndarray, "height width"]:
        """By nodata, alpha and mask bands."""
        if not (self.marks_missing or self._alpha):
            return np.ones(part.get("out_shape") or (part["window"].height, part["window"].width), bool)
        per_band = self._flags == [MaskFlags.nodata]
        masks = self.raster.read_masks(self._indexes if per_band else self._indexes[:1], **part) > 0
        if MaskFlags.alpha in self._flags:  # That may be infrared, which `_alpha` decides.
            masks[:] = True
        # In 8 bits the nodata value is also a colour: a shadow is not missing because its red is 0.
        valid = masks.any(0) if self.raster.dtypes[0] == "uint8" else masks.all(0)
        return valid & (self.raster.read(self._alpha, **part) > 0) if self._alpha else valid

    @functools.cached_property
    def _alpha(self) -> int | None:
        """GDAL tags a fourth band as alpha unasked. Where it shows, true alpha is mostly one value; infrared is not."""
        for band, interp in enumerate(self.raster.colorinterp, 1):
            if interp == ColorInterp.alpha and band not in self._indexes:
                sample = np.nan_to_num(self.raster.read(band, out_shape=(16, 16)))
                if 2 * np.count_nonzero(sample == sample.max()) >= np.count_nonzero(sample):
                    return band
        return None
