import numpy as np
import pytest
from PIL import Image
from sklearn import metrics

from quakecd.eval.metrics import Counts, assess, summarise
from quakecd.eval.report import evaluate_files

NAMES = ("precision", "recall", "f1", "iou")


def by_scikit_learn(predicted, true):
    """From its confusion matrix, as weights: four passes over millions of pixels are slow."""
    weights = metrics.confusion_matrix(true.ravel(), predicted.ravel(), labels=[False, True]).ravel()
    if not weights[1:].any():
        return [1, 1, 1, 1]
    scorers = metrics.precision_score, metrics.recall_score, metrics.f1_score, metrics.jaccard_score
    return [scorer([0, 0, 1, 1], [0, 1, 0, 1], sample_weight=weights, zero_division=0) for scorer in scorers]


def require_equal(scores, predicted, true):
    assert [scores["accumulated"][name] for name in NAMES] == pytest.approx(by_scikit_learn(predicted, true), abs=1e-12)
    per_image = np.mean(list(map(by_scikit_learn, predicted, true)), axis=0)
    assert [scores["per_image"][name] for name in NAMES] == pytest.approx(per_image, abs=1e-12)


def test_scores_equal_scikit_learns_on_random_masks():
    density = np.array([[0, 0, 0.3, 0.1, 1], [0, 0.3, 0, 0.5, 0.9]])[..., None, None]
    predicted, true = np.random.default_rng(0).random((2, 5, 9, 9)) < density
    require_equal(summarise(map(Counts.of, predicted, true, np.ones_like(true))), predicted, true)


@pytest.mark.slow
def test_scores_equal_scikit_learns_on_published_predictions(real_data, tmp_path):
    def read(folder):
        return np.array([np.array(Image.open(path).convert("L")) > 127 for path in sorted(folder.iterdir())])

    def tiles(scenes):
        return scenes.reshape(-1, 4, 256, 4, 256).swapaxes(2, 3).reshape(-1, 256, 256)

    folders = sorted((real_data / "predictions/levir-test").iterdir())
    result = evaluate_files(real_data / "levir/test", tmp_path / "report", predictions=list(map(str, folders)))
    true = read(real_data / "levir/test/label")
    assert [method["name"] for method in result["methods"]] == ["bit", "changeformer"]
    for method, predicted in zip(result["methods"], map(read, folders), strict=True):
        require_equal(method["scenes"], predicted, true)
        require_equal(method["tiles"], tiles(predicted), tiles(true))


def test_normalised_scores_are_ratios_metric_by_metric():
    scores = assess(np.array([[(6, 2, 4), (10, 10, 0)], [(0, 0, 0), (0, 0, 0)]]), np.array([0, 0]))
    assert scores["oracle"]["accumulated"] == pytest.approx({"precision": 0.5, "recall": 1, "f1": 2 / 3, "iou": 0.5})
    assert scores["normalised"]["accumulated"] == pytest.approx({"precision": 1.5, "recall": 0.6, "f1": 1, "iou": 1})
    assert scores["normalised"]["per_image"]["precision"] == pytest.approx(0.875 / 0.75)
    assert scores["intervals"] is None


def test_an_interval_is_over_scenes_however_many_tiles_they_have():
    """Half of 100 scenes are right and half are missed, so resampled recall is binomial: 40 to 60 of 100."""
    scenes = np.array([[(8, 0, 0), (4, 0, 4)], [(0, 0, 8), (4, 0, 4)]] * 50)
    for tiles in (1, 16):
        intervals = assess(scenes.repeat(tiles, 0), np.arange(100).repeat(tiles))["intervals"]
        assert intervals["accumulated"]["recall"] == pytest.approx([0.4, 0.6], abs=0.011)
        assert intervals["per_image"]["recall"] == pytest.approx(intervals["accumulated"]["recall"])
        assert intervals["normalised"]["accumulated"]["recall"] == pytest.approx([0.8, 1.2], abs=0.021)
