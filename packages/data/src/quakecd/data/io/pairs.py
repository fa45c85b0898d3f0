"""Two dates on one grid, cut into a model's windows."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely
from jaxtyping import Bool, Int, UInt8
from rasterio.windows import Window

from quakecd.data.corpus.tiling import cut
from quakecd.data.errors import InputError
from quakecd.data.io.dates import Date, Pixels
from quakecd.data.io.grids import Grid
from quakecd.data.io.layers import burn, read_polygons
from quakecd.data.io.rasters import require_readable_size, require_same_size, scene_settings
from quakecd.data.io.stretch import Histogram, Stretch
from quakecd.data.work import Track, quietly

WINDOWS_PER_READ = 8
FINEST, COARSEST = 1 / 64, 32
"""How far resampling may go, as multiples of the imagery's pixel."""

type Bounds = Sequence[float]
type Images = UInt8[np.ndarray, "2 height width 3"]


class Cutout(NamedTuple):
    """One of the model's windows, and the pixels of the map that it answers for."""

    images: Images | None
    """None if there is nothing to answer."""
    place: Window
    wanted: Bool[np.ndarray, "rows columns"]
    """Where both dates have imagery, within the area of interest."""
    rows: Int[np.ndarray, "rows"]
    columns: Int[np.ndarray, "columns"]
    """The window's row and column for each of the map's. They differ if the imagery is resampled."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pair:
    before: Date
    after: Date
    overlap: Grid
    """The earlier date's grid, where the later one covers it."""
    grid: Grid
    """The map's: `overlap`, within the area of interest."""
    model_grid: Grid
    """The map's ground at the resolution that the model sees."""
    area: shapely.STRtree | None = None
    stretches: Sequence[Stretch] = (Stretch(),) * 6
    """For each date's red, green and blue."""

    @classmethod
    def find(
        cls,
        before: str | Path,
        after: str | Path,
        *,
        bands: str | Sequence[int | str] | None = None,
        aoi: str | Path | Bounds | None = None,
        resolution: float | None = None,
    ) -> Pair:
        """Checks the options against the files' headers. No pixel is read."""
        first, second = _in_one_space(*(Date.find(str(name), _band_names(bands)) for name in (before, after)))
        if not (shared := first.grid.window_around(first.grid.shared_ground(second.grid))):
            raise InputError(
                f"{first.name} and {second.name} do not overlap. Give two dates of one place, and check their CRS."
            )
        overlap = grid = first.grid.part(shared)
        area = None if aoi is None else _read_area(aoi, overlap, first.name)
        if area is not None:
            inside = shapely.GeometryCollection(list(shapely.make_valid(area.geometries) & overlap.outline))
            if not (window := overlap.window_around(inside)):
                bounds = ",".join(f"{edge:.10g}" for edge in overlap.outline.bounds)
                raise InputError(f"--aoi covers no pixel of {first.name}. Choose an area within {bounds}.")
            grid = overlap.part(window)
        model_grid = grid if resolution is None else _resampled(grid, resolution, first.name)
        return cls(before=first, after=second, overlap=overlap, grid=grid, model_grid=model_grid, area=area)

    @property
    def is_8_bit(self) -> bool:
        return self.before.is_8_bit and self.after.is_8_bit

    def stretched(self, track: Track = quietly) -> Pair:
        """With its stretches measured. Both dates count the same pixels, or equal ground would look different."""
        if self.is_8_bit:
            return self
        histograms, blocks = [Histogram() for _ in self.stretches], list(self.overlap.blocks(256, 4096))
        with self._open() as read:
            for block in track(blocks, len(blocks), "measuring"):
                first, second = read(self.overlap.part(block))
                seen = first.valid & second.valid
                for histogram, band in zip(histograms, [*first.values, *second.values], strict=True):
                    histogram.add(band[seen])
        return dataclasses.replace(self, stretches=[histogram.stretch() for histogram in histograms])

    def read_whole(self) -> tuple[Images, Bool[np.ndarray, "height width"]]:
        """Both dates, and where both have imagery."""
        require_readable_size(self.model_grid.shape, self.before.name)
        with scene_settings(), self._open() as read:
            return self.stretched()._images(*read(self.model_grid))

    def count_windows(self, side: int) -> int:
        return math.prod(-(-length // side) for length in self.model_grid.shape)

    def cutouts(self, side: int) -> Iterator[Cutout]:
        """In raster order. A pixel of the map belongs to the window that holds its centre."""
        rows, columns = map(_centres, self.grid.shape, self.model_grid.shape)
        with self._open() as read:
            for block in self.model_grid.blocks(side, WINDOWS_PER_READ * side):
                images, seen = self._images(*read(self.model_grid.part(block)))
                top, in_rows = _within(rows, block.row_off, side)
                for start in range(0, block.width, side):
                    left, in_columns = _within(columns, block.col_off + start, side)
                    place = Window(left, top, len(in_columns), len(in_rows))
                    wanted = seen[in_rows][:, start + in_columns]
                    if self.area is not None and wanted.any():
                        wanted &= burn(self.area, self.grid.part(place))
                    window = slice(0, side), slice(start, start + side)
                    pair = np.stack([cut(image, window) for image in images]) if wanted.any() else None
                    if wanted.size:
                        yield Cutout(pair, place, wanted, in_rows, in_columns)

    @contextlib.contextmanager
    def _open(self) -> Iterator[Callable[[Grid], tuple[Pixels, Pixels]]]:
        with self.before.open() as before, self.after.open() as after:
            yield lambda grid: (before(grid), after(grid))

    def _images(self, first: Pixels, second: Pixels) -> tuple[Images, Bool[np.ndarray, "height width"]]:
        """What either date lacks is black in both, as it is in training."""
        seen = first.valid & second.valid
        bands = zip(self.stretches, [*first.values, *second.values], strict=True)
        planes = [stretch(band) * seen for stretch, band in bands]
        return np.stack([np.stack(planes[:3], axis=-1), np.stack(planes[3:], axis=-1)]), seen


def _band_names(bands: str | Sequence[int | str] | None) -> list[str]:
    names = [str(band).strip() for band in (bands.split(",") if isinstance(bands, str) else bands or ())]
    if len(names) not in (0, 1, 3) or not all(names):
        raise InputError(f"--bands is {bands!r}. Name red, green and blue, as in 3,2,1, or one band for grey.")
    return names


def _in_one_space(first: Date, second: Date) -> tuple[Date, Date]:
    """A date that lacks a georeference, or only a CRS, takes the other's."""
    grids = first.grid, second.grid
    if not all(grid.is_placed for grid in grids):
        require_same_size((first.name, second.name), [grid.shape for grid in grids])
        grids = (max(grids, key=lambda grid: grid.is_placed),) * 2
    crs = grids[0].crs or grids[1].crs
    before, after = (dataclasses.replace(grid, crs=grid.crs or crs) for grid in grids)
    return dataclasses.replace(first, grid=before), dataclasses.replace(second, grid=after)


def _read_area(aoi: str | Path | Bounds, grid: Grid, imagery: str) -> shapely.STRtree:
    if isinstance(aoi, str | Path) and Path(aoi).exists():
        return read_polygons(Path(aoi), grid, imagery)
    with contextlib.suppress(ValueError):
        left, bottom, right, top = map(float, str(aoi).split(",") if isinstance(aoi, str | Path) else aoi)
        if -math.inf < left < right < math.inf and -math.inf < bottom < top < math.inf:
            return shapely.STRtree([shapely.box(left, bottom, right, top)])
    raise InputError(f"--aoi is {aoi}. Give a file of polygons, or XMIN,YMIN,XMAX,YMAX in the imagery's coordinates.")


def _resampled(grid: Grid, metres: float, imagery: str) -> Grid:
    if grid.resolution is None:
        raise InputError(f"{imagery} has no CRS, so its resolution is unknown. Assign one, or drop --resolution.")
    finest, coarsest = FINEST * grid.resolution, COARSEST * grid.resolution
    if not finest <= metres <= coarsest:
        raise InputError(
            f"{imagery} has {grid.resolution:.3g} m a pixel, too far from --resolution {metres:g}. "
            f"Choose between {finest:.3g} and {coarsest:.3g}."
        )
    return grid.at_resolution(metres)


def _centres(pixels: int, model_pixels: int) -> Int[np.ndarray, "pixels"]:
    """Along one axis, the model's pixel that holds the centre of each of the map's."""
    return (2 * np.arange(pixels) + 1) * model_pixels // (2 * pixels)


def _within(centres: Int[np.ndarray, "pixels"], start: int, side: int) -> tuple[int, Int[np.ndarray, "inside"]]:
    """The first of the map's pixels in a window, and where in the window each of them lies."""
    first, end = np.searchsorted(centres, [start, start + side]).tolist()
    return first, centres[first:end] - start
