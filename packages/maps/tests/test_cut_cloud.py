import numpy as np
import pytest

from quakecd.maps.cut_cloud import may_cut_cloud, mirrored, with_cloud_of
from quakecd.maps.prediction import Prediction

ROWS, COLUMNS = np.indices((64, 64))
GROUND = np.random.default_rng(0).integers(1, 256, (2, 64, 64, 3), np.uint8)
IMAGERY = {
    "a side": COLUMNS < 40,
    "a sliver": ROWS < 3,
    "a pixel": ROWS + COLUMNS == 0,
    "a slant": ROWS > COLUMNS / 2,
    "a hole": np.hypot(ROWS - 30, COLUMNS - 30) > 20,
}


@pytest.mark.parametrize("valid", IMAGERY.values(), ids=IMAGERY)
def test_a_mirrored_window_has_no_black_and_only_its_own_pixels(valid):
    filled = mirrored(GROUND * valid[..., None], valid)
    assert {*map(bytes, filled.reshape(-1, 3))} <= {*map(bytes, GROUND[:, valid].reshape(-1, 3))}


def test_it_is_a_reflection():
    valid = IMAGERY["a side"]
    np.testing.assert_array_equal(mirrored(GROUND * valid[..., None], valid)[:, :, 39:], GROUND[:, :, 35:10:-1])


@pytest.mark.parametrize("valid", IMAGERY.values(), ids=IMAGERY)
@pytest.mark.parametrize("grey", [60, 220])
def test_only_what_is_bright_may_be_cloud(valid, grey):
    flat = np.full_like(GROUND, grey)
    assert may_cut_cloud(flat * valid[..., None], valid) == (grey == 220)
    assert not may_cut_cloud(flat, valid)  # As a shifted window's overhang is.


def test_nor_may_rough_ground_or_cloud_that_keeps_clear_of_the_edge():
    valid, images = IMAGERY["a side"], GROUND // 4 + 180
    images[1, :, :20] = 255
    assert not may_cut_cloud(images * valid[..., None], valid)


def test_what_the_mirrored_answer_hides_is_no_change_and_the_rest_stays():
    cloud, blank = np.float32(COLUMNS > 40), dict.fromkeys(Prediction._fields)
    answer = Prediction(**blank | {"confidence": np.ones_like(cloud), "hidden": 0 * cloud})
    merged = with_cloud_of(answer._replace(confidence=0 * cloud, hidden=cloud), answer)
    np.testing.assert_array_equal(merged.hidden, cloud)
    np.testing.assert_array_equal(merged.confidence, 1 - cloud)
