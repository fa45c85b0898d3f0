"""A model's answers for scenes of any size, as a stream of windows."""

import contextlib
import dataclasses
import itertools
from collections.abc import Generator, Iterable, Iterator
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Bool, Float, UInt8
from rasterio.windows import Window

from quakecd.codec import Status
from quakecd.codec.alphabet import TILE
from quakecd.data.corpus.tiling import LabelledWindow
from quakecd.data.errors import InputError
from quakecd.data.io.options import ImageryProfile
from quakecd.data.io.pairs import Cutout, OnFinding, Pair
from quakecd.data.traces.claims import agrees
from quakecd.data.traces.kinds import region_kinds
from quakecd.data.work import Track, ahead
from quakecd.maps.blending import Blender, Extra, extra_windows
from quakecd.maps.calibration import Calibration
from quakecd.maps.windows import Windows, upsampled

NO_IMAGERY = "NO_IMAGERY"
STATUSES = (*(status.name for status in Status), NO_IMAGERY)

type _Item = tuple[int, Cutout | Extra]
"""With the number of its pair."""


class Model(Protocol):
    window: int
    """The side of its windows in pixels."""
    batch: int
    """How many windows keep all of its devices busy."""
    grain: float
    """The steps or ripples in the edges of its masks, in pixels."""

    @property
    def profile(self) -> ImageryProfile:
        """That of the imagery that it was trained on."""

    @property
    def calibration(self) -> Calibration: ...

    @property
    def fingerprint(self) -> str:
        """Differs between models that may answer differently."""

    def __call__(self, pairs: UInt8[np.ndarray, "windows 2 side side 3"]) -> Windows: ...


@dataclasses.dataclass(frozen=True)
class MaskOptions:
    """How answers become change. With neither option, it is what each window's tokens spell."""

    threshold: float | None = None
    overlap: bool = False

    def __post_init__(self) -> None:
        if self.threshold is not None and not 0 < self.threshold < 1:
            raise InputError(f"--threshold is {self.threshold:g}. Give a confidence between 0 and 1, such as 0.3.")

    @property
    def by_confidence(self) -> bool:
        return self.overlap or self.threshold is not None


class Patch(NamedTuple):
    """One window's answer, on the map's grid."""

    place: Window
    wanted: Bool[np.ndarray, "rows columns"]
    change: Bool[np.ndarray, "rows columns"]
    probabilities: Float[np.ndarray, "changed"]
    """For each changed pixel, in raster order: that of the tokens of its tile. NaN if it is unknown."""
    status: str
    trace: str
    built: Float[np.ndarray, "changed"] | None = None
    """For each changed pixel, as in `Windows`."""
    confidence: Float[np.ndarray, "rows columns"] | None = None
    trace_agrees: bool | None = None
    """With the change that the map shows here. None if that cannot be told."""
    work: tuple[int, ...] = (0, 0)
    """As in `Windows`."""

    @property
    def failed(self) -> bool:
        return self.status in (Status.GRAMMAR_FAILURE.name, Status.TRUNCATED.name)


def predict_patches(
    model: Model, pairs: Iterable[Pair], mask_options: MaskOptions, on_finding: OnFinding, track: Track
) -> Generator[tuple[int, Patch]]:
    """Each window in order, with the number of its pair. A batch may span pairs, so small ones fill the devices too.

    One batch is read while the model answers the one before it, and the caller writes the one before that.
    """

    def answer(batch: list[_Item]) -> tuple[list[_Item], Windows | None]:
        images = [images for _, item in batch if (images := _images_of(item)) is not None]
        return batch, model(np.stack(images)) if images else None

    items = _read(pairs, model.window, mask_options.overlap, on_finding, track)
    with contextlib.closing(items), ahead(_batches(items, model.batch)) as batches, ahead(map(answer, batches)) as done:
        blenders: dict[int, Blender] = {}
        for batch, answers in done:
            indexes = itertools.count()
            for number, item in batch:
                blenders = blenders if number in blenders else {number: Blender(model.window)}
                if isinstance(item, Extra):
                    if answers and answers.status[index := next(indexes)] < Status.GRAMMAR_FAILURE:
                        blenders[number].add(item.corner, answers.leaves(index))
                elif answers is None or item.seen is None:
                    yield number, Patch(item.place, item.wanted, item.wanted, np.zeros(0), NO_IMAGERY, "")
                else:
                    yield (
                        number,
                        _place(item, answers, next(indexes), model.calibration, mask_options, blenders[number]),
                    )


def _read(pairs: Iterable[Pair], side: int, overlap: bool, on_finding: OnFinding, track: Track) -> Generator[_Item]:
    for number, pair in enumerate(pairs):
        with pair.open(on_finding, track) as read:
            tops = iter(range(0, pair.model_grid.shape[0], side) if overlap else ())
            top = next(tops, None)
            for cutout in pair.cut(read, side):
                while top is not None and top <= cutout.corner[0]:
                    yield from ((number, extra) for extra in extra_windows(read, pair.model_grid, side, top))
                    top = next(tops, None)
                yield number, cutout


def _images_of(item: Cutout | Extra) -> UInt8[np.ndarray, "2 side side 3"] | None:
    return item.images if isinstance(item, Extra) else item.seen.images if item.seen else None


def _batches(items: Iterable[_Item], size: int) -> Iterator[list[_Item]]:
    """Of `size` windows with imagery. A long stretch without any ends a batch early, or it would fill the memory."""
    batch, filled = [], 0
    for number, item in items:
        batch.append((number, item))
        filled += _images_of(item) is not None
        if filled == size or len(batch) == 16 * size:
            yield batch
            batch, filled = [], 0
    yield batch


def _place(
    cutout: Cutout, answers: Windows, index: int, calibration: Calibration, mask_options: MaskOptions, blender: Blender
) -> Patch:
    assert cutout.seen is not None
    (images, valid), (rows, columns) = cutout.seen, cutout.in_window
    status, trace, mask = Status(answers.status[index]), answers.traces[index], answers.masks[index]
    if mask_options.overlap:
        chances, built = blender.blend(cutout.corner, answers.leaves(index))
    else:
        chances, built = upsampled(answers.leaves(index)[:1], len(mask))[0], answers.built_by_pixel(index)
    confidence, has_kinds = calibration(chances), answers.built is not None
    mask = confidence > np.float32(mask_options.threshold or 0.5) if mask_options.by_confidence else mask
    mask = mask & valid & (status < Status.GRAMMAR_FAILURE)

    def on_map(plane: np.ndarray, step: int = 1) -> np.ndarray:
        return plane.take(rows // step, 0).take(columns // step, 1)

    change = on_map(mask) & cutout.wanted
    if answers.probabilities is None:
        probabilities = np.full(np.count_nonzero(change), np.nan)
    else:
        probabilities = on_map(answers.probabilities[index], TILE)[change]
    written = LabelledWindow(images, mask, np.ones_like(mask), region_kinds(mask, built) if has_kinds else None)
    return Patch(
        place=cutout.place,
        wanted=cutout.wanted,
        change=change,
        probabilities=probabilities,
        status=status.name,
        trace=trace,
        built=on_map(built)[change] if has_kinds else None,
        confidence=on_map(confidence),
        trace_agrees=agrees(trace, written),
        work=(0, 0) if answers.work is None else tuple(answers.work[index].tolist()),
    )
