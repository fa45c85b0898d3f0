"""Imagery as users have it gives the pixels that a clean pair would."""

from pathlib import Path

import numpy as np
import pytest
import rasterio
from PIL import Image, ImageOps
from rasterio import Affine, warp
from rasterio.control import GroundControlPoint
from rasterio.enums import ColorInterp
from rasterio.rpc import RPC

from quakecd.data.errors import InputError
from quakecd.data.io.notes import notes_on_imagery, profile_of
from quakecd.data.io.options import ImageryProfile, ReadOptions
from quakecd.data.io.pairs import Pair

UTM = {"crs": "EPSG:32633", "transform": Affine(10, 0, 500_000, 0, -10, 5_000_000)}
RGB = np.random.default_rng(0).integers(1, 256, (3, 40, 56), np.uint8)
DEEP = np.random.default_rng(1).integers(300, 4000, (3, 40, 56), np.uint16)
HOLE = np.zeros((40, 56), bool)
HOLE[:12, :30] = True


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, bands, place=UTM, mask=None, attributes=(), **profile):
    count, height, width = bands.shape
    with rasterio.open(
        name, "w", width=width, height=height, count=count, dtype=bands.dtype, **place, **profile
    ) as raster:
        for attribute in attributes:
            setattr(raster, *attribute)
        raster.write(bands)
        if mask is not None:
            raster.write_mask(mask)
    return name


def read(before, after=None, aoi=None, **options):
    """Both dates with their bands first, and where both have imagery."""
    images, seen = Pair.find(before, after or before, ReadOptions.parse(**options), aoi).read_whole()
    return *images.transpose(0, 3, 1, 2), seen


def moved(columns=0.0, rows=0.0, scale=1.0):
    return UTM | {"transform": UTM["transform"] @ Affine.translation(columns, rows) @ Affine.scale(scale)}


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "LA", "P", "1"])
def test_a_picture_reads_as_it_looks(mode):
    picture = Image.fromarray(RGB.transpose(1, 2, 0)).convert(mode)
    picture.save("a [1].png")
    np.testing.assert_array_equal(read("a [1].png")[0].transpose(1, 2, 0), picture.convert("RGB"))


@pytest.mark.parametrize(
    ("attributes", "bands"),
    [
        ({"colorinterp": [ColorInterp[name] for name in ("blue", "green", "red", "undefined", "undefined")]}, None),
        ({"descriptions": ("Blue", "Green", "Red", "NIR", "SWIR")}, None),
        ({"descriptions": ("B02", "B03", "B04", "B08", "B11")}, "b04, B03,B02"),
        ({}, "3,2,1"),
        ({}, (3, 2, 1)),
    ],
)
def test_bands_are_chosen_by_the_file_or_by_the_user(attributes, bands):
    write("a.tif", RGB[[2, 1, 0, 0, 1]], attributes=attributes.items())
    np.testing.assert_array_equal(read("a.tif", bands=bands)[0], RGB)
    assert Pair.find("a.tif", "a.tif", ReadOptions.parse(bands=bands)).before.bands == "bands 3, 2, 1"


@pytest.mark.parametrize(
    ("bands", "message"),
    [(DEEP[[0, 1, 2, 0]], "4 bands.*--bands"), (DEEP[:2], "2 bands.*--bands"), (DEEP.astype(np.complex64), "complex")],
)
def test_bands_that_are_no_picture_are_refused(bands, message):
    with pytest.raises(InputError, match=message):
        read(write("a.tif", bands))


def test_a_date_may_be_one_file_a_band():
    for band, values in zip(("B11", "B2", "B1", "B8"), DEEP[[0, 1, 2, 0]], strict=True):
        write(f"T31_{band}_10m.tif", values[None])
        Path(f"T31_{band}_10m.tif.aux.xml").write_text("<PAMDataset/>")
    write("stack.tif", DEEP, attributes=[("descriptions", ("B11", "B2", "B1"))])
    np.testing.assert_array_equal(*read("T31_*", "stack.tif", bands="B11,B2,B1")[:2])
    write("T31_B5_20m.tif", DEEP[:1, :20, :28], moved(scale=2))
    for bands, message in {None: "matches 5 files", "B4,B2,B1": "No files.*B4", "B5,B2,B1": "different grids"}.items():
        with pytest.raises(InputError, match=message):
            read("T31_*", bands=bands)
    with pytest.raises(InputError, match=r"stack\.tif has several bands"):
        read("*.tif", bands="stack,B2,B1")


def test_near_infrared_that_is_tagged_as_alpha_hides_no_pixel():
    write("a.tif", np.concatenate([RGB, RGB[:1] * ~HOLE[None]]))
    with rasterio.open("a.tif") as raster:
        assert raster.colorinterp[3] == ColorInterp.alpha
    np.testing.assert_array_equal(read("a.tif")[0], RGB)
    assert read("a.tif", bands="4,1,2")[2].all()
    assert read("a.tif")[2].all()


@pytest.mark.parametrize(
    "other", [DEEP + 1000, DEEP.astype(np.int16) - 2000, DEEP.astype(np.int32) * 4, DEEP / 8192], ids=lambda a: a.dtype
)
def test_an_offset_or_a_scale_changes_nothing(other):
    before, after, seen = read(write("a.tif", DEEP), write("b.tif", other))
    np.testing.assert_array_equal(before, after)
    assert seen.all()
    low, high = np.percentile(DEEP, [2, 98], axis=(1, 2), method="inverted_cdf", keepdims=True).astype(float)
    np.testing.assert_allclose(before, (255 * (DEEP - low) / (high - low)).clip(0, 255), atol=0.501)


def test_a_stretch_is_that_of_the_whole_scene():
    ramp = np.arange(1, 2501, dtype=np.uint16)[None, None].repeat(2, 1)
    whole = read(write("a.tif", ramp))[0]
    assert whole[0, 0, [49, 1249, 2449]].tolist() == [0, 128, 255]
    np.testing.assert_array_equal(read("a.tif", aoi=(510_000, 0, 511_000, 9e6))[0], whole[..., 1000:1100])


def test_a_stretch_from_a_sample_is_close(monkeypatch):
    ramp = write("a.tif", np.linspace(1, 2, 300 * 4200, dtype=np.float32).reshape(1, 4200, 300).mT.copy())
    monkeypatch.setattr("quakecd.data.io.samples.SAMPLE", 150_000)
    assert read(ramp)[0][0, 150, [70, 2100, 4130]].tolist() == [0, 128, 255]


@pytest.mark.parametrize("radius", [15, 30, 40])
@pytest.mark.parametrize("cloudy", [(0,), (1,), (0, 1)])
def test_cloud_leaves_the_stretch_of_clear_ground_alone(radius, cloudy):
    ground, (rows, columns) = np.random.default_rng(0).normal(800, 100, (3, 160, 200)), np.mgrid[:160, :200]
    covers = [((radius - np.hypot(rows - 80, columns - 50 - 100 * date)) / 6).clip(0, 1)[None] for date in (0, 1)]
    covers = [cover * (date in cloudy) for date, cover in enumerate(covers)]
    names = (write(f"{date}.tif", np.uint16(ground + cover * 6000)) for date, cover in enumerate(covers))
    (before, after, _), plain, clear = read(*names), read(write("a.tif", np.uint16(ground)))[0], sum(covers)[0] == 0
    np.testing.assert_allclose([before[:, clear], after[:, clear]], [plain[:, clear]] * 2, atol=6)


def test_land_beside_a_dark_sea_is_not_taken_for_cloud():
    coast = np.where(np.arange(56)[None, None] < 40, DEEP // 100 + 100, DEEP + 2000).astype(np.uint16)
    before, after, _ = read(write("a.tif", coast), write("b.tif", coast * 2))
    assert max(np.mean(before == 255), np.mean(after == 255)) < 0.03


@pytest.mark.parametrize("order", [1, -1])
def test_nor_is_it_when_the_sea_is_turbid_in_the_other_date(order):
    rng, is_sea = np.random.default_rng(0), np.arange(200)[None, None] >= 80
    lands, ripples = rng.normal(1000, 200, (2, 3, 160, 200)), rng.normal(0, 30, (2, 3, 160, 200))
    dates = np.uint16(np.where(is_sea, np.reshape([200, 1100], (2, 1, 1, 1)) + ripples, lands))
    *images, _ = read(*(write(f"{number}.tif", date) for number, date in enumerate(dates[::order])))
    assert all(np.mean(image[..., :80] % 255 == 0) < 0.15 for image in images)


@pytest.mark.parametrize("opaque", [np.uint8(1), np.uint8(100), np.uint16(2047), np.uint16(65535), np.float32(1)])
def test_alpha_hides_a_hole_whatever_its_opaque_value(opaque):
    bands = np.concatenate([RGB.astype(opaque.dtype), ~HOLE[None] * opaque])
    np.testing.assert_array_equal(read(write("a.tif", bands, photometric="rgb", alpha="yes"))[2], ~HOLE)


@pytest.mark.parametrize(
    ("fill", "nodata"), [(np.uint16(65535), 65535), (np.uint16(0), None), (np.float32("nan"), None)]
)
def test_a_border_changes_nothing(fill, nodata):
    framed = np.pad(DEEP.astype(fill.dtype), [(0, 0), (9, 9), (9, 9)], constant_values=fill)
    before, _, seen = read(write("framed.tif", framed, nodata=nodata))
    np.testing.assert_array_equal(before[:, 9:-9, 9:-9], read(write("a.tif", DEEP))[0])
    assert seen.sum() == DEEP[0].size


ALPHA = np.uint8(255) * ~HOLE[None]
MISSING = {
    "nodata": (RGB, {"bands": RGB * ~HOLE[None], "nodata": 0}),
    "alpha": (RGB, {"bands": np.concatenate([RGB, ALPHA])}),
    "alpha and nodata": (RGB, {"bands": np.concatenate([RGB, ALPHA]), "nodata": 0}),
    "mask band": (RGB, {"bands": RGB, "mask": ~HOLE}),
    "one deep band": (DEEP, {"bands": np.stack([DEEP[0], DEEP[1] * ~HOLE, DEEP[2]]), "nodata": 0}),
    "float": (DEEP, {"bands": np.where(HOLE[None], -9999, DEEP.astype(np.float32)), "nodata": -9999}),
}


@pytest.mark.filterwarnings("ignore::rasterio.errors.NodataShadowWarning")
@pytest.mark.parametrize("kind", MISSING)
@pytest.mark.parametrize("resolution", [None, 20])
def test_what_one_date_lacks_is_missing_in_both_and_is_no_difference(kind, resolution):
    whole, profile = MISSING[kind]
    before, after, seen = read(write("a.tif", whole), write("b.tif", **profile), resolution=resolution)
    np.testing.assert_array_equal(seen, ~HOLE[::2, ::2] if resolution else ~HOLE)
    np.testing.assert_allclose(before, after, atol=1 if resolution else 0)  # Integers are rounded as they are averaged.
    assert before[:, seen].mean() > 100


def test_a_dark_pixel_is_not_missing_for_one_band_at_nodata():
    assert read(write("a.tif", RGB * np.uint8([0, 1, 1])[:, None, None], nodata=0))[2].all()


def ramp(shape, crs, transform):
    """Ground whose colour is linear in its place, so that resampling it is exact."""
    rows, columns = np.indices(shape) + 0.5
    x, y = warp.transform(crs, UTM["crs"], *transform @ (columns.ravel(), rows.ravel()))
    east, south = (np.reshape(values, shape) for values in ~UTM["transform"] @ (np.array(x), np.array(y)))
    return (np.stack([3 * east, 3 * south, east + south]) + 40).round().clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize(
    ("shape", "place"),
    [
        ((40, 56), moved(10.5, -6.5)),
        ((160, 160), moved(8, 8, 0.25)),
        ((14, 14), moved(3, 3, 2.5)),
        ((40, 56), UTM | {"transform": moved(20)["transform"] @ Affine.rotation(25)}),
        ((40, 56), UTM | {"transform": moved(0, 40)["transform"] @ Affine.scale(1, -1)}),
        ((40, 56), {"crs": "EPSG:4326", "transform": Affine(1e-4, 0, 15.001, 0, -1e-4, 45.153)}),
    ],
    ids=["shifted", "finer", "coarser", "rotated", "upside down", "other crs"],
)
def test_dates_on_different_grids_are_aligned_over_their_overlap(shape, place):
    names = write("a.tif", ramp((40, 56), **UTM)), write("b.tif", ramp(shape, **place), place)
    pair = Pair.find(*names, ReadOptions(resample=False))
    (images, seen), grid = pair.read_whole(), pair.grid
    before, after = images.transpose(0, 3, 1, 2)
    assert seen.mean() > 0.6
    finer = after if pair.after.grid.resolution < 9.5 else before
    np.testing.assert_array_equal(finer, ramp(grid.shape, grid.crs, grid.transform) * seen[None])
    assert np.abs(before.astype(int) - after)[:, seen].mean() < 0.6  # Half a pixel's error would be 1.5.


@pytest.mark.parametrize("place", [moved(56), UTM | {"crs": "EPSG:32634"}, UTM | {"crs": 'LOCAL_CS["site"]'}])
def test_equal_size_on_other_ground_is_refused(place):
    with pytest.raises(InputError, match=r"a\.tif and b\.tif do not overlap"):
        read(write("a.tif", RGB), write("b.tif", RGB, place))


def test_a_scene_is_found_in_a_map_of_the_world():
    world = write("world.tif", RGB, {"crs": "EPSG:4326", "transform": Affine(360 / 56, 0, -180, 0, -4.5, 90)})
    assert read(write("a.tif", RGB), world)[2].all()


def test_without_a_georeference_sizes_must_match_and_the_other_dates_is_kept():
    pair = Pair.find(write("plain.tif", RGB, {}), write("a.tif", RGB))
    assert (pair.grid.crs, pair.grid.transform) == tuple(UTM.values())
    with pytest.raises(InputError, match=r"small\.tif is 40 x 55"):
        read("a.tif", write("small.tif", RGB[..., 1:], {}))


def test_a_transform_without_a_crs_still_aligns():
    write("a.tif", RGB, UTM | {"crs": None})
    before, after, _ = read(
        "a.tif", write("b.tif", RGB[..., 6:].repeat(2, 1).repeat(2, 2), moved(6, 0, 0.5) | {"crs": None})
    )
    np.testing.assert_array_equal(after, RGB[..., 6:].repeat(2, 1).repeat(2, 2))  # On the finer date's grid.
    assert np.corrcoef(before.ravel(), after.ravel())[0, 1] > 0.8  # Half of a coarse pixel's error gives 0.65.


def test_coarser_pixels_are_averages_and_a_wild_resolution_is_refused():
    averages = RGB.reshape(3, 10, 4, 14, 4).mean((2, 4))
    np.testing.assert_allclose(read(write("a.tif", RGB), resolution=40)[0], averages, atol=0.501)
    np.testing.assert_array_equal(read("a.tif", resolution=9.91)[0], RGB)
    for metres in (0, -1, 0.01, 1e4, float("nan")):
        with pytest.raises(InputError, match=r"between 0\.156 and 320"):
            read("a.tif", resolution=metres)


@pytest.mark.parametrize("name", ["image.png", "image.jpg", "image.tif"])
def test_a_cut_off_file_is_an_error(name):
    Image.fromarray(RGB.transpose(1, 2, 0)).save(name)
    Path(name).write_bytes(Path(name).read_bytes()[:-900])
    with pytest.raises(InputError, match=f"{name} cannot be read"):
        read(name)


@pytest.mark.parametrize(("side", "message"), [(40_000, "268,435,456 pixels"), (2 * 10**9, "1,048,576 pixels a side")])
def test_a_raster_past_a_limit_is_refused_unread(side, message):
    band = '<VRTRasterBand dataType="Byte" band="1"/>'
    Path("big.vrt").write_text(f'<VRTDataset rasterXSize="{side}" rasterYSize="{side}">{band}</VRTDataset>')
    with pytest.raises(InputError, match=f"over the limit of {message}"):
        read("big.vrt")


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_jpeg_is_turned_as_a_viewer_would_turn_it(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(RGB[0]).save("a.jpg", exif=exif)
    upright = np.asarray(ImageOps.exif_transpose(Image.open("a.jpg")))
    np.testing.assert_allclose(read("a.jpg")[0][0], upright, atol=1)  # Two JPEG decoders round differently.


def control_points():
    points = [GroundControlPoint(row, column, 5e5 + column, 5e6 - row) for row in (0, 40) for column in (0, 56)]
    return {"gcps": points, "crs": UTM["crs"]}


def rpcs():
    terms = np.eye(20).tolist()
    offsets = dict.fromkeys(("height_off", "lat_off", "long_off", "line_off", "samp_off"), 20)
    scales = dict.fromkeys(("height_scale", "lat_scale", "long_scale", "line_scale", "samp_scale"), 1)
    ratios = {"line_num_coeff": terms[2], "line_den_coeff": terms[0]}
    return {"rpcs": RPC(**offsets, **scales, **ratios, samp_num_coeff=terms[1], samp_den_coeff=terms[0])}


@pytest.mark.parametrize("place", [control_points, rpcs])
def test_a_date_on_no_grid_is_never_assumed_to_match(place):
    with pytest.raises(InputError, match=r"b\.tif is placed only by control points.*gdalwarp"):
        read(write("a.tif", RGB), write("b.tif", RGB, place()))


@pytest.mark.parametrize("west", [179.99, -180.01])
@pytest.mark.parametrize("order", [1, -1])
def test_dates_across_the_antimeridian_are_aligned(west, order):
    utm = {"crs": "EPSG:32760", "transform": Affine(10, 0, 819_170, 0, -10, 8_118_200)}
    degrees = {"crs": "EPSG:4326", "transform": Affine(1e-4, 0, west, 0, -1e-4, -16.99)}
    longitudes, _ = warp.transform(utm["crs"], "EPSG:4326", 819_175 + 10 * np.arange(56), [8_118_000] * 56)
    is_west = np.less(longitudes, 0)
    assert 20 < is_west.sum() < 36
    sides = [np.broadcast_to(np.uint8(50 + 100 * half), (1, 200, len(half))) for half in (is_west, np.arange(200) > 99)]
    before, after, seen = read(*(write("a.tif", sides[0][:, :40], utm), write("b.tif", sides[1], degrees))[::order])
    assert seen.mean() > 0.9
    assert 0.3 < (before[0, seen] == 150).mean() < 0.7
    assert (before == after)[0, seen].mean() > 0.95


def test_a_name_that_is_not_utf8_is_refused():
    with pytest.raises(InputError, match=r"not UTF-8\. Rename it"):
        read(str(Path(write("a.tif", RGB)).rename("caf\udce9.tif")))


def test_a_model_supplies_the_bands_and_the_resolution_of_its_own_imagery():
    write("six.tif", DEEP[[2, 1, 0, 0, 0, 0]])
    taught = Pair.find("six.tif", "six.tif", ReadOptions.parse(bands="3,2,1", resolution=20))
    trained = profile_of([taught])
    assert trained == ImageryProfile(bands=("3", "2", "1"), band_count=6, resolution=20, pixel_size=20, stretched=True)

    later = Pair.find("six.tif", "six.tif", ReadOptions(trained=trained))
    np.testing.assert_array_equal(later.read_whole().images, taught.read_whole().images)
    assert [note for note in notes_on_imagery([later]) if "model" in note] == [
        "The model was trained with --bands 3,2,1, which is used here too.",
        "The imagery is resampled to 20 m a pixel, which the model works at.",
    ]
    asked = Pair.find("six.tif", "six.tif", ReadOptions.parse(bands="1,2,3", resolution=10).for_model(trained))
    assert (asked.before.bands, asked.model_grid.shape) == ("bands 1, 2, 3", (40, 56))

    plain = Pair.find(write("rgb.tif", RGB, {}), "rgb.tif", ReadOptions(trained=trained))
    assert plain.before.bands == "bands 1, 2, 3"
    assert sum(note.startswith("warning") for note in notes_on_imagery([plain])) == 1  # Its bands.


@pytest.mark.parametrize("stretched", [False, True])
def test_a_model_that_learned_from_stretched_imagery_sees_a_dim_8_bit_copy_alike(stretched):
    dim, options = RGB // 4 + 20, ReadOptions(trained=ImageryProfile(stretched=stretched))
    deep = Pair.find(write("deep.tif", dim.astype(np.uint16) * 40 + 1000), "deep.tif").read_whole().images[0]
    pair = Pair.find(write("dim.tif", dim), "dim.tif", options)
    np.testing.assert_allclose(pair.read_whole().images[0], deep if stretched else dim.transpose(1, 2, 0), atol=1)
    assert profile_of([pair, pair, Pair.find("deep.tif", "deep.tif")]).stretched == stretched


@pytest.mark.parametrize("bands", [RGB, DEEP])
def test_one_image_reads_as_either_date_of_a_pair_and_is_never_registered(bands):
    name, findings = write("a.tif", bands, mask=~HOLE), []
    single = Pair.find(name, None, ReadOptions(register=True))
    images, valid = single.read_whole(findings.append)
    assert (single.images, Pair.find(name, name).images, findings) == (1, 2, [])
    np.testing.assert_array_equal(images, Pair.find(name, name).read_whole().images[:1])
    np.testing.assert_array_equal(valid, ~HOLE)
    assert {cutout.seen.images.shape for cutout in single.cutouts(32)} == {(1, 32, 32, 3)}
    assert not any(word in note for note in notes_on_imagery([single]) for word in ("before", "after", "grids"))
