"""The imagery in a review page: an overview of each scene, and tiles of its own pixels around the regions."""

import base64
import functools
import io
import itertools
import math
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from PIL import Image
from rasterio.windows import Window

from quakecd.data.io.grids import Grid
from quakecd.data.io.pairs import Read
from quakecd.data.io.rasters import NO_ANSWER, open_raster

MOST_PIXELS, LONGEST_SIDE = 4096**2, 8192
"""Of an overview, which a phone must decode."""
LEAST_BYTES_A_PIXEL = 0.3
"""Of one date, in base64. Few scenes compress further, so no larger overview is tried."""
TILE, MARGIN, MOST_TILES = 64, 32, 256
ROWS_AT_ONCE = 32
HATCH_PERIOD, HATCH_COLOUR = 12, (255, 128, 0)
HATCH_OPACITIES = bytes([0, 60, 180])
"""Of answered ground, between stripes and on them. The tint shows a cloud that is smaller than the gaps."""

type Tiles = dict[str, list[str]]
"""Each date's URL, by the tile's column and row."""


def overview(read: Read, grid: Grid, images: int, most_bytes: int) -> dict[str, Any]:
    """As fine as fits."""
    pixels, longest = math.prod(grid.shape), max(grid.shape)
    most_pixels = min(MOST_PIXELS, most_bytes / images / LEAST_BYTES_A_PIXEL)
    shrink = max(math.sqrt(pixels / most_pixels), longest / LONGEST_SIDE, 1)
    small = grid.resized(_shrunk(grid, shrink))
    parts = small.blocks(ROWS_AT_ONCE, small.shape[1])  # A few rows of a coarse grid may be a great many pixels.
    dates = [*map(Image.fromarray, np.concatenate([read(small.part(part)).images for part in parts], axis=1))]
    while True:
        urls = [_url(date.resize(_shrunk(grid, shrink)[::-1], Image.Resampling.BOX)) for date in dates]
        if (size := sum(map(len, urls))) <= most_bytes or shrink > longest:
            return {"overview": urls, "shrink": shrink}
        shrink *= 1.05 * math.sqrt(size / most_bytes)


def hatching(change_map: Path, grid: Grid, shrink: float) -> str | None:
    """Stripes over a map's nodata. It is a picture of the overview's size, since outlines could outgrow the page."""
    with open_raster(change_map) as raster:
        unanswered = raster.read(1, out_shape=_shrunk(grid, shrink)) == NO_ANSWER
    if not unanswered.any():
        return None
    rows, columns = ((np.arange(length) % HATCH_PERIOD).astype(np.uint8) for length in unanswered.shape)
    stripes = np.add.outer(rows, columns) % HATCH_PERIOD < HATCH_PERIOD // 4
    image = Image.fromarray(unanswered * (np.uint8(1) + stripes))
    image.putpalette(HATCH_COLOUR * len(HATCH_OPACITIES))
    return _data_url(image, "png", transparency=HATCH_OPACITIES)


class Tiler:
    """Encodes each tile of one scene once."""

    def __init__(self, read: Read, grid: Grid) -> None:
        self._read, self._grid, self._tile = read, grid, functools.cache(self._encoded)

    def around(self, outline: shapely.Polygon) -> Tiles:
        """`outline` is in the grid's pixels. A vast region has none, and is judged on the overview."""
        near = outline.buffer(MARGIN, quad_segs=1, join_style="mitre") & shapely.box(0, 0, *self._grid.shape[::-1])
        if near.area > MOST_TILES * TILE**2:
            return {}
        left, top, right, bottom = np.divide(near.bounds, TILE)
        places = np.array([*itertools.product(range(int(left), math.ceil(right)), range(int(top), math.ceil(bottom)))])
        touched = shapely.intersects(shapely.box(*(TILE * places).T, *(TILE * places + TILE).T), near)
        return {f"{column},{row}": self._tile(column, row) for column, row in places[touched].tolist()}

    def _encoded(self, column: int, row: int) -> list[str]:
        """Past the scene's edge it is black."""
        place = Window(TILE * column, TILE * row, TILE, TILE).intersection(self._grid.frame)
        images = self._read(self._grid.part(place)).images
        return [_url(Image.fromarray(image).crop((0, 0, TILE, TILE))) for image in images]


def _shrunk(grid: Grid, shrink: float) -> tuple[int, int]:
    return math.ceil(grid.shape[0] / shrink), math.ceil(grid.shape[1] / shrink)


def _url(image: Image.Image) -> str:
    return _data_url(image, "webp", quality=80, method=1)


def _data_url(image: Image.Image, kind: str, **options: Any) -> str:
    image.save(content := io.BytesIO(), kind, **options)
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"
