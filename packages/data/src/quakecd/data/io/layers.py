"""Labels and areas, as rasters or as polygons, read onto another raster's grid."""

import functools
from collections.abc import Callable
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
from quakecd.data.io.grids import Grid, move
from quakecd.data.io.labels import Label, LabelSet
from quakecd.data.io.rasters import open_raster, require_same_size

POLYGON_SUFFIXES = frozenset({".fgb", ".geojson", ".gpkg", ".json", ".kml", ".shp"})

type Layer = Callable[[Window], Label]
"""Reads a window of the grid."""


def open_layer(path: Path, labels: LabelSet, grid: Grid, imagery: Path, *, at_once: bool = False) -> Layer:
    """`grid` is that of `imagery`. A raster must have its size, unless both have a CRS.

    Unless it is read `at_once`, its values are checked here, since no one window may show them all.
    """
    if path.suffix.lower() in POLYGON_SUFFIXES:
        return functools.partial(_label_inside, read_polygons(path, grid, imagery), grid)
    with open_raster(path, whole=False) as raster:
        if not at_once:
            labels.check_overview(raster)
        own = Grid.of(raster)
    if not (own.crs and grid.crs) or own.matches(grid):
        require_same_size((imagery, path), (grid.shape, own.shape))
        return functools.partial(_read, path, labels)
    if not grid.shared_ground(own).area:
        raise InputError(f"{path} does not overlap {imagery}. Check that its CRS is right.")
    return functools.partial(_resample, path, labels, grid)


def read_polygons(path: Path, grid: Grid, imagery: Path | str) -> shapely.STRtree:
    """In the grid's CRS."""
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
    if not len(tree.query(grid.outline)):
        raise elsewhere
    return tree


def burn(polygons: shapely.STRtree, grid: Grid) -> Bool[np.ndarray, "height width"]:
    """A pixel is inside if its centre is."""
    near = polygons.geometries[polygons.query(grid.outline)]
    return features.rasterize(near, grid.shape, transform=grid.transform, dtype="uint8") > 0


def _label_inside(polygons: shapely.STRtree, grid: Grid, window: Window) -> Label:
    inside = burn(polygons, grid.part(window))
    return Label(inside, np.ones_like(inside))


def _read(path: Path, labels: LabelSet, window: Window) -> Label:
    with open_raster(path, whole=False) as raster:
        return labels.read_window(raster, window)


def _resample(path: Path, labels: LabelSet, grid: Grid, window: Window) -> Label:
    height, width = grid.shape
    with (
        open_raster(path, whole=False) as raster,
        WarpedVRT(raster, crs=grid.crs, transform=grid.transform, width=width, height=height) as warped,
    ):
        # Warping fills the ground beyond the raster with zeros, which would read as "no change".
        outline = move(Grid.of(raster).outline, raster.crs, grid.crs)
        return labels.read_window(raster, window, warped, burn(shapely.STRtree([outline]), grid.part(window)))
