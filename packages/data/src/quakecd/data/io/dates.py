"""One date: a raster, or one file for each band, read onto any grid."""

import contextlib
import copy
import dataclasses
import glob
import itertools
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import rasterio
from jaxtyping import Bool, Shaped
from rasterio.enums import MaskFlags, Resampling
from rasterio.windows import Window, intersect, intersection

from quakecd.data.errors import InputError, listing
from quakecd.data.io.bands import Bands, Pixels, colour_bands
from quakecd.data.io.borders import Border, find_borders
from quakecd.data.io.fill import Fill, holding, is_black_fill, sentinels_in, without_black
from quakecd.data.io.grids import Grid
from quakecd.data.io.names import is_raster, is_remote
from quakecd.data.io.options import AS_IS, ReadOptions
from quakecd.data.io.rasters import MAX_PIXELS, held_open, is_lossy, open_raster, reading
from quakecd.data.io.registration import BLOCKS, spread_blocks
from quakecd.data.redaction import redacted

BLOCK = (256, 4096)
"""The pixels that are read at once, in a pass over a whole scene."""
SMALL = 2**21
"""A date of no more pixels is read in one call, since each call to GDAL costs as much as decoding a window."""
MOST_AVERAGED = 32
"""To shrink a file by more than this, beyond its overviews, reads too much of it for a survey."""


class UnnamedBandsError(InputError):
    """Neither the file nor the user says which bands are red, green and blue."""


class Source(NamedTuple):
    file: str
    indexes: tuple[int, ...]
    grid: Grid
    is_8_bit: bool
    band_count: int
    named: tuple[str, ...]
    """The names that chose its bands. Empty if the file itself did."""
    blurs_nodata: bool
    """Whether it marks missing pixels by a value, and is compressed lossily."""


@dataclasses.dataclass(frozen=True)
class Date:
    name: str
    """For people. Only `sources` hold what opens it."""
    sources: tuple[Source, ...]
    grid: Grid

    @classmethod
    def find(cls, name: str, options: ReadOptions = AS_IS) -> Self:
        """`name` is anything that GDAL opens, or a glob of one file a band. Only headers are read."""
        files = _expand(name)
        if len(files) == 1:
            sources = [_source(files[0], options)]
        else:
            bands = _required(options.bands or _trained_bands(options, 1), files, name)
            sources = [_source(_file_of(band, files, name), AS_IS)._replace(named=bands) for band in bands]
            if stack := next((source for source in sources if len(source.indexes) > 1), None):
                raise InputError(f"{stack.file} has several bands, and a glob needs one in each file. Give it alone.")
        if stray := next((source for source in sources[1:] if not source.grid.matches(sources[0].grid)), None):
            raise InputError(f"{sources[0].file} and {stray.file} lie on different grids. Choose bands that share one.")
        return cls(redacted(name), tuple(sources), sources[0].grid)

    @property
    def is_8_bit(self) -> bool:
        return all(source.is_8_bit for source in self.sources)

    @property
    def bands(self) -> str:
        """In words, for the user to check."""
        if len(self.sources) > 1:
            return f"the files of {', '.join(self.sources[0].named)}"
        indexes = self.sources[0].indexes
        return f"band{'s' * (len(indexes) > 1)} {', '.join(map(str, indexes))}"

    @contextlib.contextmanager
    def open(self, needed: Grid, options: ReadOptions, on_fill: Callable[[Fill], object]) -> Iterator["DateReader"]:
        """To read some or all of the `needed` ground. `on_fill` hears of each value that is taken for fill."""
        with contextlib.ExitStack() as files:
            rasters = [files.enter_context(held_open(source.file)) for source in self.sources]
            yield DateReader(self, rasters, needed, options, on_fill)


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
        self._nodata = None if options.nodata == "none" else options.nodata
        self._seeks_sentinels = options.nodata != "none" and not date.is_8_bit
        self._reported: set[float] = set()
        self._borders: list[Border] = []
        self._omits_black = self._registers = False
        is_small = math.prod(date.grid.shape) <= SMALL and not is_remote(date.name)
        self._whole = self._read_tagged(window=date.grid.frame) if is_small else None
        if options.nodata != "none":
            self._find_fill(needed)

    @property
    def most_shrink(self) -> int:
        return MOST_AVERAGED * min(max(bands.raster.overviews(1), default=1) for bands in self._bands)

    def for_registration(self) -> Self:
        """A reader of the whole scene that reports nothing, and also leaves out what only may be fill.

        An outline that both dates share would match where it lies, and hide their offset.
        """
        reader = copy.copy(self)
        reader._omits_black = reader._registers = True
        reader._on_fill, reader._reported = lambda fill: None, self._reported.copy()
        reader._borders = [it.with_enclaves() for it in self._borders if it.frame == self._date.grid.frame]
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

    def _find_fill(self, needed: Grid) -> None:
        own = self._date.grid
        frame = own.frame
        if math.prod(own.shape) > MAX_PIXELS or is_remote(self._date.name):  # Too dear for the sake of one part.
            frame = own.window_around(own.outline_of(needed.outline, needed.crs)) or frame

        def in_file(blocks: Iterable[Window]) -> Iterator[Window]:
            for block in blocks:
                yield Window(frame.col_off + block.col_off, frame.row_off + block.row_off, block.width, block.height)

        lossy = is_lossy(self._bands[0].raster)
        is_blurred = self._date.sources[0].blurs_nodata or (lossy and self._nodata is not None)

        def read(window: Window) -> Pixels:
            values, valid = self._read(window)
            return Pixels(values, valid | is_blurred)  # The value misses a border's rim, so that is still looked for.

        self._borders = list(find_borders(read, frame, lambda: in_file(own.part(frame).blocks(*BLOCK)), lossy=lossy))
        for border in self._borders:
            self._report(border.value)
        sample = in_file(itertools.islice(spread_blocks((frame.height, frame.width)), BLOCKS))
        if not self._bands[0].marks_missing and is_black_fill(map(self._read, sample)):
            self._omits_black = True
            self._report(0)

    def _read(self, window: Window) -> Pixels:
        if self._whole:
            rows, columns = window.toslices()
            values, valid = self._whole.values[:, rows, columns], self._whole.valid[rows, columns].copy()
        else:
            values, valid = self._read_tagged(window=window)
        if self._nodata is not None:
            valid &= ~holding(values, self._nodata)
        untagged = not self._bands[0].marks_missing
        for value in sentinels_in(values, untagged=untagged) if self._seeks_sentinels else ():
            if (fill := holding(values, value) & valid).any():
                valid &= ~fill
                self._report(value)
        for border in self._borders:
            valid &= ~border.covers(window, values)
        return without_black(Pixels(values, valid)) if self._omits_black else Pixels(values, valid)

    def _averaged(self, window: Window, shape: tuple[int, int]) -> Pixels:
        """GDAL averages fastest, but it leaves out only what is tagged, and would blend fill into the imagery."""
        has_fill = bool(self._reported) or self._nodata is not None
        if self._registers:  # It reads far more ground than a map needs, so overviews serve unless fill was met.
            has_fill &= window.height <= MOST_AVERAGED * shape[0]
        else:
            has_fill |= self._seeks_sentinels
        if not has_fill:
            return self._read_tagged(window=window, out_shape=shape)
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

    def _read_tagged(self, **part: Any) -> Pixels:
        """As the files themselves mark what is missing."""
        parts: list[tuple[Shaped[np.ndarray, "bands height width"], Bool[np.ndarray, "height width"]]] = []
        for source, bands in zip(self._date.sources, self._bands, strict=True):
            with reading(source.file):
                parts.append((bands.values(**part), bands.valid(**part)))
        values, valid = np.concatenate([values for values, _ in parts]), np.all([valid for _, valid in parts], axis=0)
        if values.dtype.kind == "f":
            valid &= np.isfinite(values).all(0)
        return Pixels(np.broadcast_to(values, (3, *valid.shape)), valid)

    def _report(self, value: float) -> None:
        if value not in self._reported:
            self._reported.add(value)
            self._on_fill(Fill(self._date.name, value))


def _expand(name: str) -> list[str]:
    if is_remote(name) or Path(name).exists() or name.startswith("/vsi") or not re.search(r"[*?\[]", name):
        return [name]
    files = sorted(glob.glob(str(Path(name).expanduser()), recursive=True))  # noqa: PTH207
    if not files:
        raise InputError(f"No file matches {name}. Check the path.")
    return [file for file in files if is_raster(Path(file).name)] or files  # Without their sidecar files.


def _required(bands: tuple[str, ...], files: Sequence[str], pattern: str) -> tuple[str, ...]:
    if not bands:
        raise UnnamedBandsError(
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


def _source(file: str, options: ReadOptions) -> Source:
    with open_raster(file) as raster:
        if not raster.count:
            raise InputError(f"{file} holds several rasters. Give one of these names:{listing(raster.subdatasets)}")
        bands = options.bands or _trained_bands(options, raster.count, _band_names(raster))
        indexes = tuple(_index_of(band, raster, file) for band in bands) or colour_bands(raster)
        if not indexes:
            raise UnnamedBandsError(
                f"{file} has {raster.count} bands, and does not say which are red, green and blue. "
                f"Name them, as in --bands 3,2,1:{_band_list(raster)}"
            )
        dtypes = {raster.dtypes[index - 1] for index in indexes}
        if len(dtypes) > 1 or min(dtypes).startswith("complex"):
            raise InputError(f"{file} holds {' and '.join(sorted(dtypes))}. Save its bands as one type of real number.")
        blurs_nodata = raster.mask_flag_enums[indexes[0] - 1] == [MaskFlags.nodata] and is_lossy(raster)
        return Source(file, indexes, Grid.of(raster), dtypes == {"uint8"}, raster.count, bands, blurs_nodata)


def _trained_bands(options: ReadOptions, count: int, offered: Collection[str] | None = None) -> tuple[str, ...]:
    """The model's bands, for imagery that is laid out as its own was. Three bands are far more often plain RGB."""
    trained = options.trained
    if not trained or trained.band_count != count or count == 3:
        return ()
    return trained.bands if offered is None or all(band.casefold() in offered for band in trained.bands) else ()


def _band_names(raster: rasterio.DatasetReader) -> set[str]:
    return {str(name).casefold() for name in (*raster.indexes, *raster.descriptions) if name}


def _index_of(band: str, raster: rasterio.DatasetReader, file: str) -> int:
    """By its number, from 1, or by its description."""
    for names in (map(str, raster.indexes), raster.descriptions):
        for index, name in enumerate(names, 1):
            if name and name.casefold() == band.casefold():
                return index
    raise InputError(f"{file} has no band {band}. Choose --bands from:{_band_list(raster)}")


def _band_list(raster: rasterio.DatasetReader) -> str:
    return listing(f"{index} {name or ''}".rstrip() for index, name in enumerate(raster.descriptions, 1))
