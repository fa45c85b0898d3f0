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
from quakecd.data.io import review_settings, verdicts
from quakecd.data.io.grids import Grid, is_on_earth
from quakecd.data.io.names import POLYGON_SUFFIXES, folded
from quakecd.data.io.verdicts import UNNAMED, SceneNames

warnings.filterwarnings("ignore", "Non closed ring detected")  # It is closed as it is read.


class Polygons(NamedTuple):
    tree: shapely.STRtree
    """In the grid's CRS."""
    attributes: list[str]
    """Each polygon's value of the field that was asked for, as text."""
    verdicts: list[str] | None
    """Each polygon's, if the file is a prediction or a review."""
    is_reviewed: bool
    """Whether any polygon of the file, in whichever scene, has a verdict or was drawn."""
    all_attributes: frozenset[str]


class StoredLayer(NamedTuple):
    crs: str | None
    geometries: np.ndarray
    columns: dict[str, list[str]]
    """As text, by their folded names."""


def is_review(path: Path | str) -> bool:
    """Whether some polygon of a label file has a verdict, or was drawn among a model's."""
    is_polygons = Path(path).suffix.lower() in POLYGON_SUFFIXES
    return is_polygons and _is_reviewed(verdicts.read_verdicts(read_layer(path).columns, path))


def read_polygons(
    path: Path | str, grid: Grid, imagery: object, field: str | None = None, names: SceneNames = UNNAMED
) -> Polygons:
    """A file with no polygons is no error; one whose polygons all lie elsewhere is. `grid` is that of `imagery`."""
    stored_crs, geometries, columns = read_layer(path)
    if field is not None and folded(field) not in columns and len(geometries):
        raise InputError(f"{path} has no field {field!r}. Its fields are: {', '.join(columns) or 'none'}.")
    blank = [""] * len(geometries)
    values = columns.get(folded(field), blank) if field else blank
    # To pick by the verdict itself is to ask for plain labels, in whatever words it has.
    said = None if field and verdicts.FIELD in folded(field) else verdicts.read_verdicts(columns, path)
    if said and names.own:
        is_own = verdicts.of_scene(columns.get(verdicts.IMAGE, blank), names, is_on_earth(grid.crs), path)
        geometries[~np.array(is_own)] = None
    shapes, owners = polygons_in(geometries, path)
    none = Polygons(shapely.STRtree([]), [], said and [], _is_reviewed(said), frozenset(values))
    if not shapes:
        return none
    is_in_own_coordinates = said and not is_on_earth(grid.crs)  # As `predict` wrote them.
    if not (is_in_own_coordinates or (stored_crs and grid.crs)):
        raise InputError(f"{imagery if stored_crs else path} has no CRS, so the polygons cannot be placed. Assign one.")
    elsewhere = InputError(f"No polygon of {path} lies on {imagery}. Check that its CRS is right.")
    try:
        crs = grid.crs if is_in_own_coordinates else CRS.from_user_input(stored_crs)
        tree = shapely.STRtree([grid.bring(shape, crs) for shape in shapes])
    except pyproj.exceptions.ProjError as error:
        raise elsewhere from error
    if not len(tree.query(grid.outline)) and not (said and names.peers > names.own):
        raise elsewhere
    stated = [*map(review_settings.imagery_in, columns.get(review_settings.FIELD, blank))]
    ids = {stated[owners[it]] for it in tree.query(grid.outline)} - {""}
    if none.is_reviewed and ids and names.imagery_id and names.imagery_id() not in ids:
        raise InputError(
            f"{path} is a review of other imagery than {imagery}. Give the files that were predicted. "
            f"If these show the same, delete the review's field `{review_settings.FIELD}`."
        )
    return none._replace(
        tree=tree, attributes=[values[it] for it in owners], verdicts=said and [said[it] for it in owners]
    )


def burn(polygons: shapely.STRtree, grid: Grid) -> Bool[np.ndarray, "height width"]:
    """A pixel is inside if its centre is."""
    near = polygons.geometries[polygons.query(grid.outline)]
    return features.rasterize(near, grid.shape, transform=grid.transform, dtype="uint8") > 0


def _is_reviewed(said: list[str] | None) -> bool:
    return bool(set(said or ()) - {verdicts.UNREVIEWED})


def read_layer(path: Path | str) -> StoredLayer:
    try:
        layers = [name for name, geometry in pyogrio.list_layers(path) if geometry]
        if len(layers) > 1:  # `predict` also writes the outlines of its windows.
            layers = [name for name in layers if not _holds_windows(path, name)]
        if len(layers) != 1:
            raise InputError(f"{path} has the layers {layers}, and must have one. Export the right one by itself.")
        about, _, geometries, columns = pyogrio.raw.read(path, layer=layers[0], force_2d=True)
    except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError, UnicodeError) as error:
        raise InputError(f"{path} cannot be read as polygons ({error}). Check the path, or replace it.") from error
    texts: dict[str, list[str]] = {}
    for name, column in zip(about["fields"].tolist(), columns, strict=True):
        key = folded(name.strip())
        texts[f"{key}_{len(texts)}" if key in texts else key] = [_as_text(value) for value in column.tolist()]
    return StoredLayer(about["crs"], geometries, texts)


def _holds_windows(path: Path | str, layer: str) -> bool:
    return verdicts.WINDOWS in folded(layer) and "status" in map(folded, pyogrio.read_info(path, layer)["fields"])


def polygons_in(geometries: np.ndarray, path: Path | str) -> tuple[list[shapely.Polygon], list[int]]:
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
