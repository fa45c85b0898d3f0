"""Every score of some methods on one split, gathered in one pass over its windows."""

import collections
import heapq
import itertools
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from jaxtyping import Float, Int, Shaped

from quakecd.codec import Status
from quakecd.data.errors import InputError
from quakecd.data.io.windows import WINDOW
from quakecd.data.traces.template import describe, measure
from quakecd.eval.answers import Answer
from quakecd.eval.cases import Case, Split
from quakecd.eval.claims import Agreement
from quakecd.eval.methods import Method, short_names
from quakecd.eval.metrics import Counts, assess, sum_by
from quakecd.eval.objects import Objects
from quakecd.eval.representations import Pixels, Representation

CASES_AT_ONCE = 128
CASES_SHOWN = 4


class Rerank(Protocol):
    name: str

    def __call__(self, references: Sequence[str], traces: Sequence[str]) -> Float[np.ndarray, "pairs"]: ...


class Judged(NamedTuple):
    """A window, with each method's answer."""

    case: Case
    answers: Sequence[Answer]
    counts: Sequence[Counts]


class Evaluation(NamedTuple):
    side: int
    labels: dict[str, Any] | None
    methods: list[dict[str, Any]]
    worst: list[Judged]
    """The windows where the first method has the most wrong pixels."""
    best: list[Judged]
    """The windows with change where it has the highest F1."""


def evaluate(split: Split, methods: Sequence[Method], rerank: Rerank | None = None) -> Evaluation:
    side = methods[0].side or split.side or WINDOW
    tallies, objects = [_Tally(method, rerank) for method in methods], Objects()
    numbers = {scene: number for number, scene in enumerate(split.scenes)}
    scenes, sources = [], []
    worst: list[Judged] = []
    best: list[Judged] = []
    each_case, labels = split.open(side, methods[0].preparation)
    for cases in itertools.batched(each_case, CASES_AT_ONCE):
        for case, *answers in zip(cases, *(method.answer(cases) for method in methods), strict=True):
            scenes.append(numbers[case.scene])
            sources.append(case.source)
            objects.add((scenes[-1], case.top, case.left), case.window.change, [answer.mask for answer in answers])
            judged = Judged(case, answers, [tally.add(case, it) for tally, it in zip(tallies, answers, strict=True)])
            if _wrong(judged):
                worst = heapq.nlargest(CASES_SHOWN, [*worst, judged], _wrong)
            if judged.counts[0].hits:
                best = heapq.nlargest(CASES_SHOWN, [*best, judged], _merit)
    if not scenes:
        raise InputError(f"No pixel of the {split.name} split has both imagery and a label. Check their nodata.")
    summaries = [
        {"name": name, **tally.summary(np.array(scenes), np.array(sources)), "objects": by_size}
        for name, tally, by_size in zip(short_names(methods), tallies, objects.summaries(), strict=True)
    ]
    return Evaluation(side, labels, summaries, worst, best)


def _wrong(judged: Judged) -> int:
    return judged.counts[0].false_alarms + judged.counts[0].misses


def _merit(judged: Judged) -> tuple[float, int]:
    """IoU, which ranks as F1 does; among equals, more change."""
    return judged.counts[0].hits / sum(judged.counts[0]), judged.counts[0].hits


def _count(case: Case, answer: Answer, representation: Representation) -> tuple[Counts, Counts]:
    """Of the answer and of its oracle, on the scene's own pixels, as `score` would count them on a map."""
    footprint = case.footprint
    predicted = footprint.of(answer.mask) if answer.in_scene is None else answer.in_scene
    if answer.in_scene is not None and isinstance(representation, Pixels):
        oracle = footprint.label.change
    else:
        oracle = footprint.of(representation.round_trip(case.window.change)[0])
    return Counts.of(predicted, *footprint.label), Counts.of(oracle, *footprint.label)


class _Tally:
    """What is kept of one method's answers."""

    def __init__(self, method: Method, rerank: Rerank | None) -> None:
        self._method, self._rerank = method, rerank
        self._counts: list[tuple[Counts, Counts]] = []
        self._statuses: collections.Counter[Status | None] = collections.Counter()
        self._traces: list[str] = []
        self._references: list[str] = []
        self._agreement = Agreement()

    def add(self, case: Case, answer: Answer) -> Counts:
        self._counts.append(_count(case, answer, self._method.representation))
        self._statuses[answer.status] += 1
        self._traces.append(answer.trace)
        if answer.trace:
            self._agreement.add(answer.trace, case.window._replace(change=answer.mask & case.window.known), case.window)
        if self._rerank and answer.status is not None:
            wording = np.random.default_rng(zlib.crc32(case.id.encode()))
            self._references.append(case.trace or describe(measure(case.window), wording))
        return self._counts[-1][0]

    def summary(self, scenes: Int[np.ndarray, "windows"], sources: Shaped[np.ndarray, "windows"]) -> dict[str, Any]:
        counts = np.array(self._counts, np.int64)
        levels = _levels(counts, scenes)
        names = dict.fromkeys(sources.tolist())
        return {
            "path": self._method.path,
            "representation": self._method.representation.name,
            **levels,
            "sources": {name: _levels(counts[sources == name], scenes[sources == name]) for name in names},
            "statuses": None if None in self._statuses else {status.name: self._statuses[status] for status in Status},
            "traces": self._trace_scores() if any(self._traces) else None,
        }

    def _trace_scores(self) -> dict[str, Any]:
        """A window with no trace is reranked too, so that silence cannot raise the mean."""
        scores = {"written": sum(map(bool, self._traces)), "claims": self._agreement.summary(), "reranker": None}
        if not self._rerank:
            return scores
        half = len(self._references) // 2
        own = float(self._rerank(self._references, self._traces).mean())
        swapped = self._references[half:] + self._references[:half]
        others = float(self._rerank(swapped, self._traces).mean()) if half else None
        return scores | {"reranker": {"score": own, "mismatched": others}}


def _levels(counts: Int[np.ndarray, "windows 2 3"], scenes: Int[np.ndarray, "windows"]) -> dict[str, Any]:
    """The scores with each window as an image, and with each whole scene as one."""
    whole = sum_by(scenes, counts)
    return {"tiles": assess(counts, scenes), "scenes": assess(whole, np.arange(len(whole)))}
