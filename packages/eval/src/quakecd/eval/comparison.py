"""The first method against another, paired by scene."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from quakecd.eval.judging import Verdict
from quakecd.eval.metrics import SCORES, image_scores, interval, resampled, scores_of, sum_by

LEAST_SCENES = 10
"""With fewer, a bootstrap's interval is much too narrow."""


def compare(
    first: Sequence[Verdict], other: Sequence[Verdict], scenes: Int[np.ndarray, "windows"], names: Sequence[str]
) -> dict[str, Any]:
    """Each difference is the first's score less the other's. Both are scored on the same resamples of the scenes."""
    by_scene = sum_by(
        scenes, np.array([[_terms(verdict) for verdict in both] for both in zip(first, other, strict=True)])
    )
    both_trace = all(any(verdict["claims"] for verdict in verdicts) for verdicts in (first, other))
    keys = [*SCORES, *["agreement"] * both_trace]
    f1 = image_scores(by_scene[..., :3])[..., SCORES.index("f1")]
    gains, enough = f1[:, 0] - f1[:, 1], len(by_scene) >= LEAST_SCENES
    ends = interval(_differences(resampled(by_scene))).tolist() if enough else None
    present, wrong = [names[scene] for scene in np.unique(scenes)], by_scene[..., 1:3].sum(-1).astype(int)
    too_few = f"A sound interval needs at least {LEAST_SCENES} scenes, and there are {len(by_scene)}."
    return {
        "difference": dict(zip(keys, _differences(by_scene.sum(0)).tolist(), strict=False)),
        "intervals": ends and dict(zip(keys, ends, strict=False)),
        "no_interval": None if enough else too_few,
        "scenes_better": int((gains > 0).sum()),
        "scenes_worse": int((gains < 0).sum()),
        "f1_difference_by_scene": dict(zip(present, gains.tolist(), strict=True)),
        "losses": _losses(present, f1, wrong),
        "other_losses": _losses(present, f1[:, ::-1], wrong[:, ::-1]),
    }


def _losses(
    names: Sequence[str], f1: Float[np.ndarray, "scenes 2"], wrong: Int[np.ndarray, "scenes 2"]
) -> list[dict[str, Any]]:
    """The scenes where the first column has the lower F1, by the widest gap and then by the most extra wrong pixels."""
    gaps = f1[:, 1] - f1[:, 0]
    return [
        {
            "scene": names[scene],
            "by": float(gaps[scene]),
            "f1": float(f1[scene, 0]),
            "winner_f1": float(f1[scene, 1]),
            "wrong_pixels": int(wrong[scene, 0]),
            "winner_wrong_pixels": int(wrong[scene, 1]),
        }
        for scene in np.lexsort((wrong[:, 1] - wrong[:, 0], -gaps))
        if gaps[scene] > 0
    ]


def _terms(verdict: Verdict) -> list[float]:
    """What adds up over windows: the counts, and the agreement and the number of the windows with change."""
    changed = verdict["counts"][0] + verdict["counts"][2] > 0
    return [*verdict["counts"], changed * verdict["agreement"], changed]


def _differences(sums: Float[np.ndarray, "*resamples 2 5"]) -> Float[np.ndarray, "*resamples 5"]:
    scores = np.concatenate([scores_of(sums[..., :3]), sums[..., 3:4] / np.maximum(sums[..., 4:], 1)], axis=-1)
    return scores[..., 0, :] - scores[..., 1, :]
