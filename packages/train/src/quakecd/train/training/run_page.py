"""A run's page: each stage's curves, and the latest rollouts."""

import base64
import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from quakecd.eval.page import render

LEADING = ("loss", "reward", "validation f1", "validation head_f1", "validation accuracy", "validation agreement", "kl")
"""Shown at once, as are the reward's parts. The other curves are folded away."""
_NOT_DRAWN = ("stage", "step", "split", "seconds")


class Curve(NamedTuple):
    name: str
    points: list[tuple[float, float]]
    """In percent of the plot, from its upper left."""
    low: float
    high: float
    last: float


class Rollouts(NamedTuple):
    stage: str
    step: int
    png: bytes
    rows: Sequence[Sequence[Mapping[str, str]]]


def run_page(name: str, records: Sequence[Mapping[str, Any]], rollouts: Rollouts | None) -> str:
    stages = dict.fromkeys(record["stage"] for record in records)
    return render(
        "run.html",
        name=name,
        stages={stage: _curves([record for record in records if record["stage"] == stage]) for stage in stages},
        rollouts=rollouts,
        png=rollouts and base64.b64encode(rollouts.png).decode(),
    )


def _curves(records: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    series, steps = collections.defaultdict(list), max(record["step"] for record in records)
    for record in records:
        prefix = "validation " if record.get("split") == "validation" else ""
        for key, value in record.items():
            if key not in _NOT_DRAWN and isinstance(value, int | float) and math.isfinite(value):
                series[prefix + key].append((record["step"], value))
    curves = {name: _curve(name, points, steps) for name, points in sorted(series.items())}
    parts = [name for name in curves if name.startswith("reward/")]
    leading = [curves.pop(name) for name in (*LEADING, *parts) if name in curves]
    return {"steps": steps, "leading": leading, "others": list(curves.values())}


def _curve(name: str, points: Sequence[tuple[int, float]], steps: int) -> Curve:
    values = [value for _, value in points]
    low, high = min(values), max(values)
    places = [
        (100 * at / max(steps, 1), 100 * (high - value) / (high - low) if high > low else 50) for at, value in points
    ]
    return Curve(name, [(round(x, 1), round(y, 1)) for x, y in places], low, high, values[-1])
