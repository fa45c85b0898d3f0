import dataclasses
import functools

import jax
import numpy as np
import pytest

import toys
from quakecd.codec import Codec, Status
from quakecd.data.errors import InputError
from quakecd.data.io.labels import read_label
from quakecd.data.io.options import ImageryProfile
from quakecd.data.io.rasters import write_mask
from quakecd.maps.calibration import UNCALIBRATED
from quakecd.maps.windows import Windows
from quakecd.train.inference.detector import Detector, tile_probabilities


def test_a_tiles_probability_is_the_mean_of_its_own_tokens():
    tokens, codec = toys.policy().tokens, Codec(64, 96)
    grammar = dataclasses.replace(toys.policy().grammar(64), codec=codec)
    text = "<seg><Q1000><FG>|<BG>*2\n<FG>*3</seg>"
    probabilities = np.array([[0.01, 0.2, 0.4, 0.01, 0.5, 0.6, 0.7, 0.01, 0.7, 0.8, 0.9, 0.01]] * 2)
    # The second answer's first row is too short.
    ids = np.array(tokens.vocabulary.ids)[codec.from_text([text, text.replace("|", "\n")])][:, :12]
    status = np.array([Status.VALID, Status.DIMENSION_MISMATCH])
    found = jax.jit(functools.partial(tile_probabilities, grammar))(ids, np.log(probabilities), status)
    expected = [[[0.3, 0.6, 0.6], [0.8, 0.8, 0.8]], [[0.3, np.nan, np.nan], [np.nan] * 3]]
    np.testing.assert_allclose(found, expected, rtol=1e-6)


class Differences:
    window, batch, profile = 32, 4, ImageryProfile()
    grain, calibration = 1, UNCALIBRATED

    def __call__(self, pairs):
        return Windows((pairs[:, 0] != pairs[:, 1]).any(-1), np.zeros(len(pairs), int), [""] * len(pairs))


def test_paths_give_the_same_answer_in_memory_and_on_disk(tmp_path, capsys):
    change, seen = np.random.default_rng(0).random((2, 40, 70)) < 0.7
    earlier = np.indices(change.shape).sum(0) % 2 == 0
    before, after = str(tmp_path / "before.png"), tmp_path / "after.png"
    write_mask(tmp_path / "before.png", earlier)
    write_mask(after, earlier ^ change, seen)
    detector = Detector(Differences())
    detection = detector(before, after)
    np.testing.assert_array_equal([detection.change, detection.answered], [change & seen, seen])
    assert "cannot be registered" in capsys.readouterr().err

    result = detector.predict(before, after, str(tmp_path / "map.tif"), polygons=str(tmp_path / "map.gpkg"))
    written = read_label(tmp_path / "map.tif")
    np.testing.assert_array_equal([written.change, written.known], [change & seen, seen])
    assert capsys.readouterr().err.splitlines() == result["notes"]
    with pytest.raises(InputError, match="Index an array yourself"):
        detector(*np.zeros((2, 8, 8, 3), np.uint8), bands="3,2,1")
