import numpy as np
import pytest
import rasterio
from PIL import Image

from quakecd.data.errors import InputError
from quakecd.data.io.labels import LabelSet, read_label
from quakecd.data.io.rasters import write_mask

MASK = np.zeros((40, 56), bool)
MASK[5:21, 9:30] = MASK[30:38, 41:50] = True
ONES = MASK.astype(np.uint8)


def palette(indices, colours):
    image = Image.fromarray(indices).convert("P")
    image.putpalette(colours)
    return image


def coloured(background, change):
    return Image.fromarray(np.where(MASK[..., None], change, background).astype(np.uint8))


def with_stray(values, value):
    values = values.copy()
    values[0, 0] = value
    return Image.fromarray(values)


SPELLINGS = {
    "0 and 255.png": Image.fromarray(ONES * 255),
    "0 and 1.png": Image.fromarray(ONES),
    "1 and 2.tif": Image.fromarray(ONES + 1),
    "0 and 100.png": Image.fromarray(ONES * 100),
    "lossy.jpg": Image.fromarray(ONES * 255),
    "1 bit.png": Image.fromarray(MASK),
    "1 bit.tif": Image.fromarray(MASK),
    "1 bit.bmp": Image.fromarray(MASK),
    "16 bit.png": Image.fromarray(ONES.astype(np.uint16) * 65535),
    "255 in 16 bits.png": Image.fromarray(ONES.astype(np.uint16) * 255),
    "float.tif": Image.fromarray(ONES.astype(np.float32)),
    "palette.png": palette(ONES, [0, 0, 0, 128, 0, 0]),
    "palette with white first.png": palette(1 - ONES, [255, 255, 255, 0, 0, 0]),
    "rgb.png": coloured([0, 0, 0], [255, 255, 255]),
    "green.png": coloured([0, 0, 0], [0, 255, 0]),
    "rgba.png": coloured([0, 0, 0, 255], [255, 255, 255, 255]),
    "transparent ground.png": coloured([255, 255, 255, 0], [255, 0, 0, 255]),
    "stray grey.png": with_stray(ONES * 255, 9),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gives_the_same_mask(name, tmp_path):
    SPELLINGS[name].save(tmp_path / name)
    label = read_label(tmp_path / name)
    np.testing.assert_array_equal(label.change, MASK)
    assert label.known.all()


@pytest.mark.parametrize("quality", [30, 70, 95])
def test_an_empty_jpeg_is_empty_whatever_its_black_became(quality, tmp_path):
    Image.fromarray(ONES * 0).save(tmp_path / "label.jpg", quality=quality)
    assert not read_label(tmp_path / "label.jpg").change.any()


def test_a_stray_grey_pixel_in_an_empty_label_is_no_change(tmp_path):
    with_stray(ONES * 0, 9).save(tmp_path / "label.png")
    assert not read_label(tmp_path / "label.png").change.any()


@pytest.mark.parametrize("values", [(0, 128, 255), (0, 1, 255), (0, 1, 2), (1, 1, 1), (50, 50, 200)])
def test_classes_are_refused_until_change_is_named(values, tmp_path):
    classes = np.repeat(np.uint8(values), 8)[None].repeat(8, 0)
    Image.fromarray(classes).save(tmp_path / "label.png")
    shown = ", ".join(map(str, sorted(set(values))))
    with pytest.raises(InputError, match=f"label.png holds the values {shown},.*--change-value"):
        read_label(tmp_path / "label.png")
    np.testing.assert_array_equal(read_label(tmp_path / "label.png", [values[1]]).change, classes == values[1])


@pytest.mark.parametrize("name", ["mask.png", "mask.tif"])
def test_our_own_nodata_is_never_change(name, tmp_path):
    answered = np.arange(56)[None].repeat(40, 0) < 20
    write_mask(tmp_path / name, MASK, answered)
    label = read_label(tmp_path / name)
    np.testing.assert_array_equal(label.known, answered)
    np.testing.assert_array_equal(label.change, MASK & answered)


def test_a_background_tagged_as_nodata_is_still_no_change(tmp_path):
    with rasterio.open(tmp_path / "label.tif", "w", height=40, width=56, count=1, dtype="uint8", nodata=0) as raster:
        raster.write(ONES, 1)
    assert read_label(tmp_path / "label.tif").known.all()


@pytest.mark.parametrize(("sibling", "expected"), [(ONES, True), (ONES + 1, False)])
def test_a_label_of_all_ones_follows_the_rest_of_its_set(sibling, expected, tmp_path):
    Image.fromarray(np.ones_like(ONES)).save(tmp_path / "1.png")
    Image.fromarray(sibling).save(tmp_path / "2.png")
    assert (LabelSet(sorted(tmp_path.iterdir())).read(tmp_path / "1.png").change == expected).all()
