"""An untagged border reads as a tagged one does, and a white roof is imagery."""

import numpy as np
import pytest
import rasterio
from PIL import Image
from scipy import ndimage

from quakecd.data.io.notes import notes_on_findings, notes_on_imagery
from quakecd.data.io.options import ReadOptions
from quakecd.data.io.pairs import Pair

PLACE = {"crs": "EPSG:32633", "transform": rasterio.Affine(1, 0, 500_000, 0, -1, 5_000_000)}
GROUND = np.random.default_rng(0).integers(20, 236, (3, 96, 128), np.uint8)
ROWS, COLUMNS = np.indices((96, 128))
BORDERS = {
    "a side": COLUMNS >= 100,
    "a frame": (abs(ROWS - 48) > 40) | (abs(COLUMNS - 64) > 60),
    "a turned scene": abs(ROWS - 48) / 50 + abs(COLUMNS - 64) / 66 > 1,
    "a wedge": ROWS + COLUMNS < 40,
    "a line": ROWS == 95,
    "a cutline": (abs(ROWS - 14) / np.where(ROWS < 14, 15, 84) + abs(COLUMNS - 12) / np.where(COLUMNS < 12, 13, 118))
    > 1,
    "a creek": (COLUMNS >= 116) | ((abs(ROWS - 44 + COLUMNS // 12) < 10) & (COLUMNS > 20)),
    "a bay": (COLUMNS >= 116) | ((abs(ROWS - 19) < 10) & (COLUMNS > 30)) | (np.hypot(ROWS - 50, COLUMNS - 50) < 30),
}
FILLS = [np.uint8(255), np.uint8(0), np.float32(-999), np.float32(0), np.int16(-1), np.uint16(65535)]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("quakecd.data.io.fill_search.BLOCK", (40, 48))


def write(name, fill=None, where=False, dtype=None, **profile):
    bands = GROUND.astype(dtype) if fill is None else np.where(np.broadcast_to(where, GROUND.shape), fill, GROUND)
    bands = bands.astype(dtype or fill.dtype)
    with rasterio.open(name, "w", width=128, height=96, count=3, dtype=bands.dtype, **PLACE, **profile) as raster:
        raster.write(bands)
    return name


def read(before, after, **options):
    fills = []
    return *Pair.find(before, after, ReadOptions.parse(**options)).read_whole(fills.append), fills


@pytest.mark.parametrize("fill", FILLS, ids=repr)
@pytest.mark.parametrize("border", BORDERS)
def test_an_untagged_border_reads_as_a_tagged_one(border, fill):
    whole = write("whole.tif", dtype=fill.dtype)
    tagged = read(whole, write("tagged.tif", fill, BORDERS[border], nodata=fill))
    images, valid, fills = read(whole, write("untagged.tif", fill, BORDERS[border]))
    np.testing.assert_array_equal(valid, ~BORDERS[border])
    np.testing.assert_array_equal(images, tagged[0])
    assert (fills, tagged[2]) == ([("untagged.tif", fill)], [])


@pytest.mark.parametrize("fill", FILLS[:3], ids=repr)
def test_fill_is_not_blended_into_imagery_that_is_resampled(fill):
    files = write("untagged.tif", fill, COLUMNS >= 102), write("whole.tif", dtype=fill.dtype)
    images, valid, _ = read(*files, resolution=4)
    expected = read(write("tagged.tif", fill, COLUMNS >= 102, nodata=fill), files[1], resolution=4)
    np.testing.assert_array_equal(valid, expected[1])
    np.testing.assert_allclose(images, expected[0], atol=1)  # GDAL rounds an average of integers.


@pytest.mark.parametrize("border", [False, BORDERS["a side"]], ids=["alone", "with a border"])
@pytest.mark.parametrize("corner", [(40, 40), (0, 40), (0, 0)], ids=["inside", "at an edge", "in a corner"])
def test_a_white_roof_is_not_fill(corner, border):
    roof = (abs(ROWS - corner[0] - 9) < 10) & (abs(COLUMNS - corner[1] - 9) < 10)
    _, valid, _ = read(write("a.tif", dtype="uint8"), write("b.tif", np.uint8(255), roof | border))
    assert (valid != border).all()


@pytest.mark.parametrize("fill", [np.float32(-999), np.int16(-9999), np.finfo(np.float32).min, np.uint16(0)], ids=repr)
def test_a_value_that_no_imagery_has_is_fill_wherever_it_is(fill):
    hole = (abs(ROWS - 48) < 20) & (abs(COLUMNS - 64) < 20)
    _, valid, fills = read(write("a.tif", dtype=fill.dtype), write("b.tif", fill, hole))
    np.testing.assert_array_equal(valid, ~hole)
    assert fills == [("b.tif", fill)]


MASKS = {
    "lines": (ROWS + COLUMNS // 8) % 16 == 5,
    "specks": np.random.default_rng(1).random((96, 128)) < 0.02,
    "a hole": np.hypot(ROWS - 48, COLUMNS - 64) < 20,
}


@pytest.mark.parametrize("black", [np.uint8(0), np.int16(0), np.float32(0)], ids=repr)
@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_black_that_was_painted_over_the_ground_is_fill(mask, black):
    files = write("a.tif", dtype=black.dtype), write("b.tif", black, mask)
    _, valid, fills = read(*files)
    np.testing.assert_array_equal(valid, ~mask)
    assert fills == [("b.tif", 0)]
    assert read(*files, nodata="none")[1].all()


@pytest.mark.parametrize(
    "values",
    [
        pytest.param(np.uint8(GROUND * ((np.hypot(ROWS - 48, COLUMNS - 64) - 20) / 4).clip(0, 1)), id="a shadow"),
        pytest.param(np.uint8(np.where(abs(COLUMNS - 64) < 56, (GROUND[0] % 24).clip(8) - 8, GROUND)), id="a dark sea"),
        pytest.param(np.int16(GROUND[:1].repeat(3, 0)) // 16 - 8, id="signed values"),
        pytest.param(GROUND[:1].repeat(3, 0) % 40, id="grain"),
        pytest.param(GROUND * ~(MASKS["specks"] & (ROWS < 24)), id="a few pixels"),
    ],
)
def test_other_black_is_imagery(values):
    assert np.mean(~values.any(0)) > 0.003
    file = write("a.tif", values, True)
    assert read(file, file)[1].all()


def test_so_is_black_in_a_file_that_tags_what_is_missing():
    file = write("a.tif", np.uint8(0), MASKS["a hole"], nodata=255)
    assert read(file, file)[1].all()


@pytest.mark.parametrize(("tag", "options"), [(None, {}), (0, {}), (None, {"nodata": 0})], ids=str)
@pytest.mark.parametrize("border", ["a turned scene", "a bay"])
def test_the_rim_of_a_jpegs_border_is_left_out_however_it_is_marked(border, tag, options):
    file = write("a.tif", np.uint8(0), BORDERS[border], nodata=tag, compress="jpeg")
    _, valid, _ = read(file, file, **options)
    assert valid[BORDERS[border]].mean() < 0.002
    assert valid[ndimage.distance_transform_edt(~BORDERS[border]) > 10].mean() > 0.99
    notes = " ".join(notes_on_imagery([Pair.find(file, None, ReadOptions.parse(**options))]))
    assert ("blurs the nodata value in a.tif" in notes) == (tag is not None or bool(options))


@pytest.mark.parametrize(("tag", "options"), [(None, {}), (0, {}), (None, {"nodata": 0})], ids=str)
@pytest.mark.parametrize("column", [64, 120], ids=["a hole", "a notch"])
def test_solid_black_in_a_jpeg_is_fill_with_its_rim(column, tag, options):
    distance = np.hypot(ROWS - 48, COLUMNS - column)
    file = write("a.tif", np.uint8(0), distance < 30, nodata=tag, compress="jpeg")
    _, valid, _ = read(file, file, **options)
    assert not valid[distance < 30].any()
    assert valid[distance > 30].mean() > 0.99


@pytest.mark.parametrize(
    "values",
    [
        pytest.param(GROUND * ((np.hypot(ROWS - 48, COLUMNS - 64) - 25) / 8).clip(0, 1), id="a shadow"),
        pytest.param(np.where(np.hypot(ROWS - 48, COLUMNS - 64) < 30, 1 + ROWS // 8 % 3, GROUND), id="a pond"),
    ],
)
def test_other_black_in_a_jpeg_is_imagery(values):
    file = write("a.tif", np.uint8(values), True, compress="jpeg")
    assert read(file, file)[1].all()


@pytest.mark.parametrize("value", [3, 255])
def test_shadows_or_roofs_in_a_row_along_a_jpegs_frame_are_no_border(value):
    file = write("a.tif", np.uint8(value), (ROWS < 16) & (COLUMNS % 32 < 24), compress="jpeg")
    assert read(file, file)[1].all()


def test_a_mask_band_of_a_jpeg_is_exact():
    with rasterio.open(write("a.tif", np.uint8(0), BORDERS["a side"], compress="jpeg"), "r+") as raster:
        raster.write_mask(~BORDERS["a side"])
    np.testing.assert_array_equal(read("a.tif", "a.tif")[1], ~BORDERS["a side"])


def test_the_border_of_a_jpeg_is_found_through_its_noise():
    Image.fromarray(np.where(BORDERS["a side"], 255, GROUND[0])).save("a.jpg")
    _, valid, _ = read("a.jpg", "a.jpg")
    assert not valid[:, 100:].any()
    assert valid[:, :88].all()


def test_the_user_can_name_the_fill_or_say_that_there_is_none():
    hole, side = (abs(ROWS - 48) < 20) & (abs(COLUMNS - 64) < 20), BORDERS["a side"]
    files = write("a.tif", np.uint8(7), hole), write("b.tif", np.uint8(255), side)
    np.testing.assert_array_equal(read(*files, nodata="7")[1], ~(hole | side))
    assert read(*files, nodata="none")[1].all()
    assert list(notes_on_findings(read(*files)[2])) == [
        "The value 255 in b.tif is taken for fill, and left out. If it is imagery, add --nodata none."
    ]


@pytest.mark.parametrize("down", [1, -1])
@pytest.mark.parametrize("across", [1, -1])
def test_a_tagged_border_does_not_make_a_white_corner_elsewhere_fill(down, across):
    wedge, cloud = (it[::down, ::across] for it in (BORDERS["a wedge"], (ROWS >= 76) & (COLUMNS >= 108)))
    file = write("a.tif", np.uint8(cloud * 255), wedge | cloud, nodata=0)
    _, valid, found = read(file, file)
    np.testing.assert_array_equal(valid, ~wedge)
    assert not list(notes_on_findings(found))
