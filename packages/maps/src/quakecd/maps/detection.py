"""A whole scene's answers, in memory. This imports no raster library."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Bool, Int, Int8, UInt8

from quakecd.codec import Status
from quakecd.data.io.windows import cut, grid
from quakecd.data.traces.kinds import region_kinds
from quakecd.maps.prediction import Corner, Images, Indexes, Prediction, SceneWindow
from quakecd.maps.windows import DEFAULT_MASKS, MaskOptions, Model, predict_windows

if TYPE_CHECKING:
    from quakecd.data.io.pairs import Cutout


@dataclasses.dataclass(frozen=True, kw_only=True)
class Detection:
    change: Bool[np.ndarray, "height width"]
    answered: Bool[np.ndarray, "height width"]
    """False where imagery is missing, cloud hides the ground, or an answer could not be parsed. So is `change`."""
    status: Int[np.ndarray, "rows columns"]
    """The `Status` of each window's answer."""
    traces: list[list[str]]
    """Each window's reasoning, by row and column. Empty if the model writes none."""
    window: int
    """The side of a window, in the pixels that the model sees."""
    kinds: Int8[np.ndarray, "height width"] | None = None
    """1 in a region that was built, and -1 in one that was removed. It is 0 elsewhere, and if the model cannot tell."""


class ArrayCutout(NamedTuple):
    """A `Cutout` of arrays."""

    corner: Corner
    seen: tuple[Images, Bool[np.ndarray, "side side"]]
    wanted: Bool[np.ndarray, "rows columns"]
    in_window: Indexes


def cut_arrays(images: Sequence[UInt8[np.ndarray, "height width 3"]], side: int) -> Iterator[ArrayCutout]:
    """Windows that cross the right or bottom edge are padded with black."""
    valid = np.broadcast_to(True, images[0].shape[:2])
    for window in grid(valid.shape, side):
        seen, (height, width) = (
            (np.stack([cut(each, window) for each in images]), cut(valid, window)),
            valid[window].shape,
        )
        yield ArrayCutout(
            (window[0].start, window[1].start), seen, valid[window], (np.arange(height), np.arange(width))
        )


def detect(model: Model, cutouts: Iterable["Cutout | ArrayCutout"], options: MaskOptions = DEFAULT_MASKS) -> Detection:
    """Joins the answers for all the windows of one scene."""

    def parts(cutout: "Cutout | ArrayCutout", answer: Prediction | None) -> tuple[object, ...]:
        wanted = cutout.wanted
        answer = answer.on_map(cutout.in_window, wanted) if answer else Prediction(wanted, Status.VALID, hidden=wanted)
        built = np.broadcast_to(np.float16(0), wanted.shape) if answer.built is None else np.float16(answer.built)
        return answer.mask, wanted & ~answer.hidden & (not answer.failed), built, answer.status, answer.trace

    answered = predict_windows(model, (SceneWindow(0, cutout) for cutout in cutouts), options)
    rows = (row for _, row in itertools.groupby(answered, lambda each: each.window.corner[0]))
    by_row = [map(list, zip(*(parts(each.window, each.answer) for each in row), strict=True)) for row in rows]
    masks, known, built, status, traces = map(list, zip(*by_row, strict=True))
    change = np.block(masks)
    return Detection(
        change=change,
        answered=np.block(known),
        status=np.array(status),
        traces=traces,
        window=model.window,
        kinds=region_kinds(change, np.block(built)),
    )
