"""Where pixels lie on the ground."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import pyproj
import rasterio
import shapely
from jaxtyping import Float
from rasterio import Affine, warp
from rasterio.crs import CRS
from rasterio.enums import Resampling
from rasterio.windows import Window

from quakecd.data.io.rasters import require_same_size

ALIGNED = 0.05
"""Grids whose pixels agree to this share of a pixel need no resampling."""
BLOCK = (256, 4096)
"""The pixels that are read at once, in a pass over a whole scene."""
_ANY_PLANE = "EPSG:3857"  # GDAL will not warp without a CRS, even between two grids that share their coordinates.


@dataclasses.dataclass(frozen=True)
class Grid:
    shape: tuple[int, int]
    transform: Affine
    """From (column, row) to coordinates. The identity for a plain picture."""
    crs: CRS | None

    @classmethod
    def of(cls, raster: rasterio.DatasetReader) -> Grid:
        return cls(raster.shape, raster.transform, None if raster.transform.is_identity else raster.crs or None)

    @functools.cached_property
    def is_placed(self) -> bool:
        return not self.transform.is_identity

    @property
    def outline(self) -> shapely.Polygon:
        return self.place(shapely.box(0, 0, *self.shape[::-1]))

    def place[G](self, shapes: G) -> G:
        """Geometries in pixels, in the grid's coordinates."""
        return shapely.transform(shapes, lambda x, y: self.transform @ (x, y), interleaved=False)

    @property
    def frame(self) -> Window:
        return Window(0, 0, self.shape[1], self.shape[0])

    def part(self, window: Window) -> Grid:
        if window == self.frame:
            return self
        corner = Affine.translation(window.col_off, window.row_off)
        return Grid((window.height, window.width), self.transform @ corner, self.crs)

    def step(self, down: float, right: float) -> tuple[float, float]:
        """So many pixels, in its own coordinates."""
        a, b, _, d, e, _ = self.transform[:6]
        return a * right + b * down, d * right + e * down

    def moved(self, motion: Affine) -> Grid:
        """The motion is in its own coordinates."""
        return self if motion == Affine.identity() else Grid(self.shape, motion @ self.transform, self.crs)

    def resized(self, shape: tuple[int, int]) -> Grid:
        """The same ground in another number of pixels."""
        return Grid(shape, self.transform @ Affine.scale(self.shape[1] / shape[1], self.shape[0] / shape[0]), self.crs)

    def blocks(self, height: int, width: int) -> Iterator[Window]:
        """Windows in raster order that cover each pixel once, and none beyond the edge."""
        for top in range(0, self.shape[0], height):
            for left in range(0, self.shape[1], width):
                yield Window(left, top, min(width, self.shape[1] - left), min(height, self.shape[0] - top))

    def window_around(self, shape: shapely.Geometry, margin: int = 0) -> Window | None:
        """The pixels whose centres are within a geometry's bounds, if there are any."""
        if shape.is_empty:
            return None
        points = np.stack(~self.transform @ tuple(shapely.get_coordinates(shape).T), axis=-1)
        corners = np.stack([points.min(0) - margin, points.max(0) + margin]).round()
        (left, top), (right, bottom) = corners.clip(0, [self.shape[::-1]]).astype(int).tolist()
        return Window(left, top, right - left, bottom - top) if left < right and top < bottom else None

    def window_of(self, other: Grid, *, inside: bool = True) -> Window | None:
        """The window that is `other`, pixel for pixel, if there is one. Unless `inside`, it may pass the edge."""
        if other is self:
            return self.frame
        height, width = other.shape
        corners = np.array([[0, width, 0, width], [0, 0, height, height]])
        offsets = np.stack(~self.transform @ other.transform @ tuple(corners)) - corners
        if self.crs != other.crs or np.abs(offsets - offsets[:, :1].round()).max() > ALIGNED:
            return None
        left, top = offsets[:, 0].round().astype(int).tolist()
        fits = 0 <= top <= self.shape[0] - height and 0 <= left <= self.shape[1] - width
        return Window(left, top, width, height) if fits or not inside else None

    def matches(self, other: Grid) -> bool:
        return self.shape == other.shape and self.window_of(other) is not None

    def shared_ground(self, other: Grid) -> shapely.Geometry:
        """What both grids cover, in this one's coordinates."""
        if self == other:
            return self.outline
        # The small one goes to the large one's CRS: a continent has no outline in a UTM zone.
        small, large = sorted((self, other), key=lambda grid: (grid.resolution or 0) ** 2 * math.prod(grid.shape))
        try:
            outline = large.outline_of(small.outline, small.crs)
        except pyproj.exceptions.ProjError:  # As between a site's own coordinates and the Earth's.
            return shapely.Polygon()
        return self.outline_of(outline & large.outline, large.crs) if outline.is_valid else shapely.Polygon()

    def outline_of(self, shape: shapely.Geometry, crs: CRS | None) -> shapely.Geometry:
        """A large shape in this grid's coordinates, where its straight edges may be curves."""
        if not shape.length:
            return shape
        return self.bring(shape if crs == self.crs else shapely.segmentize(shape, shape.length / 256), crs)

    def bring(self, shape: shapely.Geometry, crs: CRS | None) -> shapely.Geometry:
        """A shape in this grid's coordinates. Its longitudes are those nearest the grid's, so they may pass 180."""
        if crs != self.crs:
            shape = shapely.transform(shape, transformer(crs, self.crs).transform, interleaved=False)
        if not (self.crs and self.crs.is_geographic and np.isfinite(shape.bounds).all()):
            return shape
        turn, centre = math.tau / _geodesy(self.crs)[1], self.outline.centroid.x
        points = shapely.get_coordinates(shape)
        longitudes = points[:, 0]
        if not (crs and crs.is_geographic):  # A projected shape has just been torn apart at 180.
            longitudes += turn * np.round((longitudes[0] - longitudes) / turn)
        longitudes += turn * round((centre - (longitudes.min() + longitudes.max()) / 2) / turn)
        return shapely.transform(shape, lambda _: points)

    def resample(
        self, values: Float[np.ndarray, "bands height width"], target: Grid, how: Resampling
    ) -> Float[np.ndarray, "bands rows columns"]:
        """Values that lie on this grid, on another. NaN marks what is missing, in both."""
        moved = np.full((len(values), *target.shape), np.nan, values.dtype)
        warp.reproject(
            values,
            moved,
            src_transform=self.transform,
            src_crs=self.crs or _ANY_PLANE,
            src_nodata=np.nan,
            dst_transform=target.transform,
            dst_crs=target.crs or _ANY_PLANE,
            resampling=how,
            XSCALE=1,  # Or GDAL widens its kernel by a guess that differs from block to block.
            YSCALE=1,
        )
        return moved

    @functools.cached_property
    def resolution(self) -> float | None:
        """Metres a pixel, at the centre. None where that is unknown."""
        area = self.pixel_areas(np.array([self.shape[::-1]]) / 2).item()
        return math.sqrt(area) if area > 0 else None

    @property
    def aspect(self) -> float:
        """A pixel's longer side over its shorter one, on the ground."""
        lengths, _ = self._pixel_sides(np.array([self.shape[::-1]]) / 2)
        return float(lengths.max() / lengths.min())

    def at_resolution(self, metres: float) -> Grid:
        """The same ground in pixels that are square on it."""
        lengths, _ = self._pixel_sides(np.array([self.shape[::-1]]) / 2)
        if np.allclose(lengths, metres, rtol=0.01):  # Not worth the blur.
            return self
        width, height = (lengths[:, 0] * self.shape[::-1] / metres).round().clip(1).astype(int).tolist()
        return self.resized((height, width))

    def pixel_areas(self, points: Float[np.ndarray, "points 2"]) -> Float[np.ndarray, "points"]:
        """Square metres on the ellipsoid, whatever the CRS's unit and distortion; NaN if it is not on one."""
        if not is_on_earth(self.crs):
            return np.full(len(points), np.nan)
        lengths, bearings = self._pixel_sides(points)
        return lengths.prod(0) * np.abs(np.sin(bearings[0] - bearings[1]))

    def to_metres(self, points: Float[np.ndarray, "points 2"]) -> Float[np.ndarray, "points 2 2"]:
        """At each (column, row), the matrix from steps right and down to metres east and north."""
        lengths, bearings = self._pixel_sides(points)
        return (lengths[None] * np.stack([np.sin(bearings), np.cos(bearings)])).transpose(2, 0, 1)

    def _pixel_sides(self, points: Float[np.ndarray, "points 2"]) -> tuple[Float[np.ndarray, "2 points"], ...]:
        """The length and the bearing of a step right and of a step down, from each (column, row)."""
        to_angles, radians, ellipsoid = _geodesy(self.crs)
        starts, ends = points[None].repeat(2, 0), points[None] + np.eye(2)[:, None]
        start, end = (
            np.stack(to_angles.transform(*self.transform @ (at[..., 0], at[..., 1]))) * radians for at in (starts, ends)
        )
        bearings, _, lengths = ellipsoid.inv(start[0], start[1], end[0], end[1], radians=True)
        return lengths, bearings


def is_on_earth(crs: CRS | None) -> bool:
    """A site's own coordinates are not."""
    return bool(crs and (crs.is_geographic or crs.is_projected))


def in_one_space(names: Sequence[object], first: Grid, second: Grid) -> tuple[Grid, Grid]:
    """A raster that lacks a georeference, or only a CRS, takes the other's. With none, their sizes must match."""
    if not (first.is_placed and second.is_placed):
        require_same_size(names, (first.shape, second.shape))
        return (first, first) if first.is_placed else (second, second)
    crs = first.crs or second.crs
    return dataclasses.replace(first, crs=crs), dataclasses.replace(second, crs=second.crs or crs)


@functools.cache
def transformer(source: CRS, target: CRS) -> pyproj.Transformer:
    return pyproj.Transformer.from_crs(source, target, always_xy=True)


@functools.cache
def _geodesy(crs: CRS) -> tuple[pyproj.Transformer, float, pyproj.Geod]:
    """The way to longitude and latitude, their unit in radians, and the ellipsoid that they lie on."""
    angles = pyproj.CRS(crs).geodetic_crs
    assert angles is not None
    ellipsoid = angles.get_geod()
    assert ellipsoid is not None
    return transformer(crs, angles), angles.axis_info[0].unit_conversion_factor, ellipsoid
