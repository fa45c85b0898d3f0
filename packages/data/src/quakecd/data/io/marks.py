"""A label file, raster or polygons, decoded once onto a grid. What its values mean is decided later, by its set."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Self

import numpy as np
from jaxtyping import Int, Integer
from rasterio import features
from rasterio.enums import Resampling
from rasterio.windows import Window

from quakecd.data.errors import InputError
from quakecd.data.io.grids import Grid, in_one_space
from quakecd.data.io.keys import NODATA_KEY, KeyReader, Keys, distinct_keys, run_starts, value_of_key
from quakecd.data.io.legend import Census
from quakecd.data.io.names import POLYGON_SUFFIXES
from quakecd.data.io.options import AS_IS, ReadOptions
from quakecd.data.io.polygons import read_polygons
from quakecd.data.io.rasters import open_raster, require_readable_size
from quakecd.data.io.values import (
    NODATA,
    OUTSIDE,
    POLYGONS,
    Value,
    attribute_named,
    field_named,
)
from quakecd.data.io.verdicts import NEVER_REVIEWED, UNNAMED, UNREVIEWED, VERDICTS, SceneNames, narrowed

PIXELS_AT_ONCE = 2**22
_OUTSIDE_KEY = 4 * NODATA_KEY


@dataclasses.dataclass(frozen=True)
class Marks:
    """A label's pixels as runs of equal values in raster order, which are small enough to keep for a whole data set."""

    grid: Grid
    census: Census
    starts: Integer[np.ndarray, "runs"]
    codes: Integer[np.ndarray, "runs"]
    """Each run's value, as its place among those of `census.pixels`."""

    @classmethod
    def read(
        cls,
        path: Path | str,
        grid: Grid | None = None,
        imagery: object = None,
        options: ReadOptions = AS_IS,
        *,
        whole: bool = False,
        names: SceneNames = UNNAMED,
    ) -> Self:
        """On the `grid` of some `imagery`, or else on the file's own. One that is needed `whole` must fit in memory."""
        if Path(path).suffix.lower() in POLYGON_SUFFIXES:
            if grid is None:
                raise InputError(f"{path} holds polygons, which have no pixels without imagery. Give a raster.")
            strips, values = _burnt(path, grid, imagery, options, names)
            is_review = UNREVIEWED in values
            return cls._of(str(path), grid, strips, lambda key: values[int(key)], {}, is_review=is_review)
        with open_raster(path) as raster:
            if whole:
                require_readable_size(raster.shape, path)
            reader, own = KeyReader(raster, path, options), Grid.of(raster)
            grid = grid or own
            strips = _on_grid(reader.read, own, grid, (imagery, path))
            return cls._of(str(path), grid, strips, _value_of_key, reader.palette, nodata=raster.nodata)

    @classmethod
    def _of(
        cls,
        file: str,
        grid: Grid,
        strips: Iterable[Keys],
        value_of: Callable[[float], Value],
        palette: dict[int, float],
        *,
        nodata: float | None = None,
        is_review: bool = False,
    ) -> Self:
        """`palette` may fill up as the strips are read."""
        all_starts, all_keys, solid, size = [], [], set[float](), 0
        for keys in strips:
            starts = run_starts(keys)
            all_starts.append(size + starts)
            all_keys.append(keys.ravel()[starts].astype(float))
            if not np.isin(all_keys[-1], (0, 255)).all():
                solid.update(_solid_keys(keys))
            size += keys.size
        starts = np.concatenate(all_starts)
        distinct, codes = np.unique(np.concatenate(all_keys), return_inverse=True)
        counts = np.bincount(codes, np.diff(starts, append=size)).astype(int)
        census = Census(
            file,
            dict(zip(map(value_of, distinct.tolist()), counts.tolist(), strict=True)),
            frozenset(map(value_of, solid)),
            {index: value_of(key) for index, key in palette.items()},
            nodata,
            is_review,
        )
        return cls(grid, census, starts.astype(np.min_scalar_type(size)), codes.astype(np.min_scalar_type(len(counts))))

    def whole(self) -> Integer[np.ndarray, "height width"]:
        lengths = np.diff(self.starts.astype(int), append=math.prod(self.grid.shape))
        return self.codes.repeat(lengths).reshape(self.grid.shape)

    def at(
        self, rows: Int[np.ndarray, "rows"], columns: Int[np.ndarray, "columns"]
    ) -> Integer[np.ndarray, "rows columns"]:
        """The codes of some pixels."""
        if (
            (len(rows), len(columns)) == self.grid.shape
            and (np.diff(rows) == 1).all()
            and (np.diff(columns) == 1).all()
        ):
            return self.whole()  # As for a data set of tiles.
        places = (rows[:, None] * self.grid.shape[1] + columns[None]).astype(self.starts.dtype)
        return self.codes[self.starts.searchsorted(places, "right") - 1]


def _value_of_key(key: float) -> Value:
    return OUTSIDE if key == _OUTSIDE_KEY else value_of_key(key)


def _solid_keys(keys: Keys) -> list[float]:
    """Those that fill some square of 3 x 3 pixels."""
    middle = keys[:, 1:-1]
    across = (middle == keys[:, :-2]) & (middle == keys[:, 2:])
    down = (middle[1:-1] == middle[:-2]) & (middle[1:-1] == middle[2:])
    centres = middle[1:-1][down & across[:-2] & across[1:-1] & across[2:]]
    return distinct_keys(centres[None]).astype(float).tolist() if len(centres) else []


def _strips(grid: Grid, pixels: float) -> Iterator[Window]:
    return grid.blocks(max(1, int(pixels) // grid.shape[1]), grid.shape[1])


def _on_grid(read: Callable[[Window], Keys], own: Grid, grid: Grid, names: tuple[object, object]) -> Iterator[Keys]:
    """A raster's strips on another's grid. Each pixel takes the nearest, and ground beyond the raster is `OUTSIDE`."""
    grid, own = in_one_space(names, grid, own)
    if not (grid == own or grid.shared_ground(own).area):
        raise InputError(f"{names[1]} does not overlap {names[0]}. Check that its georeference is right.")
    if whole := own.window_of(grid):
        for strip in _strips(grid, PIXELS_AT_ONCE):
            yield read(Window(whole.col_off, whole.row_off + strip.row_off, strip.width, strip.height))
        return
    fineness = own.outline_of(grid.outline, grid.crs).area / abs(own.transform.determinant) / math.prod(grid.shape)
    for strip in _strips(grid, PIXELS_AT_ONCE / max(1, fineness)):
        target, keys = grid.part(strip), np.full((strip.height, strip.width), np.nan)
        if window := own.window_around(own.outline_of(target.outline, target.crs), margin=2):
            (keys,) = own.part(window).resample(read(window)[None].astype(float), target, Resampling.nearest)
        yield np.where(np.isnan(keys), _OUTSIDE_KEY, keys)


def _burnt(
    path: Path | str, grid: Grid, imagery: object, options: ReadOptions, scene: SceneNames
) -> tuple[Iterator[Keys], list[Value]]:
    """Polygons as strips of keys, and the value of each key. Where they overlap, those that an option names win."""
    words = (*options.change_values, *options.ignore_values)
    field = field_named(words)
    tree, attributes, verdicts, is_reviewed, all_attributes = read_polygons(path, grid, imagery, field, scene)
    names = [f"{field}={attribute}" if field else POLYGONS for attribute in attributes]
    rank = {attribute_named(word): place for place, word in enumerate(words, 1)}
    values: list[Value] = [0.0, *sorted(set(names), key=lambda name: (rank.get(name, 0), name))]
    if verdicts is not None and is_reviewed:
        wanted = {attribute_named(word) for word in options.change_values if "=" in word}
        if wanted and not wanted & {f"{field}={attribute}" for attribute in all_attributes}:
            raise InputError(f"No polygon of {path} has {min(wanted)}. Check its spelling.")
        names = narrowed(verdicts, names, options.change_values, options.ignore_values, path)
        values = [NODATA, *VERDICTS]
    elif verdicts is not None and not (field or POLYGONS in map(str.casefold, options.change_values)):
        names, values = [NEVER_REVIEWED] * len(names), [0.0, NEVER_REVIEWED]
    key_of = {value: key for key, value in enumerate(values)}
    keys = np.array([key_of[name] for name in names], int)

    def burn(part: Grid) -> Keys:
        near = sorted(tree.query(part.outline), key=keys.__getitem__)
        shapes = [(tree.geometries[number], keys[number]) for number in near]
        return features.rasterize(shapes, part.shape, transform=part.transform, dtype="int32")

    return (burn(grid.part(strip)) for strip in _strips(grid, PIXELS_AT_ONCE)), values
