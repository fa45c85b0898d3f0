"""Tells one scene from another by its imagery, whatever its files are called."""

import hashlib
import itertools
from collections.abc import Iterable

import numpy as np
from rasterio.windows import Window

from quakecd.data.io.dates import Date
from quakecd.data.io.rasters import open_raster

BLOCK, BLOCKS_A_SIDE, BANDS = 512, 4, 3


def imagery_id(dates: Iterable[Date]) -> str:
    """A hash of each file's grid and pixels; past 2,048 px, of a lattice of blocks. Stored reviews depend on it."""
    digest = hashlib.sha256()
    for source in (source for date in dates for source in date.sources):
        digest.update(np.array([*source.grid.shape, *source.grid.transform[:6]], "<f8").tobytes())
        with open_raster(source.file) as raster:
            for (top, height), (left, width) in itertools.product(*map(_spans, raster.shape)):
                digest.update(raster.read(raster.indexes[:BANDS], window=Window(left, top, width, height)).tobytes())
    return digest.hexdigest()[:12]


def _spans(length: int) -> list[tuple[int, int]]:
    if length <= BLOCK * BLOCKS_A_SIDE:
        return [(0, length)]
    return [(n * (length - BLOCK) // (BLOCKS_A_SIDE - 1), BLOCK) for n in range(BLOCKS_A_SIDE)]
