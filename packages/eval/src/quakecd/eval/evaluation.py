"""Every score of some methods on one split."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from jaxtyping import Float, Int, Shaped

from quakecd.codec import Status
from quakecd.data.errors import InputError
from quakecd.data.io.windows import WINDOW
from quakecd.data.work import ALONE, Team
from quakecd.eval.cases import Split
from quakecd.eval.claims import agreement
from quakecd.eval.judging import Findings, Shown, Verdict, best_of, judge, worst_of
from quakecd.eval.methods import Method, short_names
from quakecd.eval.metrics import assess, sum_by
from quakecd.eval.objects import recall_by_size


class Rerank(Protocol):
    name: str

    def __call__(self, references: Sequence[str], traces: Sequence[str]) -> Float[np.ndarray, "pairs"]: ...


class Evaluation(NamedTuple):
    side: int
    labels: dict[str, Any] | None
    methods: list[dict[str, Any]]
    worst: list[Shown]
    best: list[Shown]


def evaluate(split: Split, methods: Sequence[Method], rerank: Rerank | None = None, team: Team = ALONE) -> Evaluation:
    """Each process of the team reads and judges its own scenes, and all get the whole result."""
    side = methods[0].side or split.side or WINDOW
    cases, labels = split.open(side, methods[0].preparation, team.share(split.scenes))
    parts: list[Findings] = team.each(lambda: judge(cases, methods, references=rerank is not None))
    if not (windows := [window for part in parts for window in part["windows"]]):
        raise InputError(f"No pixel of the {split.name} split has both imagery and a label. Check their nodata.")
    numbers = {scene: number for number, scene in enumerate(split.scenes)}
    scenes = np.array([numbers[window["scene"]] for window in windows])
    sources, references = np.array([window["source"] for window in windows]), [each["reference"] for each in windows]
    sizes, *hits = np.concatenate([part["objects"] for part in parts if part["objects"] is not None]).T

    def summary(index: int, name: str) -> dict[str, Any]:
        verdicts = [window["verdicts"][index] for window in windows]
        return {
            "name": name,
            "path": methods[index].path,
            "representation": methods[index].representation.name,
            **_mask_scores(verdicts, scenes, sources),
            "traces": _trace_scores(verdicts, references, rerank),
            "objects": recall_by_size(sizes, hits[index]),
        }

    worst = worst_of(window for part in parts for window in part["worst"])
    best = best_of(window for part in parts for window in part["best"])
    return Evaluation(side, labels, [summary(*each) for each in enumerate(short_names(methods))], worst, best)


def _mask_scores(
    verdicts: Sequence[Verdict], scenes: Int[np.ndarray, "windows"], sources: Shaped[np.ndarray, "windows"]
) -> dict[str, Any]:
    counts = np.array([(verdict["counts"], verdict["oracle"]) for verdict in verdicts], np.int64)
    statuses, names = collections.Counter(verdict["status"] for verdict in verdicts), dict.fromkeys(sources.tolist())
    return {
        **_levels(counts, scenes),
        "sources": {name: _levels(counts[sources == name], scenes[sources == name]) for name in names},
        "statuses": None if None in statuses else {status.name: statuses[status.name] for status in Status},
    }


def _trace_scores(verdicts: Sequence[Verdict], references: list[str], rerank: Rerank | None) -> dict[str, Any] | None:
    """A window with no trace is reranked too, so that silence cannot raise the mean."""
    if not any(traces := [verdict["trace"] for verdict in verdicts]):
        return None
    claims = agreement([verdict["claims"] for verdict in verdicts])
    scores = {"written": sum(map(bool, traces)), "claims": claims, "reranker": None}
    if not rerank:
        return scores
    half, own = len(references) // 2, float(rerank(references, traces).mean())
    others = float(rerank(references[half:] + references[:half], traces).mean()) if half else None
    return scores | {"reranker": {"score": own, "mismatched": others}}


def _levels(counts: Int[np.ndarray, "windows 2 3"], scenes: Int[np.ndarray, "windows"]) -> dict[str, Any]:
    """The scores with each window as an image, and with each whole scene as one."""
    whole = sum_by(scenes, counts)
    return {"tiles": assess(counts, scenes), "scenes": assess(whole, np.arange(len(whole)))}
