"""A label raster as one number a pixel, whether it holds numbers, colours or the indexes of a palette."""

from pathlib import Path

import numpy as np
import rasterio
from jaxtyping import Bool, Int, Integer, Shaped
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.windows import Window

from quakecd.data.errors import InputError
from quakecd.data.io.bands import palette_of
from quakecd.data.io.blur import is_blurred, sharpened
from quakecd.data.io.options import ReadOptions
from quakecd.data.io.rasters import FORMAT_TAG, is_lossy
from quakecd.data.io.values import (
    NODATA,
    TRANSPARENT,
    Value,
    colour_value,
    number_named,
)

type Keys = Shaped[np.ndarray, "height width"]
"""One number a pixel: its own; `_COLOUR` plus 16 bits for each of red, green and blue; or one of `_WORDS`."""

_COLOUR, NODATA_KEY, _TRANSPARENT = 2.0**52, -(2.0**60), -(2.0**61)
_WORDS = {NODATA_KEY: NODATA, _TRANSPARENT: TRANSPARENT}


class KeyReader:
    """Reads windows of a label as keys."""

    def __init__(self, raster: rasterio.DatasetReader, path: Path | str, options: ReadOptions) -> None:
        self._raster, self._path, self._options = raster, path, options
        if not raster.count or raster.dtypes[0].startswith("complex"):
            raise InputError(f"{path} holds no band of real numbers. Give a label of one band, or of colours.")
        # Our own maps have a colour table only for display.
        self._colours = palette_of(raster) if FORMAT_TAG not in raster.tags() else None
        self._lossy = is_lossy(raster)
        self.palette: dict[int, float] = {}
        """The key of each index of the colour table that has been met."""

    def read(self, window: Window) -> Keys:
        stored = self._raster.read(window=window)
        missing = self._missing(stored, window)
        if self._colours is not None:
            bands, clear = self._looked_up(stored[0], missing)
        else:
            is_alpha = np.array([kind == ColorInterp.alpha for kind in self._raster.colorinterp]) & (len(stored) > 1)
            bands, clear = stored[~is_alpha], (stored[is_alpha] <= stored[is_alpha].max(initial=0) // 2).any(0)
        bands = bands[:1] if (bands[1:] == bands[:1]).all() else bands
        drawn = ~(missing | clear)
        keys = self._keys(bands)
        # Values that the user names in a lossless file are taken as they stand.
        if self._lossy or (not self._options.change_values and is_blurred(keys, distinct_keys(keys))):
            keys = self._keys(self._sharpened(bands, drawn))
        return keys if drawn.all() else np.where(missing, NODATA_KEY, np.where(clear, _TRANSPARENT, keys.astype(float)))

    def _missing(
        self, stored: Shaped[np.ndarray, "bands height width"], window: Window
    ) -> Bool[np.ndarray, "height width"]:
        flags, nodata = self._raster.mask_flag_enums[0], self._raster.nodata
        missing = ~np.isfinite(stored).all(0)
        if flags == [MaskFlags.per_dataset]:
            return missing | (self._raster.read_masks(1, window=window) == 0)
        # Rasterising tools often tag their background, 0, as nodata, and it still means no change.
        if MaskFlags.nodata not in flags or nodata in (0, *map(number_named, self._options.change_values)):
            return missing
        has_colours = self._colours is not None or self._raster.count == 3
        if has_colours and self._raster.driver in ("PNG", "GIF"):  # There it is the transparent colour.
            return missing
        return missing | ~self._raster.read_masks(window=window).any(0)

    def _looked_up(
        self, indexes: Integer[np.ndarray, "height width"], missing: Bool[np.ndarray, "height width"]
    ) -> tuple[Integer[np.ndarray, "bands height width"], Bool[np.ndarray, "height width"]]:
        """The colours, and where they are transparent. A table that gives two indexes one colour is passed over."""
        assert self._colours is not None
        colours, clear = self._colours[:3], self._colours[3] < 128
        if self._raster.driver == "GTiff":  # It has no transparent colours. GDAL shows nodata as one.
            clear = np.zeros_like(clear)
        used = np.unique(indexes[~missing])
        keys = np.where(clear[used], _TRANSPARENT, self._keys(colours[:, None, used])[0].astype(float))
        if len(np.unique(keys[~clear[used]])) < np.count_nonzero(~clear[used]):
            return indexes[None], clear[indexes]
        self.palette.update(zip(used.tolist(), keys.tolist(), strict=True))
        return colours[:, indexes], clear[indexes]

    def _keys(self, bands: Shaped[np.ndarray, "bands height width"]) -> Keys:
        if len(bands) == 1:
            return bands[0]
        if len(bands) != 3 or bands.dtype not in (np.uint8, np.uint16):
            raise InputError(
                f"{self._path} has {len(bands)} different bands of {bands.dtype}, and a label has one, or 8-bit or "
                f"16-bit colours. Save the right band by itself: gdal_translate -b 1 {self._path} OUT.tif"
            )
        red, green, blue = bands.astype(float)
        return np.where((red == green) & (green == blue), red, _COLOUR + (red * 2**16 + green) * 2**16 + blue)

    def _sharpened(
        self, bands: Shaped[np.ndarray, "bands height width"], drawn: Bool[np.ndarray, "height width"]
    ) -> Shaped[np.ndarray, "bands height width"]:
        if (sharp := sharpened(bands, drawn, lossy=self._lossy)) is not None:
            return sharp
        raise InputError(
            f"{self._path} holds blended values, as a picture or a map of probabilities does, so what means change is "
            "unclear. Save it with one value for each class, as PNG or TIFF."
        )


def value_of_key(key: float) -> Value:
    if _COLOUR <= key < 2 * _COLOUR:
        packed = int(key - _COLOUR)
        return colour_value(packed >> 32, packed >> 16 & 0xFFFF, packed & 0xFFFF)
    return _WORDS.get(key, key)


def run_starts(keys: Keys) -> Int[np.ndarray, "runs"]:
    flat = keys.ravel()
    return np.concatenate([[0], np.flatnonzero(flat[1:] != flat[:-1]) + 1])


def distinct_keys(keys: Keys) -> Shaped[np.ndarray, "values"]:
    return np.unique(keys.ravel()[run_starts(keys)])
