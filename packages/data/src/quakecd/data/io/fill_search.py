"""Searches one date for fill of every kind, and leaves what it finds out of the pixels that are read."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Self

import numpy as np
from rasterio.windows import Window

from quakecd.data.io.bands import Pixels
from quakecd.data.io.borders import Border, find_borders, find_solid_black, suspect_thin_border
from quakecd.data.io.fill import holding, is_black_fill, is_blurred_black_fill, sentinels_in, without_black
from quakecd.data.io.grids import BLOCK, Grid
from quakecd.data.io.registration import BLOCKS, spread_blocks

type OnValue = Callable[[float], object]


@dataclasses.dataclass(frozen=True, kw_only=True)
class FillMask:
    """What is missing in a date, beyond what its files tag."""

    is_tagged: bool
    nodata: float | None = None
    """The value that the user named."""
    seeks_sentinels: bool = False
    borders: tuple[Border, ...] = ()
    suspects: tuple[Border, ...] = ()
    """These may be imagery, so only registration leaves them out."""
    omits_black: bool = False

    def apply(self, window: Window, pixels: Pixels, on_sentinel: OnValue) -> Pixels:
        values, valid = pixels.values, pixels.valid.copy()
        if self.nodata is not None:
            valid &= ~holding(values, self.nodata)
        for value in sentinels_in(values, untagged=not self.is_tagged) if self.seeks_sentinels else ():
            if (fill := holding(values, value) & valid).any():
                valid &= ~fill
                on_sentinel(value)
        for border in self.borders:
            valid &= ~border.covers(window, values)
        return without_black(Pixels(values, valid)) if self.omits_black else Pixels(values, valid)

    def for_registration(self, frame: Window) -> Self:
        """With what only may be fill. An outline that both dates share would match where it lies, and hide an offset.

        A border that was followed in only a part of the `frame` says nothing of the rest.
        """
        borders = tuple(border.with_enclaves() for border in self.borders + self.suspects if border.frame == frame)
        return dataclasses.replace(self, borders=borders, omits_black=True)


def find_fill(
    read: Callable[[Window], Pixels],
    known: FillMask,
    grid: Grid,
    frame: Window,
    on_value: OnValue,
    *,
    lossy: bool,
    blurs_nodata: bool,
) -> FillMask:
    """`known`, with the borders and the painted black in a `frame` of the date's `grid`."""

    def in_file(blocks: Iterable[Window]) -> Iterator[Window]:
        for block in blocks:
            yield Window(frame.col_off + block.col_off, frame.row_off + block.row_off, block.width, block.height)

    def blocks() -> Iterator[Window]:
        return in_file(grid.part(frame).blocks(*BLOCK))

    def unexplained(mask: FillMask, window: Window) -> Pixels:
        """Compression changes the value at the rim of nodata, so a blurred value explains nothing."""
        if blurs_nodata:
            return dataclasses.replace(mask, nodata=None).apply(window, _all_valid(read(window)), on_value)
        return mask.apply(window, read(window), on_value)

    read_rest = functools.partial(unexplained, known)
    found = dataclasses.replace(known, borders=tuple(find_borders(read_rest, frame, blocks, lossy=lossy)))
    if lossy:
        found = dataclasses.replace(found, suspects=tuple(suspect_thin_border(read_rest, frame)))
    places = list(in_file(itertools.islice(spread_blocks((frame.height, frame.width)), BLOCKS)))
    may_blur_black = lossy and (blurs_nodata or not known.is_tagged)
    if may_blur_black and is_blurred_black_fill(unexplained(found, place) for place in places):
        found = dataclasses.replace(found, borders=(*found.borders, find_solid_black(read_rest, frame, blocks())))
    for border in found.borders:
        on_value(border.value)
    if known.is_tagged or not is_black_fill(found.apply(place, read(place), on_value) for place in places):
        return found
    on_value(0)
    return dataclasses.replace(found, omits_black=True)


def _all_valid(pixels: Pixels) -> Pixels:
    return Pixels(pixels.values, np.ones_like(pixels.valid))
