"""One date: a raster, or one file for each band, read onto any grid."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import glob
import math
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import rasterio
from jaxtyping import Bool, Shaped
from rasterio import warp
from rasterio.enums import Resampling

from quakecd.data.errors import InputError, listing
from quakecd.data.io.bands import Bands, colour_bands
from quakecd.data.io.grids import Grid, move
from quakecd.data.io.rasters import is_raster, open_raster, reading

_ANY_PLANE = "EPSG:3857"  # GDAL will not warp without a CRS, even between two grids that share their coordinates.


class Pixels(NamedTuple):
    values: Shaped[np.ndarray, "3 height width"]
    valid: Bool[np.ndarray, "height width"]


class Source(NamedTuple):
    file: str
    indexes: tuple[int, ...]
    grid: Grid
    is_8_bit: bool


@dataclasses.dataclass(frozen=True)
class Date:
    name: str
    sources: tuple[Source, ...]
    grid: Grid

    @classmethod
    def find(cls, name: str, bands: Sequence[str] = ()) -> Date:
        """`name` is anything that GDAL opens, or a glob of one file a band. Only headers are read."""
        files = _expand(name)
        if len(files) == 1:
            sources = [_source(files[0], bands)]
        else:
            sources = [_source(_file_of(band, files, name), ()) for band in _required(bands, files, name)]
            if stack := next((source for source in sources if len(source.indexes) > 1), None):
                raise InputError(f"{stack.file} has several bands, and a glob needs one in each file. Give it alone.")
        if stray := next((source for source in sources if not source.grid.matches(sources[0].grid)), None):
            raise InputError(f"{sources[0].file} and {stray.file} lie on different grids. Choose bands that share one.")
        return cls(name, tuple(sources), sources[0].grid)

    @property
    def is_8_bit(self) -> bool:
        return all(source.is_8_bit for source in self.sources)

    @property
    def bands(self) -> str:
        """In words, for the user to check."""
        if len(self.sources) > 1:
            return ", ".join(Path(source.file).name for source in self.sources)
        indexes = self.sources[0].indexes
        return f"band{'s' * (len(indexes) > 1)} {', '.join(map(str, indexes))}"

    @contextlib.contextmanager
    def open(self) -> Iterator[Callable[[Grid], Pixels]]:
        """Yields a function that reads the date on a grid."""
        with contextlib.ExitStack() as files:
            bands = [Bands(files.enter_context(rasterio.open(file)), indexes) for file, indexes, *_ in self.sources]
            yield functools.partial(_read_on, bands, self.grid)


def _expand(name: str) -> list[str]:
    if Path(name).exists() or not re.search(r"[*?\[]", name):
        return [name]
    files = sorted(glob.glob(str(Path(name).expanduser()), recursive=True))  # noqa: PTH207
    if not files:
        raise InputError(f"No file matches {name}. Check the path.")
    return [file for file in files if is_raster(Path(file).name)] or files  # Without their sidecar files.


def _required(bands: Sequence[str], files: Sequence[str], pattern: str) -> Sequence[str]:
    if not bands:
        raise InputError(
            f"{pattern} matches {len(files)} files. Name the red, green and blue ones, as in --bands B04,B03,B02, "
            f"or give a folder if each is a scene:{listing(files)}"
        )
    return bands


def _file_of(band: str, files: Sequence[str], pattern: str) -> str:
    """The one whose name holds `band` as a word: B1 is not B11."""
    word = re.compile(rf"(?<![a-z0-9]){re.escape(band)}(?![a-z0-9])", re.IGNORECASE)
    found = [file for file in files if word.search(Path(file).stem)]
    if len(found) != 1:
        raise InputError(
            f"{len(found) or 'No'} files of {pattern} are named for the band {band}, and one must be. "
            f"Change --bands or the pattern:{listing(found or files)}"
        )
    return found[0]


def _source(file: str, bands: Sequence[str]) -> Source:
    with open_raster(file, whole=False) as raster:
        if not raster.count:
            raise InputError(f"{file} holds several rasters. Give one of these names:{listing(raster.subdatasets)}")
        indexes = tuple(_index_of(band, raster) for band in bands) or colour_bands(raster)
        if not indexes:
            raise InputError(
                f"{file} has {raster.count} bands, and does not say which are red, green and blue. "
                f"Name them, as in --bands 3,2,1:{_band_list(raster)}"
            )
        dtypes = {raster.dtypes[index - 1] for index in indexes}
        if len(dtypes) > 1 or min(dtypes).startswith("complex"):
            raise InputError(f"{file} holds {' and '.join(sorted(dtypes))}. Save its bands as one type of real number.")
        return Source(file, indexes, Grid.of(raster), dtypes == {"uint8"})


def _index_of(band: str, raster: rasterio.DatasetReader) -> int:
    """By its number, from 1, or by its description."""
    for names in (map(str, raster.indexes), raster.descriptions):
        for index, name in enumerate(names, 1):
            if name and name.casefold() == band.casefold():
                return index
    raise InputError(f"{raster.name} has no band {band}. Choose --bands from:{_band_list(raster)}")


def _band_list(raster: rasterio.DatasetReader) -> str:
    return listing(f"{index} {name or ''}".rstrip() for index, name in enumerate(raster.descriptions, 1))


def _read_on(bands: Sequence[Bands], own: Grid, target: Grid) -> Pixels:
    if window := own.window_of(target):
        return _read(bands, window=window)

    values = np.full((3, *target.shape), np.nan, np.float32)
    outline = move(target.outline, target.crs, own.crs)
    shrink = max(1, round(math.sqrt(outline.area / abs(own.transform.determinant) / math.prod(target.shape))))
    if window := own.window_around(outline, margin=2 * shrink):
        # Fine pixels are averaged as they are read, so that memory does not depend on how fine they are.
        near = own.part(window).resized((-(-window.height // shrink), -(-window.width // shrink)))
        source = _read(bands, window=window, out_shape=near.shape)
        warp.reproject(
            np.where(source.valid[None], source.values, np.nan).astype(np.float32),
            values,
            src_transform=near.transform,
            src_crs=near.crs or _ANY_PLANE,
            src_nodata=np.nan,
            dst_transform=target.transform,
            dst_crs=target.crs or _ANY_PLANE,
            resampling=Resampling.bilinear,
            XSCALE=1,  # Or GDAL widens its kernel by a guess that differs from block to block.
            YSCALE=1,
        )
    return Pixels(values, np.isfinite(values).all(0))


def _read(bands: Sequence[Bands], **part: Any) -> Pixels:
    parts = []
    for file in bands:
        with reading(file.raster.name):
            parts.append((file.values(**part), file.valid(**part)))
    values, valid = np.concatenate([values for values, _ in parts]), np.all([valid for _, valid in parts], axis=0)
    if values.dtype.kind == "f":
        valid &= np.isfinite(values).all(0)
    if values.dtype == np.uint16 and not bands[0].marks_missing:
        valid &= values.any(0)  # Sentinel-2 fills the ground beyond its swath with 0, and its files do not say so.
    return Pixels(np.broadcast_to(values, (3, *valid.shape)), valid)
