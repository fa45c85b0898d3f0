"""What the user should know of how their imagery was read. Each thing is said once, however many pairs there are."""

from collections.abc import Iterator, Sequence

from quakecd.data.io.pairs import Pair
from quakecd.data.io.stretch import PERCENTILES

FAR = 2
"""Resolutions that differ by more than this factor are far apart."""


def notes_on_imagery(pairs: Sequence[Pair], *, polygons: bool) -> Iterator[str]:
    for before, after in dict.fromkeys((pair.before.bands, pair.after.bands) for pair in pairs):
        used = before if before == after else f"{before} before, and from {after} after"
        yield f"Red, green and blue are read from {used}."
    if not all(pair.is_8_bit for pair in pairs):
        low, high = PERCENTILES
        yield f"Imagery that is not 8-bit is stretched, band by band, from {low}% to {high}% of its values."
    if apart := [pair for pair in pairs if not pair.before.grid.matches(pair.after.grid)]:
        first, (height, width) = apart[0], apart[0].overlap.shape
        others = f" So are {len(apart) - 1} more pair(s)." if len(apart) > 1 else ""
        yield (
            f"{first.before.name} and {first.after.name} lie on different grids. They are aligned on the first one's, "
            f"over their overlap of {height} x {width} pixels.{others}"
        )
    if polygons and pairs[0].grid.resolution is None:
        yield "The imagery has no CRS, so the polygons are in its own coordinates, and have no area in square metres."


def notes_on_resolution(pairs: Sequence[Pair], trained: float | None) -> Iterator[str]:
    """Of the first pair that is far from the model's training imagery."""
    for pair in pairs:
        if trained is None or (seen := pair.model_grid.resolution) is None:
            continue
        coarsest = max(pair.before, pair.after, key=lambda date: date.grid.resolution or 0)
        detail = max(seen, coarsest.grid.resolution or 0)  # Resampling cannot add what a date lacks.
        if detail > FAR * trained:
            metres, advice = detail, "Expect it to miss most change. Train on imagery like this, or use finer imagery."
        elif seen < trained / FAR:
            metres, advice = seen, f"Add --resolution {trained:g}."
        else:
            continue
        yield (
            f"warning: {coarsest.name} is seen at {metres:.3g} m a pixel, and the model was trained on {trained:g} m. "
            f"{advice}"
        )
        return
