"""Reads one date onto any grid."""

import contextlib
import copy
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import rasterio
from jaxtyping import Bool, Shaped
from rasterio.enums import Resampling
from rasterio.windows import Window, intersect, intersection

from quakecd.data.io.bands import Bands, Pixels
from quakecd.data.io.dates import Date
from quakecd.data.io.fill import Fill
from quakecd.data.io.fill_search import FillMask, find_fill
from quakecd.data.io.grids import Grid
from quakecd.data.io.names import is_remote
from quakecd.data.io.options import ReadOptions
from quakecd.data.io.rasters import MAX_PIXELS, held_open, reading

SMALL = 2**21
"""A date of no more pixels is read in one call, since each call to GDAL costs as much as decoding a window."""
MOST_AVERAGED = 32
"""To shrink a file by more than this, beyond its overviews, reads too much of it for a survey."""


class DateReader:
    """An open date. Pixels that are tagged as missing, named by `--nodata`, or taken for fill are not valid."""

    def __init__(
        self,
        date: Date,
        rasters: Sequence[rasterio.DatasetReader],
        needed: Grid,
        options: ReadOptions,
        on_fill: Callable[[Fill], object],
    ) -> None:
        self._date, self._on_fill = date, on_fill
        self._bands = [Bands(raster, source.indexes) for raster, source in zip(rasters, date.sources, strict=True)]
        self._fill_values: set[float] = set()
        """The values that were taken for fill so far."""
        self._is_for_registration = False
        is_small = math.prod(date.grid.shape) <= SMALL and not is_remote(date.name)
        self._whole = self._read_files(window=date.grid.frame) if is_small else None
        self._fill = FillMask(is_tagged=self._bands[0].marks_missing)
        if options.nodata != "none":
            self._fill = find_fill(
                self._read_tagged,
                dataclasses.replace(self._fill, nodata=options.nodata, seeks_sentinels=not date.is_8_bit),
                date.grid,
                _frame_to_search(date, needed),
                self._record_fill,
                lossy=date.sources[0].is_lossy,
                blurs_nodata=date.blurs_nodata(options),
            )

    @property
    def most_shrink(self) -> int:
        return MOST_AVERAGED * min(max(bands.raster.overviews(1), default=1) for bands in self._bands)

    def for_registration(self) -> Self:
        """A reader of the whole scene that reports nothing, and also leaves out what only may be fill."""
        reader = copy.copy(self)
        reader._fill, reader._is_for_registration = self._fill.for_registration(self._date.grid.frame), True
        reader._on_fill, reader._fill_values = lambda fill: None, self._fill_values.copy()
        return reader

    def read(self, target: Grid) -> Pixels:
        own = self._date.grid
        if window := own.window_of(target):
            return self._read(window)
        if (beyond := own.window_of(target, inside=False)) and intersect(beyond, own.frame):
            inner = intersection(beyond, own.frame)
            margins = [(a - c, d - b) for (a, b), (c, d) in zip(inner.toranges(), beyond.toranges(), strict=True)]
            values, valid = self._read(inner)
            return Pixels(np.pad(values, [(0, 0), *margins]), np.pad(valid, margins))
        values = np.full((3, *target.shape), np.nan, np.float32)
        outline = own.outline_of(target.outline, target.crs)
        shrink = max(1, round(math.sqrt(outline.area / abs(own.transform.determinant) / math.prod(target.shape))))
        if window := own.window_around(outline, margin=2 * shrink):
            # Fine pixels are averaged as they are read, so that memory does not depend on how fine they are.
            near = own.part(window).resized((-(-window.height // shrink), -(-window.width // shrink)))
            source = self._read(window) if shrink == 1 else self._averaged(window, near.shape)
            marked = np.where(source.valid[None], source.values, np.nan).astype(np.float32)
            values = near.resample(marked, target, Resampling.bilinear)
        return Pixels(values, np.isfinite(values).all(0))

    def _read(self, window: Window) -> Pixels:
        return self._fill.apply(window, self._read_tagged(window), self._record_fill)

    def _averaged(self, window: Window, shape: tuple[int, int]) -> Pixels:
        """GDAL averages fastest, but it leaves out only what is tagged, and would blend fill into the imagery."""
        has_fill = bool(self._fill_values or self._fill.borders) or self._fill.nodata is not None
        if self._is_for_registration:
            # It reads far more ground than a map needs, so overviews serve unless fill was met.
            has_fill &= window.height <= MOST_AVERAGED * shape[0]
        else:
            has_fill |= self._fill.seeks_sentinels
        if not has_fill:
            return self._read_files(window=window, out_shape=shape)
        rows, columns = (
            np.linspace(0, fine, coarse + 1).round().astype(int)
            for fine, coarse in zip((window.height, window.width), shape, strict=True)
        )
        means, centres = [], []
        for top, bottom in itertools.pairwise(rows.tolist()):
            values, valid = self._read(Window(window.col_off, window.row_off + top, window.width, bottom - top))
            sums = np.add.reduceat(values.sum(1, float, where=valid[None]), columns[:-1], axis=1)
            means.append(sums / np.add.reduceat(valid.sum(0), columns[:-1]).clip(1))
            centres.append(valid[len(valid) // 2, (columns[:-1] + columns[1:]) // 2])  # As GDAL shrinks a mask.
        return Pixels(np.stack(means, axis=1), np.stack(centres))

    def _read_tagged(self, window: Window) -> Pixels:
        """As the files themselves mark what is missing."""
        if not self._whole:
            return self._read_files(window=window)
        rows, columns = window.toslices()
        return Pixels(self._whole.values[:, rows, columns], self._whole.valid[rows, columns])

    def _read_files(self, **part: Any) -> Pixels:
        parts: list[tuple[Shaped[np.ndarray, "bands height width"], Bool[np.ndarray, "height width"]]] = []
        for source, bands in zip(self._date.sources, self._bands, strict=True):
            with reading(source.file):
                parts.append((bands.values(**part), bands.valid(**part)))
        values, valid = np.concatenate([values for values, _ in parts]), np.all([valid for _, valid in parts], axis=0)
        if values.dtype.kind == "f":
            valid &= np.isfinite(values).all(0)
        return Pixels(np.broadcast_to(values, (3, *valid.shape)), valid)

    def _record_fill(self, value: float) -> None:
        if value not in self._fill_values:
            self._fill_values.add(value)
            self._on_fill(Fill(self._date.name, value))


@contextlib.contextmanager
def open_date(
    date: Date, needed: Grid, options: ReadOptions, on_fill: Callable[[Fill], object]
) -> Iterator[DateReader]:
    """To read some or all of the `needed` ground. `on_fill` hears of each value that is taken for fill."""
    with contextlib.ExitStack() as files:
        rasters = [files.enter_context(held_open(source.file)) for source in date.sources]
        yield DateReader(date, rasters, needed, options, on_fill)


def _frame_to_search(date: Date, needed: Grid) -> Window:
    """All of the date, unless that is too dear for the sake of one part."""
    own = date.grid
    if math.prod(own.shape) <= MAX_PIXELS and not is_remote(date.name):
        return own.frame
    return own.window_around(own.outline_of(needed.outline, needed.crs)) or own.frame
