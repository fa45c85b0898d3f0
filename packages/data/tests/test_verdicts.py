"""Reviews as editors save them. Each polygon is a square of 8 px, in a row along the top of its scene."""

from pathlib import Path

import numpy as np
import pyogrio
import pytest
import rasterio
import shapely

from quakecd.data.corpus.building import build_corpus
from quakecd.data.corpus.scenes import open_scenes
from quakecd.data.corpus.sources import find_scenes
from quakecd.data.errors import InputError
from quakecd.data.io.options import ReadOptions, SinglePair
from quakecd.data.io.review_settings import ReviewSettings
from quakecd.data.work import quietly, tell_nobody

CRS = "EPSG:32633"
HERE, THERE = (rasterio.Affine(1, 0, east, 0, -1, 5e6) for east in (5e5, 6e5))
NOWHERE = rasterio.Affine.identity()
ONE, FOLDER = ("A/one.tif", "B/one.tif"), ("A", "B")
JUDGED = ["accepted", "rejected", "", ""]
OWN = [64, 64, 64, None]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_scene("one", HERE)


def write_scene(name, place):
    where = {} if place is NOWHERE else {"crs": CRS, "transform": place}
    for folder in map(Path, FOLDER):
        folder.mkdir(exist_ok=True)
        with rasterio.open(folder / f"{name}.tif", "w", "GTiff", 32, 8, 3, dtype="uint8", **where) as raster:
            raster.write(np.full((3, 8, 32), 90, np.uint8))


def review(name, places=(HERE,) * 4, layer=None, **fields):
    squares = [shapely.box(*it @ (8 * number, 0), *it @ (8 * number + 8, 8)) for number, it in enumerate(places)]
    columns = [np.array(column, object if isinstance(column[0], str) else float) for column in fields.values()]
    pyogrio.raw.write(
        name,
        shapely.to_wkb(squares),
        columns,
        list(fields),
        layer=layer,
        geometry_type="Polygon",
        driver="LIBKML" if "kml" in name else None,
        crs=CRS,
    )
    return name


def taught(labels, dates=ONE, **options):
    """For each scene, each square as change (+), no change (-) or unknown (?)."""
    scenes = find_scenes([SinglePair(*dates, labels)]).scenes
    opened = open_scenes(scenes, ReadOptions.parse(**options), 1, quietly, tell_nobody)
    if opened.faults:
        raise InputError(min(opened.faults.values()))
    labels = (each.truth.at(np.array([4]), np.arange(4, 32, 8)) for each in opened.pairs)
    return " ".join("".join(np.where(known, np.where(change, "+", "-"), "?")[0]) for change, known in labels)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("review.geojson", {"pixels": OWN, "verdict": JUDGED}),
        ("review.kml", {"pixels": OWN, "verdict": JUDGED}),
        ("review.shp", {"PIXELS": [64, 64, 64, 0], "VERDICT": ["Accept", " REJECTED", "NULL", "<Null>"]}),
        ("review.shp", {"pixels": ["64", "64", "64", "0.0"], "change_ver": JUDGED}),
        ("review.fgb", {"confidence": [0.9, 0.6, 0.5, None], "Verdict": JUDGED}),
        ("review.gpkg", {"pixels": [64, 64, 64, -9999], "verdict": [""] * 4, "sheet_verdict": JUDGED}),
    ],
)
@pytest.mark.filterwarnings("ignore:The .generic. unit")  # pyogrio's, on the empty dates of KML.
def test_a_review_means_the_same_however_it_was_saved(name, fields):
    assert taught(review(name, **fields)) == "+-?+"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"verdict": ["accepted", "rejected", "rejectd", ""]}, "has the verdict 'rejectd'"),
        ({"verdict": ["acepted", "rejcted", "", ""]}, "has the verdict 'acepted'"),
        ({"pixels": [64] * 4, "verdict": [1, 0, 1, 0]}, "has the verdict '0'"),
        ({"pixels": [64] * 4, "verdict": [""] * 4}, "has a verdict yet"),
        ({"verdict": JUDGED, "verdict_2": ["rejected"] * 4}, "feature 1 is accepted in one field and rejected"),
    ],
)
def test_a_review_that_is_unclear_is_refused(fields, cause):
    with pytest.raises(InputError, match=cause):
        taught(review("review.geojson", **fields))


def test_a_review_is_read_with_the_settings_that_it_was_predicted_with(tmp_path):
    def built(name, settings, **options):
        labels = review(f"{name}.shp", pixels=OWN, verdict=JUDGED, SETTINGS=[settings.to_json()] * 3 + [""])
        return build_corpus([SinglePair(*ONE, labels)], tmp_path / name, side=32, options=ReadOptions.parse(**options))

    settings = ReviewSettings(find="any", bands=("3", "2", "1"), register=False)
    corpus = built("as predicted", settings)
    assert (corpus.sources["one.tif"].target, corpus.profile.bands) == ("any", ("3", "2", "1"))
    assert built("overruled", settings, bands="2").profile.bands == ("2",)
    assert built("prompted", ReviewSettings(prompt="New roofs")).entries[0].prompt == "New roofs"
    scenes = find_scenes([SinglePair(*ONE, "as predicted.shp")]).scenes
    assert open_scenes(scenes, ReadOptions(), 1, quietly, tell_nobody).pairs[0].pair.options.register is False


def test_polygons_that_were_drawn_in_a_layer_of_their_own_are_not_lost():
    review("review.gpkg", layer="Change", pixels=OWN, verdict=JUDGED)
    assert taught(review("review.gpkg", layer="windows", status=["VALID"] * 4)) == "+-?+"
    with pytest.raises(InputError, match=r"has the layers \['Change', 'missed'\]"):
        taught(review("review.gpkg", layer="missed"))


def test_a_value_narrows_what_was_accepted_and_never_revives_what_was_rejected():
    verdicts = ["accepted", "rejected", "accepted", ""]
    labels = review("review.geojson", pixels=OWN, verdict=verdicts, KIND=["built", "built", "removed", "built"])
    assert taught(labels, change_values=["kind=built"]) == "+--+"
    assert taught(labels, ignore_values=["kind=removed"]) == "+-?+"
    with pytest.raises(InputError, match="has kind=new"):
        taught(labels, change_values=["kind=new"])
    with pytest.raises(InputError, match="a polygon of change with no kind"):
        taught(
            review("blank.geojson", pixels=OWN, verdict=verdicts, kind=["built"] * 3 + [""]),
            change_values=["kind=built"],
        )
    assert taught(review("none.geojson", pixels=[64] * 4, verdict=[""] * 4), change_values=["polygons"]) == "++++"


@pytest.mark.parametrize(
    ("first", "second", "drawn"), [(HERE, THERE, ""), (HERE, HERE, "two"), (NOWHERE, NOWHERE, "Two")]
)
def test_a_review_of_a_folder_labels_each_scene_with_its_own_polygons(first, second, drawn):
    for name, place in (("one", first), ("two", second), ("zero", first)):
        write_scene(name, place)
    images = ["one", "two", "one", drawn]
    labels = review("review.gpkg", [first, second] * 2, pixels=OWN, verdict=JUDGED, image=images)
    assert (taught(labels, FOLDER), taught(labels)) == ("+??? ?-?+ ????", "+???")


@pytest.mark.parametrize(
    ("images", "cause"),
    [(["one", "two", "one", ""], "feature 4 may belong to any"), (["x", "y", "x", "y"], "review of the scenes x, y")],
)
def test_a_polygon_whose_scene_cannot_be_told_is_refused(images, cause):
    write_scene("one", NOWHERE)
    with pytest.raises(InputError, match=cause):
        taught(review("review.gpkg", [NOWHERE] * 4, pixels=OWN, verdict=JUDGED, image=images))
