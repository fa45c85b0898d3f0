"""From a model's own probabilities to how often it is right."""

import dataclasses
import functools
from typing import Self

import numpy as np
from jaxtyping import Float, Shaped

STEPS = 1000
"""A confidence is a multiple of one in so many, which keeps its raster small."""
LEAST_SCORED = 0.1
_KNOTS = np.array([0, 3, 10, 30, 60, 100, 150, 200, 300, 400, 500, 600, 700, 800, 900, 950, 990, STEPS + 1])

type Tally = Float[np.ndarray, "2 steps"]
"""For each step of confidence, how many pixels have it, and how many of those changed."""


@dataclasses.dataclass(frozen=True)
class Calibration:
    """A rising curve through some points. By default it changes nothing."""

    said: tuple[float, ...] = (0.0, 1.0)
    true: tuple[float, ...] = (0.0, 1.0)

    def __post_init__(self) -> None:
        if not 0 < len(self.said) == len(self.true):
            raise ValueError("a calibration needs as many values that are true as are said")

    @classmethod
    def fit(cls, counts: Tally) -> Self:
        """By isotonic regression."""
        from scipy.optimize import isotonic_regression

        pixels, changed, said = np.add.reduceat([*counts, counts[0] * _steps()], _KNOTS[:-1], axis=1)
        some = pixels > 0
        true = isotonic_regression(changed[some] / pixels[some], weights=pixels[some]).x
        return cls(*(tuple(each.round(4).tolist()) for each in (said[some] / pixels[some], true)))

    def __call__(self, probabilities: Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
        return self._table.take(_step_of(probabilities), mode="clip")

    def expected_error(self, counts: Tally) -> float:
        """The ECE in bins of a tenth, among the pixels whose calibrated confidence is over `LEAST_SCORED`."""
        scored = self._table > np.float32(LEAST_SCORED)
        (pixels, changed), said = counts[:, scored], self._table[scored]
        gaps = np.bincount((10 * said).astype(int).clip(max=9), pixels * said - changed)
        return float(np.abs(gaps).sum() / max(pixels.sum(), 1))

    def precision_and_recall(self, counts: Tally, threshold: float) -> dict[str, float]:
        marked, hits = counts[:, self._table > np.float32(threshold)].sum(1).tolist()
        return {"precision": hits / max(marked, 1), "recall": hits / max(float(counts[1].sum()), 1)}

    @functools.cached_property
    def _table(self) -> Float[np.ndarray, "steps"]:
        return (_step_of(np.interp(_steps(), self.said, self.true)) / STEPS).astype(np.float32)


UNCALIBRATED = Calibration()


def tally(probabilities: Float[np.ndarray, "pixels"], change: Shaped[np.ndarray, "pixels"]) -> Tally:
    """`change` is a label, or the probability of one."""
    steps = _step_of(probabilities)
    return np.array([np.bincount(steps, weights, STEPS + 1) for weights in (None, change)], float)


def _steps() -> Float[np.ndarray, "steps"]:
    return np.linspace(0, 1, STEPS + 1)


def _step_of(probabilities: Float[np.ndarray, "*shape"]) -> np.ndarray:
    return (probabilities * STEPS + 0.5).astype(np.intp)
