import numpy as np
import pytest
import rasterio
from rasterio import Affine
from scipy import ndimage

from quakecd.data.io.notes import notes_on_findings
from quakecd.data.io.options import ReadOptions
from quakecd.data.io.pairs import Pair

SIDE = 192
DEPTHS = {
    "8-bit": lambda values: np.uint8(values.clip(0, 255).round()),
    "16-bit": lambda values: np.uint16(values * 8 + 200),
    "float": lambda values: np.float32(values / 1000),
}


def smooth(seed, sigma):
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(SIDE, SIDE)), sigma, mode="wrap")
    return np.tile(field / field.std(), (3, 1, 1))


def town(seed):
    """Plots of 8 px, each of its own colour."""
    return np.random.default_rng(seed).uniform(30, 150, (3, SIDE // 8, SIDE // 8)).repeat(8, 1).repeat(8, 2)


GRAIN = np.random.default_rng(0).normal(0, 0.5, (3, SIDE, SIDE))
TOWN, CLOUD = town(1), 220 + 10 * smooth(2, 12) + GRAIN
TINT = 1 + 0.02 * np.stack([smooth(seed, 20)[0] for seed in range(3)])


@pytest.fixture
def read(tmp_path):
    """Each date is its values, its depth, and how many times coarser its file is."""

    def write(name, values, depth, coarser):
        side = len(values[0]) // coarser
        bands = DEPTHS[depth](values.reshape(3, side, coarser, side, coarser).mean((2, 4)))
        place = {"crs": "EPSG:32633", "transform": Affine(coarser, 0, 500_000, 0, -coarser, 5_000_000)}
        with rasterio.open(tmp_path / name, "w", width=side, height=side, count=3, dtype=bands.dtype, **place) as file:
            file.write(bands)
        return tmp_path / name

    def read(before, after, on_finding=lambda finding: None):
        pair = Pair.find(write("a.tif", *before), write("b.tif", *after), ReadOptions.parse(register=False))
        return pair.read_whole(on_finding).images

    return read


@pytest.mark.parametrize("order", [1, -1], ids=["later", "earlier"])
@pytest.mark.parametrize(
    ("clear", "cloudy"),
    [
        (("16-bit", 1), ("16-bit", 1)),
        (("8-bit", 1), ("16-bit", 1)),
        (("16-bit", 1), ("8-bit", 1)),
        (("16-bit", 1), ("float", 1)),
        (("16-bit", 4), ("16-bit", 1)),
        (("float", 1), ("8-bit", 4)),
    ],
    ids=str,
)
@pytest.mark.parametrize("cloud", [CLOUD, 220 + GRAIN], ids=["billows", "flat"])
def test_an_overcast_date_is_white_at_any_depth_and_pixel_size(read, cloud, clear, cloudy, order):
    ground, overcast = read(*[(TOWN, *clear), (cloud, *cloudy)][::order])[::order]
    assert (overcast == 255).all()
    assert np.percentile(ground, [1, 99]).tolist() == [0, 255]


@pytest.mark.parametrize(("order", "name"), [(1, "b.tif"), (-1, "a.tif")])
def test_a_warning_names_the_overcast_date(read, order, name):
    read(*[(TOWN, "8-bit", 1), (CLOUD, "16-bit", 1)][::order], (findings := []).append)
    [warning] = notes_on_findings(findings)
    assert f"{name} looks overcast" in warning


def test_the_edges_of_missing_imagery_are_not_the_clouds(read):
    missing = np.indices((SIDE, SIDE)).sum(0) % 64 < 8
    _, overcast = read((TOWN, "float", 1), (np.where(missing, np.nan, CLOUD), "float", 1))
    assert (overcast[~missing] == 255).all()


@pytest.mark.parametrize("coarser", [1, 4])
def test_the_verdict_does_not_depend_on_the_scenes_size(read, monkeypatch, coarser):
    monkeypatch.setattr("quakecd.data.io.samples.SAMPLE", SIDE**2)
    ground, cloud, field = (np.tile(it, (6, 6)) for it in (TOWN, CLOUD, 120 + 8 * smooth(3, 1)))
    assert (read((ground, "16-bit", coarser), (cloud, "16-bit", 1))[1] == 255).all()
    assert np.mean(read((ground, "16-bit", 1), (field, "16-bit", 1))[1] == 255) < 0.05


@pytest.mark.parametrize("depth", ["8-bit", "16-bit"])
def test_a_deck_that_saturates_one_band_is_overcast(read, depth):
    deck = (CLOUD + 2 * smooth(5, 2) + [[[0]], [[8]], [[30]]]).clip(0, 255)
    assert (read((TOWN, "float", 1), (deck, depth, 1))[1] == 255).all()


def test_so_is_a_tinted_deck_that_outshines_the_ground(read):
    assert (read((TOWN, "16-bit", 1), (2 * TINT * (CLOUD + smooth(5, 2)), "16-bit", 1))[1] == 255).all()


def test_cloud_in_the_other_date_stays_out_of_its_stretch(read):
    cover = ((40 - np.hypot(*np.indices((SIDE, SIDE)) - 96)) / 6).clip(0, 1)
    plain, clouded = (read((it, "16-bit", 1), (CLOUD, "16-bit", 1))[0] for it in (TOWN, TOWN + cover * (700 - TOWN)))
    np.testing.assert_allclose(clouded[cover == 0], plain[cover == 0].astype(int), atol=6)


def with_an_opening(ground, cloud, centre, radius):
    cover = ((np.hypot(*np.indices(ground.shape[1:]) - centre) - radius) / 4).clip(0, 1)
    return ground + cover * (2 * cloud - ground), cover == 0


def test_an_opening_that_no_patch_falls_on_is_not_white(read, monkeypatch):
    monkeypatch.setattr("quakecd.data.io.samples.SAMPLE", SIDE**2)
    ground = np.tile(TOWN, (3, 3))
    cloudy, opening = with_an_opening(ground, np.tile(CLOUD, (3, 3)), 128, 24)
    _, seen = read((ground, "16-bit", 1), (cloudy, "16-bit", 1))
    assert np.corrcoef(seen[opening].ravel(), ground[:, opening].T.ravel())[0, 1] > 0.99
    assert np.mean(seen[~opening] == 255) > 0.99


def test_a_speck_of_ground_is_too_little_to_fit_on(read):
    cloudy, opening = with_an_opening(TOWN, CLOUD, 96, 11)
    one, other = (read((ground, "16-bit", 1), (cloudy, "16-bit", 1))[1] for ground in (TOWN, town(3)))
    np.testing.assert_array_equal(one[opening], other[opening])


def test_a_collar_of_nodata_does_not_make_an_opening_too_small(read):
    cloudy, opening = with_an_opening(TOWN, CLOUD, 96, 22)
    framed = (np.pad(it, [(0, 0), (0, 600), (0, 600)], constant_values=np.nan) for it in (TOWN, cloudy))
    ground, seen = read(*((it, "float", 1) for it in framed))[:, :SIDE, :SIDE]
    np.testing.assert_allclose(seen[opening], ground[opening].astype(int), atol=6)


def test_a_chip_too_small_to_judge_keeps_its_own_stretch(read):
    _, chip = read((TOWN[:, :8, :8], "float", 1), (CLOUD[:, :8, :8], "float", 1))
    assert chip.min() == 0


@pytest.mark.parametrize("width", [24, 40, 64])
@pytest.mark.parametrize("depths", [("16-bit", "16-bit"), ("8-bit", "16-bit"), ("16-bit", "float")], ids=str)
def test_an_opening_in_an_overcast_date_looks_as_it_does_in_the_other(read, depths, width):
    cover = ((np.arange(SIDE) - width) / 16).clip(0, 1)
    cloudy = TOWN + cover * (3 * CLOUD - TOWN)
    ground, overcast = read((TOWN, depths[0], 1), (cloudy, depths[1], 1))
    assert (overcast[:, width + 16 :] == 255).all()
    np.testing.assert_allclose(overcast[:, :width], ground[:, :width].astype(int), atol=6)


@pytest.mark.parametrize(
    ("before", "after", "coarser"),
    [
        pytest.param(TOWN, town(3) + 2000, 1, id="other ground with an offset"),
        pytest.param(TOWN, TOWN / 50 + CLOUD, 1, id="haze"),
        pytest.param(TOWN, 120 + 8 * smooth(3, 1) + 20 * smooth(4, 12), 1, id="a bare field"),
        pytest.param(TOWN, 220 + 10 * np.stack([smooth(seed, 4)[0] for seed in range(3)]), 1, id="coloured fields"),
        pytest.param(TOWN, 9 * (CLOUD + 2 * smooth(5, 2)) * TINT, 1, id="tinted fields on a larger scale"),
        pytest.param(TOWN, 90 + 12 * smooth(3, 6), 8, id="a coarser date"),
        pytest.param(220 + GRAIN[:, ::-1], CLOUD, 1, id="no ground in either"),
        pytest.param(TOWN, town(3) - 5000, 1, id="values below zero"),
        pytest.param(3 * TOWN - 150, np.linspace(0, 200, SIDE) + 8 * smooth(3, 1), 1, id="a field on a slope"),
    ],
)
def test_a_date_that_is_faint_or_smooth_for_another_reason_keeps_its_own_stretch(read, before, after, coarser):
    for stretched in read((before, "float", 1), (after, "float", coarser)):
        assert 0.01 < np.mean(stretched == 0) < 0.05
        assert 0.01 < np.mean(stretched == 255) < 0.05


def test_the_dim_parts_of_a_deck_are_white_too(read):
    deck = np.linspace(150, 800, SIDE) + GRAIN
    assert np.mean(read((TOWN, "16-bit", 1), (deck, "16-bit", 1))[1] == 255) > 0.98
