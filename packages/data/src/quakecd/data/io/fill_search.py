"""Searches one date for fill of every kind, and leaves what it finds out of the pixels that are read."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Self

from rasterio.windows import Window

from quakecd.data.io.bands import Pixels
from quakecd.data.io.borders import Border, find_borders
from quakecd.data.io.fill import holding, is_black_fill, sentinels_in, without_black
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
        borders = tuple(border.with_enclaves() for border in self.borders if border.frame == frame)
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

    # A blurred value misses its border's rim, so that border is still looked for.
    is_blurred = blurs_nodata or (lossy and known.nodata is not None)

    def unmarked(window: Window) -> Pixels:
        values, valid = known.apply(window, read(window), on_value)
        return Pixels(values, valid | is_blurred)

    borders = tuple(find_borders(unmarked, frame, lambda: in_file(grid.part(frame).blocks(*BLOCK)), lossy=lossy))
    for border in borders:
        on_value(border.value)
    found = dataclasses.replace(known, borders=borders)
    sample = in_file(itertools.islice(spread_blocks((frame.height, frame.width)), BLOCKS))
    if known.is_tagged or not is_black_fill(found.apply(block, read(block), on_value) for block in sample):
        return found
    on_value(0)
    return dataclasses.replace(found, omits_black=True)
