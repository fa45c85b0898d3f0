"""Some of a scene's pixels to fit a stretch on, so that memory does not grow with the scene."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from quakecd.data.io.bands import Pixels
from quakecd.data.io.gaps import NARROW, find_gaps, nearest_imagery
from quakecd.data.io.grids import BLOCK, Grid
from quakecd.data.io.registration import BLOCKS, spread_blocks
from quakecd.data.work import Track

SAMPLE = 2**20
"""About the most pixels in a sample."""
PATCH = 64
"""A patch's side, in pixels. It grows with the coarser date's pixel, as the squares that measure detail do."""
MANY_BLOCKS = 16
"""A pass over fewer is too brief for a progress bar."""

type ReadDates = Callable[[Grid], list[Pixels]]


class Sample(NamedTuple):
    values: Float[np.ndarray, "images 3 height width"]
    valid: Bool[np.ndarray, "height width"]


class Samples(NamedTuple):
    spread: Sample
    """For percentiles."""
    patches: Sample
    """For detail, which needs each pixel's true neighbours. A line that is not valid lies between patches."""


def bands_and_mask(
    dates: Sequence[Pixels],
) -> tuple[list[Shaped[np.ndarray, "height width"]], Bool[np.ndarray, "height width"]]:
    """Each date's red, green and blue in turn, and where all of them have imagery."""
    return [band for date in dates for band in date.values], np.all([date.valid for date in dates], axis=0)


def lattices(read: ReadDates, images: int, grid: Grid, scale: float, track: Track) -> Samples:
    """One of single pixels and one of patches, from one pass. A small scene is taken whole."""
    blocks, step = list(grid.blocks(*BLOCK)), math.ceil(math.sqrt(math.prod(grid.shape) / SAMPLE))
    sides = (1, round(PATCH * scale)) if step > 1 else (1,)
    taken = [[np.flatnonzero(np.arange(length) // side % step == 0) for length in grid.shape] for side in sides]
    shapes = [(len(rows), len(columns)) for rows, columns in taken]
    samples = [Sample(np.zeros((images, 3, *shape), np.float32), np.zeros(shape, bool)) for shape in shapes]
    for block in track(blocks, len(blocks), "measuring") if len(blocks) > MANY_BLOCKS else blocks:
        bands, valid = bands_and_mask(read(grid.part(block)))
        for sample, lines in zip(samples, taken, strict=True):
            (rows, in_rows), (columns, in_columns) = map(_between, lines, block.toranges())
            for to, plane in zip([*itertools.chain(*sample.values), sample.valid], [*bands, valid], strict=True):
                to[rows, columns] = plane[np.ix_(in_rows, in_columns)]
    return Samples(samples[0], _as_patches(samples[-1], (sides[-1], sides[-1]) if step > 1 else grid.shape, scale))


def survey(read: ReadDates, grid: Grid, scale: float) -> Samples | None:
    """For a small area of a URL, from the blocks that registration fetches. The area alone would look harsh."""
    blocks = (bands_and_mask(read(grid.part(place))) for place in spread_blocks(grid.shape))
    if not (some := list(itertools.islice((block for block in blocks if block[1].any()), BLOCKS))):
        return None
    bands, valid = (np.concatenate(part, axis=-1) for part in zip(*some, strict=True))
    sample = Sample(bands.astype(np.float32).reshape(-1, 3, *valid.shape), valid)
    return Samples(sample, _as_patches(sample, some[0][1].shape, scale))


def _as_patches(mosaic: Sample, shape: tuple[int, int], scale: float) -> Sample:
    """With a seam between patches, and gaps filled: they would leave no whole square in which to measure detail."""
    (height, width), values, valid = shape, mosaic.values.copy(), mosaic.valid.copy()
    for top, left in itertools.product(range(0, valid.shape[0], height), range(0, valid.shape[1], width)):
        patch = np.s_[..., top : top + height, left : left + width]
        if (gaps := find_gaps(valid[patch], NARROW * scale)).any():
            values[patch] = values[patch][..., *nearest_imagery(valid[patch])]
            valid[patch] |= gaps
    valid[height::height] = valid[:, width::width] = False
    return Sample(values, valid)


def _between(lines: Int[np.ndarray, "taken"], ends: tuple[int, int]) -> tuple[slice, Int[np.ndarray, "inside"]]:
    """Which of a sample's rows or columns a block holds, and where in the block they are."""
    inside = slice(*np.searchsorted(lines, ends))
    return inside, lines[inside] - ends[0]
