"""A model's answers for scenes of any size, as a stream of windows."""

import itertools
from collections.abc import Generator, Iterable, Iterator
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Bool, Float, UInt8
from rasterio.windows import Window

from quakecd.codec import Status
from quakecd.codec.alphabet import TILE
from quakecd.data.io.options import Preparation
from quakecd.data.io.pairs import Cutout, OnFill, Pair
from quakecd.data.work import Track
from quakecd.maps.windows import Windows

NO_IMAGERY = "NO_IMAGERY"
STATUSES = (*(status.name for status in Status), NO_IMAGERY)


class Model(Protocol):
    window: int
    """The side of its windows in pixels."""
    batch: int
    """How many windows keep all of its devices busy."""
    preparation: Preparation
    """That of the imagery that it was trained on."""

    @property
    def fingerprint(self) -> str:
        """Differs between models that may answer differently."""

    def __call__(self, pairs: UInt8[np.ndarray, "windows 2 side side 3"]) -> Windows: ...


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

    @property
    def failed(self) -> bool:
        return self.status in (Status.GRAMMAR_FAILURE.name, Status.TRUNCATED.name)


def predict_patches(model: Model, pairs: Iterable[Pair], on_fill: OnFill, track: Track) -> Generator[tuple[int, Patch]]:
    """Each window in order, with the number of its pair. A batch may span pairs, so small ones fill the devices too."""
    cutouts = (
        (number, cutout) for number, pair in enumerate(pairs) for cutout in pair.cutouts(model.window, on_fill, track)
    )
    for batch in _batches(cutouts, model.batch):
        images = [cutout.seen.images for _, cutout in batch if cutout.seen]
        answers = model(np.stack(images)) if images else None
        indexes = itertools.count()
        for number, cutout in batch:
            if answers is None or cutout.seen is None:
                yield number, Patch(cutout.place, cutout.wanted, cutout.wanted, np.zeros(0), NO_IMAGERY, "")
            else:
                yield number, _place(cutout, answers, next(indexes))


def _batches(cutouts: Iterable[tuple[int, Cutout]], size: int) -> Iterator[list[tuple[int, Cutout]]]:
    """Of `size` windows with imagery. A long stretch without any ends a batch early, or it would fill the memory."""
    batch, filled = [], 0
    for number, cutout in cutouts:
        batch.append((number, cutout))
        filled += cutout.seen is not None
        if filled == size or len(batch) == 16 * size:
            yield batch
            batch, filled = [], 0
    yield batch


def _place(cutout: Cutout, answers: Windows, index: int) -> Patch:
    status, (rows, columns) = Status(answers.status[index]), cutout.in_window
    change = answers.masks[index][rows][:, columns] & cutout.wanted & (status < Status.GRAMMAR_FAILURE)
    if answers.probabilities is None:
        probabilities = np.full(np.count_nonzero(change), np.nan)
    else:
        probabilities = answers.probabilities[index][rows // TILE][:, columns // TILE][change]
    built = None if answers.built is None else answers.built_by_pixel(index)[rows][:, columns][change]
    return Patch(cutout.place, cutout.wanted, change, probabilities, status.name, answers.traces[index], built)
