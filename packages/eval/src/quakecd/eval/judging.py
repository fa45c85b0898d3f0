"""One pass over some windows, and all that scoring keeps of it. That is plain data, so hosts can exchange it."""

import functools
import heapq
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypedDict

import numpy as np
from jaxtyping import Bool, Int, UInt8

from quakecd.data.traces.claims import agreement_of, agrees, check_both
from quakecd.data.traces.template import describe, measure
from quakecd.eval.cases import Case
from quakecd.eval.methods import Method, answered_cases
from quakecd.eval.metrics import Counts
from quakecd.eval.objects import Objects
from quakecd.eval.representations import Pixels, Representation
from quakecd.maps.prediction import Prediction

CASES_SHOWN = 4


class Verdict(TypedDict):
    """On one method's answer for one window."""

    counts: list[int]
    """Hits, false alarms and misses."""
    oracle: list[int]
    status: str | None
    trace: str
    text: str | None
    """A model's whole answer."""
    tokens: int
    """In the mask of that."""
    claims: dict[str, list[bool | None]]
    agreement: float
    trace_agrees: bool | None


class Judged(TypedDict):
    id: str
    scene: str
    source: str
    prompt: str | None
    reference: str
    """The trace to compare with, if one was asked for."""
    captions: list[str]
    resolution: float | None
    verdicts: list[Verdict]
    """One for each method."""


class Shown(Judged):
    """With the pixels that a page draws."""

    pair: UInt8[np.ndarray, "images side side 3"]
    change: Bool[np.ndarray, "side side"]
    known: Bool[np.ndarray, "side side"]
    masks: list[Bool[np.ndarray, "side side"]]


class Findings(TypedDict):
    windows: list[Judged]
    objects: Int[np.ndarray, "objects columns"] | None
    galleries: dict[str, list[Shown]]


def judge(cases: Iterable[Case], methods: Sequence[Method], *, references: bool) -> Findings:
    found = Findings(windows=[], objects=None, galleries={name: [] for name in _rankings(len(methods))})
    objects, scenes = Objects(), dict[str, int]()
    for case, answers in answered_cases(cases, methods):
        window, masks = case.window, [answer.mask for answer in answers]
        objects.add((scenes.setdefault(case.scene, len(scenes)), case.top, case.left), window.change, masks)
        verdicts = [_verdict(case, it, method.representation) for method, it in zip(methods, answers, strict=True)]
        reference = _reference(case) if references else ""
        judged = Judged(
            id=case.id,
            scene=case.scene,
            source=case.source,
            prompt=case.prompt,
            reference=reference,
            captions=list(case.captions),
            resolution=case.resolution,
            verdicts=verdicts,
        )
        found["windows"].append(judged)
        shown = Shown(**judged, pair=window.pair, change=window.change, known=window.known, masks=masks)
        candidates = {name: [*kept, shown] for name, kept in found["galleries"].items()}
        found["galleries"] = galleries(candidates, len(methods))
    found["objects"] = objects.joined() if scenes else None
    return found


def galleries(candidates: Mapping[str, Iterable[Shown]], methods: int) -> dict[str, list[Shown]]:
    """The candidates that rank highest in each gallery. One more pass over several such results merges them."""
    return {
        name: heapq.nlargest(size, (window for window in candidates[name] if any(rank(window))), rank)
        for name, (rank, size) in _rankings(methods).items()
    }


def worst_of(method: int) -> str:
    """The name of a method's gallery of worst windows."""
    return f"worst of {method}"


def _wrong_pixels(method: int, window: Shown) -> tuple[float, ...]:
    return (sum(window["verdicts"][method]["counts"][1:]),)


def _merit(window: Shown) -> tuple[float, ...]:
    """IoU ranks as F1 does. Among equals, more change comes first."""
    counts = window["verdicts"][0]["counts"]
    return counts[0] / max(sum(counts), 1), counts[0]


def _disputed_pixels(window: Shown) -> tuple[float, ...]:
    first, *others = window["masks"]
    return (max((int(np.count_nonzero((first != mask) & window["known"])) for mask in others), default=0),)


def _labelled_change(window: Shown) -> tuple[float, ...]:
    hits, _, misses = window["verdicts"][0]["counts"]
    return hits + misses, 1


def _rankings(methods: int) -> dict[str, tuple[Callable[[Shown], tuple[float, ...]], int]]:
    """What each gallery is ranked by, and its size."""
    return {
        **{worst_of(method): (functools.partial(_wrong_pixels, method), CASES_SHOWN) for method in range(methods)},
        "best": (_merit, 2 * CASES_SHOWN),  # Some may turn out to be among the worst too.
        "most_different": (_disputed_pixels, CASES_SHOWN),
        "most_change": (_labelled_change, 1),
    }


def _verdict(case: Case, answer: Prediction, representation: Representation) -> Verdict:
    """The answer and its oracle are counted on the scene's own pixels, as `score` would count them on a map."""
    footprint, window = case.footprint, case.window
    predicted = footprint.of(answer.mask) if answer.in_scene is None else answer.in_scene
    if answer.in_scene is not None and isinstance(representation, Pixels):
        oracle = footprint.label.change
    else:
        oracle = footprint.of(representation.round_trip(window.change)[0])
    own = answer if answer.unblended is None else answer._replace(mask=answer.unblended)  # What its trace speaks of.
    answered = window._replace(change=own.mask & case.valid, kinds=own.change_types)
    has_trace_and_mask = bool(answer.trace) and not answer.failed
    return Verdict(
        counts=[*Counts.of(predicted, *footprint.label)],
        oracle=[*Counts.of(oracle, *footprint.label)],
        status=None if answer.status is None else answer.status.name,
        trace=answer.trace,
        text=answer.text,
        tokens=0 if isinstance(representation, Pixels) else representation.length(answer.text or "", len(window.known)),
        claims=check_both(answer.trace, answered, window) if answer.trace else {},
        agreement=agreement_of(answer.trace, answered, bool(window.change.any())) if has_trace_and_mask else 0.0,
        trace_agrees=agrees(answer.trace, answered),
    )


def _reference(case: Case) -> str:
    return case.trace or describe(measure(case.window), np.random.default_rng(zlib.crc32(case.id.encode())))
