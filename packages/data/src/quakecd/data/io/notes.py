"""What the user should know of how their imagery was read. Each thing is said once, however many pairs there are."""

import math
import statistics
from collections.abc import Iterable, Iterator, Sequence

from quakecd.data.io.fill import Fill
from quakecd.data.io.options import ImageryProfile, PixelRange
from quakecd.data.io.overcast import Overcast
from quakecd.data.io.pairs import Finding, Pair
from quakecd.data.io.registration import Offset
from quakecd.data.io.resampling import CLOSE, coarser_date, finer_date
from quakecd.data.io.stretch import PERCENTILES

FAR = 1.5
"""Resolutions that differ by more than this factor are far apart."""


def profile_of(pairs: Sequence[Pair]) -> ImageryProfile:
    """What a model that learns from these pairs should remember."""
    sources = [source for pair in pairs for date in pair.dates for source in date.sources]
    layouts = {(source.named, source.band_count) for source in sources}
    bands, count = layouts.pop() if len(layouts) == 1 else ((), None)
    sizes = [size for pair in pairs if (size := _pixel_size(pair))]
    seen = [float(f"{size:.3g}") for pair in pairs if (size := pair.resolution or pair.model_grid.resolution)]
    # A date that is coarser than the other is resampled too, and its pixel size is not the one that the model sees.
    is_resampled = any(
        pair.resolution or (_pixel_size(pair) or 0) > CLOSE * (pair.model_grid.resolution or 0) for pair in pairs
    )
    return ImageryProfile(
        bands=bands,
        band_count=count,
        resolution=statistics.median_low(seen) if seen and is_resampled else None,
        pixel_size=float(f"{statistics.median(sizes):.3g}") if len(sizes) == len(pairs) else None,
        stretched=sum(pair.is_stretched for pair in pairs) > len(pairs) / 2,
    )


def notes_on_imagery(pairs: Sequence[Pair]) -> Iterator[str]:
    for before, after in dict.fromkeys((pair.before.bands, pair.after.bands) for pair in pairs):
        used = before if before == after else f"{before} before, and from {after} after"
        yield f"Red, green and blue are read from {used}."
    if stretched := [pair for pair in pairs if pair.is_stretched]:
        (low, high), has_8_bit = PERCENTILES, any(pair.is_8_bit for pair in stretched)
        subject = "As the model's own was, this imagery" if has_8_bit else "Imagery that is not 8-bit"
        yield f"{subject} is stretched, band by band, from {low}% to {high}% of its values."
    if blurred := [date.name for pair in pairs for date in pair.dates if date.blurs_nodata(pair.options)]:
        yield (
            f"warning: lossy compression blurs the nodata value in {_first_and_count(blurred)}. Lines and specks of it "
            "are taken for ground, and hide change. If there are any, save the original with a mask band."
        )
    if apart := [pair for pair in pairs if not pair.before.grid.matches(pair.after.grid)]:
        first, (height, width) = apart[0], apart[0].overlap.shape
        others = f" So are {len(apart) - 1} more pair(s)." if len(apart) > 1 else ""
        yield (
            f"{first.before.name} and {first.after.name} lie on different grids. "
            f"They are aligned on the {'first' if finer_date(first.dates) is first.before else 'second'} one's, "
            f"over their overlap of {height} x {width} pixels.{others}"
        )
    if pairs and (trained := pairs[0].options.trained):
        yield from _notes_on_profile(pairs, trained)
        if trained.working_range:
            yield from _notes_on_pixel_size(pairs, trained.working_range)


def notes_on_findings(findings: Sequence[Finding]) -> Iterator[str]:
    yield from _notes_on_fill([each for each in findings if isinstance(each, Fill)])
    yield from _notes_on_offsets([each for each in findings if isinstance(each, Offset)])
    if overcast := [each.file for each in findings if isinstance(each, Overcast)]:
        others = f" So do {len(overcast) - 1} more file(s)." if len(overcast) > 1 else ""
        yield (
            f"warning: {overcast[0]} looks overcast, as its brighter half has no edges.{others} It is stretched for "
            "the ground under the cloud. If it is clear, scale both dates to 8 bits yourself."
        )


def _notes_on_offsets(offsets: Sequence[Offset]) -> Iterator[str]:
    def files(some: Sequence[Offset]) -> str:
        return some[0].file + (f" (and {len(some) - 1} more of {len(offsets)} files)" if len(some) > 1 else "")

    if moved := sorted((it for it in offsets if it.down or it.right), key=lambda it: -math.hypot(it.down, it.right)):
        _, down, right, metres, *_ = moved[0]
        way = f"{abs(right)} px {'left' if right < 0 else 'right'} and {abs(down)} px {'up' if down < 0 else 'down'}"
        yield (
            f"Registered: {files(moved)} lay {'at most ' * (len(moved) > 1)}{way} of the earlier date"
            f"{f', or {metres:.1f} m' if metres else ''}. That offset is corrected; --no-register would leave it."
        )
    if turned := [it for it in offsets if it.degrees or it.scale != 1]:
        yield (
            f"Registered: {files(turned)} was turned by {turned[0].degrees:.2f} degrees and scaled by "
            f"{turned[0].scale:.3f} against the earlier date. That is corrected; --no-register would leave it."
        )
    if unrelated := [it for it in offsets if not it.is_related]:
        yield (
            f"warning: nothing in {files(unrelated)} matches the earlier date at any offset, so nothing is moved. "
            "It may not show the same ground, or cloud may cover either date."
        )
    if unmeasured := [it for it in offsets if it.is_related and not it.is_measured]:
        yield (
            f"Not registered: {files(unmeasured)} has too little in common with the earlier date to measure an offset. "
            "If the dates are not aligned, edges may be marked as change. A larger scene has more to match."
        )


def _notes_on_fill(fills: Sequence[Fill]) -> Iterator[str]:
    for value in dict.fromkeys(fill.value for fill in fills):
        files = _first_and_count(fill.file for fill in fills if fill.value == value)
        yield f"The value {value:g} in {files} is taken for fill, and left out. If it is imagery, add --nodata none."


def _first_and_count(files: Iterable[str]) -> str:
    first, *others = dict.fromkeys(files)
    return f"{first} and {len(others)} more file(s)" if others else first


def _pixel_size(pair: Pair) -> float | None:
    """The size of the finest detail that the model sees. Resampling cannot add what a date lacks."""
    sizes = [grid.resolution for grid in (pair.model_grid, pair.before.grid, pair.after.grid)]
    return max(filter(None, sizes), default=None)


def _notes_on_profile(pairs: Sequence[Pair], trained: ImageryProfile) -> Iterator[str]:
    options, flag = pairs[0].options, f"--bands {','.join(trained.bands)}"
    if trained.bands and not options.bands:
        if all(date.sources[0].named for pair in pairs for date in pair.dates):
            yield f"The model was trained with {flag}, which is used here too."
        else:
            yield f"warning: the model was trained with {flag}. If this imagery is laid out as that was, add it."


def _notes_on_pixel_size(pairs: Sequence[Pair], wanted: PixelRange) -> Iterator[str]:
    options = pairs[0].options
    if options.resolution is None and options.resample:
        if sizes := dict.fromkeys(f"{pair.resolution:g}" for pair in pairs if pair.resolution):
            yield f"The imagery is resampled to {' or '.join(sizes)} m a pixel, which the model works at."
        return
    # Only the user's own choice leaves imagery outside the model's range.
    for pair in () if options.training else pairs:
        if not ((seen := pair.model_grid.resolution) and (detail := _pixel_size(pair))):
            continue
        if detail > wanted.limit * CLOSE or not wanted.finest / FAR < seen < wanted.coarsest * FAR:
            yield (
                f"warning: {coarser_date(pair.dates).name} has {detail:.3g} m of detail and is seen at {seen:.3g} m a "
                f"pixel. The model works at {wanted.finest:g} to {wanted.coarsest:g} m, and needs {wanted.limit:g} m "
                "or finer, so expect it to miss much."
            )
            return
