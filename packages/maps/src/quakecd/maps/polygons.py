"""Regions of change as a GeoPackage or as GeoJSON."""

import contextlib
import json
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyogrio
import shapely
from rasterio.crs import CRS

from quakecd.data.errors import InputError
from quakecd.data.io.grids import Grid, transformer
from quakecd.maps.patches import Patch
from quakecd.maps.rasters import FORMAT
from quakecd.maps.regions import Region

GEOPACKAGE, GEOJSON = ".gpkg", (".geojson", ".json")
FIELDS = {
    "change": {"image": object, "pixels": np.int64, "area_m2": float, "probability": float, "trace": object},
    "windows": {"image": object, "status": object, "trace": object},
}
FEATURES_AT_ONCE = 4096

warnings.filterwarnings("ignore", "'crs' was not provided")  # A plain picture has none, and the user is told.


def require_polygon_format(path: Path) -> None:
    if path.suffix.lower() not in (GEOPACKAGE, *GEOJSON):
        raise InputError(f"{path}: polygons are written as GeoPackage or GeoJSON. End its name in .gpkg or .geojson.")


class PolygonWriter:
    """Appends to the layers of a GeoPackage, in one CRS."""

    def __init__(self, path: Path, crs: CRS | None, min_area: float) -> None:
        self._path, self._crs, self._min_area = path, crs, min_area
        self._waiting: dict[str, list[tuple[Any, ...]]] = {layer: [] for layer in FIELDS}
        self.counts: Counter[str] = Counter()

    def add(self, image: str, grid: Grid, patch: Patch, regions: Sequence[Region]) -> None:
        """A window of the map of `image`, and the regions that end with it."""
        self._append("windows", grid, grid.part(patch.place).outline, image, patch.status, patch.trace)
        if not regions:
            return
        shapes = np.array([region.outline() for region in regions])
        areas = shapely.area(shapes) * grid.pixel_areas(shapely.get_coordinates(shapely.centroid(shapes)))
        for region, shape, area in zip(regions, grid.place(shapes), areas, strict=True):
            if not area < self._min_area:  # An unknown area is NaN.
                probability = region.total_probability / region.pixels
                self._append("change", grid, shape, image, region.pixels, area, probability, region.trace)

    def flush(self) -> None:
        for layer, fields in FIELDS.items():
            rows = self._waiting[layer]
            columns = [np.array([row[i] for row in rows], kind) for i, kind in enumerate([object, *fields.values()])]
            pyogrio.raw.write(
                self._path,
                shapely.to_wkb(columns[0]),
                columns[1:],
                list(fields),
                layer=layer,
                geometry_type="Polygon",
                crs=self._crs and self._crs.to_wkt(),
                append=self._path.exists(),
                layer_metadata={"QUAKECD_FORMAT": str(FORMAT)},
                dataset_options={"VERSION": "1.2"},  # QGIS with an older GDAL warns of later ones.
            )
            rows.clear()

    def _append(self, layer: str, grid: Grid, shape: shapely.Polygon, *values: Any) -> None:
        if grid.crs != self._crs:
            shape = shapely.transform(shape, transformer(grid.crs, self._crs).transform, interleaved=False)
        self._waiting[layer].append((shape, *values))
        self.counts[layer] += 1
        if len(self._waiting[layer]) == FEATURES_AT_ONCE:
            self.flush()


@contextlib.contextmanager
def open_polygons(path: Path, crs: CRS | None, min_area: float) -> Iterator[PolygonWriter]:
    """GeoJSON is converted from a GeoPackage at the end, since appending to it would read it all again."""
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch) / f"draft{GEOPACKAGE}"
        yield (writer := PolygonWriter(draft, crs, min_area))
        writer.flush()
        if path.suffix.lower() == GEOPACKAGE:
            draft.replace(path)
            return
        # RFC 7946 is longitude and latitude. Nine decimals are a tenth of a millimetre.
        options = {"RFC7946": "YES", "COORDINATE_PRECISION": 9} if crs else {}
        with pyogrio.open_arrow(draft, layer="change") as (about, features):
            pyogrio.write_arrow(
                features,
                path,
                layer="change",
                driver="GeoJSON",
                geometry_name=about["geometry_name"],
                geometry_type="Polygon",
                crs=about["crs"] if crs else None,
                layer_options=options | {"FOREIGN_MEMBERS_COLLECTION": json.dumps({"quakecd_format": FORMAT})},
            )
