"""One huge pair as a source, read strip by strip, with labels as a raster or as polygons."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyogrio
import rasterio
import shapely
from jaxtyping import Bool
from rasterio import features, warp
from rasterio.vrt import WarpedVRT
from rasterio.windows import Window

from quakecd.data.errors import InputError
from quakecd.data.labels import Label, LabelSet
from quakecd.data.rasters import georeference, image_in, open_raster, require_same_grid, require_same_size
from quakecd.data.sources import Scene
from quakecd.data.tiling import Placed, cut_tiles

POLYGON_SUFFIXES = frozenset({".fgb", ".geojson", ".gpkg", ".json", ".kml", ".shp"})
TILES_PER_BAND = 512


@dataclasses.dataclass(frozen=True)
class Mosaic:
    before: Path
    after: Path
    labels: Path
    labelled: Path | None = None
    """Where the labels are complete. Ground outside it is neither trained on nor scored."""

    def scenes(self, side: int, change_values: Sequence[int] = ()) -> list[Scene]:
        """The pair in bands of rows, which can be read in parallel."""
        with open_raster(self.before, whole=False) as before, open_raster(self.after, whole=False) as after:
            require_same_size((self.before, self.after), (before.shape, after.shape))
            require_same_grid((self.before, self.after), (georeference(before), georeference(after)), before.shape)
            labels = _layer(self.labels, before, self.before, change_values)
            area = _layer(self.labelled, before, self.before, ()) if self.labelled else None
            height, width = before.shape
        rows = side * max(1, TILES_PER_BAND * side // width)
        return [_Band(self, labels, area, range(top, min(top + rows, height))) for top in range(0, height, rows)]


type _Layer = Callable[[rasterio.DatasetReader, Window], Label]
"""Reads a window of the imagery's grid."""


@dataclasses.dataclass(frozen=True)
class _Band:
    mosaic: Mosaic
    labels: _Layer
    area: _Layer | None
    rows: range
    split: str = "train"

    @property
    def source(self) -> str:
        return self.mosaic.before.name

    @property
    def name(self) -> str:
        return self.mosaic.after.name

    def tiles(self, side: int) -> Iterator[Placed]:
        for top in self.rows[::side]:
            with open_raster(self.mosaic.before, whole=False) as grid:
                window = Window(0, top, grid.width, min(side, grid.height - top))
                before, label = image_in(grid, window), self.labels(grid, window)
                if self.area:
                    label = Label(label.change, label.known & self.area(grid, window).change)
            with open_raster(self.mosaic.after, whole=False) as raster:
                after = image_in(raster, window)
            yield from (placed._replace(top=top) for placed in cut_tiles(before, after, label, side))


def _layer(path: Path, grid: rasterio.DatasetReader, imagery: Path, change_values: Sequence[int]) -> _Layer:
    if path.suffix.lower() in POLYGON_SUFFIXES:
        return functools.partial(_burn, _read_polygons(path, grid, imagery))
    labels = LabelSet([path], change_values)
    with open_raster(path, whole=False) as raster:
        labels.check_overview(raster)
        if not (raster.crs and grid.crs):
            require_same_size((imagery, path), (grid.shape, raster.shape))
        elif not shapely.box(*warp.transform_bounds(raster.crs, grid.crs, *raster.bounds)).intersects(_extent(grid)):
            raise InputError(f"{path} does not overlap {imagery}. Check that its CRS is right.")
    return functools.partial(_resample, path, labels)


def _resample(path: Path, labels: LabelSet, grid: rasterio.DatasetReader, window: Window) -> Label:
    with open_raster(path, whole=False) as raster:
        if not (raster.crs and grid.crs):
            return labels.read_window(raster, window)
        with WarpedVRT(raster, **georeference(grid), width=grid.width, height=grid.height) as warped:
            return labels.read_window(raster, window, warped, _covered(raster, grid, window))


def _covered(raster: rasterio.DatasetReader, grid: rasterio.DatasetReader, window: Window) -> Bool[np.ndarray, "h w"]:
    """Where a raster lies. Warping fills the rest with zeros, which would read as "no change"."""
    outline = shapely.segmentize(_extent(raster), _extent(raster).length / 256)
    outline = shapely.geometry.shape(warp.transform_geom(raster.crs, grid.crs, outline))
    return _burn(shapely.STRtree([outline]), grid, window).change


def _extent(raster: rasterio.DatasetReader) -> shapely.Polygon:
    corners = [(0, 0), (raster.width, 0), (raster.width, raster.height), (0, raster.height)]
    return shapely.Polygon([raster.transform @ corner for corner in corners])


def _read_polygons(path: Path, grid: rasterio.DatasetReader, imagery: Path) -> shapely.STRtree:
    try:
        if len(layers := [name for name, kind in pyogrio.list_layers(path) if kind]) != 1:
            raise InputError(f"{path} has the layers {layers}, and must have one. Export the right one by itself.")
        about, _, geometries, _ = pyogrio.raw.read(path, layer=layers[0], columns=[], force_2d=True)
    except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError) as error:
        raise InputError(f"{path} cannot be read as polygons ({error}). Check the path, or replace it.") from error
    if not (about["crs"] and grid.crs):
        raise InputError(
            f"{imagery if about['crs'] else path} has no CRS, so the polygons cannot be placed. Assign one."
        )
    shapes = [shape for shape in shapely.from_wkb(geometries) if shape is not None and not shape.is_empty]
    if any(shapely.get_dimensions(shape) != 2 for shape in shapes):
        raise InputError(f"{path} holds points or lines, which cover no ground. Give polygons.")
    elsewhere = InputError(f"No polygon of {path} lies on {imagery}. Check that its CRS is right.")
    try:
        moved = warp.transform_geom(about["crs"], grid.crs, shapes)
    except rasterio._err.CPLE_BaseError as error:
        raise elsewhere from error
    tree = shapely.STRtree([shapely.geometry.shape(shape) for shape in moved])
    if not len(tree.query(_extent(grid))):
        raise elsewhere
    return tree


def _burn(polygons: shapely.STRtree, grid: rasterio.DatasetReader, window: Window) -> Label:
    """A pixel is inside if its centre is."""
    shape = (window.height, window.width)
    near = polygons.geometries[polygons.query(shapely.box(*grid.window_bounds(window)))]
    inside = features.rasterize(near, shape, transform=grid.window_transform(window), dtype="uint8") > 0
    return Label(inside, np.ones(shape, bool))
