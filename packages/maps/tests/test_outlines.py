import numpy as np
import pytest
import rasterio.features
import shapely
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from shapely import affinity

from quakecd.maps.outlines import Outliner

HOUSES = {
    "oblong": shapely.box(0, 0, 40, 24),
    "L": shapely.box(0, 0, 56, 44) - shapely.box(28, 22, 56, 44),
    "courtyard": shapely.box(0, 0, 70, 60) - shapely.box(20, 18, 50, 42),
}


def regions_of(mask):
    shapes = rasterio.features.shapes(mask.astype(np.uint8), mask)
    return np.array([shapely.geometry.shape(shape) for shape, _ in shapes], object)


def as_a_model_draws(shape):
    """With rounded corners, in pixels."""
    mask = rasterio.features.rasterize([affinity.translate(shape, 100, 100)], (200, 200), dtype="float32")
    return regions_of(ndimage.gaussian_filter(mask, 3) > 0.5)


def cosines(shape):
    walls = [np.diff(ring.coords, axis=0) @ np.array([1, 1j]) for ring in shapely.get_rings(shape)]
    return np.concatenate([np.cos(np.angle(it / np.roll(it, 1))) for it in walls])


@pytest.mark.parametrize("angle", [0, 8, 30, 45, 71])
@pytest.mark.parametrize("name", HOUSES)
def test_a_house_gets_its_own_square_corners_back(name, angle):
    house = affinity.rotate(HOUSES[name], angle)
    [outline] = Outliner(4, np.eye(2))(as_a_model_draws(house))
    outline = affinity.translate(outline, -100, -100)
    assert shapely.get_num_coordinates(outline) == shapely.get_num_coordinates(house)
    np.testing.assert_allclose(cosines(outline), 0, atol=1e-6)
    assert (outline & house).area / (outline | house).area > 0.92


def test_corners_are_square_on_the_ground_where_pixels_are_not():
    house = affinity.scale(affinity.rotate(HOUSES["oblong"], 30), 2, 1, origin=(0, 0))
    [outline] = Outliner(4, np.diag([0.5, 1]))(as_a_model_draws(house))
    np.testing.assert_allclose(cosines(affinity.scale(outline, 0.5, 1)), [0] * 4, atol=1e-6)


@pytest.mark.parametrize("shape", [shapely.Point(0, 0).buffer(30), shapely.Polygon([(0, 0), (60, 0), (30, 52)])])
def test_what_is_not_square_is_not_made_so(shape):
    [outline] = Outliner(4, np.eye(2))(as_a_model_draws(shape))
    assert abs(cosines(outline)).max() > 0.3


@given(st.integers(0, 10**6), st.sampled_from([1, 2, 4]), st.booleans())
def test_neighbours_stay_apart_and_valid(seed, blur, squares):
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(64, 64)), blur)
    regions = regions_of(noise > 0.2 * noise.std())
    outlines = Outliner(4, np.eye(2) if squares else None)(regions)
    assert set(shapely.get_type_id(outlines)) == {shapely.GeometryType.POLYGON}
    assert shapely.is_valid(outlines).all()
    one, other = shapely.STRtree(outlines).query(outlines, "intersects")
    assert one.tolist() == other.tolist()
    assert shapely.area(outlines & regions).sum() > 0.8 * shapely.area(regions).sum()


def test_an_outline_keeps_clear_of_those_from_an_earlier_row():
    outliner, house = Outliner(4, np.eye(2)), HOUSES["oblong"]
    [first], [second] = (outliner(np.array([it], object)) for it in (house, affinity.translate(house, 40, 24)))
    assert first.distance(second) > 0
    np.testing.assert_allclose(cosines(second), [0] * 4, atol=1e-6)
