"""Regions as the rows of a polygon file: measured, described, outlined and placed."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import shapely
from jaxtyping import Float
from rasterio.crs import CRS

from quakecd.data.io import review_settings
from quakecd.data.io.grids import Grid, is_on_earth, transformer
from quakecd.data.traces.template import PLACES
from quakecd.maps.outlines import Outliner
from quakecd.maps.regions import Region

FIELDS: dict[str, dict[str, type]] = {
    "change": {
        "image": object,
        "pixels": np.int64,
        "area_m2": float,
        "trace": object,
        "kind": object,
        "confidence": float,
        "description": object,
        "trace_agrees": bool,
        "verdict": object,
        review_settings.FIELD: object,
    },
    "windows": {"image": object, "status": object, "trace": object, "trace_agrees": bool},
}

type Feature = tuple[Any, ...]
"""A layer's name, a shape as hexadecimal WKB, and the values of that layer's fields."""


@dataclasses.dataclass(frozen=True)
class Features:
    """Makes the rows of a polygon file, in its CRS."""

    crs: CRS | None
    simplify: bool = False

    def outliner(self, grid: Grid, grain: float, question: str) -> Outliner | None:
        """For one scene. `grain` is the size of the steps in its regions' edges, in the map's pixels."""
        centre = np.array([grid.shape[::-1]]) / 2
        to_ground = grid.to_metres(centre)[0] if is_on_earth(grid.crs) else np.reshape(grid.transform, (3, 3))[:2, :2]
        return Outliner(grain, to_ground if question == review_settings.BUILDINGS else None) if self.simplify else None

    def of_window(self, image: str, grid: Grid, status: str, trace: str, trace_agrees: bool | None) -> Feature:
        """`grid` is the window's own."""
        return "windows", self._stored(grid.outline, grid), image, status, trace, trace_agrees

    def of_regions(
        self, image: str, grid: Grid, regions: Sequence[Region], outliner: Outliner | None, settings: str
    ) -> Iterator[Feature]:
        shapes, areas = np.array([region.outline() for region in regions]), areas_of(regions, grid)
        descriptions = _describe(shapes, regions, areas, grid)
        shapes = outliner(shapes) if outliner else shapes
        for region, shape, area, description in zip(regions, grid.place(shapes), areas, descriptions, strict=True):
            (trace, agrees), confidence = region.trace, round(region.means.confidence, 4)
            fields = image, region.pixels, float(area), trace, region.change_type, confidence, description, agrees, ""
            yield "change", self._stored(shape, grid), *fields, settings

    def of_drawn(
        self, image: str, grid: Grid, shape: shapely.Polygon, kind: str | None, verdict: str, settings: str
    ) -> Feature:
        """A reviewer's polygon, in the grid's coordinates. It has none of the model's values."""
        values = {"image": image, "kind": kind, "verdict": verdict, review_settings.FIELD: settings}
        return "change", self._stored(shape, grid), *map(values.get, FIELDS["change"])

    def _stored(self, shape: shapely.Polygon, grid: Grid) -> str:
        if grid.crs != self.crs:
            shape = shapely.transform(shape, transformer(grid.crs, self.crs).transform, interleaved=False)
        return shape.wkb_hex


def areas_of(regions: Sequence[Region], grid: Grid) -> Float[np.ndarray, "regions"]:
    """In square metres; NaN if the grid is not on the Earth."""
    return np.array([region.pixels for region in regions]) * grid.pixel_areas(_centres(regions))


def _centres(regions: Sequence[Region]) -> Float[np.ndarray, "regions 2"]:
    return np.array([(region.means.column, region.means.row) for region in regions])


def _describe(shapes: np.ndarray, regions: Sequence[Region], areas: np.ndarray, grid: Grid) -> Iterator[str]:
    """Its area, the sides of the smallest rectangle around it, and its place."""
    centres, on_earth = _centres(regions), is_on_earth(grid.crs)
    if on_earth:
        points, owners = shapely.get_coordinates(shapes, return_index=True)
        metres = np.einsum("pij,pj->pi", grid.to_metres(centres)[owners], points - centres[owners])
        shapes = shapely.set_coordinates(shapes.copy(), metres)
    corners = shapely.get_coordinates(shapely.oriented_envelope(shapes)).reshape(-1, 5, 2)
    sides = np.sort(np.linalg.norm(np.diff(corners[:, :3], axis=1), axis=-1))
    for region, area, (short, long), (column, row) in zip(regions, areas, sides, centres, strict=True):
        size, unit = (f"{_rounded(area)} m²", "m") if on_earth else (f"{region.pixels:,} pixels", "px")
        place = PLACES[3 * int(3 * row / grid.shape[0]) + int(3 * column / grid.shape[1])]
        yield f"It covers {size}, within {_rounded(long)} by {_rounded(short)} {unit}, at the {place} of the map."


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"
