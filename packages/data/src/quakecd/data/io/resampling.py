"""The grid that a model sees: square pixels, of a size that it works at."""

import math
import shlex
from collections.abc import Sequence

from quakecd.data.errors import InputError
from quakecd.data.io.dates import Date
from quakecd.data.io.grids import Grid
from quakecd.data.io.options import ReadOptions

FINEST, COARSEST = 1 / 64, 32
"""How far resampling may go, as multiples of the imagery's pixel."""
CLOSE = 1.05
"""Pixel sizes within this factor are not worth the blur of resampling."""


def finer_date(dates: Sequence[Date]) -> Date:
    """The earlier one, unless the later one is clearly finer."""
    sizes = [date.grid.resolution or math.sqrt(abs(date.grid.transform.determinant)) for date in dates]
    return dates[-1] if sizes[-1] * CLOSE < sizes[0] else dates[0]


def coarser_date(dates: Sequence[Date]) -> Date:
    """It limits the detail that can be compared."""
    return max(dates, key=lambda date: date.grid.resolution or 0)


def choose_resolution(dates: Sequence[Date], scene: Grid, options: ReadOptions) -> float | None:
    """The user's; or else the nearest that the model works at. None if the scene's own will do."""
    own, wanted = scene.resolution, options.trained and options.trained.working_range
    if options.resolution is not None or not (options.resample and own and wanted):
        return options.resolution
    coarser, metres = coarser_date(dates), min(max(own, wanted.finest), wanted.coarsest)
    is_too_coarse, is_too_fine = (coarser.grid.resolution or 0) > wanted.limit * CLOSE, metres > own * COARSEST
    if not (is_too_coarse or is_too_fine):
        return metres if max(metres / own, own / metres) > CLOSE else None
    if options.training:
        return None
    if is_too_fine:
        raise InputError(
            f"{finer_date(dates).name} has {own:.3g} m a pixel, and the model works at {metres:g} m. "
            f"Make a coarser copy with gdalwarp, or train a model for it: {_training_command(dates, options)}"
        )
    raise InputError(
        f"{coarser.name} has {coarser.grid.resolution:.3g} m a pixel, and the model needs {wanted.limit:g} m or finer "
        "for this target. No resampling can add that detail. Label some of it, train a model for it, and predict with "
        f"--model tuned:\n  {_training_command(dates, options)}"
    )


def resampled(grid: Grid, metres: float | None, options: ReadOptions, imagery: str) -> Grid:
    """With no `metres`, oblong pixels, such as those of degrees far from the equator, are still made square."""
    if metres is None:
        own = grid.resolution
        return grid.at_resolution(own) if options.resample and own and grid.aspect > CLOSE**2 else grid
    if grid.resolution is None:
        raise InputError(f"{imagery} has no CRS, so its resolution is unknown. Assign one, or drop --resolution.")
    finest, coarsest = FINEST * grid.resolution, COARSEST * grid.resolution
    if not finest <= metres <= coarsest:
        raise InputError(
            f"{imagery} has {grid.resolution:.3g} m a pixel, too far from --resolution {metres:g}. "
            f"Choose between {finest:.3g} and {coarsest:.3g}."
        )
    return grid.at_resolution(metres)


def _training_command(dates: Sequence[Date], options: ReadOptions) -> str:
    data = ["--before", dates[0].name, "--after", dates[-1].name, "--labels", "LABELS"]
    bands = ["--bands", ",".join(options.bands)] if options.bands else []
    find = ["--find", options.target] if options.target else []
    data = data if len(dates) == 2 else ["--data", "MANIFEST"]
    return shlex.join(["quakecd", "train", "tune", *data, *bands, *find, "-o", "tuned"])
