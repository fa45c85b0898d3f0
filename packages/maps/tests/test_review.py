"""The review page in headless Chromium, and verdicts as labels."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyogrio
import pytest
import shapely
from playwright.sync_api import sync_playwright

from quakecd.data.corpus.building import build_corpus
from quakecd.data.corpus.scenes import open_scenes
from quakecd.data.corpus.sources import find_scenes
from quakecd.data.errors import InputError
from quakecd.data.io.options import AS_IS, ReadOptions, SinglePair
from quakecd.data.io.review_settings import ReviewSettings, read_settings
from quakecd.data.work import quietly
from quakecd.maps import page as page_module
from quakecd.maps.folders import predict_files
from quakecd.maps.prediction import Prediction
from quakecd.maps.summary import in_words
from stand_in import GREY, UTM, Brightening, predict, read_features, three_regions, write_dates

TRACE = "</script><script>window.ran = 1</script><img src=x onerror='window.ran = 1'> {{ 1 + 1 }}"
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
SURE, SMALL, UNSURE = (three_regions() == value for value in (100, -90, 70))


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_dates(three_regions())


@pytest.fixture
def page():
    """As wide as a phone. Afterwards it must have fetched nothing, and run none of the model's text."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("no chromium on the PATH")
    with sync_playwright() as playwright:
        browser, events = playwright.chromium.launch(executable_path=chromium, args=QUIET), []
        page = browser.new_page(offline=True, viewport={"width": 360, "height": 720})
        for event in ("request", "console", "pageerror"):
            page.on(event, lambda it: events.append(getattr(it, "url", it)))
        yield page
        assert {event for event in events if not str(event).startswith("blob:")} == {page.url}
        assert page.evaluate("[window.ran, document.documentElement.scrollWidth]") == [None, 360]


def press(page, keys):
    for key in keys:
        page.keyboard.press(key)


def truth_of(labels, labelled=None, tell=lambda note: None):
    scenes = find_scenes([SinglePair("before.tif", "after.tif", labels, labelled)]).scenes
    opened = open_scenes(scenes, AS_IS, 1, quietly, tell)
    assert not opened.faults
    return opened.pairs[0].truth.at(np.arange(128), np.arange(192))


@pytest.mark.slow
@pytest.mark.parametrize("place", [UTM, {}])
def test_verdicts_survive_a_reload_and_come_back_as_labels(page, place):
    write_dates(three_regions(), place)
    predict(Brightening(trace=TRACE), page="review.html")
    page.goto(Path("review.html").resolve().as_uri())
    assert page.locator("blockquote span").first.inner_text() == TRACE
    assert "could not be checked" in page.locator("blockquote small").first.inner_text()
    press(page, "aarau")  # The first key only goes to the first region.
    page.reload()
    assert page.locator("#progress").inner_text() == "1 accepted, 1 rejected, 1 to review"
    page.select_option("#order", label="Largest first")
    assert page.evaluate("[...document.querySelectorAll('article')].map(it => it.className)") == [
        "",
        "accepted",
        "rejected",
    ]
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as("review.geojson")
    change, known = truth_of("review.geojson")
    np.testing.assert_array_equal([change, known], [SURE, SURE | SMALL])
    assert read_settings("review.geojson") == ReviewSettings(register=False)

    write_dates(three_regions() * ~SMALL, place)
    predict(page="review.html")
    page.reload()
    assert page.locator("#progress").inner_text() == "1 accepted, 0 rejected, 1 to review"

    write_dates(three_regions()[::-1], place)
    predict(page="review.html")
    page.reload()
    assert page.locator("#progress").inner_text() == "0 accepted, 0 rejected, 3 to review"


def test_the_page_says_what_it_leaves_out_of_a_folder_of_scenes(page, monkeypatch):
    monkeypatch.setattr(page_module, "MOST_REGIONS", 4)
    monkeypatch.setattr(page_module, "MOST_SCENES", 2)
    for number, difference in enumerate([three_regions(), 100 * SMALL, three_regions()[::-1]]):
        write_dates(difference, names=(f"A/{number}.tif", f"B/{number}.tif"))
    predict(dates=("A", "B"), output="maps", confidence="chances", page="review.html")
    assert sorted(path.name for path in Path("chances").glob("*.tif")) == ["0.tif", "1.tif", "2.tif"]
    page.goto(Path("review.html").resolve().as_uri())
    assert "leaves out 3, and the 1 scenes" in page.locator("#left-out").inner_text()
    assert (page.locator("article").count(), page.locator("#scene option").all_inner_texts()) == (4, ["0.tif", "2.tif"])
    page.locator("#outlines path").last.click()
    page.locator("article:focus [value=accepted]").click()
    assert page.locator("article.accepted h2").inner_text().startswith("Built in 0")


def test_the_page_keeps_to_its_size(monkeypatch):
    predict(page="all.html")
    monkeypatch.setattr(page_module, "REGION_BYTES", 6000)
    monkeypatch.setattr(page_module, "OVERVIEW_PIXELS", 400)
    predict(page="few.html")
    assert ("left-out" in Path("all.html").read_text(), "left-out" in Path("few.html").read_text()) == (False, True)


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


class Bright(Brightening):
    """It marks what is bright in one image."""

    images, review_settings = 1, ReviewSettings(prompt=TRACE)

    def __call__(self, pairs, prompts):
        return Prediction(pairs[:, 0, ..., 0] > GREY + 50, np.zeros(len(pairs), int), [""] * len(pairs))


def test_single_images_are_mapped_and_reviewed_with_no_word_of_change(page):
    write_dates(three_regions(), names=("images/plain.tif", "images/two.tif"))
    result = predict(Bright(), ("images", None), "maps", polygons="found.gpkg", page="review.html")
    assert (result["pairs"], in_words(result)) == (2, "2 region(s), covering 729 m².")
    page.goto(Path("review.html").resolve().as_uri())
    press(page, "aa")
    assert page.locator("#progress").inner_text() == "1 accepted, 0 rejected, 1 to review"
    assert (page.locator("#prompt").inner_text(), page.locator("article figure").count()) == (f"Prompt\n{TRACE}", 2)
    assert not {"change", "changed", "before", "before:"} & set(page.locator("body").inner_text().lower().split())


@pytest.mark.parametrize(
    ("model", "after", "message"), [(Bright, "after.tif", "reads one image"), (Brightening, None, "compares two dates")]
)
def test_the_wrong_number_of_images_is_refused(model, after, message):
    with pytest.raises(InputError, match=message):
        predict(model(), ("before.tif", after))
    assert sorted(path.name for path in Path().iterdir()) == ["after.tif", "before.tif"]
