"""Regions of change as a GeoPackage or as GeoJSON."""

import contextlib
import io
import json
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyogrio
from rasterio.crs import CRS

from quakecd.data.errors import InputError, WriteError
from quakecd.data.io.grids import is_on_earth
from quakecd.maps.features import FIELDS
from quakecd.maps.rasters import FORMAT
from quakecd.maps.styles import style

GEOPACKAGE, GEOJSON = ".gpkg", (".geojson", ".json")
FEATURES_AT_ONCE = 4096


def require_polygon_format(path: Path) -> None:
    if path.suffix.lower() not in (GEOPACKAGE, *GEOJSON):
        raise InputError(f"{path}: polygons are written as GeoPackage or GeoJSON. End its name in .gpkg or .geojson.")


class PolygonWriter:
    """Appends to the layers of a GeoPackage, in one CRS."""

    def __init__(self, path: Path, crs: CRS | None, about: Mapping[str, str]) -> None:
        self._path, self._crs, self._about = path, crs, {f"QUAKECD_{key.upper()}": about[key] for key in about}
        self._waiting: dict[str, list[tuple[Any, ...]]] = {layer: [] for layer in FIELDS}
        self.counts: Counter[str] = Counter()

    def add(self, layer: str, shape: str, *values: Any) -> None:
        self._waiting[layer].append((bytes.fromhex(shape), *values))
        self.counts[layer] += 1
        if len(self._waiting[layer]) == FEATURES_AT_ONCE:
            self.flush()

    def flush(self) -> None:
        with _as_write_errors():
            self._write_waiting()

    def _write_waiting(self) -> None:
        for layer, fields in FIELDS.items():
            rows = self._waiting[layer]
            dtypes: list[Any] = [object, *fields.values()]
            columns = [
                np.array([row[i] if dtype is object else row[i] or 0 for row in rows], dtype)
                for i, dtype in enumerate(dtypes)
            ]
            pyogrio.raw.write(
                self._path,
                columns[0],
                columns[1:],
                list(fields),
                field_mask=[np.array([row[i] is None for row in rows], bool) for i in range(1, len(columns))],
                layer=layer,
                geometry_type="Polygon",
                crs=self._crs and self._crs.to_wkt(),
                append=self._path.exists(),
                layer_metadata={"QUAKECD_FORMAT": str(FORMAT)} | (self._about if layer == "change" else {}),
                dataset_options={"VERSION": "1.2"},  # QGIS with an older GDAL warns of later ones.
            )
            rows.clear()


@contextlib.contextmanager
def open_polygons(path: Path, crs: CRS | None, about: Mapping[str, str]) -> Iterator[PolygonWriter]:
    """`about` is a GeoPackage's metadata. GeoJSON is converted from one, since appending would read it all again."""
    draft = path.with_name(f"draft-{path.suffix[1:]}{GEOPACKAGE}" if path.suffix.lower() in GEOJSON else path.name)
    yield (writer := PolygonWriter(draft, crs, about))
    writer.flush()
    with _as_write_errors():
        for layer in FIELDS:  # GDAL does not report every write that fails.
            is_indexed = pyogrio.read_info(draft, layer=layer)["capabilities"]["fast_spatial_filter"]
            if len(pyogrio.read_bounds(draft, layer=layer)[0]) != writer.counts[layer] or not is_indexed:
                raise WriteError("part of the polygons was lost")
        if draft == path:
            _add_styles(path)
        else:
            path.write_bytes(_as_geojson(draft, is_on_earth(crs)).getbuffer())
            draft.unlink()


def _add_styles(geopackage: Path) -> None:
    """In the table where QGIS keeps each layer's default."""
    rows = [
        {"f_table_catalog": "", "f_table_schema": "", "f_table_name": layer, "f_geometry_column": "geom"}
        | {"styleName": layer, "styleQML": qml, "useAsDefault": True}
        | dict.fromkeys(("styleSLD", "description", "owner", "ui", "update_time"), "")
        for layer, qml in (("change", style("polygons")), ("windows", style("windows")))
    ]
    columns = [np.array([row[name] for row in rows], bool if name == "useAsDefault" else object) for name in rows[0]]
    pyogrio.raw.write(geopackage, None, columns, list(rows[0]), layer="layer_styles", append=True)


def _as_geojson(geopackage: Path, on_earth: bool) -> io.BytesIO:
    # RFC 7946 is longitude and latitude, cut at the antimeridian. Nine decimals are a tenth of a millimetre.
    options = {"RFC7946": "YES", "COORDINATE_PRECISION": 9} if on_earth else {}
    with pyogrio.open_arrow(geopackage, layer="change") as (about, features):
        pyogrio.write_arrow(
            features,
            text := io.BytesIO(),
            layer="change",
            driver="GeoJSON",
            geometry_name=about["geometry_name"],
            geometry_type="Polygon",
            crs=about["crs"] if on_earth else None,
            layer_options=options | {"FOREIGN_MEMBERS_COLLECTION": json.dumps({"quakecd_format": FORMAT})},
        )
    return text


@contextlib.contextmanager
def _as_write_errors() -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # The user is told of a missing CRS in our own words.
            yield
    except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError) as error:
        raise WriteError(str(error).rpartition(": ")[2]) from error
