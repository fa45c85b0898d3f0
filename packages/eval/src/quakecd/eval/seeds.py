"""Settings compared over seeds: each one's mean and spread, and its paired difference from the first."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from quakecd.codec import Status
from quakecd.eval.comparison import LEAST_SCENES
from quakecd.eval.judging import Verdict
from quakecd.eval.metrics import RESAMPLES, SCORES, interval, resampled, scores_of, sum_by

TERMS = (
    *("windows", "hits", "false_alarms", "misses", "oracle_hits", "oracle_false_alarms", "oracle_misses"),
    *("changed", "changed_reward", "changed_agreement", "tokens", "reranker"),
)
"""What adds up over windows. Every score below is a function of such sums, so scenes can be resampled."""
_GATES = {None: 1.0} | {it.name: 1.0 if it == Status.VALID else 0.5 * (it < Status.GRAMMAR_FAILURE) for it in Status}

type Sums = Mapping[str, Sequence[float]]
"""A run's `TERMS`, by scene."""


def sums_by_scene(
    verdicts: Sequence[Verdict],
    reranked: Float[np.ndarray, "windows"] | None,
    scenes: Int[np.ndarray, "windows"],
    names: Sequence[str],
) -> dict[str, list[float]]:
    def terms(verdict: Verdict, score: float) -> list[float]:
        hits, false_alarms, misses = verdict["counts"]
        changed, tversky = hits + misses > 0, hits and hits / (hits + 0.3 * false_alarms + 0.7 * misses)
        on_change = [changed, _GATES[verdict["status"]] * tversky, changed * verdict["agreement"]]
        return [1, *verdict["counts"], *verdict["oracle"], *on_change, verdict["tokens"], score]

    by_window = np.array([*map(terms, verdicts, np.zeros(len(verdicts)) if reranked is None else reranked)], float)
    return dict(zip((names[scene] for scene in np.unique(scenes)), sum_by(scenes, by_window).tolist(), strict=True))


def run_scores(sums: Sums) -> dict[str, float]:
    return {name: float(score) for name, score in _scores(np.sum([*sums.values()], axis=0)).items()}


def over_seeds(settings: Sequence[Sequence[Sums]]) -> list[dict[str, Any]]:
    """Each setting has a run for each of the same seeds, in one order.

    The 95% interval of a difference is a bootstrap that draws both the scenes and the seeds again, the same for every
    setting. With few seeds it is too narrow, so read it beside their standard deviation.
    """
    scenes = [scene for scene in settings[0][0] if all(scene in run for runs in settings for run in runs)]
    sums = np.array([[[run[scene] for run in runs] for runs in settings] for scene in scenes])
    found, drawn, count = _scores(sums.sum(0)), _scores(resampled(sums)), sums.shape[2]
    seeds = np.random.default_rng(1).integers(count, size=(RESAMPLES, count))

    def ends(score: Float[np.ndarray, "resamples settings seeds"], index: int) -> list[float]:
        return interval(np.take_along_axis(score[:, index] - score[:, 0], seeds, 1).mean(1)).tolist()

    def summary(index: int) -> dict[str, Any]:
        has_interval = index and len(scenes) >= LEAST_SCENES
        return {
            "seeds": count,
            "mean": {name: float(it[index].mean()) for name, it in found.items()},
            "deviation": {name: float(it[index].std(ddof=1)) for name, it in found.items()} if count > 1 else None,
            "difference": {name: float((it[index] - it[0]).mean()) for name, it in found.items()} if index else None,
            "intervals": {name: ends(it, index) for name, it in drawn.items()} if has_interval else None,
        }

    return [*map(summary, range(len(settings)))]


def _scores(sums: Float[np.ndarray, "*runs terms"]) -> dict[str, Float[np.ndarray, "*runs"]]:
    terms = dict(zip(TERMS, np.moveaxis(sums, -1, 0), strict=True))
    own, oracle = (
        dict(zip(SCORES, np.moveaxis(scores_of(sums[..., start : start + 3]), -1, 0), strict=True)) for start in (1, 4)
    )
    return (
        own
        | {"normalised_f1": own["f1"] / np.where(oracle["f1"] > 0, oracle["f1"], np.inf)}
        | {name: terms[name] / np.maximum(terms["changed"], 1) for name in ("changed_reward", "changed_agreement")}
        | {name: terms[name] / terms["windows"] for name in ("tokens", "reranker")}
    )
