"""Precision, recall, F1 and IoU of the change class."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Num

PROTOCOL = "the change class, against the original labels; per image, empty against empty scores 1"
PROTOCOL_OF_ONE_IMAGE = PROTOCOL.replace("the change class", "the labelled class")
RESAMPLES = 2000
SCORES = ("precision", "recall", "f1", "iou")


class Counts(NamedTuple):
    """Of one image, in pixels."""

    hits: int
    false_alarms: int
    misses: int

    @classmethod
    def of(
        cls,
        predicted: Bool[np.ndarray, "height width"],
        true: Bool[np.ndarray, "height width"],
        known: Bool[np.ndarray, "height width"],
    ) -> "Counts":
        """Pixels that have no label are left out."""
        predicted, true = predicted & known, true & known
        hits = int(np.count_nonzero(predicted & true))
        return cls(hits, int(np.count_nonzero(predicted)) - hits, int(np.count_nonzero(true)) - hits)


def summarise(images: Iterable[Counts]) -> dict[str, Any]:
    """Scores as fractions: accumulated over all pixels, and averaged per image. None where no image qualifies."""
    counts = np.array(list(images), np.int64).reshape(-1, 3)
    changed = counts[:, 0] + counts[:, 2] > 0
    per_image = image_scores(counts)
    return {
        "protocol": PROTOCOL,
        "images": len(counts),
        "accumulated": _named(scores_of(counts.sum(0))),
        "per_image": _named(per_image.mean(0)) if len(counts) else None,
        "per_changed_image": _named(per_image[changed].mean(0)) if changed.any() else None,
        "false_alarm_rate": float((counts[~changed, 1] > 0).mean()) if not changed.all() else None,
    }


def by_prompt(counts: Int[np.ndarray, "windows 3"], prompts: Sequence[str | None]) -> dict[str, Any]:
    """The accumulated scores of each distinct prompt, and their unweighted mean. None where no row has a prompt."""
    sums: dict[str, np.ndarray] = {}
    for prompt, own in zip(prompts, counts, strict=True):
        if prompt is not None:
            sums[prompt] = sums.get(prompt, 0) + own
    if not sums:
        return {"prompts": None, "prompt_mean": None}
    scores = scores_of(np.array(list(sums.values())))
    return {"prompts": dict(zip(sums, map(_named, scores), strict=True)), "prompt_mean": _named(scores.mean(0))}


def assess(counts: Int[np.ndarray, "images 2 3"], scenes: Int[np.ndarray, "images"]) -> dict[str, Any]:
    """From each image's `Counts` and its oracle's: `summarise`, the oracle's scores, their ratio, and 95% intervals.

    An interval is a percentile bootstrap over scenes, since the images of one scene err together. One scene gives none.
    """
    terms = np.concatenate([counts, image_scores(counts), np.ones_like(counts[..., :1])], axis=-1)
    by_scene = sum_by(scenes, terms)

    def scores(sums: Float[np.ndarray, "*resamples 2 8"]) -> dict[str, Float[np.ndarray, "*resamples 2 4"]]:
        """Of the images, of the oracle and of their ratio; each accumulated, then per image."""
        own, best = np.moveaxis(np.stack([scores_of(sums[..., :3]), sums[..., 3:7] / sums[..., 7:]], axis=-2), -3, 0)
        return {"own": own, "oracle": best, "normalised": np.divide(own, best, np.zeros_like(own), where=best > 0)}

    def both(values: Float[np.ndarray, "2 4 *ends"]) -> dict[str, Any]:
        return {"accumulated": _named(values[0]), "per_image": _named(values[1])}

    found, intervals = scores(by_scene.sum(0)), None
    if len(by_scene) > 1:
        drawn = scores(resampled(by_scene))
        intervals = both(interval(drawn["own"])) | {"normalised": both(interval(drawn["normalised"]))}
    return (
        summarise(counts[:, 0]) | {key: both(found[key]) for key in ("oracle", "normalised")} | {"intervals": intervals}
    )


def resampled(by_scene: Float[np.ndarray, "scenes *terms"]) -> Float[np.ndarray, "resamples *terms"]:
    """The sums over each of the bootstrap's seeded draws of the scenes."""
    rng = np.random.default_rng(0)
    draws = (np.bincount(rng.integers(len(by_scene), size=len(by_scene))) for _ in range(RESAMPLES))
    return np.array([np.tensordot(times, by_scene[: len(times)], 1) for times in draws])


def interval(values: Float[np.ndarray, "resamples *scores"]) -> Float[np.ndarray, "*scores 2"]:
    return np.moveaxis(np.percentile(values, [2.5, 97.5], 0), 0, -1)


def sum_by(groups: Int[np.ndarray, "rows"], values: Num[np.ndarray, "rows *rest"]) -> Num[np.ndarray, "groups *rest"]:
    """The total of each group that occurs, in ascending order."""
    present, index = np.unique(groups, return_inverse=True)
    totals = np.zeros((len(present), *values.shape[1:]), values.dtype)
    np.add.at(totals, index, values)
    return totals


def image_scores(counts: Num[np.ndarray, "*images 3"]) -> Float[np.ndarray, "*images 4"]:
    return np.where(counts.any(-1, keepdims=True), scores_of(counts), 1.0)


def scores_of(counts: Num[np.ndarray, "*images 3"]) -> Float[np.ndarray, "*images 4"]:
    hits, false_alarms, misses = np.moveaxis(counts, -1, 0)
    errors = np.stack([false_alarms, misses, (false_alarms + misses) / 2, false_alarms + misses], axis=-1)
    return hits[..., None] / np.maximum(hits[..., None] + errors, 1)


def _named(scores: Float[np.ndarray, "4 *ends"]) -> dict[str, Any]:
    return dict(zip(SCORES, scores.tolist(), strict=True))
