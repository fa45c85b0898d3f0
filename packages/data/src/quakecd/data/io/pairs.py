"""Two dates on one grid, or one image, cut into a model's windows. Every command reads its imagery through this."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import shapely
from jaxtyping import Bool, Int, UInt8
from rasterio import Affine
from rasterio.windows import Window

from quakecd.data.errors import InputError
from quakecd.data.io.bands import Pixels
from quakecd.data.io.date_reader import DateReader, open_date
from quakecd.data.io.dates import Date
from quakecd.data.io.fill import Fill
from quakecd.data.io.grids import Grid, in_one_space
from quakecd.data.io.identity import imagery_id
from quakecd.data.io.names import is_remote
from quakecd.data.io.options import AS_IS, ReadOptions
from quakecd.data.io.overcast import Overcast
from quakecd.data.io.polygons import burn, read_polygons
from quakecd.data.io.rasters import require_readable_size
from quakecd.data.io.registration import Offset, measure_offset, pyramid
from quakecd.data.io.resampling import choose_resolution, coarser_date, finer_date, resampled
from quakecd.data.io.samples import bands_and_mask, lattices, survey
from quakecd.data.io.stretch import Stretch, fit_stretches
from quakecd.data.io.windows import padded
from quakecd.data.work import Track, quietly

WINDOWS_PER_READ = 8

type Bounds = Sequence[float]
type Finding = Fill | Offset | Overcast
"""What reading the pixels shows, and the user should hear of."""
type OnFinding = Callable[[Finding], object]
type Read = Callable[[Grid], Seen]


class Seen(NamedTuple):
    """The images as a model sees them. What either date lacks is black in both."""

    images: UInt8[np.ndarray, "images height width 3"]
    valid: Bool[np.ndarray, "height width"]


class Cutout(NamedTuple):
    """One of the model's windows, and the pixels of the map that it answers for.

    The two have the same pixels unless the imagery is resampled.
    """

    corner: tuple[int, int]
    """Its top and left, in the model's pixels."""
    seen: Seen | None
    """None if there is nothing to answer."""
    place: Window
    """On the map."""
    wanted: Bool[np.ndarray, "rows columns"]
    """Where every date has imagery, within the area of interest."""
    in_window: tuple[Int[np.ndarray, "rows"], Int[np.ndarray, "columns"]]
    """The window's row and column for each of the place's."""
    in_map: tuple[Int[np.ndarray, "_"], Int[np.ndarray, "_"]]
    """The map's row and column for each of the window's, as far as the scene reaches."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pair:
    dates: tuple[Date, ...]
    """The earlier and the later one, or a single image."""
    options: ReadOptions
    overlap: Grid
    """The finer date's grid, where the other one covers it."""
    grid: Grid
    """The map's: `overlap`, within the area of interest."""
    model_grid: Grid
    """The map's ground at the resolution that the model sees."""
    resolution: float | None
    """What it is resampled to, in metres a pixel."""
    area: shapely.STRtree | None

    @classmethod
    def find(
        cls,
        before: str | Path,
        after: str | Path | None,
        options: ReadOptions = AS_IS,
        aoi: str | Path | Bounds | None = None,
    ) -> Self:
        """Checks the options against the files' headers. No pixel is read. With no `after`, it is one image."""
        dates = [Date.find(str(name), options) for name in (before, after) if name is not None]
        if len(dates) == 2:
            grids = in_one_space([date.name for date in dates], dates[0].grid, dates[1].grid)
            dates = [dataclasses.replace(date, grid=grid) for date, grid in zip(dates, grids, strict=True)]
        first, second, finer = dates[0], dates[-1], finer_date(dates)
        if not (
            shared := finer.grid.window_around(finer.grid.shared_ground((second if finer is first else first).grid))
        ):
            raise InputError(
                f"{first.name} and {second.name} do not overlap. Give two dates of one place, and check their CRS."
            )
        overlap = grid = finer.grid.part(shared)
        area = None if aoi is None else _read_area(aoi, overlap, first)
        if area is not None:
            inside = shapely.GeometryCollection(list(shapely.make_valid(area.geometries) & overlap.outline))
            if not (window := overlap.window_around(inside)):
                bounds = ",".join(f"{edge:.10g}" for edge in first.grid.outline_of(overlap.outline, overlap.crs).bounds)
                raise InputError(f"--aoi covers no pixel of {first.name}. Choose an area within {bounds}.")
            grid = overlap.part(window)
        metres = choose_resolution(dates, overlap, options)
        return cls(
            dates=tuple(dates),
            options=options,
            overlap=overlap,
            grid=grid,
            model_grid=resampled(grid, metres, options, finer.name),
            resolution=metres,
            area=area,
        )

    @property
    def images(self) -> int:
        return len(self.dates)

    @property
    def before(self) -> Date:
        return self.dates[0]

    @property
    def after(self) -> Date:
        """A single image is both `before` and `after`."""
        return self.dates[-1]

    @functools.cached_property
    def imagery_id(self) -> str:
        return imagery_id(self.dates)

    @property
    def is_8_bit(self) -> bool:
        return all(date.is_8_bit for date in self.dates)

    @property
    def is_stretched(self) -> bool:
        """A model that learned from stretched imagery gets that contrast at any depth."""
        return not self.is_8_bit or bool(self.options.trained and self.options.trained.stretched)

    @property
    def _coarseness(self) -> int:
        """How many of the map's pixels one of the coarser date's spans."""
        return max(1, round((coarser_date(self.dates).grid.resolution or 1) / (self.overlap.resolution or math.inf)))

    def read_whole(self, on_finding: OnFinding = lambda finding: None) -> Seen:
        require_readable_size(self.model_grid.shape, self.before.name)
        with self.open(on_finding, quietly) as read:
            return read(self.model_grid)

    def count_windows(self, side: int) -> int:
        return math.prod(-(-length // side) for length in self.model_grid.shape)

    def cutouts(
        self, side: int, on_finding: OnFinding = lambda finding: None, track: Track = quietly
    ) -> Iterator[Cutout]:
        with self.open(on_finding, track) as read:
            yield from self.cut(read, side)

    def cut(self, read: Read, side: int) -> Iterator[Cutout]:
        """In raster order. A pixel of the map belongs to the window that holds its centre."""
        rows, columns = map(_centres, self.grid.shape, self.model_grid.shape)
        map_rows, map_columns = map(_centres, self.model_grid.shape, self.grid.shape)
        for block in self.model_grid.blocks(side, WINDOWS_PER_READ * side):
            (images, valid), top = read(self.model_grid.part(block)), block.row_off
            first_row, in_rows = _within(rows, top, side)
            for start in range(0, block.width, side):
                left, part = block.col_off + start, slice(start, start + side)
                first_column, in_columns = _within(columns, left, side)
                place = Window(first_column, first_row, len(in_columns), len(in_rows))
                wanted, seen = valid[in_rows][:, start + in_columns], None
                if self.area is not None and wanted.any():
                    wanted &= burn(self.area, self.grid.part(place))
                if wanted.any():
                    dates = np.stack([padded(image[:, part], side) for image in images])
                    seen = Seen(dates, padded(valid[:, part], side))
                if wanted.size:
                    in_map = map_rows[top : top + side], map_columns[left : left + side]
                    yield Cutout((top, left), seen, place, wanted, (in_rows, in_columns), in_map)

    @contextlib.contextmanager
    def open(self, on_finding: OnFinding = lambda finding: None, track: Track = quietly) -> Iterator[Read]:
        """The files stay open from the first pass to the last, so one that fits GDAL's cache is decoded once."""
        is_local = not any(is_remote(date.name) for date in self.dates)
        needed = self.overlap if is_local and self.is_stretched else self.grid
        with contextlib.ExitStack() as files:
            readers = [files.enter_context(open_date(date, needed, self.options, on_finding)) for date in self.dates]
            motions = [Affine.identity()] * self.images

            def read_dates(grid: Grid) -> list[Pixels]:
                return [reader.read(grid.moved(motion)) for reader, motion in zip(readers, motions, strict=True)]

            if self.options.register and self.images == 2:
                motion = self._measure_offset(readers, on_finding)
                motions = [~motion, motions[1]] if self.options.labels_on == "after" else [motions[0], motion]
            stretches = [Stretch()] * (3 * self.images)
            if self.is_stretched:
                scale = max(1, self._coarseness / 2)  # A sharp image's edges are about two pixels wide already.
                surveyed = survey(read_dates, self.overlap, scale) if needed != self.overlap else None
                samples = surveyed or lattices(read_dates, self.images, needed, scale, track)
                stretches, overcast = fit_stretches(samples, scale)
                if overcast is not None:
                    on_finding(Overcast(self.dates[overcast].name))

            def read(grid: Grid) -> Seen:
                bands, valid = bands_and_mask(read_dates(grid))
                images = np.empty((self.images, *grid.shape, 3), np.uint8)
                for index, (stretch, band) in enumerate(zip(stretches, bands, strict=True)):
                    images[index // 3, ..., index % 3] = stretch(band) * valid
                return Seen(images, valid)

            yield read

    def _measure_offset(self, readers: Sequence[DateReader], on_finding: OnFinding) -> Affine:
        """In the map's coordinates. A shift is whole pixels, so it does not blur a date.

        It is measured over the whole overlap, at the files' own pixel size, so no area or model changes it.
        """
        before, after = (reader.for_registration() for reader in readers)
        shrinks = pyramid(self.overlap.shape, self._coarseness, min(before.most_shrink, after.most_shrink))
        offset = measure_offset(
            lambda first, second: (before.read(first), after.read(second)), self.overlap, shrinks, self.after.name
        )
        on_finding(offset)
        return offset.motion(self.overlap)


def _read_area(aoi: str | Path | Bounds, grid: Grid, first: Date) -> shapely.STRtree:
    """In the grid's coordinates. Bounds are given in the earlier date's."""
    if isinstance(aoi, str | Path) and Path(aoi).exists():
        if not len((area := read_polygons(aoi, grid, first.name).tree).geometries):
            raise InputError(f"{aoi} holds no polygons. Draw the area in it, or drop --aoi.")
        return area
    with contextlib.suppress(ValueError):
        left, bottom, right, top = map(float, str(aoi).split(",") if isinstance(aoi, str | Path) else aoi)
        if -math.inf < left < right < math.inf and -math.inf < bottom < top < math.inf:
            return shapely.STRtree([grid.outline_of(shapely.box(left, bottom, right, top), first.grid.crs)])
    raise InputError(f"--aoi is {aoi}. Give a file of polygons, or XMIN,YMIN,XMAX,YMAX in the imagery's coordinates.")


def _centres(count: int, other_count: int) -> Int[np.ndarray, "pixels"]:
    """Along one axis of two grids on the same ground, the other's pixel that holds the centre of each of this one's."""
    return (2 * np.arange(count) + 1) * other_count // (2 * count)


def _within(centres: Int[np.ndarray, "pixels"], start: int, side: int) -> tuple[int, Int[np.ndarray, "inside"]]:
    """The first of the map's pixels in a window, and where in the window each of them lies."""
    first, end = np.searchsorted(centres, [start, start + side]).tolist()
    return first, centres[first:end] - start
