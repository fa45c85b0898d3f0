"""Files of polygons, as labels or as areas, placed on a raster's grid."""

import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyogrio
import pyproj
import shapely
from jaxtyping import Bool
from rasterio import features
from rasterio.crs import CRS

from quakecd.data.errors import InputError
from quakecd.data.io import verdicts
from quakecd.data.io.grids import Grid, is_on_earth
from quakecd.data.io.names import POLYGON_SUFFIXES

warnings.filterwarnings("ignore", "Non closed ring detected")  # It is closed as it is read.


class Polygons(NamedTuple):
    tree: shapely.STRtree
    """In the grid's CRS."""
    attributes: list[str]
    """Each polygon's value of the field that was asked for, as text."""
    verdicts: list[str] | None = None
    """Each polygon's, if the file is a review."""


class _Stored(NamedTuple):
    crs: str | None
    geometries: np.ndarray
    values: list[str]
    verdicts: list[str] | None


def is_review(path: Path | str) -> bool:
    """Whether some polygon of a label file has a verdict, or was drawn among a model's."""
    is_polygons = Path(path).suffix.lower() in POLYGON_SUFFIXES
    return is_polygons and bool({*(_read(path, None).verdicts or ())} - {verdicts.UNREVIEWED})


def read_polygons(path: Path | str, grid: Grid, imagery: object, field: str | None = None) -> Polygons:
    """A file with no polygons is no error; one whose polygons all lie elsewhere is. `grid` is that of `imagery`."""
    stored_crs, geometries, values, said = _read(path, field)
    shapes, owners = _polygons_in(geometries, path)
    if not shapes:
        return Polygons(shapely.STRtree([]), [])
    is_in_own_coordinates = said and not is_on_earth(grid.crs)  # As `predict` wrote them.
    if not (is_in_own_coordinates or (stored_crs and grid.crs)):
        raise InputError(f"{imagery if stored_crs else path} has no CRS, so the polygons cannot be placed. Assign one.")
    elsewhere = InputError(f"No polygon of {path} lies on {imagery}. Check that its CRS is right.")
    try:
        crs = grid.crs if is_in_own_coordinates else CRS.from_user_input(stored_crs)
        tree = shapely.STRtree([grid.bring(shape, crs) for shape in shapes])
    except pyproj.exceptions.ProjError as error:
        raise elsewhere from error
    if not len(tree.query(grid.outline)):
        raise elsewhere
    return Polygons(tree, [values[owner] for owner in owners], said and [said[owner] for owner in owners])


def burn(polygons: shapely.STRtree, grid: Grid) -> Bool[np.ndarray, "height width"]:
    """A pixel is inside if its centre is."""
    near = polygons.geometries[polygons.query(grid.outline)]
    return features.rasterize(near, grid.shape, transform=grid.transform, dtype="uint8") > 0


def _read(path: Path | str, field: str | None) -> _Stored:
    try:
        layers = [name for name, kind in pyogrio.list_layers(path) if kind]
        if is_ours := len(layers) > 1 and _is_a_prediction(path, layers):
            layers = [verdicts.LAYER]
        if len(layers) != 1:
            raise InputError(f"{path} has the layers {layers}, and must have one. Export the right one by itself.")
        about, _, geometries, columns = pyogrio.raw.read(path, layer=layers[0], force_2d=True)
    except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError, UnicodeError) as error:
        raise InputError(f"{path} cannot be read as polygons ({error}). Check the path, or replace it.") from error
    fields = about["fields"].tolist()
    if field is not None and field not in fields and len(geometries):
        raise InputError(f"{path} has no field {field!r}. Its fields are: {', '.join(fields) or 'none'}.")
    texts = {
        name: [_as_text(value) for value in column.tolist()]
        for name, column in zip(fields, columns, strict=True)
        if name in (field, verdicts.FIELD, verdicts.MODELS_OWN)
    }
    values, said = texts.get(field, [""] * len(geometries)), None if field else verdicts.read_verdicts(texts, path)

    if is_ours and not field and set(said or ()) <= {verdicts.UNREVIEWED}:
        raise InputError(f"No polygon of {path} has a verdict yet. Accept, reject or draw some, and save the edits.")
    return _Stored(about["crs"], geometries, values, said)


def _is_a_prediction(path: Path | str, layers: list[str]) -> bool:
    return verdicts.LAYER in layers and verdicts.FIELD in pyogrio.read_info(path, verdicts.LAYER)["fields"]


def _polygons_in(geometries: np.ndarray, path: Path | str) -> tuple[list[shapely.Polygon], list[int]]:
    """Each single polygon that is not empty, and the feature that it belongs to."""
    shapes = shapely.from_wkb(geometries, on_invalid="fix")
    for number, (stored, shape) in enumerate(zip(geometries, shapes, strict=True), 1):
        if stored is not None and (shape is None or not np.isfinite(shapely.get_coordinates(shape)).all()):
            raise InputError(f"{path}: feature {number} has a ring that encloses nothing. Redraw it, or delete it.")
    parts, owners = shapely.get_parts(shapes, return_index=True)
    parts, within = shapely.get_parts(parts, return_index=True)  # A collection may hold a multipolygon.
    if (shapely.get_dimensions(parts[~shapely.is_empty(parts)]) != 2).any():
        raise InputError(f"{path} holds points or lines, which cover no ground. Give polygons.")
    drawn = shapely.get_num_coordinates(parts) > 3
    return parts[drawn].tolist(), owners[within][drawn].tolist()


def _as_text(value: object) -> str:
    """A field of integers comes as floats if any of them is null."""
    if isinstance(value, float):
        return "" if np.isnan(value) else f"{value:.15g}"
    return "" if value is None else str(value).strip()
