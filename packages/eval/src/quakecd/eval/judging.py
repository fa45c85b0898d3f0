"""One pass over some windows, and all that scoring keeps of it. That is plain data, so hosts can exchange it."""

import heapq
import itertools
import zlib
from collections.abc import Iterable, Sequence
from typing import TypedDict

import numpy as np
from jaxtyping import Bool, Int, UInt8

from quakecd.data.traces.template import describe, measure
from quakecd.eval.answers import Answer
from quakecd.eval.cases import Case
from quakecd.eval.claims import check_both
from quakecd.eval.methods import Method
from quakecd.eval.metrics import Counts
from quakecd.eval.objects import Objects
from quakecd.eval.representations import Pixels, Representation

CASES_AT_ONCE = 128
CASES_SHOWN = 4


class Verdict(TypedDict):
    """On one method's answer for one window."""

    counts: list[int]
    """Hits, false alarms and misses."""
    oracle: list[int]
    status: str | None
    trace: str
    claims: dict[str, list[bool]]


class Judged(TypedDict):
    id: str
    scene: str
    source: str
    reference: str
    """The trace to compare with, if one was asked for."""
    verdicts: list[Verdict]
    """One for each method."""


class Shown(Judged):
    """With the pixels that a page draws."""

    pair: UInt8[np.ndarray, "2 side side 3"]
    change: Bool[np.ndarray, "side side"]
    known: Bool[np.ndarray, "side side"]
    masks: list[Bool[np.ndarray, "side side"]]


class Findings(TypedDict):
    windows: list[Judged]
    objects: Int[np.ndarray, "objects columns"] | None
    worst: list[Shown]
    best: list[Shown]


def judge(cases: Iterable[Case], methods: Sequence[Method], *, references: bool) -> Findings:
    found, objects, scenes = Findings(windows=[], objects=None, worst=[], best=[]), Objects(), dict[str, int]()
    for batch in itertools.batched(cases, CASES_AT_ONCE):
        for case, *answers in zip(batch, *(method.answer(batch) for method in methods), strict=True):
            window, masks = case.window, [answer.mask for answer in answers]
            objects.add((scenes.setdefault(case.scene, len(scenes)), case.top, case.left), window.change, masks)
            verdicts = [_verdict(case, it, method.representation) for method, it in zip(methods, answers, strict=True)]
            reference = _reference(case) if references else ""
            judged = Judged(id=case.id, scene=case.scene, source=case.source, reference=reference, verdicts=verdicts)
            found["windows"].append(judged)
            shown = Shown(**judged, pair=window.pair, change=window.change, known=window.known, masks=masks)
            found["worst"], found["best"] = worst_of([*found["worst"], shown]), best_of([*found["best"], shown])
    found["objects"] = objects.joined() if scenes else None
    return found


def worst_of(windows: Iterable[Shown]) -> list[Shown]:
    """Those where the first method has the most wrong pixels."""

    def wrong(window: Shown) -> int:
        return sum(window["verdicts"][0]["counts"][1:])

    return heapq.nlargest(CASES_SHOWN, filter(wrong, windows), wrong)


def best_of(windows: Iterable[Shown]) -> list[Shown]:
    """Those with change where it has the highest IoU, which ranks as F1 does; among equals, more change."""

    def merit(window: Shown) -> tuple[float, int]:
        counts = window["verdicts"][0]["counts"]
        return counts[0] / sum(counts), counts[0]

    return heapq.nlargest(CASES_SHOWN, (each for each in windows if each["verdicts"][0]["counts"][0]), merit)


def _verdict(case: Case, answer: Answer, representation: Representation) -> Verdict:
    """The answer and its oracle are counted on the scene's own pixels, as `score` would count them on a map."""
    footprint, window = case.footprint, case.window
    predicted = footprint.of(answer.mask) if answer.in_scene is None else answer.in_scene
    if answer.in_scene is not None and isinstance(representation, Pixels):
        oracle = footprint.label.change
    else:
        oracle = footprint.of(representation.round_trip(window.change)[0])
    answered = window._replace(change=answer.mask & window.known)
    return Verdict(
        counts=[*Counts.of(predicted, *footprint.label)],
        oracle=[*Counts.of(oracle, *footprint.label)],
        status=None if answer.status is None else answer.status.name,
        trace=answer.trace,
        claims=check_both(answer.trace, answered, window) if answer.trace else {},
    )


def _reference(case: Case) -> str:
    return case.trace or describe(measure(case.window), np.random.default_rng(zlib.crc32(case.id.encode())))
