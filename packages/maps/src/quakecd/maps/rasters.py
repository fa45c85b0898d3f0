"""Change maps and their confidence: written window by window, and read back for scoring."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import rasterio.shutil
import shapely
from jaxtyping import Bool, Float, Integer
from rasterio import Affine, features
from rasterio._err import CPLE_BaseError
from rasterio.errors import RasterioError
from rasterio.windows import Window

from quakecd.data.errors import InputError, WriteError
from quakecd.data.io.grids import Grid
from quakecd.data.io.rasters import FORMAT_TAG, NO_ANSWER, mask_driver, through_memory

FORMAT = 1
COLOURS = {0: (0, 0, 0), NO_ANSWER: (128, 128, 128), 255: (255, 48, 32)}
_FAILED_TAG, _CALIBRATED_TAG = "QUAKECD_FAILED", "QUAKECD_CALIBRATED"
_CREATION: dict[str, dict[str, Any]] = {
    "GTiff": {"driver": "COG", "compress": "deflate", "resampling": "nearest", "bigtiff": "if_safer"},
    "PNG": {"driver": "PNG", "write_metadata_as_text": True},
}


class MapWriter:
    """Failed windows, hidden ground and missing imagery are nodata. A tag outlines the first two, which are scored."""

    def __init__(self, raster: rasterio.io.DatasetWriter) -> None:
        self._raster = raster
        self.failed: list[shapely.Polygon] = []

    def write(self, place: Window, change: Bool[np.ndarray, "h w"], seen: Bool[np.ndarray, "h w"]) -> None:
        self._raster.write(np.where(seen, change * np.uint8(255), np.uint8(NO_ANSWER)), 1, window=place)

    def write_failure(self, place: Window, seen: Bool[np.ndarray, "h w"]) -> None:
        self.failed += [shape for shape, _ in outlines(seen.astype(np.uint8), place)]


@contextlib.contextmanager
def open_map(path: Path, grid: Grid) -> Iterator[MapWriter]:
    """A Cloud-Optimised GeoTIFF or a PNG, by its name. What is never written is nodata.

    Neither can be written out of order, so the map goes to a draft first, which is compressed in memory.
    """
    driver, (height, width) = mask_driver(path), grid.shape
    profile = {"count": 1, "dtype": "uint8", "nodata": NO_ANSWER, "tiled": True, "compress": "zstd", "zstd_level": 1}
    if grid.is_placed:
        profile |= {"crs": grid.crs, "transform": grid.transform}
    with rasterio.MemoryFile(ext=".tif") as draft:
        with rasterio.open(draft.name, "w", height=height, width=width, bigtiff="yes", **profile) as raster:
            if driver == "GTiff":  # A PNG stays grey, as other programs' scoring scripts expect.
                raster.write_colormap(1, COLOURS)
            yield (writer := MapWriter(raster))
            failed = grid.place(shapely.union_all(writer.failed).simplify(0))
            raster.update_tags(**{FORMAT_TAG: FORMAT, _FAILED_TAG: failed.wkt})
        with through_memory(path) as name:
            rasterio.shutil.copy(draft.name, name, **_CREATION[driver])


@contextlib.contextmanager
def open_confidence(
    path: Path, grid: Grid, *, calibrated: bool
) -> Iterator[Callable[[Window, Float[np.ndarray, "h w"]], None]]:
    """Yields a function that writes a window. It is too large to hold, so it goes to the disk and is read back."""
    profile = {"count": 1, "dtype": "float32", "nodata": np.nan, "tiled": True, "compress": "deflate", "zlevel": 1}
    profile |= {"crs": grid.crs, "transform": grid.transform} if grid.is_placed else {}
    (height, width), unread = grid.shape, 0

    def write(place: Window, confidence: Float[np.ndarray, "h w"]) -> None:
        nonlocal unread
        raster.write(confidence, 1, window=place)
        unread += int(np.isfinite(confidence).sum())

    try:
        with rasterio.open(path, "w", "GTiff", width, height, bigtiff="if_safer", **profile) as raster:
            yield write
            raster.update_tags(**{FORMAT_TAG: FORMAT, _CALIBRATED_TAG: "yes" if calibrated else "no"})
            raster.descriptions = ["calibrated confidence" if calibrated else "uncalibrated confidence"]
            raster.build_overviews([4**level for level in range(1, 6) if max(grid.shape) >> 2 * level >= 512])
        with rasterio.open(path) as raster:
            unread -= sum(np.isfinite(raster.read(1, window=block)).sum() for block in grid.blocks(256, 4096))
    except (RasterioError, CPLE_BaseError) as error:
        raise WriteError("the confidence could not be written") from error
    if unread:
        raise WriteError("part of the confidence was lost")


def failed_ground(raster: rasterio.DatasetReader) -> shapely.STRtree | None:
    """Where a map's nodata is a failed window or cloud, and not missing imagery. None for a mask that does not say."""
    tags = raster.tags()
    if FORMAT_TAG not in tags:
        return None
    if tags[FORMAT_TAG] != str(FORMAT):
        raise InputError(f"{raster.name} has format {tags[FORMAT_TAG]}, and this release reads {FORMAT}. Upgrade it.")
    failed = shapely.from_wkt(tags.get(_FAILED_TAG), on_invalid="ignore")
    return None if failed is None else shapely.STRtree(shapely.get_parts(failed))


def outlines(values: Integer[np.ndarray, "h w"], place: Window) -> Iterator[tuple[shapely.Polygon, int]]:
    """Each region of one value other than 0 in a window, in the map's pixels."""
    corner = Affine.translation(place.col_off, place.row_off)
    for shape, value in features.shapes(values, values > 0, transform=corner):
        yield shapely.geometry.shape(shape), int(value)
