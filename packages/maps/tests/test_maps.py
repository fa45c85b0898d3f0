"""From rasters to maps and polygons, with a model that marks what differs."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pyogrio
import pytest
import rasterio
import rasterio.shutil
import shapely
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from rasterio import Affine, features, warp
from rasterio.windows import Window
from scipy import ndimage

from quakecd.codec import Status
from quakecd.data.errors import InputError
from quakecd.data.io.bands import Bands
from quakecd.data.io.labels import read_label
from quakecd.data.io.options import ImageryProfile, ReadOptions
from quakecd.data.io.review_settings import ReviewSettings
from quakecd.eval import scoring
from quakecd.eval.metrics import Counts, summarise
from quakecd.eval.scoring import score_files
from quakecd.maps import polygons
from quakecd.maps.calibration import UNCALIBRATED
from quakecd.maps.detection import cut_arrays, detect
from quakecd.maps.folders import predict_files
from quakecd.maps.prediction import Prediction
from quakecd.maps.regions import RegionFinder
from quakecd.maps.summary import in_words

UTM = {"crs": "EPSG:32633", "transform": Affine(0.5, 0, 500_000, 0, -0.5, 6_650_000)}
CHANGE = np.zeros((100, 150), bool)
CHANGE[20:70, 50:100] = CHANGE[90:94, 4:8] = True  # The first lies in six windows.
CHANGE[40:44, 70:74] = False


class Differences:
    """Its windows are numbered as they come, in their trace."""

    window, batch, profile = 32, 8, ImageryProfile()
    images, review_settings = 2, ReviewSettings()
    fingerprint, grain, calibration, terms, turns, close_ups = "one model", 1, UNCALIBRATED, None, False, False

    def __init__(self, fails=()):
        self.fails, self.batches = fails, []

    def __call__(self, pairs, prompts):
        numbers = sum(self.batches) + np.arange(len(pairs))
        self.batches.append(len(pairs))
        failed = np.isin(numbers, self.fails)
        masks = (np.abs(pairs[:, 0].astype(int) - pairs[:, 1]) > 60).any(-1) & ~failed[:, None, None]
        traces = [f'<b>"{number}"\n\u00e9' for number in numbers]
        return Prediction(masks, failed * Status.TRUNCATED, traces)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, values, place=UTM, **profile):
    """A grey raster."""
    Path(name).parent.mkdir(exist_ok=True)
    with rasterio.open(name, "w", None, *values.shape[::-1], 1, dtype="uint8", **place, **profile) as raster:
        raster.write(values.astype(np.uint8), 1)
    return Path(name)


def write_dates(change=CHANGE, place=UTM, seen=True):
    write("before.tif", np.full(change.shape, 50), place)
    write("after.tif", (50 + 150 * change) * seen, place, nodata=0)


def predict(output="map.tif", model=None, dates=("before.tif", "after.tif"), bands=None, resolution=None, **others):
    options = ReadOptions.parse(bands=bands, resolution=resolution, register=False)
    options = dataclasses.replace(options, resample=others.pop("resample", True))
    return predict_files(lambda: model or Differences(), *dates, Path(output), options=options, **others)


def read(name="map.tif"):
    with rasterio.open(name) as raster:
        return raster.read(1, masked=True), raster.transform


def read_features(name, layer="change"):
    about, _, shapes, columns = pyogrio.raw.read(name, layer=layer)
    return shapely.from_wkb(shapes), dict(zip(about["fields"], columns, strict=True))


@pytest.mark.parametrize("shape", [(1, 1), (255, 257), (256, 256), (600, 1), (3, 2400)])
def test_every_pixel_of_any_size_is_mapped_in_its_place(shape):
    change, model = np.random.default_rng(0).random(shape) < 0.5, Differences()
    model.window = 256
    write_dates(change)
    assert predict(model=model)["changed_share"] == change.mean()
    np.testing.assert_array_equal(read()[0].filled(), 255 * change)


def test_a_scene_is_read_in_small_parts_as_the_model_asks_for_them(monkeypatch):
    model, reads, values = Differences(), [], Bands.values

    def spy(bands, window):
        reads.append((window.height * window.width, len(model.batches)))
        return values(bands, window=window)

    monkeypatch.setattr(Bands, "values", spy)
    monkeypatch.setattr("quakecd.data.io.date_reader.SMALL", 0)
    monkeypatch.setattr("quakecd.data.io.fill_search.BLOCKS", 2)
    write_dates(np.zeros((64, 1024), bool))
    predict(model=model)
    for_fill, windows = reads[:10], reads[10:]
    assert for_fill == [(16 * 16, 0)] * 4 + [(64 * 256, 0)] * 2 + [(16 * 16, 0)] * 4  # The later date has a mask.
    assert [size for size, _ in windows] == [8 * 32 * 32] * 16
    assert all(0 <= number // 2 - batches_done <= 1 for number, (_, batches_done) in enumerate(windows))


def test_a_scene_too_large_to_read_whole_is_mapped():
    for name in ("before.tif", "after.tif"):
        with rasterio.open(
            name, "w", None, 10**5, 10**5, 1, dtype="uint8", tiled=True, sparse_ok=True, **UTM
        ) as raster:
            raster.write(np.uint8(50 + 150 * CHANGE * ("after" in name)), 1, window=Window(99_000, 90_000, 150, 100))
    predict(aoi=(549_500, 6_604_950, 549_575, 6_605_000))
    np.testing.assert_array_equal(read()[0].filled(), 255 * CHANGE)


@pytest.mark.slow
def test_a_map_is_a_fresh_lossless_cog_with_colours_on_the_grid_of_its_input():
    change = np.kron(CHANGE, np.ones((8, 8), bool))
    write("before.tif", np.full(change.shape, 50), compress="jpeg")
    write("after.tif", 50 + 150 * change, compress="jpeg")
    predict()
    with rasterio.open("map.tif") as raster:
        assert (raster.crs, raster.transform, raster.nodata) == (UTM["crs"], UTM["transform"], 127)
        assert raster.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
        assert raster.compression.name == "deflate"
        assert raster.colormap(1)[255] == (255, 48, 32, 255)
    with rasterio.open("map.tif", overview_level=0) as overview:
        assert set(np.unique(overview.read())) == {0, 255}
    np.testing.assert_array_equal(read_label(Path("map.tif")).change, change)
    assert sorted(path.name for path in Path().glob("*map*")) == ["map.qml", "map.tif", "map.traces.jsonl"]


def test_a_png_is_plain_grey_and_alone():
    write_dates(place={})
    predict("map.png")
    np.testing.assert_array_equal(Image.open("map.png").convert("L"), 255 * CHANGE)
    assert sorted(path.name for path in Path().glob("*map*")) == ["map.png", "map.traces.jsonl"]


@pytest.mark.parametrize(("name", "place"), [("map.tif", UTM), ("map.png", UTM), ("map.png", {})])
def test_no_answer_is_nodata_and_a_score_counts_failures_but_not_missing_imagery(name, place, monkeypatch):
    seen = np.random.default_rng(0).random(CHANGE.shape) < 0.8
    seen[96:] = False
    write_dates(place=place, seen=seen)
    result = predict(name, Differences(fails=range(6, 12)))
    assert {status: n for status, n in result["windows"].items() if n} == {"VALID": 9, "TRUNCATED": 6, "NO_IMAGERY": 5}
    windows = [json.loads(line) for line in Path("map.traces.jsonl").read_text().splitlines()]
    place_of_ninth = {"format": 1, "top": 32, "left": 128, "height": 32, "width": 22}
    assert windows[9] == place_of_ninth | {"status": "TRUNCATED", "trace": '<b>"9"\n\u00e9', "trace_agrees": None}

    dates = [np.uint8(values * seen)[..., None].repeat(3, -1) for values in (50, 50 + 150 * CHANGE)]
    direct = detect(Differences(fails=range(6, 12)), cut_arrays(dates, 32))
    np.testing.assert_array_equal(read(name)[0].mask, ~(direct.answered & seen))
    expected = summarise([Counts.of(direct.change, CHANGE, seen)])
    assert 0 < expected["accumulated"]["recall"] < 0.5
    assert score_files(Path(name), write("label.tif", CHANGE, place)) == expected
    monkeypatch.setattr(scoring, "PIXELS_AT_ONCE", 4000)
    assert score_files(Path(name), Path("label.tif")) == expected


def test_a_map_whose_windows_all_failed_does_not_say_that_nothing_changed():
    write_dates()
    result = predict(model=Differences(fails=range(20)))
    assert (result["changed_share"], in_words(result)) == (None, "Nothing could be mapped.")


def test_the_nodata_of_another_program_is_no_change_and_a_later_format_is_refused():
    mask = write("mask.tif", np.where(CHANGE, 9, 0), nodata=9)
    assert score_files(mask, write("label.tif", CHANGE))["per_changed_image"]["recall"] == 0
    with rasterio.open(mask, "r+") as raster:
        raster.update_tags(QUAKECD_FORMAT=2)
    with pytest.raises(InputError, match="has format 2"):
        score_files(mask, Path("label.tif"))


def test_only_what_is_marked_changed_or_unchanged_is_scored():
    unchanged = np.zeros_like(CHANGE)
    unchanged[:5] = True
    files = write("all.tif", np.full(CHANGE.shape, 255)), write("changed.tif", CHANGE)
    scores = score_files(*files, ReadOptions(unchanged=write("unchanged.tif", unchanged)))
    assert scores["accumulated"]["precision"] == CHANGE.sum() / (CHANGE.sum() + 750)


def test_shifted_dates_are_mapped_and_scored_over_their_overlap():
    ground = np.random.default_rng(0).integers(0, 100, CHANGE.shape)
    write("before.tif", ground[:, :120])
    write("after.tif", (ground + 150 * CHANGE)[10:, 30:], UTM | {"transform": shifted(30, 10)})
    assert "overlap of 90 x 90 pixels" in predict()["notes"][1]
    values, transform = read()
    assert transform == shifted(30, 10)
    np.testing.assert_array_equal(values.filled(), 255 * CHANGE[10:, 30:120])
    assert score_files(Path("map.tif"), write("label.tif", CHANGE))["accumulated"]["f1"] == 1
    with pytest.raises(InputError, match="does not overlap"):
        score_files(Path("map.tif"), write("far.tif", CHANGE[:90, :90], UTM | {"crs": "EPSG:32634"}))


def shifted(columns, rows):
    return UTM["transform"] @ Affine.translation(columns, rows)


def test_an_area_of_interest_limits_the_work():
    write_dates()
    corners = [UTM["transform"] @ corner for corner in [(10, 4), (140.2, 4), (10, 100)]]
    triangle = shapely.Polygon(corners)
    Path("aoi.geojson").write_text(json.dumps(warp.transform_geom(UTM["crs"], "EPSG:4326", triangle)))
    model = Differences()
    predict(model=model, aoi="aoi.geojson")
    values, transform = read()
    assert (values.shape, transform) == ((96, 130), shifted(10, 4))
    inside = features.rasterize([triangle], values.shape, transform=transform) > 0
    np.testing.assert_array_equal(values.filled(), np.where(inside, 255 * CHANGE[4:, 10:140], 127))
    assert sum(model.batches) == 10  # Of 15.

    predict("box.tif", aoi="500020,6649960,500060,6649990")
    np.testing.assert_array_equal(read("box.tif")[0].filled(), 255 * CHANGE[20:80, 40:120])


@pytest.mark.parametrize(("metres", "windows"), [(1, 2 * 3), (0.125, 13 * 19), (0.3, 6 * 8)])
def test_a_resampled_scene_is_mapped_on_its_own_grid(metres, windows):
    write_dates()
    result = predict(resolution=metres, polygons=Path("change.gpkg"))
    assert result["windows"]["VALID"] == windows
    values, transform = read()
    assert transform == UTM["transform"]
    np.testing.assert_array_equal(values.filled(), 255 * CHANGE)
    assert sorted(read_features("change.gpkg")[1]["pixels"]) == [16, 2484]


@pytest.mark.parametrize(
    ("pixel", "resolution", "warning"),
    [(0.3, None, ""), (0.1, None, ""), (0.1, 0.1, "at 0.1 m"), (1, None, ""), (2, 2, "at 2 m")],
)
def test_a_resolution_far_from_the_models_is_warned_of(pixel, resolution, warning):
    write_dates(CHANGE[:20, :20], UTM | {"transform": UTM["transform"] @ Affine.scale(2 * pixel)})
    told, model = [], Differences()
    model.profile = ImageryProfile(pixel_size=0.5)
    assert predict(model=model, resolution=resolution, tell=told.append)["notes"] == told
    assert [warning in note for note in told if note.startswith("warning")] == [True] * bool(warning)


# At 60 degrees north, a degree is 111,412 m of latitude and 55,800 m of longitude, and Web Mercator doubles lengths.
@pytest.mark.parametrize(
    ("name", "crs", "transform", "pixel_area"),
    [
        ("change.gpkg", *UTM.values(), 0.25),
        ("change.geojson", *UTM.values(), 0.25),
        ("change.gpkg", UTM["crs"], UTM["transform"] @ Affine.rotation(30), 0.25),
        ("change.gpkg", "EPSG:4326", Affine(1e-5, 0, 15, 0, -1e-5, 60), 1.11412 * 0.558),
        ("change.geojson", "EPSG:3857", Affine(1, 0, 0, 0, -1, 8_399_738), 0.25),
        ("change.gpkg", "EPSG:2263", Affine(1, 0, 1e6, 0, -1, 2e5), 0.3048**2),
    ],
)
def test_polygons_are_whole_and_lie_on_the_map_with_square_metres(name, crs, transform, pixel_area):
    write_dates(place={"crs": crs, "transform": transform})
    assert predict(polygons=Path(name), resample=False)["polygons"] == 2
    shapes, fields = read_features(name)
    written_in = pyogrio.read_info(name, layer="change")["crs"]
    assert written_in == ("EPSG:4326" if name.endswith("json") else crs)
    burnt = features.rasterize(warp.transform_geom(written_in, crs, list(shapes)), CHANGE.shape, transform=transform)
    np.testing.assert_array_equal(burnt, CHANGE)
    assert shapely.get_num_coordinates(shapes).tolist() == [10, 5]
    np.testing.assert_allclose(fields["area_m2"], np.array([2484, 16]) * pixel_area, rtol=0.01)
    assert fields["trace"].tolist() == ['<b>"7"\n\u00e9', '<b>"10"\n\u00e9']


@pytest.mark.parametrize(("min_area", "kept"), [(3.9, [2484, 16]), (4.1, [2484]), (999, [])])
def test_small_polygons_are_left_out_and_every_window_is_kept(min_area, kept, monkeypatch):
    monkeypatch.setattr(polygons, "FEATURES_AT_ONCE", 7)
    name = "change.gpkg"
    write_dates()
    predict(model=Differences(fails=[19]), polygons=Path(name), min_area=min_area)
    assert read_features(name)[1]["pixels"].tolist() == kept
    shapes, windows = read_features(name, "windows")
    assert windows["status"].tolist() == ["VALID"] * 19 + ["TRUNCATED"]
    assert shapely.area(shapes).sum() == CHANGE.size / 4


def test_no_change_is_an_empty_collection():
    write_dates(CHANGE & False)
    predict(polygons=Path("change.geojson"))
    assert json.loads(Path("change.geojson").read_text())["features"] == []


@given(st.integers(0, 999), st.integers(1, 20), st.integers(1, 20), st.integers(2, 7))
def test_regions_are_those_of_the_whole_map_however_it_is_cut(seed, height, width, side):
    change = np.random.default_rng(seed).random((height, width)) < 0.6
    finder, regions = RegionFinder(change.shape), []
    for top, left in np.ndindex(-(-height // side), -(-width // side)):
        part = change[top * side :, left * side :][:side, :side]
        place = Window(left * side, top * side, *part.shape[::-1])
        regions += finder.add(place, Prediction(part))
    labels, count = ndimage.label(change)
    assert len(regions) == count
    for region in regions:
        assert region.outline().is_valid
        inside = features.rasterize([region.outline()], change.shape) > 0
        np.testing.assert_array_equal(inside, labels == labels[inside][0])
        assert (region.pixels, region.means.confidence) == (inside.sum(), 1)
        assert (region.means.column, region.means.row) == pytest.approx(region.outline().centroid.coords[0])


def write_folders(*widths):
    for number, width in enumerate(widths):
        place = UTM | {"crs": f"EPSG:{32633 + number}"}
        write(f"a/{number}.tif", np.full((8, 8), 50), place)
        write(f"b/{number}.tif", np.full((8, width), 200), {})
    return "a", "b"


def test_small_pairs_share_batches_and_one_file_of_polygons():
    model = Differences()
    predict("out", model, write_folders(8, 8, 8), polygons=Path("out/all.gpkg"))
    assert model.batches == [3]
    shapes, fields = read_features("out/all.gpkg")
    assert fields["image"].tolist() == ["0", "1", "2"]
    assert np.diff(shapely.bounds(shapes)[:, 0]).min() > 300_000  # Each is in the next zone.
    assert read("out/2.tif")[0].all()


def test_a_bad_pair_is_found_before_the_model_loads():
    with pytest.raises(InputError, match=r"1\.tif is 8 x 9"):
        predict_files(pytest.fail, *write_folders(8, 9), Path("out"))


def test_a_file_that_fails_midway_is_named_and_leaves_nothing():
    write_dates()
    Path("before.tif").write_bytes(Path("before.tif").read_bytes()[:-900])
    with pytest.raises(InputError, match=r"before\.tif cannot be read"):
        predict(polygons=Path("new/change.gpkg"))
    assert sorted(path.name for path in Path().iterdir()) == ["after.tif", "before.tif"]


def test_dates_with_no_imagery_in_common_are_refused():
    write_dates(seen=False)
    with pytest.raises(InputError, match="no pixel with imagery in common"):
        predict()
    assert not Path("map.tif").exists()


def test_an_area_with_no_imagery_is_named_as_the_cause():
    write_dates(seen=np.indices(CHANGE.shape)[0] >= 40)
    with pytest.raises(InputError, match=r"in common within --aoi\. Check the nodata values\.$"):
        predict(aoi=(500_000, 6_649_990, 500_010, 6_650_000))


@pytest.mark.parametrize("name", ["map.tif", "map.traces.jsonl", "change.gpkg"])
def test_an_output_is_overwritten_only_when_asked(name):
    write_dates()
    for file in (name, f"{name}.aux.xml"):
        Path(file).write_text("old")
    with pytest.raises(InputError, match=f"{name} already exists.*--overwrite"):
        predict(polygons=Path("change.gpkg"))
    assert Path(name).read_text() == "old"
    predict(polygons=Path("change.gpkg"), overwrite=True)
    assert Path(name).read_bytes() != b"old"
    assert not Path(f"{name}.aux.xml").exists()


def test_no_output_replaces_what_an_input_reads():
    write_dates()
    rasterio.shutil.copy("after.tif", "inner.vrt", driver="VRT")
    Path("outer.vrt").write_text(Path("inner.vrt").read_text().replace("after.tif", "inner.vrt"))
    Path("config.json").write_text("{}")
    with pytest.raises(InputError, match=r"after\.tif already exists, and is an input"):
        predict("after.tif", dates=("before.tif", "outer.vrt"), overwrite=True)
    with pytest.raises(InputError, match=r"config\.json already exists, and is an input"):
        predict(polygons=Path("config.json"), model_files=[Path("config.json")], overwrite=True)

    dates = write_folders(8)
    Path("out").mkdir()
    Path("b/0.tif").rename("out/0.tif")
    Path("b/0.tif").symlink_to("../out/0.tif")
    with pytest.raises(InputError, match=r"out/0\.tif already exists, and is an input"):
        predict("out", dates=dates, overwrite=True)


def test_a_second_command_cannot_write_the_same_map():
    def load_while_another_starts():
        with pytest.raises(InputError, match="Another command is writing"):
            predict(overwrite=True)
        return Differences()

    write_dates()
    predict_files(load_while_another_starts, "before.tif", "after.tif", Path("map.tif"))
    np.testing.assert_array_equal(read()[0].filled(), 255 * CHANGE)


def test_the_model_names_the_bands_that_the_file_does_not():
    model = Differences()
    model.profile = ImageryProfile(bands=("5",), band_count=5)
    for name, last in (("before.tif", 50 + 0 * CHANGE), ("after.tif", 50 + 150 * CHANGE)):
        with rasterio.open(name, "w", None, 150, 100, 5, dtype="uint8", **UTM) as raster:
            raster.write(np.uint8(last), 5)
    predict(model=model)
    np.testing.assert_array_equal(read()[0].filled(), 255 * CHANGE)
    with pytest.raises(InputError, match=r"5 bands.*--bands"):
        predict("other.tif")


def test_fill_is_not_change_and_is_reported():
    write_dates()
    write("after.tif", np.where(np.arange(150) < 110, 50 + 150 * CHANGE, 255))
    assert "The value 255 in after.tif is taken for fill" in predict()["notes"][-1]
    np.testing.assert_array_equal(read()[0].filled(), np.where(np.arange(150) < 110, 255 * CHANGE, 127))


def test_a_date_that_is_white_all_over_is_refused_with_the_cause():
    write_dates()
    write("after.tif", np.full_like(CHANGE, 255, int))
    with pytest.raises(InputError, match=r"255 in after\.tif is taken for fill"):
        predict()


def test_geojson_of_a_sites_own_coordinates_stays_in_them():
    write_dates(place=UTM | {"crs": 'LOCAL_CS["site",UNIT["metre",1]]'})
    assert "in its own coordinates" in predict(polygons=Path("change.geojson"))["notes"][-1]
    burnt = features.rasterize(read_features("change.geojson")[0], CHANGE.shape, transform=UTM["transform"])
    np.testing.assert_array_equal(burnt, CHANGE)


@pytest.mark.parametrize(
    ("crs", "transform"),
    [("EPSG:32760", Affine(1, 0, 819_380, 0, -1, 8_118_200)), ("EPSG:4326", Affine(1e-5, 0, 179.9992, 0, -1e-5, -17))],
)
def test_polygons_across_the_antimeridian_are_cut_there_and_read_back_whole(crs, transform):
    write_dates(place={"crs": crs, "transform": transform})
    predict(polygons=Path("change.geojson"))
    west, _, east, _ = shapely.bounds(shapely.get_parts(read_features("change.geojson")[0])).T
    assert (west.min(), east.max(), len(west)) == (-180, 180, 3)
    assert (east - west).max() < 0.001
    as_labels = ReadOptions(change_values=("polygons",))
    assert score_files(Path("map.tif"), Path("change.geojson"), as_labels)["accumulated"]["f1"] == 1


def test_overwriting_a_folder_keeps_its_other_files():
    write("out/0.tif", np.zeros((8, 8)))
    write("out/mine.tif", np.zeros((8, 8)))
    predict("out", dates=write_folders(8), overwrite=True)
    assert read("out/0.tif")[0].all()
    assert Path("out/mine.tif").exists()


@pytest.mark.parametrize(
    ("dates", "bands", "pixel_area", "labels"),
    [
        (["oscd-bercy/before/*", "oscd-bercy/after/*"], "B04,B03,B02", 12.945 * 8.539, ["oscd-bercy/bercy-cm.tif"]),
        (["taizhou/2000TM", "taizhou/2003TM"], "3,2,1", 900, ["taizhou/change.bmp", "taizhou/unchanged.bmp"]),
    ],
)
@pytest.mark.slow
def test_sentinel_and_landsat_run_as_they_come(real_data, dates, bands, pixel_area, labels):
    dates = [real_data / date for date in dates]
    predict(dates=dates, bands=bands, polygons=Path("change.gpkg"))
    with rasterio.open(min(dates[0].parent.glob(dates[0].name))) as source, rasterio.open("map.tif") as raster:
        assert (raster.crs.to_epsg(), raster.transform) == (source.crs.to_epsg(), source.transform)
        assert raster.shape == source.shape
        changed = np.count_nonzero(raster.read(1) == 255)
    assert changed > 50
    assert read_features("change.gpkg")[1]["area_m2"].sum() == pytest.approx(changed * pixel_area, rel=0.01)
    label, *unchanged = (real_data / label for label in labels)
    chance = read_label(label).change.mean()
    assert (
        score_files(Path("map.tif"), label, ReadOptions(unchanged=next(iter(unchanged), None)))["accumulated"][
            "precision"
        ]
        > 2 * chance
    )


@pytest.mark.parametrize(("name", "labels", "pairs"), [("cdd", "OUT", 3), ("dsifn", "label", 10)])
@pytest.mark.slow
def test_folders_of_small_pairs_run_as_they_come(real_data, name, labels, pairs):
    predict("out", dates=[real_data / name / date for date in "AB"])
    scores = score_files(Path("out"), real_data / name / labels)
    assert scores["images"] == pairs
    assert scores["accumulated"]["recall"] > 0.1
