import numpy as np
import pytest
from rasterio import Affine
from scipy import ndimage

from quakecd.data.io.bands import Pixels
from quakecd.data.io.grids import Grid
from quakecd.data.io.samples import lattices, survey
from quakecd.data.io.soft_cloud import soft_cloud
from quakecd.data.io.stretch import fit_stretches
from quakecd.data.work import quietly

SIDE = 384
TOWN = np.random.default_rng(0).uniform(300, 1500, (1, SIDE // 6, SIDE // 6)).repeat(6, 1).repeat(6, 2).repeat(3, 0)
EVERYWHERE = np.ones((SIDE, SIDE), bool)


def cumulus(share):
    """Its opacity, which rises from nothing at its rim."""
    noise = np.random.default_rng(1).normal(size=(SIDE, SIDE))
    field = sum(sigma**2 * ndimage.gaussian_filter(noise, sigma, mode="wrap") for sigma in (3, 9, 27))
    depth = ((field - np.quantile(field, 1 - share)) / field.std()).clip(0)
    return depth / (depth + 1)


def reader(*dates):
    """NaN is nodata."""

    def read(part):
        top, left = round(part.transform.f), round(part.transform.c)
        window = np.s_[:, top : top + part.shape[0], left : left + part.shape[1]]
        return [Pixels(date[window], ~np.isnan(date[window][0])) for date in dates]

    return read, Grid(shape=dates[0].shape[1:], transform=Affine.identity(), crs=None)


@pytest.mark.parametrize("order", [1, -1], ids=["later", "earlier"])
@pytest.mark.parametrize("tiles", [1, 4], ids=["whole", "in patches"])
@pytest.mark.parametrize("share", [0.3, 0.45])
def test_broken_cloud_leaves_the_stretch_of_clear_ground_alone(share, tiles, order):
    dates = [np.tile(it, (tiles, tiles)) for it in (TOWN, TOWN + cumulus(share) * (9000 - TOWN))]
    read, grid = reader(*dates[::order])
    stretches, overcast = fit_stretches(lattices(read, 2, grid, 1, quietly), 1)
    assert overcast is None
    np.testing.assert_allclose(stretches, [np.percentile(TOWN, (2, 98))] * 6, atol=250)


NODATA = {
    "lost lines": lambda rows, columns: rows % 8 == 0,
    "scan gaps": lambda rows, columns: (rows + columns // 7) % 32 < 2 + columns % SIDE // 40,
    "specks": lambda rows, columns: np.random.default_rng(2).random(rows.shape) < 0.1,
}


@pytest.mark.parametrize("tiles", [1, 4], ids=["whole", "in patches"])
@pytest.mark.parametrize("nodata", NODATA)
def test_cloud_is_found_among_narrow_nodata(nodata, tiles):
    def fitted(later):
        before, after = (np.tile(it, (tiles, tiles)) for it in (TOWN, later))
        read, grid = reader(before, np.where(NODATA[nodata](*np.indices(after.shape[1:])), np.nan, after))
        return fit_stretches(lattices(read, 2, grid, 1, quietly), 1)

    assert fitted(7000 + 2000 * np.tile(cumulus(1), (3, 1, 1))).overcast == 1
    for later in (TOWN + cumulus(0.3) * (9000 - TOWN), TOWN[:, ::-1]):
        stretches, overcast = fitted(later)
        assert overcast is None
        np.testing.assert_allclose(stretches, [np.percentile(TOWN, (2, 98))] * 6, atol=250)


def test_most_of_a_scene_may_be_cloud_and_its_thick_parts_are_still_white():
    read, grid = reader(TOWN, cloudy := TOWN + cumulus(0.6) * (9000 - TOWN))
    stretch = fit_stretches(lattices(read, 2, grid, 1, quietly), 1).stretches[3]
    assert (stretch(cloudy[0])[cumulus(0.6) > 0.25] == 255).all()
    assert np.mean(stretch(TOWN) == 255) < 0.05


@pytest.mark.parametrize("scale", [1, 3])
def test_a_vast_white_roof_has_too_steep_a_rim(scale):
    roofed = TOWN.copy()
    roofed[:, 60:260, 60:300] = 4000
    assert not soft_cloud(ndimage.gaussian_filter(roofed, (0, 2 * scale, 2 * scale)), TOWN, EVERYWHERE, scale).any()


def test_a_patch_of_soil_that_is_not_much_brighter_than_the_town_is_no_cloud():
    cover = ((110 - np.hypot(*np.indices((SIDE, SIDE)) - 192)) / 30).clip(0, 1)
    soil, cloud = (soft_cloud(TOWN + cover * (level - TOWN), TOWN, EVERYWHERE, 1) for level in (2800, 6000))
    assert not soil.any()
    assert cloud[cover > 0.2].all()


def test_nor_are_blurred_fields_of_every_shade():
    fields = TOWN.copy()
    fields[:, 120:], fields[:, 330:] = np.linspace(2000, 3500, SIDE), 7000
    assert not soft_cloud(ndimage.gaussian_filter(fields, (0, 3, 3)), TOWN, EVERYWHERE, 1).any()


def test_ground_in_the_sun_is_no_part_of_a_cloud_whose_shadow_is_darker():
    cover, shaded = (
        ((np.arange(SIDE) - 240) / 30).clip(0, 1),
        (TOWN / 4 + 700) * np.where(np.arange(SIDE) < 130, 0.4, 1),
    )
    cloud = soft_cloud(shaded + cover * (9000 - shaded), TOWN, EVERYWHERE, 1)
    assert cloud[:, 250:].all()
    assert not cloud[:, :240].any()


def test_broken_cloud_is_left_out_beside_an_overcast_date_too():
    read, grid = reader(TOWN + cumulus(0.45) * (9000 - TOWN), np.full_like(TOWN, 7000))
    stretches, overcast = fit_stretches(lattices(read, 2, grid, 1, quietly), 1)
    assert overcast == 1
    np.testing.assert_allclose(stretches[:3], [np.percentile(TOWN, (2, 98))] * 3, atol=250)


def test_dunes_are_in_both_dates():
    dunes = TOWN + cumulus(0.45) * (9000 - TOWN)
    assert soft_cloud(dunes, TOWN, EVERYWHERE, 1).any()
    assert not soft_cloud(dunes, dunes / 2 + 100, EVERYWHERE, 1).any()


@pytest.mark.parametrize("scale", [None, 1, 2], ids=["surveyed", "sharp", "coarse"])
def test_neighbours_in_patches_are_neighbours_on_the_ground(scale):
    read, grid = reader(np.indices((3, 2100, 2100), np.float32)[1:].sum(0))
    (values,), valid = (lattices(read, 1, grid, scale, quietly) if scale else survey(read, grid, 1)).patches
    for axis in (0, 1):
        assert (np.diff(values[0], axis=axis)[np.delete(valid, 0, axis) & np.delete(valid, -1, axis)] == 1).all()
    assert ndimage.minimum_filter(valid, 60 * (scale or 1), mode="constant").any()


@pytest.mark.parametrize("sample", [survey, lambda read, grid, scale: lattices(read, 1, grid, scale, quietly)])
def test_a_coarser_date_has_wider_gaps(sample):
    scene = TOWN.copy()
    scene[:, 150:170] = np.nan
    assert [sample(*reader(scene), scale).patches.valid[:, 10].all() for scale in (1, 2)] == [False, True]


def test_only_narrow_nodata_is_filled_and_only_in_patches():
    scene = np.indices((3, 2100, 2100), np.float32)[1].copy()
    scene[:, 57:63] = scene[:, 200:230] = np.nan
    read, grid = reader(scene)
    spread, (values, valid) = lattices(read, 1, grid, 1, quietly)
    assert valid[:64, :64].all()
    assert values[0, 0, 56:64, 0].tolist() == [56] * 4 + [63] * 4
    assert not valid[72:102].any()  # The second patch starts at row 192.
    np.testing.assert_array_equal(spread.valid, ~np.isnan(scene[0, ::3, ::3]))
