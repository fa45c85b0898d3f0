import numpy as np
import pytest

from quakecd.train.policy.conditioners.hidden_ground import overexposed_cloud, under_cloud

THRESHOLDS = np.float32([[0.4, 0.8]])


def grey(patch, later, value=255):
    return np.float32(np.stack([np.full(patch.shape, 100), np.where(patch, value, 100)][::later], axis=1))


@pytest.mark.parametrize("later", [1, -1])
@pytest.mark.parametrize("built", [1, 0, -1])
def test_change_at_a_clouds_rim_is_hidden_if_the_cloud_could_have_made_it(later, built):
    cloud, at_rim, reaching_out, sand = np.zeros((4, 1, 32, 32), bool)
    cloud[..., :8], at_rim[:, 2:6, 8:11], reaching_out[:, 12:16, 8:14], sand[:, 24:, 24:] = True, True, True, True
    found, white = np.where(at_rim | reaching_out, 5.0, -5), np.select([cloud, sand], [5.0, 1.0], -5)
    change, hidden = under_cloud(found, THRESHOLDS, white, np.full_like(found, built), grey(cloud, later, 200))
    np.testing.assert_array_equal(change > 0, reaching_out | (at_rim & (later == built)))
    np.testing.assert_array_equal(hidden > 0, cloud | (at_rim & (later != built)))


@pytest.mark.parametrize("later", [1, -1])
def test_a_white_patch_that_seems_cloud_somewhere_is_hidden_whole_with_what_was_marked_in_it(later):
    cloud, sand, specks = np.zeros((3, 1, 32, 32), bool)
    cloud[:, 4:14, 4:14], cloud[:, 8, 14:22], sand[:, 20:], specks[:, 6:9, 6:9] = True, True, True, True
    found, seems, built = np.where(specks, 5.0, -5), np.full(cloud.shape, -5.0), np.full(cloud.shape, -5.0 * later)
    seems[:, 12, 12] = -2
    change, hidden = under_cloud(found, THRESHOLDS, seems, built, grey(cloud | sand, later))
    np.testing.assert_array_equal(hidden > 0, cloud)
    assert not (change > 0).any()


@pytest.mark.parametrize("later", [1, -1])
@pytest.mark.parametrize("built", [1, 0, -1])
def test_a_white_patch_is_a_roof_if_it_is_marked_as_one_in_its_own_date(later, built):
    roof, cloud = np.zeros((2, 2, 32, 32), bool)
    roof[0, 2:10, 2:10], cloud[0, 20:30, 20:30], cloud[1, 2:10, 2:10] = True, True, True
    found = overexposed_cloud(roof | cloud, roof, np.full(roof.shape, float(built)), grey(roof | cloud, later))
    np.testing.assert_array_equal(found, cloud | (roof & (built == -later)))


@pytest.mark.parametrize("dates", [(255, 255), (225, 255), (100, 240), (255,)])
def test_ground_that_is_pale_in_every_date_or_not_quite_white_is_no_overexposed_cloud(dates):
    nothing = np.zeros((1, 32, 32))
    assert not overexposed_cloud(
        nothing == 0, nothing > 0, nothing, np.stack([nothing + it for it in dates], axis=1)
    ).any()
