import numpy as np
import pytest

from quakecd.data.errors import InputError
from quakecd.data.io.labels import read_label
from quakecd.data.io.options import ImageryProfile
from quakecd.data.io.rasters import write_mask
from quakecd.data.io.review_settings import ReviewSettings
from quakecd.maps.calibration import UNCALIBRATED
from quakecd.maps.prediction import Prediction
from quakecd.train.inference.detector import Detector


class Differences:
    window, batch, profile = 32, 4, ImageryProfile()
    images, review_settings = 2, ReviewSettings()
    grain, calibration = 1, UNCALIBRATED

    def __call__(self, pairs, prompts):
        return Prediction((pairs[:, 0] != pairs[:, 1]).any(-1), np.zeros(len(pairs), int), [""] * len(pairs))


def test_paths_give_the_same_answer_in_memory_and_on_disk(tmp_path, capsys):
    change, seen = np.random.default_rng(0).random((2, 40, 70)) < 0.7
    earlier = np.indices(change.shape).sum(0) % 2 == 0
    before, after = str(tmp_path / "before.png"), tmp_path / "after.png"
    write_mask(tmp_path / "before.png", earlier)
    write_mask(after, earlier ^ change, seen)
    detector = Detector(Differences())
    detection = detector(before, after)
    np.testing.assert_array_equal([detection.change, detection.answered], [change & seen, seen])
    assert "warning" not in capsys.readouterr().err

    result = detector.predict(before, after, str(tmp_path / "map.tif"), polygons=str(tmp_path / "map.gpkg"))
    written = read_label(tmp_path / "map.tif")
    np.testing.assert_array_equal([written.change, written.known], [change & seen, seen])
    assert capsys.readouterr().err.splitlines() == result["notes"]
    with pytest.raises(InputError, match="Index an array yourself"):
        detector(*np.zeros((2, 8, 8, 3), np.uint8), bands="3,2,1")
