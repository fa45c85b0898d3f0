"""Verdicts as labels, and carried over to a new map."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyogrio
import pytest
import shapely

from quakecd.data.corpus.building import build_corpus
from quakecd.data.errors import InputError
from quakecd.data.io.options import AS_IS, ReadOptions, SinglePair
from quakecd.data.io.pairs import Pair
from quakecd.data.io.review_settings import ReviewSettings, read_settings
from quakecd.maps.folders import predict_files
from quakecd.maps.prediction import Prediction
from stand_in import (
    GREY,
    SMALL,
    SURE,
    UNSURE,
    UTM,
    Bright,
    Brightening,
    predict,
    read_features,
    three_regions,
    truth_of,
    write_dates,
)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_dates(three_regions())


def edited(verdicts, drawn=None):
    """The GeoPackage as QGIS leaves it: a new feature has no values."""
    predict(polygons="change.gpkg")
    shapes, fields = read_features("change.gpkg")
    fields["verdict"] = np.array(verdicts, object)
    layer = {"layer": "change", "geometry_type": "Polygon", "crs": UTM["crs"]}
    pyogrio.raw.write("change.gpkg", shapely.to_wkb(shapes), list(fields.values()), list(fields), **layer)
    if drawn:
        pyogrio.raw.write("change.gpkg", shapely.to_wkb([drawn]), [], [], append=True, **layer)
    assert len(pyogrio.list_layers("change.gpkg")) == 3
    return "change.gpkg"


def test_an_edited_geopackage_gives_drawn_polygons_as_change_and_the_rest_as_unknown():
    new = np.zeros_like(SURE)
    new[40:60, 100:120] = True
    labels = edited([" Accepted", "reject", None], shapely.box(500_050, 6_649_970, 500_060, 6_649_980))
    np.testing.assert_array_equal(truth_of(labels), [SURE | new, SURE | SMALL | new])

    lower = np.zeros_like(SURE)
    lower[64:] = True
    write_dates(lower * (255 - GREY) - ~lower * GREY, names=("unused.tif", "complete.tif"))
    np.testing.assert_array_equal(truth_of(labels, "complete.tif").known, SURE | new | (lower & ~UNSURE))


def test_a_corpus_of_a_review_keeps_the_ground_between_and_holds_some_out():
    pair = SinglePair("before.tif", "after.tif", edited(["accepted", "rejected", "accepted"]))
    corpus = build_corpus([pair], Path("corpus"), side=64, keep_leaks=True)
    assert corpus.sources["before.tif"].reviewed
    assert sorted(entry.split for entry in corpus.entries if entry.changed) == ["train", "val"]
    for window in map(corpus.window, corpus.entries):
        assert set(np.unique(window.pair[:, ~window.known])) == {GREY}


@pytest.mark.parametrize(("verdict", "message"), [("", "has a verdict yet"), ("maybe", "has the verdict 'maybe'")])
def test_a_review_with_no_verdict_or_a_strange_one_is_refused(verdict, message):
    with pytest.raises(InputError, match=message):
        build_corpus([SinglePair("before.tif", "after.tif", edited([verdict, "", ""]))], Path("corpus"))


def test_geojson_that_was_never_reviewed_is_refused():
    predict(polygons="change.geojson")
    with pytest.raises(InputError, match="has a verdict yet"):
        truth_of("change.geojson")
    change, known = SURE | SMALL | UNSURE, np.ones_like(SURE)

    content = json.loads(Path("change.geojson").read_text())
    for feature in content["features"]:
        feature["properties"] = {"verdict": "guilty"}  # Another program's field of that name.
    Path("other.geojson").write_text(json.dumps(content))
    np.testing.assert_array_equal(truth_of("other.geojson"), [change, known])


@pytest.mark.parametrize(("verdict", "drawn"), [("rejected", False), ("rejectd", False), ("", True)])
def test_not_even_overwrite_replaces_a_reviewers_work(verdict, drawn):
    predict(polygons=edited([""] * 3))
    name = edited([verdict, "", ""], drawn and shapely.box(500_050, 6_649_970, 500_060, 6_649_980))
    kept = Path(name).read_bytes()
    with pytest.raises(InputError, match="never overwritten"):
        predict(polygons=name)
    assert Path(name).read_bytes() == kept


def test_verdicts_that_are_given_during_a_prediction_are_kept():
    def load():
        Path("change.geojson").write_text(reviewed)
        return Brightening()

    predict(polygons="change.geojson")
    reviewed = json.dumps(json.loads(Path("change.geojson").read_text())).replace(
        '"verdict": ""', '"verdict": "accept"'
    )
    with pytest.raises(InputError, match="never overwritten"):
        predict_files(load, "before.tif", "after.tif", Path("map.tif"), polygons=Path("change.geojson"), overwrite=True)
    assert Path("change.geojson").read_text() == reviewed


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # A Shapefile cuts names and text short.
@pytest.mark.parametrize("name", ["change.gpkg", "change.geojson"])
def test_polygons_carry_their_settings_into_any_format(name):
    def as_shapefile(prompt):
        model.review_settings = ReviewSettings(model="mine", prompt=prompt)
        paths = {"output": Path("map.tif"), "polygons": Path(name)}
        predict_files(lambda: model, "before.tif", "after.tif", options=options, overwrite=True, **paths)
        assert read_settings(name).prompt == prompt
        shapes, fields = read_features(name)
        columns = list(fields.values()), [field.upper() for field in fields]
        pyogrio.raw.write("saved.shp", shapely.to_wkb(shapes), *columns, geometry_type="Polygon", crs=UTM["crs"])
        return "saved.shp"

    model, options = Brightening(), ReadOptions.parse(bands="1", resolution=1, nodata="none", register=False)
    settings = read_settings(as_shapefile('"крыши"'))
    assert (settings.model, settings.prompt, settings.filling(AS_IS)) == ("mine", '"крыши"', options)
    assert settings.filling(ReadOptions(resolution=2)).resolution == 2
    with pytest.raises(InputError, match="cut short"):
        read_settings(as_shapefile("roofs " * 50))
    assert read_settings("map.tif") is None


@pytest.mark.parametrize(
    ("model", "after", "message"), [(Bright, "after.tif", "reads one image"), (Brightening, None, "compares two dates")]
)
def test_the_wrong_number_of_images_is_refused(model, after, message):
    with pytest.raises(InputError, match=message):
        predict(model(), ("before.tif", after))
    assert sorted(path.name for path in Path().iterdir()) == ["after.tif", "before.tif"]


def box(left, top, right, bottom):
    """From pixels."""
    return shapely.box(*UTM["transform"] @ (left, bottom), *UTM["transform"] @ (right, top))


def with_drawn(name, shape, verdict):
    layer = {"layer": "change", "geometry_type": "Polygon", "crs": UTM["crs"], "append": True}
    pyogrio.raw.write(name, shapely.to_wkb([shape]), [np.array([verdict], object)], ["verdict"], **layer)
    return name


class Partial(Brightening):
    """Its outlines differ: it misses every fourth column of leaves, so regions come in parts."""

    def __call__(self, pairs, prompts):
        answer = super().__call__(pairs, prompts)
        return Prediction(answer.mask & (np.arange(64) // 4 % 4 > 0), *answer[1:5])


def test_a_checked_area_is_no_change_but_for_the_polygons_in_it():
    labels = with_drawn(edited(["accepted", "", ""], box(100, 40, 120, 60)), box(0, 0, 128, 128), "Checked area")
    drawn, left = np.zeros_like(SURE), np.zeros_like(SURE)
    drawn[40:60, 100:120] = left[:, :128] = True
    np.testing.assert_array_equal(truth_of(labels), [SURE | drawn, left & ~SMALL])
    Path(labels).unlink()
    with pytest.raises(InputError, match="is the model's"):
        build_corpus([SinglePair("before.tif", "after.tif", edited(["checked area", "", ""]))], Path("corpus"))


@pytest.mark.parametrize("name", ["again.gpkg", "again.geojson"])
def test_verdicts_go_to_the_regions_that_they_overlap_and_drawn_polygons_go_whole(name):
    review = edited(["accepted", "rejected", ""], box(100, 40, 120, 60))
    shutil.copy("before.tif", "early.tif")
    result = predict(Partial(), ("early.tif", "after.tif"), "other.tif", polygons=name, verdicts=review)
    assert result["verdicts"] == {"placed": 3, "unplaced": 0, "regions": 4}
    drawn, kept = np.zeros_like(SURE), np.arange(192) // 4 % 4 > 0
    drawn[40:60, 100:120] = True
    np.testing.assert_array_equal(truth_of(name), [SURE & kept | drawn, (SURE | SMALL) & kept | drawn])


def test_a_verdict_with_no_region_left_is_counted_and_a_region_with_two_gets_neither():
    review = edited(["accepted", "rejected", "accepted"])
    result = predict(polygons="large.gpkg", min_area=100, verdicts=review)
    assert result["verdicts"] == {"placed": 2, "unplaced": 1, "regions": 2}
    assert "1 could not be placed" in result["notes"][-1]

    class Joining(Brightening):
        def __call__(self, pairs, prompts):
            answer = super().__call__(pairs, prompts)
            return Prediction(answer.mask | answer.mask.any(2, keepdims=True), *answer[1:5])

    predict(Joining(), polygons="joined.gpkg", verdicts=review)
    assert read_features("joined.gpkg")[1]["verdict"].tolist() == ["accepted", ""]


def test_a_new_region_in_a_checked_area_is_rejected_but_not_one_that_was_never_judged():
    predict(polygons="change.gpkg", min_area=100)
    review = with_drawn("change.gpkg", box(0, 64, 192, 128), "checked area")
    predict(polygons="again.gpkg", verdicts=review)
    assert read_features("again.gpkg")[1]["verdict"].tolist() == ["", "rejected", "", "checked area"]
    np.testing.assert_array_equal(truth_of("again.gpkg"), truth_of(review))


@pytest.mark.parametrize("model", [Brightening, Partial])
def test_accepted_ground_never_becomes_no_change_as_its_region_shrinks_or_goes(model):
    review = with_drawn(edited(["accepted"] * 3), box(0, 0, 192, 128), "checked area")
    predict(model(), polygons="again.gpkg", threshold=0.8, verdicts=review)
    change, known = truth_of("again.gpkg")
    np.testing.assert_array_equal(known & ~change, ~(SURE | SMALL | UNSURE))


def test_the_same_outline_keeps_its_verdict_whatever_was_drawn_in_it():
    review = edited(["rejected", "", ""], box(10, 10, 40, 26))
    predict(polygons="again.gpkg", verdicts=review)
    np.testing.assert_array_equal(truth_of("again.gpkg"), truth_of(review))


def test_a_review_does_not_label_other_imagery_of_the_same_ground():
    review = edited(["accepted", "", ""])
    write_dates(three_regions()[::-1])
    with pytest.raises(InputError, match="a review of other imagery"):
        build_corpus([SinglePair("before.tif", "after.tif", review)], Path("corpus"))


def test_verdicts_stay_with_their_own_scene_of_a_folder():
    for number, brighter in enumerate((0, 1)):
        write_dates(three_regions() + brighter, {}, (f"A/{number}.tif", f"B/{number}.tif"))
    predict(dates=("A", "B"), output="maps", polygons="change.geojson")
    review = json.loads(Path("change.geojson").read_text())
    review["features"][0]["properties"]["verdict"] = "accepted"
    Path("review.geojson").write_text(json.dumps(review))
    for date in "AB":
        Path(date, "0.tif").rename(Path(date, "2.tif"))
    predict(dates=("A", "B"), output="again", polygons="again.gpkg", verdicts="review.geojson")
    fields = read_features("again.gpkg")[1]
    assert [*zip(fields["image"], fields["verdict"], strict=True)] == [
        *[("1", "")] * 3,
        ("2", "accepted"),
        *[("2", "")] * 2,
    ]


def test_a_review_that_names_no_imagery_is_carried_by_its_place():
    shapes, fields = read_features(edited(["accepted", "rejected", ""]))
    del fields["settings"]
    layer = {"geometry_type": "Polygon", "crs": UTM["crs"]}
    pyogrio.raw.write("earlier.gpkg", shapely.to_wkb(shapes), list(fields.values()), list(fields), **layer)
    assert predict(polygons="again.gpkg", verdicts="earlier.gpkg")["verdicts"]["placed"] == 2


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("imagery", "other imagery"),
        ("question", "a review of 'buildings', and this map is of 'any'"),
        ("unjudged", "has a verdict"),
        ("missing", "cannot be read"),
        ("no polygons", "needs --polygons or --page"),
    ],
)
def test_a_review_of_something_else_is_refused(fault, message):
    review, model = edited(["" if fault == "unjudged" else "accepted", "", ""]), Brightening()
    write_dates(three_regions() + (fault == "imagery"))
    model.review_settings = ReviewSettings(find="any" if fault == "question" else "buildings")
    options = {"page": None if fault == "no polygons" else "page.html", "verdicts": "x" * (fault == "missing") + review}
    with pytest.raises(InputError, match=message):
        predict(model, output="again.tif", **options)
    assert not Path("again.tif").exists()


def test_the_id_of_imagery_is_as_stored_reviews_have_it():
    assert Pair.find("before.tif", "after.tif").imagery_id == "94d477fa9933"


def test_a_geopackage_records_how_it_was_made():
    model = Brightening()
    model.terms, model.review_settings = "Academic use only.", ReviewSettings(model="mine")
    predict(model, polygons="change.gpkg", threshold=0.4, min_area=10)
    about = pyogrio.read_info("change.gpkg", "change")["layer_metadata"]
    assert (about["QUAKECD_MODEL"], about["QUAKECD_TERMS"]) == ("mine", "Academic use only.")
    assert json.loads(about["QUAKECD_INPUTS"]) == {"map": ["before.tif", "after.tif"]}
    assert (
        json.loads(about["QUAKECD_SETTINGS"]).items() >= {"threshold": 0.4, "min_area": 10, "register": False}.items()
    )
