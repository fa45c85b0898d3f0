"""The review page, as an analyst uses it."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import rasterio
import shapely
from PIL import Image
from rasterio import features, warp
from selenium.webdriver import Keys

from quakecd.data.corpus.building import build_corpus
from quakecd.data.io.options import SinglePair
from quakecd.data.io.review_settings import ReviewSettings, read_settings
from quakecd.maps import page as page_module
from quakecd.maps.summary import in_words
from stand_in import (
    CLOUD,
    GREY,
    MARKUP,
    SMALL,
    SURE,
    UTM,
    Bright,
    Brightening,
    SeesCloud,
    predict,
    three_regions,
    truth_of,
    write_dates,
)

ACROSS_180 = {"crs": "EPSG:32660", "transform": rasterio.Affine(0.5, 0, 667_270, 0, -0.5, 6_655_200)}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def houses(rows=3, columns=4):
    """Each is less sure than the last. Every third is removed, and the last is small."""
    difference = np.zeros((32 * rows, 32 * columns))
    for number, (row, column) in enumerate(np.ndindex(rows, columns)):
        side = 8 if number == rows * columns - 1 else 16
        difference[32 * row + 8 :][:side, 32 * column + 8 :][:, :side] = (1, 1, -1)[number % 3] * (100 - number % 45)
    return difference


@pytest.fixture
def review(page):
    write_dates(houses())
    predict(page="review.html")
    return page.open("review.html")


def verdicts(page):
    """Each card's initial, or a dash."""
    return page.evaluate("[...document.querySelectorAll('article')].map((it) => it.dataset.verdict[0] ?? '-').join('')")


def number_of_current(page):
    return page.text("[aria-current=true] h2").partition(".")[0]


def on_screen(page, column, row):
    left, top, *_ = page.box("#map")
    x, y = page.script(f"map.renderSync(), map.getPixelFromCoordinate([{column}, {-row}])")
    return left + x, top + y


def colour_at(page, column, row):
    page.script("new Promise((done) => (map.once('rendercomplete', () => done()), map.render()))")
    page.settle()
    return Image.open(io.BytesIO(page.driver.get_screenshot_as_png())).getpixel(on_screen(page, column, row))[:3]


def load(page, name):
    page.script("tell('')")
    page.find("#file").send_keys(str(Path(name).resolve()))
    return page.until(lambda: page.text("#message"))


def draw(page, tool, *corners):
    page.click(tool)
    for corner in (*corners, corners[0]):
        page.drag([on_screen(page, *corner)])
    page.click(tool)


def test_a_saved_review_loads_in_a_browser_that_never_saw_it(review):
    review.press("ar" * 5)
    review.download("#save", "first.geojson")
    review.forget()
    assert verdicts(review.open("review.html")) == "-" * 12
    assert load(review, "first.geojson") == "Loaded 10 from first.geojson."
    assert verdicts(review) == verdicts(review.open("review.html")) == "ar" * 5 + "--"
    assert review.download("#save", "second.geojson").read_text() == Path("first.geojson").read_text()


def test_verdicts_outlast_another_name_and_fewer_regions(review):
    review.press("ar" * 6)
    review.download("#save", "saved.geojson")
    shutil.copy("before.tif", "early.tif")
    options = {"dates": ("early.tif", "after.tif"), "output": "other.tif", "min_area": 30}
    predict(page="review.html", **options)
    assert verdicts(review.open("review.html")) == "ar" * 5 + "a"
    review.forget()

    predict(page="other.html", **options)
    assert "1 have no card here" in load(review.open("other.html"), "saved.geojson")
    np.testing.assert_array_equal(truth_of(review.download("#save", "again.geojson")), truth_of("saved.geojson"))
    review.forget()

    predict(page="carried.html", simplify=True, verdicts="saved.geojson", **options)
    assert verdicts(review.open("carried.html")) == "ar" * 5 + "a"
    review.click("[aria-current=true] [value='']")
    assert verdicts(review.open("carried.html")) == "-r" + "ar" * 4 + "a"


def test_a_checked_area_never_swallows_a_region_that_a_later_page_lacks(page):
    write_dates(three_regions())
    predict(page="review.html")
    page.open("review.html").press("ja")
    page.click("#whole")
    draw(page, "#check", (60, 44), (190, 44), (190, 100), (60, 100))
    expected = truth_of(page.download("#save", "first.geojson"))
    predict(page="review.html", threshold=0.95)
    assert verdicts(page.open("review.html")) == "-"
    np.testing.assert_array_equal(truth_of(page.download("#save", "second.geojson")), expected)


def test_verdicts_that_were_never_saved_outlast_a_review_that_is_carried_over(review):
    review.press("a")
    saved = review.download("#save", "saved.geojson")
    review.press("rr")
    saved.write_text(saved.read_text().replace("accepted", "rejected"))
    predict(page="review.html", verdicts=saved)
    assert verdicts(review.open("review.html")) == "rrr" + "-" * 9


def test_undo_in_a_sketch_takes_back_a_corner_and_no_verdict(review):
    review.press("a")
    review.click("#whole")
    review.press("d")
    for corner in [(20, 40), (60, 40), (100, 70), None, (60, 60), (20, 40)]:
        review.drag([on_screen(review, *corner)]) if corner else review.press("z")
    assert verdicts(review) == "a" + "-" * 11
    assert review.script("marks().map(([, it]) => it.feature.geometry.coordinates[0].length)") == [4]


def test_reviews_of_two_scenes_never_mix(review):
    review.press("aaa")
    review.download("#save", "saved.geojson")
    write_dates(houses() + 1)
    predict(page="review.html")
    assert verdicts(review.open("review.html")) == "-" * 12
    assert "other imagery" in load(review, "saved.geojson")
    for content, message in [
        ("[", "not a review"),
        (Path("saved.geojson").read_text().replace("accepted", "ok"), '"ok"'),
    ]:
        Path("bad.geojson").write_text(content)
        assert message in load(review, "bad.geojson")
    assert verdicts(review) == "-" * 12


def test_a_key_judges_the_card_in_view(review):
    review.press("a")
    review.evaluate("document.querySelectorAll('article')[7].scrollIntoView()")
    review.press("r")
    assert verdicts(review) == "a------r----"
    assert review.shows("[aria-current=true] .chips")


def test_a_held_key_and_a_double_click_each_give_one_verdict_and_undo_takes_it_back(review):
    review.press("a")
    for _ in range(15):
        review.evaluate("dispatchEvent(new KeyboardEvent('keydown', {key: 'a', code: 'KeyA', repeat: true}))")
    review.actions().double_click(review.find("[aria-current=true] [value=rejected]")).perform()
    assert verdicts(review) == "ar" + "-" * 10
    review.press("ka")
    review.press("r")
    review.press("ku")
    review.actions().key_down(Keys.CONTROL).send_keys("z").key_up(Keys.CONTROL).perform()
    assert verdicts(review) == "ar" + "-" * 10
    review.click("#undo")
    assert (verdicts(review), number_of_current(review)) == ("a" + "-" * 11, "2")
    review.press("z")
    assert verdicts(review.open("review.html")) == "-" * 12


def test_keys_go_by_their_letter_or_else_by_their_place(review):
    for key, code in [("ф", "KeyA"), ("К", "KeyR"), ("о", "KeyJ"), ("a", "KeyQ"), ("q", "KeyA")]:  # noqa: RUF001
        review.evaluate("dispatchEvent(new KeyboardEvent('keydown', arguments[0]))", {"key": key, "code": code})
    assert verdicts(review) == "ar-a" + "-" * 8


def test_the_marker_is_whole_at_either_side_of_the_map(page):
    write_dates(three_regions() * SMALL)
    predict(page="review.html")
    page.open("review.html")
    resolution = page.script("map.getView().setResolution(0.1), map.getView().getResolution()")
    left, _, right, _ = page.box("#map")
    for side in (-1, 1):
        to_side = side * ((right - left) / 2 - 5) * resolution
        page.script(f"map.getView().setCenter([marker.getPosition()[0] - ({to_side}), marker.getPosition()[1]])")
        page.script("map.renderSync()")
        start, _, end, _ = page.box("#marker")
        assert (start, end)[side > 0] == pytest.approx((left, right)[side > 0], abs=1)


def test_the_map_marks_the_current_region_in_its_own_scene(page):
    for number, place in enumerate([UTM, UTM | {"transform": UTM["transform"] @ rasterio.Affine.translation(999, 0)}]):
        write_dates(three_regions() * (1 - number / 50), place, (f"A/{number}.tif", f"B/{number}.tif"))
    predict(dates=("A", "B"), output="maps", page="review.html")
    page.open("review.html").press("j")
    [longitude], [latitude] = warp.transform(UTM["crs"], "EPSG:4326", *zip(UTM["transform"] @ (999 + 28, 18)))
    assert page.text("#marker") == f"4 · {latitude:.5f}° N, {longitude:.5f}° E"
    assert (number_of_current(page), page.text("#dates span")) == ("4", "before: 1.tif")
    left, _, right, bottom = page.box("#marker")
    assert ((left + right) / 2, bottom + 9) == pytest.approx(on_screen(page, 28, 8), abs=2)
    assert page.shows("#marker")
    page.choose("#order", "By scene")
    assert [title[0] for title in page.texts("article h2")] == [*"123456"]
    page.choose("#scene", "1")
    assert number_of_current(page) == "4"


def test_a_click_on_an_outline_gives_its_card_and_leaves_the_swipe(review):
    (x, y), swipe = on_screen(review, 112, 48), review.box("#divider")
    review.drag([(x, y), (x + 1, y)])
    assert (number_of_current(review), review.box("#divider")) == ("8", swipe)
    assert review.shows("[aria-current=true] .chips")


def test_the_dates_move_together_by_drag_keys_and_pinch(review):
    def scale():
        review.until(lambda: not review.script("map.getView().getAnimating()"))
        return on_screen(review, 1, 0)[0] - on_screen(review, 0, 0)[0]

    review.click("#show")
    assert [colour_at(review, column, 48)[0] for column in (16, 112)] == pytest.approx([GREY, GREY + 93], abs=6)
    review.find("#swipe").send_keys(Keys.HOME)
    assert colour_at(review, 16, 48)[0] == pytest.approx(GREY + 96, abs=6)
    (x, y), first = on_screen(review, 64, 48), scale()
    review.drag(*[[(x + sign * reach, y) for reach in (20, 30, 45, 60)] for sign in (1, -1)])
    pinched = scale()
    review.evaluate("document.activeElement.blur()")
    review.press("-")
    assert (pinched > 1.5 * first, scale()) == (True, pytest.approx(pinched / 2))
    review.drag([(x + step, y) for step in (0, 10, 30, 50, 50)])
    assert on_screen(review, 64, 48)[0] > x + 20


@pytest.mark.parametrize("place", [UTM, {}], ids=["placed", "plain"])
def test_hidden_ground_and_no_other_is_hatched(page, place):
    def orange():
        """Its left, top, right and bottom, in the scene's pixels."""
        colour_at(page, 0, 0)
        screen = Image.open(io.BytesIO(page.driver.get_screenshot_as_png())).convert("RGB")
        scene = screen.resize((192, 100), Image.Resampling.BOX, (*on_screen(page, 0, 0), *on_screen(page, 192, 100)))
        red, _, blue = np.asarray(scene, int).T
        return Image.fromarray((red - blue > 60).T).getbbox()

    write_dates(np.where(CLOUD, 130, 0), place)
    predict(SeesCloud(), page="review.html")
    page.open("review.html")
    assert "no answer" in page.text("#legend")
    assert orange() == pytest.approx((40, 40, 120, 72), abs=1)
    page.click("#show")
    assert orange() is None


def test_around_a_region_the_imagery_has_its_own_pixels(page, monkeypatch):
    monkeypatch.setattr(page_module, "OVERVIEW_BYTES", 1000)
    write_dates(three_regions() + 40 * (np.arange(192) // 2 % 2) * (np.arange(128) > 30)[:, None] * ~SMALL)
    predict(page="review.html")
    page.open("review.html").press("jk")
    assert "times coarser" in page.text("#scale")
    assert [colour_at(page, column, 40)[0] for column in (41, 43, 45)] == pytest.approx([125, 165, 125], abs=12)


def test_a_card_speaks_of_its_region_and_shows_the_window_of_its_trace(page):
    write_dates(three_regions())
    predict(Brightening(trace=MARKUP), page="review.html")
    page.open("review.html").press("j")
    assert "It covers 64 m², within 8 by 8 m" in page.text("[aria-current=true]")
    assert "window.ran" not in page.text("[aria-current=true]")
    page.click("[aria-current=true] summary")
    assert page.text("[aria-current=true] blockquote span") == MARKUP
    assert page.until(lambda: page.find("details[open] svg").get_dom_attribute("viewBox")) == "64 64 64 64"


def test_the_first_screen_has_a_card_save_and_a_legend_of_the_maps_colours(review):
    assert all(map(review.shows, ("article .chips", "article .verdicts", "#save", "#legend", "#map")))
    review.press("arjj")
    review.click("#whole")
    review.find("#swipe").send_keys(Keys.HOME)
    swatches = review.find_all("#legend i")
    legend = dict(review.evaluate("arguments[0].map((it) => [it.nextSibling.data, it.style.color])", swatches))
    assert len(set(legend.values())) == len(legend) == 6
    for name, left in {"accepted": 8, "rejected": 40, "removed": 72, "built": 104}.items():
        colour_at(review, left, 16)
        (x, top), (_, bottom) = on_screen(review, left, 18), on_screen(review, left, 24)
        edge = Image.open(io.BytesIO(review.driver.get_screenshot_as_png())).crop((x - 3, top, x + 3, bottom))
        assert legend[name] in {f"rgb{colour[:3]}" for _, colour in edge.getcolors(10**4)}, name


@pytest.mark.parametrize("place", [UTM, {}, ACROSS_180], ids=["placed", "plain", "across 180"])
def test_a_folder_goes_through_a_review_to_a_corpus_of_exactly_its_masks(page, place):
    for number in (0, 1):
        own = place and place | {"transform": place["transform"] @ rasterio.Affine.translation(0, 500 * number)}
        write_dates(
            (three_regions() if number == 0 else np.zeros((128, 192))) + number,
            own,
            (f"A/{number}.tif", f"B/{number}.tif"),
        )
    predict(dates=("A", "B"), output="maps", page="review.html")
    page.open("review.html").press("ar")
    page.click("#whole")
    draw(page, "#check", (66, 44), (186, 44), (186, 86), (66, 86))
    page.choose("#scene", "1")
    for corners in [(20, 44), (60, 44), (60, 80)], [(100, 44), (150, 44), (150, 84), (100, 84)]:
        draw(page, "#draw", *corners)
    page.drag([on_screen(page, 50, 54)])
    page.click("#delete")
    page.open("review.html")
    assert page.text("#progress") == "1 accepted, 1 rejected, 1 to review, 1 drawn, 1 area(s) checked"
    saved = page.download("#save", "review.geojson")
    assert read_settings(saved) == ReviewSettings(register=False)

    # A pointer lands on whole pixels of the screen, so the masks are held to the corners that the map took.
    def drawn_in(scene, bounds):
        page.choose("#scene", scene)
        mark = "outlines.getFeatures().find((it) => !regionByKey.has(it.getId()))"
        [ring] = page.script(f"{mark}.getGeometry().getCoordinates()")
        shape = shapely.Polygon(np.multiply(ring, [[1, -1]]))
        assert shape.bounds == pytest.approx(bounds, abs=1)
        return features.rasterize([shape], (128, 192)) > 0

    checked, drawn = drawn_in("0", (66, 44, 186, 86)), drawn_in("1", (100, 44, 150, 84))
    truths = [[SURE, SURE | SMALL | (checked & (three_regions() == 0))], [drawn, drawn]]
    corpus = build_corpus([SinglePair("A", "B", str(saved))], Path("corpus"), side=64, keep_leaks=True)
    found = np.zeros((2, 2, 128, 192), bool)
    for entry in corpus.entries:
        window = corpus.window(entry)
        found[int(Path(entry.scene).stem), :, entry.top :, entry.left :][:, :64, :64] = window.change, window.known
    np.testing.assert_array_equal(found, truths)


def test_a_page_with_no_region_can_be_drawn_on(page):
    write_dates(np.zeros((128, 192)))
    predict(page="review.html")
    page.open("review.html").press("ajkzu")
    assert (page.shows("#none"), page.text("#progress")) == (True, "0 accepted, 0 rejected, 0 to review")
    draw(page, "#draw", (100, 44), (150, 44), (150, 84), (100, 84))
    assert truth_of(page.download("#save", "review.geojson")).change.sum() == pytest.approx(2000, rel=0.05)


@pytest.fixture(scope="module")
def thousand(tmp_path_factory):
    folder = tmp_path_factory.mktemp("thousand")
    write_dates(houses(32, 32), names=(dates := [folder / "before.tif", folder / "after.tif"]))
    predict(dates=dates, output=folder / "map.tif", page=folder / "review.html")
    return folder / "review.html"


def test_a_thousand_regions(page, thousand):
    assert "leaves out 24 region(s)" in page.open(thousand).text("#left-out")
    page.press("ar")
    page.evaluate("document.querySelector('article:last-of-type').scrollIntoView()")
    page.press("r")
    assert verdicts(page) == "ar" + "-" * 997 + "r"
    assert page.until(lambda: page.find_all("article:last-of-type image"))
    assert len(json.loads(page.download("#save", "review.geojson").read_text())["features"]) == 1000


def test_the_page_keeps_to_its_size_and_says_what_it_leaves_out(monkeypatch):
    for name, value in {"MOST_SCENES": 2, "OVERVIEW_BYTES": 10_000, "PAGE_BYTES": 60_000}.items():
        monkeypatch.setattr(page_module, name, value)
    for number in range(3):
        noise = np.random.default_rng(number).integers(20, size=(256, 256))
        write_dates(houses(8, 8) * (number != 1) + noise, names=(f"A/{number}.tif", f"B/{number}.tif"))
    predict(dates=("A", "B"), output="maps", page="review.html")
    text = Path("review.html").read_text()
    data = text.partition('type="application/json">')[2].partition("</script>")[0]
    cards = len(json.loads(data)["regions"])
    assert 50_000 < len(data) < 62_000
    assert 0 < cards < 100
    assert "and the 1 scene(s)" in text
    assert len(text) - len(data) < 30_000_000 - 28_000_000


def test_single_images_are_reviewed_with_no_word_of_change(page):
    write_dates(three_regions(), names=("images/plain.tif", "images/two.tif"))
    result = predict(Bright(), ("images", None), "maps", polygons="found.gpkg", page="review.html")
    assert (result["pairs"], in_words(result)) == (2, "2 region(s), covering 729 m².")
    page.open("review.html").press("a")
    assert page.text("#progress") == "1 accepted, 0 rejected, 1 to review"
    assert (page.text("#prompt"), len(page.find_all("article > .chips figure"))) == (f"Prompt: {MARKUP}", 2)
    assert not {"change", "changed", "before", "before:"} & set(page.text("body").lower().split())
