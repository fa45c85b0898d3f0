"""Confidence, blending, the polygons' fields, and styles."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
import rasterio
import shapely
from PIL import Image

from quakecd.data.errors import InputError
from quakecd.data.io.review_settings import ReviewSettings, read_settings
from quakecd.maps.calibration import UNCALIBRATED, Calibration, tally
from quakecd.maps.summary import in_words
from stand_in import UTM, Brightening, predict, read, read_features, three_regions, write_dates

RENDER = Path(__file__).parents[3] / "tools" / "render_in_qgis.py"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_dates(three_regions())


def test_calibration_mends_an_overconfident_model():
    rng = np.random.default_rng(0)
    fitted, other = (tally(said, rng.random(len(said)) < said**2) for said in rng.random((2, 200_000)))
    assert UNCALIBRATED.expected_error(other) == pytest.approx(0.18, abs=0.005)  # The mean of p - p^2 over 0.1.
    assert Calibration.fit(fitted).expected_error(other) < 0.01


@pytest.mark.parametrize("overlap", [False, True])
def test_a_threshold_marks_exactly_what_the_calibrated_confidence_puts_over_it(overlap):
    halved = Brightening(calibration=Calibration((0.0, 1.0), (0.0, 0.5)))
    for threshold, regions in ((0.2, 3), (0.4, 2), (0.6, 0)):
        result = predict(halved, confidence="chance.tif", threshold=threshold, overlap=overlap)
        assert result["regions"] == regions
        np.testing.assert_array_equal(read() == 255, read("chance.tif") > np.float32(threshold))
    with rasterio.open("chance.tif") as raster:
        assert (raster.dtypes, raster.transform, raster.read(1).max()) == (("float32",), UTM["transform"], 0.5)


@pytest.mark.parametrize("calibrated", [False, True])
def test_confidence_that_is_not_calibrated_says_so_wherever_it_goes(calibrated):
    model = Brightening()
    model.review_settings = ReviewSettings(calibrated=calibrated)
    result = predict(model, polygons="change.gpkg")
    assert any("not calibrated" in note for note in result["notes"]) != calibrated
    assert result["calibrated"] == read_settings("change.gpkg").calibrated == calibrated
    predict(model, confidence="chance.tif")
    with rasterio.open("chance.tif") as raster:
        assert raster.tags()["QUAKECD_CALIBRATED"] == ("yes" if calibrated else "no")


def test_confidence_is_missing_where_the_map_is():
    triangle = shapely.Polygon([(500_000, 6_650_000), (500_090, 6_650_000), (500_000, 6_649_950)])
    crs = {"type": "name", "properties": {"name": UTM["crs"]}}
    Path("area.geojson").write_text(json.dumps(shapely.geometry.mapping(triangle) | {"crs": crs}))
    predict(confidence="chance.tif", aoi="area.geojson")
    assert 0.4 < (read() == 127).mean() < 0.6
    np.testing.assert_array_equal(np.isnan(read("chance.tif")), read() == 127)


@pytest.mark.parametrize("shape", [(200, 270), (40, 300), (24, 24)])
def test_overlap_closes_the_seams_of_a_model_that_is_blind_at_its_edges(shape):
    write_dates(np.full(shape, 100))
    predict(Brightening(margin=1))
    assert (read()[5:-8, 5:-8] == 255).all() == (max(shape) < 64)
    result = predict(Brightening(margin=1), overlap=True)
    assert (read()[5:-8, 5:-8] == 255).all()
    assert "Cloud, snow, season" in result["notes"][-1]


@pytest.mark.parametrize("name", ["change.gpkg", "change.geojson"])
def test_polygons_are_described_by_measurement_and_their_traces_are_flagged(name):
    result = predict(polygons=name)
    _, fields = read_features(name)
    assert fields["description"].tolist() == [
        "It covers 200 m², within 20 by 10 m, at the upper left of the map.",
        "It covers 64 m², within 8 by 8 m, at the bottom of the map.",
        "It covers 528 m², within 24 by 22 m, at the lower right of the map.",
    ]
    assert (fields["kind"].tolist(), set(fields["verdict"])) == (["built", "removed", "built"], {""})
    assert fields["confidence"] == pytest.approx([1, 0.9, 0.7], abs=0.12)
    assert fields["trace_agrees"].tolist() == [False] * 3  # The trace denies any change.
    lines = map(json.loads, Path("map.traces.jsonl").read_text().splitlines())
    assert [line["trace_agrees"] for line in lines] == [False, True, True, True, False, False]
    assert in_words(result) == in_words(predict()) == "3 region(s): 729 m² built in 2, 64 m² removed in 1."


def test_sizes_are_in_metres_where_pixels_are_not_square_on_the_ground():
    write_dates(three_regions(), {"crs": "EPSG:4326", "transform": rasterio.Affine(1e-5, 0, 10, 0, -1e-5, 60)})
    predict(polygons="change.gpkg")
    assert "within 22 by 22 m" in read_features("change.gpkg")[1]["description"][0]  # 40 by 20 pixels.


def test_simplified_outlines_are_valid_short_and_close():
    rows, columns = np.mgrid[:128, :192]
    ring = np.abs(np.abs(rows - 64) + np.abs(columns - 64) - 40) < 18
    write_dates(100 * (ring | ((rows // 4 == 5) & (columns // 4 == 40))))
    predict(polygons="stairs.gpkg")
    predict(polygons="clean.gpkg", simplify=True)
    (stairs, fields), (clean, same) = read_features("stairs.gpkg"), read_features("clean.gpkg")
    assert shapely.is_valid(clean).all()
    assert shapely.get_num_coordinates(clean).sum() < shapely.get_num_coordinates(stairs).sum() / 4
    assert (shapely.area(clean & stairs) / shapely.area(clean | stairs) > 0.88).all()
    assert same["pixels"].tolist() == fields["pixels"].tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": 1.5}, "between 0 and 1"),
        ({"threshold": float("nan")}, "between 0 and 1"),
        ({"simplify": True}, "needs --polygons"),
        ({"confidence": "chance.png"}, "End its name in .tif"),
        ({"confidence": "map.tif"}, "two names"),
        ({"confidence": "after.tif"}, "is an input"),
        ({"page": "page.pdf"}, "End it in .html"),
    ],
)
def test_a_bad_option_is_refused_and_nothing_is_written(options, message):
    with pytest.raises(InputError, match=message):
        predict(**options)
    assert sorted(path.name for path in Path().iterdir()) == ["after.tif", "before.tif"]


def test_a_style_that_the_user_saved_is_kept():
    Path("map.qml").write_text("<qgis/>")
    predict()
    assert Path("map.qml").read_text() == "<qgis/>"


@pytest.mark.slow
@pytest.mark.parametrize("layer", ["map.tif", "chance.tif", "change.gpkg", "map.geojson"])
def test_qgis_shows_the_imagery_wherever_nothing_changed(layer):
    if not Path("/usr/lib/python3/dist-packages/qgis").exists():
        pytest.skip("no QGIS: install Debian's python3-qgis")
    predict(confidence="chance.tif", polygons="change.gpkg" if layer == "change.gpkg" else "map.geojson")
    subprocess.run(["/usr/bin/python3", RENDER, "drawn.png", "before.tif", "before.tif"], check=True)
    bare = np.array(Image.open("drawn.png").convert("RGB").resize((192, 128)), int)
    subprocess.run(["/usr/bin/python3", RENDER, "drawn.png", "before.tif", layer], check=True)
    drawn = np.array(Image.open("drawn.png").convert("RGB").resize((192, 128)), int)
    assert (drawn[50, 100] == bare[50, 100]).all()
    assert drawn[18, 28, 0] > drawn[18, 28, 2] + 30
    assert (drawn[88, 92, 2] > drawn[88, 92, 0] + 30) == (not layer.endswith(".tif"))  # Removed is blue.
    assert set(np.unique(read())) == {0, 255}
