"""One huge pair as a source, read strip by strip, with labels as a raster or as polygons."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

from rasterio.windows import Window

from quakecd.data.corpus.sources import Scene
from quakecd.data.corpus.tiling import Placed, cut_tiles
from quakecd.data.io.grids import Grid
from quakecd.data.io.labels import Label, LabelSet
from quakecd.data.io.layers import Layer, open_layer
from quakecd.data.io.rasters import georeference, image_in, open_raster, require_same_grid, require_same_size

TILES_PER_BAND = 512


@dataclasses.dataclass(frozen=True)
class Mosaic:
    before: Path
    after: Path
    labels: Path
    labelled: Path | None = None
    """Where the labels are complete. Ground outside it is neither trained on nor scored."""

    def scenes(self, side: int, change_values: Sequence[int] = ()) -> list[Scene]:
        """The pair in bands of rows, which can be read in parallel."""
        with open_raster(self.before, whole=False) as before, open_raster(self.after, whole=False) as after:
            require_same_size((self.before, self.after), (before.shape, after.shape))
            require_same_grid((self.before, self.after), (georeference(before), georeference(after)), before.shape)
            grid = Grid.of(before)
        labels = open_layer(self.labels, LabelSet([self.labels], change_values), grid, self.before)
        area = open_layer(self.labelled, LabelSet([self.labelled]), grid, self.before) if self.labelled else None
        height, width = grid.shape
        rows = side * max(1, TILES_PER_BAND * side // width)
        return [_Band(self, labels, area, range(top, min(top + rows, height))) for top in range(0, height, rows)]


@dataclasses.dataclass(frozen=True)
class _Band:
    mosaic: Mosaic
    labels: Layer
    area: Layer | None
    rows: range
    split: str = "train"

    @property
    def source(self) -> str:
        return self.mosaic.before.name

    @property
    def name(self) -> str:
        return self.mosaic.after.name

    def tiles(self, side: int) -> Iterator[Placed]:
        for top in self.rows[::side]:
            with open_raster(self.mosaic.before, whole=False) as raster:
                window = Window(0, top, raster.width, min(side, raster.height - top))
                before = image_in(raster, window)
            with open_raster(self.mosaic.after, whole=False) as raster:
                after = image_in(raster, window)
            label = self.labels(window)
            if self.area:
                label = Label(label.change, label.known & self.area(window).change)
            yield from (placed._replace(top=top) for placed in cut_tiles(before, after, label, side))
