"""The pages in headless Chromium, with no network."""

import base64
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

from made_up import SIDE, boxes, loader, whiteness, write_scene
from quakecd.codec import Codec, Status
from quakecd.data.corpus.building import build_corpus
from quakecd.data.io.options import ImageryProfile
from quakecd.data.io.pairs import Pair
from quakecd.data.io.review_settings import ReviewSettings
from quakecd.data.traces.exchange import import_traces
from quakecd.eval.card import write_card
from quakecd.eval.explain import explain_files
from quakecd.eval.report import COLOURS, evaluate_files
from quakecd.eval.representations import Flat
from quakecd.maps.calibration import UNCALIBRATED
from quakecd.maps.prediction import Attention, Prediction

NAME = "<script>window.ran=1<\"'&amp;"
TRACE = "</blockquote><script>window.ran = 1</script><img src=x onerror='window.ran = 1'> {{ 1 + 1 }}"
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("no chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def visit(browser, tmp_path, monkeypatch):
    """Opens a page by itself, and afterwards requires that it fetched nothing and ran none of the user's text."""
    monkeypatch.chdir(tmp_path)
    true, predicted = boxes((SIDE, SIDE), (0, 0, 16, 32)), boxes((SIDE, SIDE), (0, 16, 16, 48))
    write_scene(Path(NAME), NAME, true, predicted)
    page, events = browser.new_page(offline=True, viewport={"width": 400, "height": 800}), []
    for event in ("request", "console", "pageerror"):
        page.on(event, lambda it: events.append(getattr(it, "url", it)))
    alone = tmp_path / "elsewhere" / "page.html"

    def visit(path):
        alone.parent.mkdir()
        page.goto(Path(shutil.copy(path, alone)).as_uri())
        return page

    yield visit
    assert events == [alone.as_uri()]
    assert page.evaluate("window.ran") is None
    assert page.evaluate("document.images.length && [...document.images].every(image => image.naturalWidth == 64)")
    assert page.evaluate("document.documentElement.scrollWidth") == 400
    page.close()


def test_the_report(visit):
    load = loader(lambda pairs: whiteness(pairs, TRACE), name=NAME)
    page = visit(evaluate_files(Path(NAME), Path("report"), load=load)["page"])
    assert page.title() == f"Evaluation on {NAME}"
    row = page.locator("tbody tr").first.locator("th, td").all_inner_texts()
    assert [cell.strip() for cell in row] == [f"{NAME}\npixels", "50.00", "50.00", "50.00", "33.33", "100.00", "50.00"]
    assert page.locator("h1 + p").inner_text().startswith(f"On 1 scene, {NAME} finds 50% of the labelled change")
    assert page.locator("h1 + p + section img").count() == 3
    worst = page.locator("#worst article").first
    assert worst.locator("h3").inner_text() == f"{NAME}/{NAME}@0,0"
    assert TRACE in worst.locator("blockquote").inner_text()
    assert page.locator("script").count() == 0
    errors = Image.open(io.BytesIO(base64.b64decode(worst.locator("img").last.get_attribute("src").partition(",")[2])))
    meanings = ("missed", "found", "false alarm", "no change")
    assert [errors.getpixel((left, 0)) for left in (0, 16, 32, 48)] == [COLOURS[meaning] for meaning in meanings]


class Looker:
    """Its first three nodes look at their own tile of the later date, and the last at the first tile of the earlier."""

    window, batch, profile, calibration = SIDE, 1, ImageryProfile(), UNCALIBRATED
    images, review_settings = 2, ReviewSettings()

    def __call__(self, pairs, prompts):
        symbols = Codec(SIDE, SIDE).from_text("<seg><FG>|<BG>\n<BG>|<FG></seg>")[1:]
        attention = np.full((8, 2, 4), 0.01)
        attention[[0, 2, 4, 6], [1, 1, 1, 0], [0, 1, 2, 0]] = 0.43
        tiles = np.arange(4).repeat(2)
        peaks = np.stack([tiles, 0 * tiles], axis=-1)[
            :, None
        ]  # One head follows the tiles, and one stays on the first.
        looks = Attention(symbols[None], tiles[None], attention[None], peaks[None])
        return Prediction(
            np.eye(2, dtype=bool).repeat(32, 0).repeat(32, 1)[None], [Status.VALID], [TRACE], attention=looks
        )


def test_pointing_at_a_token_shows_its_attention_and_boxes_its_tile(visit):
    def heat(panel):
        styles = "cells => cells.map(cell => +getComputedStyle(cell).getPropertyValue('--heat'))"
        return page.locator(f"{panel} i").evaluate_all(styles)

    result = explain_files(Looker, Path(NAME, "A"), Path(NAME, "B"), Path("page.html"))
    assert result["own_tile"] == {"tokens": 4, "share": 0.75}
    assert (result["own_tile_of_change"], result["chance"]) == ({"tokens": 2, "share": 0.5}, 0.25)
    assert result["own_tile_by_head"] == [[1, 0.25]]
    page = visit("page.html")
    assert page.locator("#heads td").all_text_contents() == ["100.0%", "25.0%"]
    assert page.locator("#share").inner_text() == "75.0%"
    assert page.locator("h2 code").inner_text() == f"{NAME}@0,0"
    assert page.locator("blockquote").inner_text() == f"This trace could not be checked\n{TRACE}"
    assert (heat(".date"), heat(".pooled")) == ([0] * 8, [1, 0.5, 0.5, 0])

    token = page.locator("button").nth(2)
    token.scroll_into_view_if_needed()
    place = token.bounding_box()
    token.hover()
    assert token.bounding_box() == place
    assert heat(".date") == [0, 0, 0, 0, 0, 1, 0, 0]
    for date in page.locator(".date").all():
        image, box = date.locator("img").bounding_box(), date.locator(".own").bounding_box()
        corner = [(box[axis] - image[axis]) / image["width"] for axis in "xy"]
        assert [*corner, box["width"] / image["width"]] == pytest.approx([0.5, 0, 0.5], abs=0.01)

    page.locator("button").nth(5).focus()
    page.keyboard.press("Tab")
    assert heat(".date") == [1, 0, 0, 0, 0, 0, 0, 0]
    assert page.locator(".readout").inner_text() == (
        "<FG> describes row 2, column 2. The images get 50.0% of its attention; "
        "88.0% of that goes to its peak, row 1, column 1."
    )


def test_the_page_of_attention_names_a_url_without_its_key(tmp_path, monkeypatch):
    write_scene(tmp_path, "1", *[boxes((SIDE, SIDE))] * 2)
    pair = Pair.find(tmp_path / "A/1.png", tmp_path / "B/1.png")
    monkeypatch.setattr(Pair, "find", lambda *given: pair)  # So nothing is fetched.
    explain_files(
        Looker, "https://me:secret@host.invalid/a.tif", "https://host.invalid/b.tif?sig=secret", tmp_path / "page.html"
    )
    page = (tmp_path / "page.html").read_text()
    assert ("secret" in page, page.count("https://host.invalid/")) == (False, 2)


def test_the_data_card(visit, monkeypatch):
    monkeypatch.setattr("quakecd.eval.card.REPRESENTATIONS", [Flat()])  # Each of the others costs a compilation.
    corpus = build_corpus([Path(NAME)], Path("corpus"), side=SIDE)
    Path("traces.jsonl").write_text(json.dumps({"id": corpus.entries[0].id, "trace": TRACE}))
    import_traces(corpus, Path("traces.jsonl"))
    page = visit(write_card(corpus)["card"])
    tables = page.locator("table").all()
    splits, sources, labels, lengths, oracles = (table.locator("tbody th, td").all_inner_texts() for table in tables)
    assert [cell.strip() for cell in sources] == [NAME, "not named", "not known", "not known"]
    assert [cell.strip() for cell in splits] == [NAME, "train", "1", "0", "100.0", "12.5"]
    assert [cell.strip() for cell in labels] == [NAME, "255", "0", "", "12.5"]
    assert [cell.strip() for cell in oracles] == ["flat", "100.0", "100.0", "100.0", "21", "21"]
    assert lengths[5:10] == ["words", *[str(len(TRACE.split()))] * 4]
    assert TRACE in page.locator("blockquote").inner_text()
