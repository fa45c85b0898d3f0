import numpy as np
import pytest

from made_up import StandIn
from quakecd.eval.metrics import Counts, summarise
from quakecd.eval.scoring import score_files
from quakecd.maps.detection import cut_arrays, detect
from quakecd.maps.prediction import Prediction


def differences(pairs):
    return Prediction((pairs[:, 0] != pairs[:, 1]).any(-1), np.zeros(len(pairs), int), [""] * len(pairs))


def test_scores_by_hand():
    scores = summarise([Counts(6, 2, 4), Counts(0, 0, 0), Counts(0, 2, 0), Counts(0, 0, 2)])
    assert scores["accumulated"] == pytest.approx({"precision": 0.6, "recall": 0.5, "f1": 12 / 22, "iou": 6 / 16})
    assert scores["per_image"]["f1"] == pytest.approx((2 / 3 + 1) / 4)
    assert scores["per_changed_image"]["precision"] == pytest.approx(0.75 / 2)
    assert scores["false_alarm_rate"] == 0.5


def test_counts_do_not_overflow_and_nothing_over_nothing_is_zero():
    assert summarise([Counts(2**31 - 1, 2**31 - 1, 0)] * 3)["accumulated"]["precision"] == 0.5
    assert summarise([Counts(0, 0, 0)])["accumulated"]["f1"] == 0


@pytest.mark.parametrize("shape", [(1, 1), (255, 257), (256, 256), (600, 1), (257, 600)])
def test_every_pixel_of_any_size_is_predicted_in_its_place(shape):
    after = np.random.default_rng(0).integers(0, 2, (*shape, 3), np.uint8)
    detection = detect(StandIn(differences, 256), cut_arrays([np.zeros_like(after), after], 256))
    np.testing.assert_array_equal(detection.change, after.any(-1))
    assert detection.answered.all()
    assert detection.status.shape == (-(-shape[0] // 256), -(-shape[1] // 256))


@pytest.mark.parametrize(
    ("method", "expected"), [("bit", [89.46, 94.34, 91.83]), ("changeformer", [93.6, 92.49, 93.04])]
)
def test_published_predictions_get_their_known_scores(real_data, method, expected):
    scores = score_files(real_data / "predictions/levir-test" / method, real_data / "levir/test/label")["accumulated"]
    assert [round(100 * scores[name], 2) for name in ("precision", "recall", "f1")] == expected
