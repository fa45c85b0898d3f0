import numpy as np
from scipy import ndimage

from quakecd.data.io.clear_ground import clear_ground

SIDE = 192
GROUND = np.random.default_rng(0).uniform(30, 150, (2, 3, SIDE, SIDE))
EVERYWHERE = np.ones((SIDE, SIDE), bool)


def test_among_much_cloud_the_ground_that_is_furthest_from_it_is_kept():
    cloud = (np.indices((SIDE, SIDE)) % 12 < 4).any(0)
    clear = clear_ground(GROUND, EVERYWHERE, cloud)
    assert 0.05 <= clear.mean() < (~cloud).mean()
    assert not clear[cloud].any()


def test_a_lone_cloud_is_left_out_with_a_margin():
    cloud = np.hypot(*np.indices((SIDE, SIDE)) - 96) < 30
    clear = clear_ground(GROUND, EVERYWHERE, cloud)
    distance = ndimage.distance_transform_edt(~cloud)
    assert not clear[distance < 4].any()
    assert clear[distance > 10].all()


def test_cloud_stays_in_if_too_little_ground_would_remain():
    cloud = np.indices((SIDE, SIDE))[0] >= 0.03 * SIDE
    assert clear_ground(GROUND, EVERYWHERE, cloud).all()
