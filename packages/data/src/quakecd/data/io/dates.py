"""One date: a raster, or one file for each band, and which bands make its picture."""

import dataclasses
import glob
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import rasterio
from rasterio.enums import MaskFlags

from quakecd.data.errors import InputError, listing
from quakecd.data.io.bands import colour_bands
from quakecd.data.io.grids import Grid
from quakecd.data.io.names import is_raster, is_remote
from quakecd.data.io.options import AS_IS, ReadOptions
from quakecd.data.io.rasters import is_lossy, open_raster
from quakecd.data.redaction import redacted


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
    is_lossy: bool
    tags_a_value: bool
    """Whether it marks missing pixels by a value, and not by a mask."""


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

    def blurs_nodata(self, options: ReadOptions) -> bool:
        """Whether a value marks its missing pixels, and compression has changed some of them."""
        source = self.sources[0]
        return source.is_lossy and (source.tags_a_value or options.nodata not in (None, "none"))

    @property
    def bands(self) -> str:
        """In words, for the user to check."""
        if len(self.sources) > 1:
            return f"the files of {', '.join(self.sources[0].named)}"
        indexes = self.sources[0].indexes
        return f"band{'s' * (len(indexes) > 1)} {', '.join(map(str, indexes))}"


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
        is_8_bit, tags_a_value = dtypes == {"uint8"}, raster.mask_flag_enums[indexes[0] - 1] == [MaskFlags.nodata]
        return Source(file, indexes, Grid.of(raster), is_8_bit, raster.count, bands, is_lossy(raster), tags_a_value)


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
