"""Traces that are true by construction: facts are measured from the pixels and the mask, then put into words.

Pixels cannot say what a thing is, so no object is ever named.
"""

import dataclasses
import hashlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from jaxtyping import Bool, Float, UInt8
from scipy import ndimage

from quakecd.data.corpus.storage import Entry, Trace
from quakecd.data.corpus.tiling import LabelledWindow

ORIGIN = "template"
PLACES = ("upper left", "top", "upper right", "left", "centre", "right", "lower left", "bottom", "lower right")
MOST_PLACES = 3
"""With more, a trace says "much of the scene"."""
NUMBERS = ("no", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
COMPARISONS = ("darker than", "about as bright as", "brighter than")
LEADS = ("Going over the ground part by part,", "Looking closer,")
DENIALS = ("no part needs marking", "I find no region to mark")
FINDINGS = {1: ("what is asked for lies", "I find it"), 2: ("the ground changed", "I find change")}
"""By the number of images."""
HUES = ("red", "green", "blue")
NOTICEABLE = 8
"""In grey levels of 255."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Facts:
    """What a trace says of a mask. Of one image, the mask is what was asked for, and "change" below means that."""

    images: int = 2
    light: int
    """Whether the whole later image is darker (-1), much the same (0) or brighter (1). 0 for one image."""
    regions: int = 0
    places: tuple[int, ...] = ()
    """The fewest ninths of the image that hold two thirds of the change, fullest first."""
    percent: int = 0
    """Of the whole window, unknown ground included: a model is not shown which ground was labelled."""
    largest: tuple[int, int] = (0, 0)
    """The height and the width of the region with most pixels."""
    tone: int = 0
    """As `light`, for the changed pixels. In one image they are compared with the rest."""
    hue: int | None = None
    """The colour that the changed pixels moved toward."""
    ninths: tuple[int, ...] = dataclasses.field(default=(), compare=False)
    """The changed pixels in each. This and the rest are what a brief trace is written and checked by."""
    share: float = dataclasses.field(default=0.0, compare=False)
    """`percent`, not rounded."""
    brightening: float = dataclasses.field(default=0.0, compare=False)
    """What `tone` is the direction of."""
    built: float | None = dataclasses.field(default=None, compare=False)
    """The share of the change that was built and not removed, if that is known."""


def measure(window: LabelledWindow, extent: Sequence[int] | None = None) -> Facts:
    """Shares and ninths are of `extent`, a height and a width from the top left. By default that is the window."""
    images, (height, width) = len(window.pair), extent or window.change.shape
    light = _direction(_colour_shift(window.pair, window.known).mean()) if images == 2 else 0
    components, regions = ndimage.label(window.change, np.ones((3, 3)))
    if not regions:
        return Facts(images=images, light=light)
    rows, columns = np.nonzero(window.change)
    ninths = np.bincount(3 * rows // height * 3 + 3 * columns // width, minlength=9)
    fullest = np.argsort(-ninths, kind="stable")
    needed = np.searchsorted(3 * np.cumsum(ninths[fullest]), 2 * len(rows)) + 1
    box = ndimage.find_objects(components)[np.bincount(components[rows, columns]).argmax() - 1]
    shift = _colour_shift(window.pair, window.change) if images == 2 else _contrast(window)
    share = 100 * len(rows) / (height * width)
    kinds = np.zeros(0) if window.kinds is None or images == 1 else window.kinds[window.change]
    return Facts(
        images=images,
        light=light,
        regions=regions,
        places=tuple(fullest[:needed].tolist()),
        percent=round(share),
        largest=(box[0].stop - box[0].start, box[1].stop - box[1].start),
        tone=_direction(shift.mean()),
        hue=int(shift.argmax()) if shift.max() - shift.mean() > NOTICEABLE else None,
        ninths=tuple(ninths.tolist()),
        share=share,
        brightening=float(shift.mean()),
        built=float(np.mean(kinds[kinds != 0] > 0)) if kinds.any() else None,
    )


def describe(facts: Facts, rng: np.random.Generator) -> str:
    """From the whole scene, to where, how many and how large, to how the pixels differ."""

    def either(*wordings: str) -> str:
        return wordings[rng.integers(len(wordings))]

    return " ".join(_of_one_image(facts, either) if facts.images == 1 else _of_two_dates(facts, either))


def _of_two_dates(facts: Facts, either: Callable[..., str]) -> Iterator[str]:
    light = COMPARISONS[facts.light + 1]
    yield either(
        f"Overall the later image is {light} the earlier one.", f"As a whole, the second date is {light} the first."
    )
    lead = either("Comparing them place by place,", *LEADS)
    if not facts.regions:
        yield f"{lead} {either(*DENIALS)}."
        yield either("So there is no change to report.", "I conclude that no relevant change took place.")
        return
    yield f"{lead} {either(*FINDINGS[2])} {_where(facts)}."
    yield f"{either('It forms', 'I count')} {_how_much(facts)}."
    tone = ("darker", "about as bright", "brighter")[facts.tone + 1]
    hue = "" if facts.hue is None else f", with a shift toward {HUES[facts.hue]}"
    yield either(
        f"On average those pixels are {tone} afterwards{hue}.", f"Later, that ground is {tone} on average{hue}."
    )


def _of_one_image(facts: Facts, either: Callable[..., str]) -> Iterator[str]:
    if not facts.regions:
        yield f"{either(*LEADS)} {either(*DENIALS)}."
        return
    yield f"{either(*LEADS)} {either(*FINDINGS[1])} {_where(facts)}."
    yield f"{either('It forms', 'I count')} {_how_much(facts)}."
    yield f"On average {either('those pixels are', 'that ground is')} {COMPARISONS[facts.tone + 1]} the rest."


def _where(facts: Facts) -> str:
    names = [f"the {PLACES[place]}" for place in facts.places]
    return "over much of the scene" if len(names) > MOST_PLACES else "mainly at " + " and ".join(names)


def _how_much(facts: Facts) -> str:
    count = NUMBERS[facts.regions] if facts.regions < len(NUMBERS) else str(facts.regions)
    share = f"about {facts.percent}%" if facts.percent else "under 1%"
    regions, which = (f"{count} regions", "the largest") if facts.regions > 1 else ("one region", "it")
    extent = f"{which} spans {facts.largest[1]} pixels across and {facts.largest[0]} down"
    return f"{regions}, covering {share} of the area; {extent}"


def contradict(facts: Facts, side: int, rng: np.random.Generator) -> Facts:
    """Plausible facts that are false of this pair: change denied, invented, or moved and miscounted."""
    if facts.regions and rng.random() < 1 / 3:
        return Facts(images=facts.images, light=facts.light)
    elsewhere = rng.permutation([place for place in range(9) if place not in facts.places])
    regions = int(rng.choice([count for count in range(1, max(9, 2 * facts.regions)) if count != facts.regions]))
    height, width = rng.integers(side // 16, side // 4, 2).tolist()
    return Facts(
        images=facts.images,
        light=facts.light,
        regions=regions,
        places=tuple(elsewhere[: min(len(facts.places) or rng.integers(1, 4), 3, regions)].tolist()),
        percent=min(round(50 * regions * height * width / side**2), 60),
        largest=(height, width),
        tone=-facts.tone or int(rng.choice([-1, 1])),
        hue=facts.hue,
    )


def template_trace(entry: Entry, facts: Facts, side: int, seed: int) -> Trace:
    """A window's trace, and its hard negative if it is in the RL subset."""
    rng = _generator(entry, seed)
    trace = Trace(id=entry.id, trace=describe(facts, rng), origin=ORIGIN)
    if not entry.rl:
        return trace
    negative = describe(contradict(facts, side, rng), rng)
    return dataclasses.replace(trace, negative=negative, negative_origin=ORIGIN)


def negative_trace(entry: Entry, window: LabelledWindow, seed: int) -> str:
    """A hard negative for any window."""
    rng = _generator(entry, seed)
    return describe(contradict(measure(window), len(window.change), rng), rng)


def _generator(entry: Entry, seed: int) -> np.random.Generator:
    return np.random.default_rng([seed, *hashlib.sha256(entry.id.encode()).digest()[:8]])


def _colour_shift(
    pair: UInt8[np.ndarray, "2 side side 3"], where: Bool[np.ndarray, "side side"]
) -> Float[np.ndarray, "3"]:
    before, after = where.ravel().astype(np.float32) @ pair.reshape(2, -1, 3).astype(np.float32)
    return (after - before) / max(np.count_nonzero(where), 1)


def _contrast(window: LabelledWindow) -> Float[np.ndarray, "3"]:
    """The mean colour of one image's mask, less that of its other known ground."""
    image, rest = window.pair[0], window.known & ~window.change
    return image[window.change].mean(0) - image[rest].mean(0) if rest.any() else np.zeros(3)


def _direction(shift: float) -> int:
    return int(shift > NOTICEABLE) - int(shift < -NOTICEABLE)
