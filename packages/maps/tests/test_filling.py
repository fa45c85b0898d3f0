"""Gaps of nodata, which a model is not shown."""

import numpy as np
import pytest
import rasterio
from scipy import ndimage

from quakecd.data.io.options import ReadOptions
from quakecd.maps.filling import across_gaps, with_gaps_filled
from stand_in import Brightening, predict, read, read_features, write_dates

ROWS, COLUMNS = np.indices((128, 128))
GROUND = np.random.default_rng(0).integers(1, 256, (2, 128, 128, 3), np.uint8)
GAPS = {
    "lost lines": ROWS % 8 == 4,
    "scan gaps": abs(ROWS % 64 - 24 - COLUMNS // 16) < 6,
    "specks": np.random.default_rng(1).random((128, 128)) < 0.1,
}


@pytest.mark.parametrize("gaps", GAPS.values(), ids=GAPS)
def test_both_dates_take_the_same_pixel_and_imagery_keeps_its_own(gaps):
    filled = with_gaps_filled(GROUND * ~gaps[..., None], ~gaps)
    np.testing.assert_array_equal(filled[:, ~gaps], GROUND[:, ~gaps])
    assert {*map(bytes, np.hstack(filled[:, 4:-4, 4:-4].reshape(2, -1, 3)))} <= {
        *map(bytes, np.hstack(GROUND[:, ~gaps]))
    }


@pytest.mark.parametrize("valid", [COLUMNS > 2, ROWS > COLUMNS / 2, np.maximum(abs(ROWS - 64), abs(COLUMNS - 64)) > 20])
def test_the_edge_of_a_scene_and_a_wide_hole_stay_black(valid):
    np.testing.assert_array_equal(with_gaps_filled(GROUND * valid[..., None], valid), GROUND * valid[..., None])


def test_a_hole_of_40_px_is_filled_and_then_so_is_nodata_at_the_edge():
    valid = (np.maximum(abs(ROWS - 63.5), abs(COLUMNS - 63.5)) > 20) & (ROWS > 0)
    assert with_gaps_filled(GROUND * valid[..., None], valid).all()


def test_black_imagery_and_unlabelled_ground_are_no_gaps():
    lines = GAPS["lost lines"]
    for images, valid in ((GROUND * ~lines[..., None], ROWS < 126), (GROUND, ~lines)):
        np.testing.assert_array_equal(with_gaps_filled(images, valid), images)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("gaps", GAPS.values(), ids=GAPS)
def test_change_is_found_between_gaps_which_stay_nodata(tmp_path, monkeypatch, gaps, overlap):
    class Careful(Brightening):
        close_ups = True

    monkeypatch.chdir(tmp_path)
    write_dates(np.full(gaps.shape, 55))
    with rasterio.open("after.tif", "r+") as raster:
        raster.write_mask(~gaps)
    predict(Careful(), overlap=overlap)
    assert (read()[gaps] == 127).all()
    assert np.mean(read()[~gaps] == 255) > 0.99


@pytest.mark.parametrize("gaps", [ROWS % 8 == 0, GAPS["specks"]], ids=["lines, one on a border of windows", "specks"])
def test_a_region_is_whole_across_gaps_and_its_neighbour_stays_apart(tmp_path, monkeypatch, gaps):
    monkeypatch.chdir(tmp_path)
    difference = np.zeros(gaps.shape)
    difference[36:92, 20:40] = difference[36:92, 48:84] = 100
    write_dates(difference)
    with rasterio.open("after.tif", "r+") as raster:
        raster.write_mask(~gaps)
    summary = predict(polygons="change.gpkg", min_area=200)
    shapes, fields = read_features("change.gpkg")
    assert summary["regions"] == 2
    assert sorted(fields["pixels"]) == pytest.approx([56 * 20, 56 * 36], rel=0.02)
    assert not any(shape.interiors for shape in shapes)
    assert (read()[gaps] == 127).all()


@pytest.mark.parametrize("scale", [1, 2])
def test_a_region_crosses_only_narrow_gaps_and_does_not_grow_into_one(scale):
    valid, roof = (ROWS // 20 != 2) & (ROWS // 4 != 25), (ROWS > 10) & (ROWS < 100) & (COLUMNS // 40 == 1)
    np.testing.assert_array_equal(across_gaps(roof & valid, valid, scale), roof if scale == 2 else roof & valid)


@pytest.mark.parametrize("seed", range(3))
def test_a_gap_never_becomes_a_region_of_its_own(seed):
    noise = np.random.default_rng(seed).normal(size=(2, 128, 128))
    valid, mask = noise[0] > 1, ndimage.gaussian_filter(noise[1], 3) > 0.05
    regions, count = ndimage.label(across_gaps(mask & valid, valid, 1))
    assert len(np.unique(regions[mask & valid])) == count


@pytest.mark.parametrize(("resolution", "regions"), [(None, 2), (1.0, 1)])
def test_a_gap_is_measured_in_the_models_pixels(tmp_path, monkeypatch, resolution, regions):
    monkeypatch.chdir(tmp_path)
    write_dates(100 * ((ROWS < 60) & (ROWS > 3) & (COLUMNS // 20 == 1)))
    with rasterio.open("after.tif", "r+") as raster:
        raster.write_mask(ROWS // 20 != 1)
    assert predict(reading=ReadOptions(resolution=resolution, register=False))["regions"] == regions
