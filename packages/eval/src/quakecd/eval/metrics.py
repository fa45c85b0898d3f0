"""Precision, recall, F1 and IoU of the change class."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

PROTOCOL = "the change class, against the original labels; per image, empty against empty scores 1"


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
    per_image = np.where(counts.any(-1, keepdims=True), _scores(counts), 1.0)
    return {
        "protocol": PROTOCOL,
        "images": len(counts),
        "accumulated": _named(_scores(counts.sum(0))),
        "per_image": _named(per_image.mean(0)) if len(counts) else None,
        "per_changed_image": _named(per_image[changed].mean(0)) if changed.any() else None,
        "false_alarm_rate": float((counts[~changed, 1] > 0).mean()) if not changed.all() else None,
    }


def _scores(counts: Int[np.ndarray, "*images 3"]) -> Float[np.ndarray, "*images 4"]:
    hits, false_alarms, misses = np.moveaxis(counts, -1, 0)
    errors = np.stack([false_alarms, misses, (false_alarms + misses) / 2, false_alarms + misses], axis=-1)
    return hits[..., None] / np.maximum(hits[..., None] + errors, 1)


def _named(scores: Float[np.ndarray, "4"]) -> dict[str, float]:
    return dict(zip(("precision", "recall", "f1", "iou"), scores.tolist(), strict=True))
