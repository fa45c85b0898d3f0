"""Where pixels lie on the ground."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator

import numpy as np
import pyproj
import rasterio
import shapely
from jaxtyping import Float
from rasterio import Affine
from rasterio.crs import CRS
from rasterio.windows import Window

ALIGNED = 0.05
"""Grids whose pixels agree to this share of a pixel need no resampling."""


@dataclasses.dataclass(frozen=True)
class Grid:
    shape: tuple[int, int]
    transform: Affine
    """From (column, row) to coordinates. The identity for a plain picture."""
    crs: CRS | None

    @classmethod
    def of(cls, raster: rasterio.DatasetReader) -> Grid:
        return cls(raster.shape, raster.transform, None if raster.transform.is_identity else raster.crs or None)

    @property
    def is_placed(self) -> bool:
        return not self.transform.is_identity

    @property
    def outline(self) -> shapely.Polygon:
        return self.place(shapely.box(0, 0, *self.shape[::-1]))

    def place[G](self, shapes: G) -> G:
        """Geometries in pixels, in the grid's coordinates."""
        return shapely.transform(shapes, lambda x, y: self.transform @ (x, y), interleaved=False)

    def part(self, window: Window) -> Grid:
        corner = Affine.translation(window.col_off, window.row_off)
        return Grid((window.height, window.width), self.transform @ corner, self.crs)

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

    def window_of(self, other: Grid) -> Window | None:
        """The window that is `other`, pixel for pixel, if there is one."""
        height, width = other.shape
        corners = np.array([[0, width, 0, width], [0, 0, height, height]])
        offsets = np.stack(~self.transform @ other.transform @ tuple(corners)) - corners
        if self.crs != other.crs or np.abs(offsets - offsets[:, :1].round()).max() > ALIGNED:
            return None
        left, top = offsets[:, 0].round().astype(int).tolist()
        inside = 0 <= top <= self.shape[0] - height and 0 <= left <= self.shape[1] - width
        return Window(left, top, width, height) if inside else None

    def matches(self, other: Grid) -> bool:
        return self.shape == other.shape and self.window_of(other) is not None

    def shared_ground(self, other: Grid) -> shapely.Geometry:
        """What both grids cover, in this one's coordinates."""
        # The small one goes to the large one's CRS: a continent has no outline in a UTM zone.
        small, large = sorted((self, other), key=lambda grid: (grid.resolution or 0) ** 2 * math.prod(grid.shape))
        try:
            outline = move(small.outline, small.crs, large.crs)
        except pyproj.exceptions.ProjError:  # As between a site's own coordinates and the Earth's.
            return shapely.Polygon()
        return move(outline & large.outline, large.crs, self.crs) if outline.is_valid else shapely.Polygon()

    @functools.cached_property
    def resolution(self) -> float | None:
        """Metres a pixel, at the centre. None where that is unknown."""
        area = self.pixel_areas(np.array([self.shape[::-1]]) / 2).item()
        return math.sqrt(area) if area > 0 else None

    def at_resolution(self, metres: float) -> Grid:
        """The same ground in pixels that are square on it."""
        lengths, _ = self._pixel_sides(np.array([self.shape[::-1]]) / 2)
        if np.allclose(lengths, metres, rtol=0.01):  # Not worth the blur.
            return self
        width, height = (lengths[:, 0] * self.shape[::-1] / metres).round().clip(1).astype(int).tolist()
        return self.resized((height, width))

    def pixel_areas(self, points: Float[np.ndarray, "points 2"]) -> Float[np.ndarray, "points"]:
        """Square metres on the ellipsoid, whatever the CRS's unit and distortion; NaN if it is not on one."""
        if not (self.crs and (self.crs.is_geographic or self.crs.is_projected)):
            return np.full(len(points), np.nan)
        lengths, bearings = self._pixel_sides(points)
        return lengths.prod(0) * np.abs(np.sin(bearings[0] - bearings[1]))

    def _pixel_sides(self, points: Float[np.ndarray, "points 2"]) -> tuple[Float[np.ndarray, "2 points"], ...]:
        """The length and the bearing of a step right and of a step down, from each (column, row)."""
        to_angles, radians, ellipsoid = _geodesy(self.crs)
        starts, ends = points[None].repeat(2, 0), points[None] + np.eye(2)[:, None]
        start, end = (
            np.stack(to_angles.transform(*self.transform @ (at[..., 0], at[..., 1]))) * radians for at in (starts, ends)
        )
        bearings, _, lengths = ellipsoid.inv(start[0], start[1], end[0], end[1], radians=True)
        return lengths, bearings


def move(shape: shapely.Geometry, source: CRS | None, target: CRS | None) -> shapely.Geometry:
    """An outline in another CRS, where its straight edges may be curves."""
    if source == target or not shape.length:
        return shape
    points = shapely.segmentize(shape, shape.length / 256)
    return shapely.transform(points, transformer(source, target).transform, interleaved=False)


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
