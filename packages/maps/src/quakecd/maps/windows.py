"""The one walk of scenes through a model. This imports no raster library."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
from jaxtyping import Bool, Float, UInt8

from quakecd.codec import Status
from quakecd.data.errors import InputError
from quakecd.data.io.options import ImageryProfile, ReadOptions
from quakecd.data.io.review_settings import ReviewSettings
from quakecd.maps.blending import blended
from quakecd.maps.calibration import Calibration
from quakecd.maps.cut_cloud import may_cut_cloud, mirrored, with_cloud_of
from quakecd.maps.filling import with_gaps_filled
from quakecd.maps.overlap import Shifted, with_shifted_windows
from quakecd.maps.prediction import Images, Prediction, SceneWindow, Window, upsampled

MOST_WAITING = 4
"""In batches. Windows that need no answer wait behind those that do, and would fill the memory."""
HIDDEN_BLOCK = 8
"""In pixels. Cloud has no sharp edge, and a map's tag holds its outline."""


class Model(Protocol):
    window: int
    """The side of its windows in pixels."""
    images: int
    """In each window: two dates, or one image."""
    batch: int
    """How many windows keep all of its devices busy."""
    grain: float
    """The steps or ripples in the edges of its masks, in pixels."""
    turns: bool
    """Whether the right answer to a turned or flipped window is the same, turned or flipped."""

    @property
    def close_ups(self) -> bool:
        """Whether it draws better edges on enlarged ground."""

    @property
    def profile(self) -> ImageryProfile:
        """That of the imagery that it was trained on."""

    @property
    def calibration(self) -> Calibration: ...

    @property
    def review_settings(self) -> ReviewSettings:
        """Its name, and what it is asked."""

    @property
    def terms(self) -> str | None:
        """Of its use, and so of its maps."""

    @property
    def fingerprint(self) -> str:
        """Differs between models that may answer differently."""

    def __call__(
        self, pairs: UInt8[np.ndarray, "windows images side side 3"], prompts: Sequence[str | None]
    ) -> Prediction: ...


@dataclasses.dataclass(frozen=True)
class MaskOptions:
    """How answers become a mask. Without overlap or a threshold, it is what each window's tokens spell."""

    threshold: float | None = None
    overlap: bool = True

    def __post_init__(self) -> None:
        if self.threshold is not None and not 0 < self.threshold < 1:
            raise InputError(f"--threshold is {self.threshold:g}. Give a confidence between 0 and 1, such as 0.3.")


DEFAULT_MASKS, ONE_GRID = MaskOptions(), MaskOptions(overlap=False)


def choose_protocol(
    options: ReadOptions,
    *,
    threshold: float | None = None,
    overlap: bool | None = None,
    refine: bool = True,
    paper_protocol: bool = False,
) -> tuple[ReadOptions, MaskOptions]:
    """From the user's flags. Blending would round the square leaves that `--no-refine` asks for."""
    if paper_protocol:
        if overlap or options.resolution or options.register:
            raise InputError(
                "--paper-protocol has no overlap, resampling or registration. "
                "Drop it, or drop --overlap, --resolution and --labels-on."
            )
        options, overlap = dataclasses.replace(options, register=False, resample=False), False
    return options, MaskOptions(threshold, refine if overlap is None else overlap)


def require_images(needed: int, given: int, data: object) -> None:
    """`needed` is how many a model reads."""
    if needed == 2 and given == 1:
        raise InputError(
            f"The model compares two dates, and {data} gives one image. "
            "Give the later date too, or a --model that was trained on single images."
        )
    if needed == 1 and given == 2:
        raise InputError(
            f"The model reads one image, and {data} gives two dates. Give one, or a --model that was trained on pairs."
        )


def predict_windows[W: Window](
    model: Model, windows: Iterable[SceneWindow[W]], options: MaskOptions = DEFAULT_MASKS
) -> Iterator[SceneWindow[W]]:
    """The same windows in the same order, each that is wanted with its answer.

    They come scene after scene, in raster order. A batch may span scenes, so small ones fill the devices too.
    """
    answered = _answered(model, windows)
    if options.overlap:
        with_shifted = with_shifted_windows(answered, model.window, turns=model.turns, close_ups=model.close_ups)
        answered = blended(_answered(model, with_shifted), model.window)
    for each in answered:
        yield each._replace(answer=_finished(each.answer, each.window, model, options)) if each.answer else each


def _answered(model: Model, windows: Iterable[SceneWindow[Any]]) -> Iterator[SceneWindow[Any]]:
    """Asks the model about those that are wanted and have no answer yet."""
    waiting, asked = list[SceneWindow[Any]](), list[int]()
    for each in windows:
        if each.answer is None and each.window.wanted.any():
            asked.append(len(waiting))
        waiting.append(each)
        if len(asked) in (0, model.batch) or len(waiting) == MOST_WAITING * model.batch:
            yield from _with_answers(model, waiting, asked)
            waiting, asked = [], []
    yield from _with_answers(model, waiting, asked)


def _with_answers(model: Model, windows: list[SceneWindow[Any]], asked: Sequence[int]) -> list[SceneWindow[Any]]:
    def ask(images: dict[int, Images]) -> dict[int, Prediction]:
        if not images:
            return {}
        answers = model(np.stack([*images.values()]), [windows[at].prompt for at in images])
        return {at: answers.at(index) for index, at in enumerate(images)}

    seen = {at: _shown(windows[at].window) for at in asked}
    answers = ask({at: images for at, (images, _) in seen.items()})
    cut = [at for at, answer in answers.items() if answer.hidden is not None and may_cut_cloud(*seen[at])]
    answers |= {at: with_cloud_of(it, answers[at]) for at, it in ask({at: mirrored(*seen[at]) for at in cut}).items()}
    return [each._replace(answer=answers.get(at, each.answer)) for at, each in enumerate(windows)]


def _shown(window: Window) -> tuple[Images, Bool[np.ndarray, "side side"]]:
    """A shifted window's gaps are filled as it is cut, before a close-up blurs their edges."""
    assert window.seen is not None
    images, valid = window.seen
    return (images if isinstance(window, Shifted) else with_gaps_filled(images, valid)), valid


def _finished(answer: Prediction, window: Window, model: Model, options: MaskOptions) -> Prediction:
    """For each pixel, with calibrated confidence. A model that gives none is sure of its mask."""
    assert window.seen is not None
    side, mask, built = model.window, answer.mask, answer.built
    own = mask.astype(np.float32) if answer.confidence is None else upsampled(answer.confidence, side)
    confidence = model.calibration(own)
    if options.threshold:
        mask = confidence > np.float32(options.threshold)
    hidden = None if answer.hidden is None else _hidden_ground(answer.hidden, window.seen[1])
    is_all_hidden = hidden is not None and np.array_equal(hidden, window.seen[1])
    return answer._replace(
        trace="" if is_all_hidden else answer.trace,  # "No region to mark" would read as an answer.
        mask=mask & window.seen[1] & (not answer.failed) & (True if hidden is None else ~hidden),
        hidden=hidden,
        status=Status(answer.status),
        confidence=confidence,
        built=None if built is None else built.repeat(side // len(built), 0).repeat(side // len(built), 1),
    )


def _hidden_ground(
    probability: Float[np.ndarray, "rows columns"], valid: Bool[np.ndarray, "side side"]
) -> Bool[np.ndarray, "side side"]:
    """The blocks in which over half of the imagery is hidden. At a scene's edge, that is less than half a block."""
    side, middles = len(valid), slice(HIDDEN_BLOCK // 2, None, HIDDEN_BLOCK)
    imagery = valid.reshape(-1, HIDDEN_BLOCK, side // HIDDEN_BLOCK, HIDDEN_BLOCK).mean((1, 3))
    blocks = upsampled(probability, side)[middles, middles] > imagery.clip(0.25) / 2  # Less would be noise.
    return blocks.repeat(HIDDEN_BLOCK, 0).repeat(HIDDEN_BLOCK, 1) & valid
