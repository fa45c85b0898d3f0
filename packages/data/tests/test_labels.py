import numpy as np
import pytest
import rasterio
from PIL import Image, ImageFilter

from quakecd.data.errors import InputError
from quakecd.data.io.labels import label_set, read_label
from quakecd.data.io.marks import Marks
from quakecd.data.io.options import ReadOptions
from quakecd.data.io.rasters import write_mask

MASK = np.zeros((40, 56), bool)
MASK[5:21, 9:30] = MASK[30:38, 41:50] = True
ONES = MASK.astype(np.uint8)


def named(*change, ignore=()):
    return ReadOptions.parse(change_values=change, ignore_values=ignore)


def read_set(paths, *change, ignore=()):
    """The labels, and what the user is told."""
    options, told = named(*change, ignore=ignore), []
    layers, _ = label_set([Marks.read(path, options=options) for path in paths], "set", options, told.append)
    return [layer.whole() for layer in layers], told


def saved(folder, *images):
    for number, image in enumerate(images):
        (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(folder / f"{number}.png")
    return sorted(folder.iterdir())


def smoothed(image):
    return image.filter(ImageFilter.GaussianBlur(0.45))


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
    "red on white.png": coloured([255, 255, 255], [255, 0, 0]),
    "red on white.jpg": coloured([255, 255, 255], [255, 0, 0]),
    "green on black.jpg": coloured([0, 0, 0], [0, 255, 0]),
    "red on a transparent white.png": coloured([255, 255, 255], [255, 0, 0]),
    "black on transparent.png": coloured([0, 0, 0, 0], [0, 0, 0, 255]),
    "palette with white ground.png": palette(ONES, [255, 255, 255, 200, 30, 30]),
    "palette with white ground.tif": palette(ONES, [255, 255, 255, 200, 30, 30]),
    "palette all black.tif": palette(ONES, [0] * 6),
    "smoothed.png": smoothed(Image.fromarray(ONES * 255)),
    "stray grey.png": with_stray(ONES * 255, 9),
}
SAVING = {name: {"subsampling": 0} for name in ("red on white.jpg", "green on black.jpg")}
SAVING["red on a transparent white.png"] = {"transparency": (255, 255, 255)}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gives_the_same_mask(name, tmp_path):
    SPELLINGS[name].save(tmp_path / name, **SAVING.get(name, {}))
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
    np.testing.assert_array_equal(read_label(tmp_path / "label.png", named(values[1])).change, classes == values[1])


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
    assert (read_set(sorted(tmp_path.iterdir()))[0][0].change == expected).all()


def test_a_jpeg_that_was_saved_again_as_a_png_is_still_sharpened(tmp_path):
    Image.fromarray(ONES * 255).save(tmp_path / "label.jpg")
    Image.open(tmp_path / "label.jpg").save(tmp_path / "label.png")
    np.testing.assert_array_equal(read_label(tmp_path / "label.png").change, MASK)


def numbered(count):
    """Each part of the change has its own number. All are dark but one, as the noise of a JPEG is."""
    numbers = np.uint8(1 + np.arange(10 * 14).reshape(10, 14) % count).repeat(4, 0).repeat(4, 1)
    return np.where(numbers == 17, 255, numbers) * ONES


def two_colours():
    image = np.array(coloured([0, 0, 0], [255, 0, 0]))
    image[30:38, 41:50] = 0, 255, 0
    return image


UNCLEAR = {
    "red on blue": (coloured([0, 0, 255], [255, 0, 0]), "blue, red", ["red"]),
    "white on blue": (coloured([0, 0, 255], [255, 255, 255]), "255, blue", ["#FFFFFF"]),
    "two colours": (two_colours(), "0, green, red", ["255,0,0", "Green"]),
    "a table that says white is 0": (palette(ONES, [255, 255, 255, 0, 0, 0]), "0, 255", ["black"]),
    "a table of two colours": (palette(ONES, [0, 90, 0, 90, 0, 0]), "0,90,0; 90,0,0", [1]),
    "a few numbered buildings": (numbered(5), "0, 1, 2, 3, 4, 5", ["1-5"]),
    "many numbered buildings": (numbered(30), "0, 1, 2.* more, up to 255", ["1-255"]),
}


@pytest.mark.parametrize("name", UNCLEAR)
def test_what_is_unclear_is_refused_with_its_values_and_settled_by_the_option(name, tmp_path):
    image, values, change = UNCLEAR[name]
    with pytest.raises(InputError, match=f"0.png holds the values {values}, so.*--change-value"):
        read_set(saved(tmp_path, image))
    np.testing.assert_array_equal(read_set(saved(tmp_path, image), *change)[0][0].change, MASK)


def test_two_colours_are_never_merged(tmp_path):
    assert read_set(saved(tmp_path, two_colours()), "green")[0][0].change.sum() == 8 * 9
    with pytest.raises(InputError, match="255 could mean green, red"):
        read_set(saved(tmp_path, two_colours()), 255)
    with pytest.raises(InputError, match="2 files hold the values 0, green, red"):
        read_set(saved(tmp_path, coloured([0, 0, 0], [255, 0, 0]), coloured([0, 0, 0], [0, 255, 0])))


def test_a_lone_colour_can_be_named_by_its_brightest_band(tmp_path):
    np.testing.assert_array_equal(read_set(saved(tmp_path, coloured([0, 0, 9], [128, 0, 0])), 128)[0][0].change, MASK)


def test_a_value_means_one_thing_in_every_file_of_a_set(tmp_path):
    files = saved(tmp_path, ONES, ONES, ONES * 255)
    with pytest.raises(InputError, match=r"0, 1, 255 \(255 is in .*2\.png\).*--ignore-value"):
        read_set(files)
    (first, _, last), told = read_set(files, ignore=[255])
    np.testing.assert_array_equal([first.change, last.known], [MASK, ~MASK])
    assert not last.change.any()
    assert told == ["Labels of set: change: 1, 12.9% of pixels; no change: 0; ignored: 255."]
    assert all((label.change == MASK).all() for label in read_set(files, 1, 255)[0])


def test_transparency_is_unlabelled_where_the_label_has_a_ground_of_its_own(tmp_path):
    image = np.array(coloured([0, 0, 0, 255], [255, 255, 255, 255]))
    image[:, :4, 3] = 0
    (label,), _ = read_set(saved(tmp_path, image))
    np.testing.assert_array_equal([label.change, label.known], [MASK, image[..., 3] > 0])


@pytest.mark.parametrize(
    ("change", "ignore", "message"),
    [
        ([7], [], "--change-value 7 matches nothing: .* holds the values 0, 255"),
        (["red"], [], "--change-value red matches nothing"),
        (["kind=new"], [], "--change-value kind=new matches nothing"),
        (["1,2"], [], "no label value.*repeat the option"),
        ([255], ["white"], "255 cannot be both"),
    ],
)
def test_an_option_that_cannot_be_what_was_meant_is_an_error(change, ignore, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_set(saved(tmp_path, ONES * 255), *change, ignore=ignore)


@pytest.mark.parametrize(
    ("values", "change", "warning"),
    [
        (ONES * 0, [], "are all empty"),
        (255 - ONES * 255, [], "are mostly change"),
        (ONES, [1, 7], "--change-value 7 matches nothing"),
    ],
)
def test_labels_that_look_like_a_mistake_get_a_warning(values, change, warning, tmp_path):
    _, (_, told) = read_set(saved(tmp_path, values), *change)
    assert told.startswith("warning")
    assert warning in told


@pytest.mark.parametrize(("values", "rare"), [(255 - ONES * 255, "0"), (2 - ONES, "1")])
def test_labels_that_may_be_inverted_are_refused_until_change_is_named(values, rare, tmp_path):
    files = saved(tmp_path, np.tile(values, (8, 8)))
    assert read_label(files[0]).change.mean() > 2 / 3
    with pytest.raises(InputError, match=f"may be inverted. If they are, add --change-value {rare};"):
        read_set(files)
    for word, change in ((rare, ONES == 1), (f"not {rare}", ONES == 0)):
        (label,), _ = read_set(files, word)
        np.testing.assert_array_equal(label.change, np.tile(change, (8, 8)))


def test_change_that_is_tagged_as_nodata_can_be_named(tmp_path):
    with rasterio.open(tmp_path / "label.tif", "w", height=40, width=56, count=1, dtype="uint8", nodata=255) as raster:
        raster.write(ONES * 255, 1)
    with pytest.raises(InputError, match=r"add --change-value 255.*add --ignore-value 255"):
        read_label(tmp_path / "label.tif")
    np.testing.assert_array_equal(read_label(tmp_path / "label.tif", named(255)).change, MASK)
    np.testing.assert_array_equal(read_label(tmp_path / "label.tif", named(ignore=[255])).known, ~MASK)


@pytest.mark.parametrize(
    ("drawn", "nodata", "dtype", "change"),
    [(1, -9999, "float32", []), (1, np.nan, "float32", [1]), (255, -1, "int16", []), (1, 255, "uint8", ["1-9"])],
)
def test_change_that_is_drawn_on_nodata_has_that_as_its_background(drawn, nodata, dtype, change, tmp_path):
    with rasterio.open(
        path := tmp_path / "label.tif", "w", height=40, width=56, count=1, dtype=dtype, nodata=nodata
    ) as raster:
        raster.write(np.where(MASK, drawn, nodata).astype(dtype), 1)
    label = read_label(path, named(*change))
    assert label.known.all()
    np.testing.assert_array_equal(label.change, MASK)
    with pytest.raises(InputError, match="marking everything would be right"):
        read_label(path, named(*change, ignore=["nodata"]))


@pytest.mark.parametrize("name", ["label.jpg", "label.png"])
def test_a_picture_is_no_label(name, tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(60, 190, (40, 56, 3), np.uint8)).save(tmp_path / name)
    with pytest.raises(InputError, match="blended values"):
        read_label(tmp_path / name)
