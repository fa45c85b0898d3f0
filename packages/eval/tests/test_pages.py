"""The pages in browsers, with no network."""

import base64
import contextlib
import dataclasses
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from selenium.webdriver import Keys

from made_up import SIDE, boxes, loader, whiteness, write_scene
from quakecd.codec import Codec, Status
from quakecd.data.corpus.building import build_corpus
from quakecd.data.corpus.storage import TRACES, write_lines
from quakecd.data.io.options import ImageryProfile
from quakecd.data.io.pairs import Pair
from quakecd.data.io.review_settings import ReviewSettings
from quakecd.data.traces.exchange import import_traces
from quakecd.eval.card import write_card
from quakecd.eval.explain import explain_files
from quakecd.eval.report import COLOURS, MOST_LOSSES, evaluate_files
from quakecd.eval.representations import Flat
from quakecd.maps.calibration import UNCALIBRATED
from quakecd.maps.prediction import Attention, Prediction

NAME = "<script>window.ran=1<\"'&amp;"
TRACE = "</blockquote><script>window.ran = 1</script><img src=x onerror='window.ran = 1'> {{ 1 + 1 }}"
SHAPE = (SIDE, SIDE)


@contextlib.contextmanager
def new_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("page"))
        patch.setattr("quakecd.eval.card.REPRESENTATIONS", [Flat()])  # Each of the others costs a compilation.
        yield


def write_half_found():
    write_scene(Path(NAME), NAME, boxes(SHAPE, (0, 0, 16, 32)), boxes(SHAPE, (0, 16, 16, 48)))


def alone(path):
    """A copy of a page, with no file beside it."""
    Path("alone").mkdir()
    return Path(shutil.copy(path, "alone")).resolve()


def visit(page, path):
    page.open(path)
    assert set(page.evaluate("[...document.images].map((image) => image.naturalWidth)")) == {SIDE}


def pixels(image):
    return Image.open(io.BytesIO(base64.b64decode(image.get_attribute("src").partition(",")[2])))


def cells(page, selector="body"):
    """Of each table's body."""
    script = """[...arguments[0].querySelectorAll("tbody")].map(
        (body) => [...body.rows].map((row) => [...row.cells].map((cell) => cell.innerText.trim())))"""
    return page.evaluate(script, page.find(selector))


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    with new_folder(tmp_path_factory):
        write_half_found()
        load = loader(lambda pairs: whiteness(pairs, TRACE), name=NAME)
        return alone(evaluate_files(Path(NAME), Path("report"), load=load)["page"])


def test_the_report(page, report):
    visit(page, report)
    assert page.driver.title == f"Evaluation on {NAME}"
    assert cells(page)[0] == [[f"{NAME}\npixels", "50.00", "50.00", "50.00", "33.33", "100.00", "50.00"]]
    assert page.text("h1 + p").startswith(f"On 1 scene, {NAME} finds 50% of the labelled change")
    assert len(page.find_all("h1 + p + section img")) == 3
    assert page.texts(".worst h3") == [f"{NAME}/{NAME}@0,0"]
    assert TRACE in page.text(".worst blockquote")
    assert page.find_all("script, .losses") == []
    errors, meanings = pixels(page.find_all(".worst img")[-1]), ("missed", "found", "false alarm", "no change")
    assert [errors.getpixel((left, 0)) for left in (0, 16, 32, 48)] == [COLOURS[meaning] for meaning in meanings]


@pytest.fixture(scope="module")
def comparison(tmp_path_factory):
    """One model sees only the top half, and the other only the bottom. The first has more losses than a page lists."""

    def seeing(top, name):
        half = boxes(SHAPE, (top, 0, top + 32, SIDE))
        return loader(lambda pairs: (found := whiteness(pairs))._replace(mask=found.mask & half), name=name)

    scenes = {f"low{width:02}": (40, 0, 50, width) for width in range(1, MOST_LOSSES + 3)}
    with new_folder(tmp_path_factory):
        for name, box in (scenes | {NAME: (0, 0, 10, 10), "across": (8, 0, 40, 64)}).items():
            write_scene(Path("set"), name, *[boxes(SHAPE, box)] * 2)
        result = evaluate_files(Path("set"), Path("report"), load=seeing(0, "top"), load_others=[seeing(32, NAME)])
        return alone(result["page"]), json.loads(Path(result["json"]).read_text())


def test_a_comparison_names_the_scenes_where_each_loses_and_shows_the_worst_windows_of_each(page, comparison):
    path, result = comparison
    visit(page, path)
    assert page.texts(".losses h3") == [f"top loses to {NAME} on 22 scenes", f"{NAME} loses to top on 2 scenes"]
    first, other = cells(page, ".sides")
    assert (len(first), page.texts(".losses p")) == (MOST_LOSSES, ["The JSON has 2 more."])
    assert first[0] == ["set/low22", "100.00", "0.00\n220 px", "100.00\n0 px"]
    assert other == [
        [f"set/{NAME}", "100.00", "0.00\n100 px", "100.00\n0 px"],
        ["set/across", "45.71", "40.00\n1,536 px", "85.71\n512 px"],
    ]
    assert page.evaluate("arguments[0].every((it) => it.scrollWidth == it.clientWidth)", page.find_all(".sides .table"))
    assert [len(result["comparisons"][0][key]) for key in ("losses", "other_losses")] == [22, 2]

    worst = [[f"set/{it}@0,0" for it in names] for names in (("across", "low22", "low21", "low20"), ("across", NAME))]
    assert [method["worst"] for method in result["methods"]] == worst
    assert page.texts(".worst h2") == ["Worst windows of top", f"Worst windows of {NAME}"]
    assert page.texts(".worst h3") == worst[0] + worst[1]
    assert len(page.find_all(".worst img")) == 5 * 4  # The window that they share is drawn once.
    page.click(".worst a")
    assert (page.text(":target h3"), page.shows(":target h3")) == ("set/across@0,0", True)


class Looker:
    """Its first three nodes look at their own tile of the later date, and the last at the first tile of the earlier."""

    window, batch, profile, calibration, turns, close_ups = SIDE, 1, ImageryProfile(), UNCALIBRATED, False, False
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


@pytest.fixture(scope="module")
def attention(tmp_path_factory):
    with new_folder(tmp_path_factory):
        write_half_found()
        result = explain_files(Looker, Path(NAME, "A"), Path(NAME, "B"), Path("page.html"))
        return alone("page.html"), result


def heat(page, panel):
    styles = "arguments[0].map((cell) => +getComputedStyle(cell).getPropertyValue('--heat'))"
    return page.evaluate(styles, page.find_all(f"{panel} i"))


def token(index):
    return f".tokens button:nth-of-type({index + 1})"


def centre(page, selector):
    left, top, right, bottom = page.box(selector)
    return (left + right) / 2, (top + bottom) / 2


def scroll_to_tokens(page):
    page.evaluate("arguments[0].scrollIntoView(false)", page.find(".tokens"))


def point_at(page, selector):
    page.actions().move_to_element(page.find(selector)).perform()
    page.settle()


def test_pointing_at_a_token_shows_its_attention_and_boxes_its_tile(page, attention):
    path, result = attention
    assert result["own_tile"] == {"tokens": 4, "share": 0.75}
    assert (result["own_tile_of_change"], result["chance"]) == ({"tokens": 2, "share": 0.5}, 0.25)
    assert result["own_tile_by_head"] == [[1, 0.25]]
    visit(page, path)
    assert [cell.get_attribute("textContent") for cell in page.find_all("#heads td")] == ["100.0%", "25.0%"]
    assert page.text("#share") == "75.0%"
    assert page.text("h2 code") == f"{NAME}@0,0"
    assert page.text("blockquote") == f"This trace could not be checked\n{TRACE}"
    assert (heat(page, ".date"), heat(page, ".pooled")) == ([0] * 8, [1, 0.5, 0.5, 0])

    scroll_to_tokens(page)
    place = page.box(token(2))
    point_at(page, token(2))
    assert page.box(token(2)) == place
    assert heat(page, ".date") == [0, 0, 0, 0, 0, 1, 0, 0]
    for date in (".date:nth-child(1)", ".date:nth-child(2)"):
        (left, top, right, _), box = page.box(f"{date} img"), page.box(f"{date} .own")
        assert (np.array(box) - [left, top] * 2) / (right - left) == pytest.approx([0.5, 0, 1, 0.5], abs=0.01)

    page.evaluate("arguments[0].focus()", page.find(token(5)))
    page.press(Keys.TAB)
    assert heat(page, ".date") == [1, 0, 0, 0, 0, 0, 0, 0]
    assert page.text(".readout").strip() == (
        "<FG> describes row 2, column 2. The images get 50.0% of its attention; "
        "88.0% of that goes to its peak, row 1, column 1."
    )
    point_at(page, ".readout")  # The next page would open with the mouse on a token.


def test_a_chosen_token_stays_chosen_and_its_readout_is_whole(page, attention):
    visit(page, attention[0])
    scroll_to_tokens(page)
    page.drag([centre(page, token(2))])
    point_at(page, token(4))
    assert page.text(".readout").startswith("<BG> describes row 1, column 2.")
    assert heat(page, ".date") == [0, 0, 0, 0, 0, 1, 0, 0]
    assert page.find_all("[aria-current]") == [page.find(token(2))]
    is_cut = "((it) => it.scrollWidth > it.clientWidth || it.scrollHeight > it.clientHeight)(arguments[0])"
    assert not page.evaluate(is_cut, page.find(".readout"))
    assert all(map(page.shows, (".date", ".readout span", token(2))))

    page.drag([centre(page, token(6))])
    point_at(page, token(0))
    assert page.text(".readout").startswith("<FG> describes row 2, column 2.")
    page.press(Keys.ESCAPE)
    point_at(page, token(4))
    assert page.text(".readout").startswith("<BG> describes row 2, column 1.")
    point_at(page, ".readout")


def test_the_page_of_attention_names_a_url_without_its_key(tmp_path, monkeypatch):
    write_scene(tmp_path, "1", *[boxes((SIDE, SIDE))] * 2)
    pair = Pair.find(tmp_path / "A/1.png", tmp_path / "B/1.png")
    monkeypatch.setattr(Pair, "find", lambda *given: pair)  # So nothing is fetched.
    explain_files(
        Looker, "https://me:secret@host.invalid/a.tif", "https://host.invalid/b.tif?sig=secret", tmp_path / "page.html"
    )
    page = (tmp_path / "page.html").read_text()
    assert ("secret" in page, page.count("https://host.invalid/")) == (False, 2)


@pytest.fixture(scope="module")
def card(tmp_path_factory):
    with new_folder(tmp_path_factory):
        write_half_found()
        corpus = build_corpus([Path(NAME)], Path("corpus"), side=SIDE)
        Path("traces.jsonl").write_text(json.dumps({"id": corpus.entries[0].id, "trace": TRACE}))
        import_traces(corpus, Path("traces.jsonl"))
        return alone(write_card(corpus)["card"])


def test_the_data_card(page, card):
    visit(page, card)
    splits, sources, labels, lengths, oracles = cells(page)
    assert sources == [[NAME, "not named", "not known", "not known"]]
    assert splits == [[NAME, "train", "1", "0", "100.0", "12.5"]]
    assert labels == [[NAME, "255", "0", "", "12.5"]]
    assert oracles == [["flat", "100.0", "100.0", "100.0", "21", "21"]]
    assert lengths[0] == ["words", *[str(len(TRACE.split()))] * 4]
    assert TRACE in page.text("blockquote")
    assert page.texts("figcaption")[-1] == "label: 12.5% changed"


@pytest.fixture(scope="module", params=["new", "old"])
def card_of_little_known(tmp_path_factory, request):
    """As in a review, 160 px are changed, 116 are not, and the rest is unknown. An old corpus says 58% of that."""
    with new_folder(tmp_path_factory):
        change = boxes(SHAPE, (0, 0, 10, 16))
        write_scene(Path("set"), "1", change, change, change | boxes(SHAPE, (32, 32, 36, 61)))
        corpus = build_corpus([Path("set")], Path("corpus"), side=SIDE)
        if request.param == "old":
            (trace,) = corpus.read_traces().values()
            write_lines(corpus.folder / TRACES, [dataclasses.replace(trace, trace=trace.trace.replace("4%", "58%"))])
        stored = (corpus.folder / TRACES).read_bytes()
        path = alone(write_card(corpus)["card"])
        assert (corpus.folder / TRACES).read_bytes() == stored
        return path, request.param == "old"


def test_the_card_gives_shares_of_the_window_where_most_ground_is_unknown(page, card_of_little_known):
    path, is_old = card_of_little_known
    visit(page, path)
    assert "covering about 4% of the area" in page.text("blockquote")
    assert ("an earlier release stored other figures" in page.text("blockquote")) == is_old
    assert page.texts("figcaption")[-1] == "label: 3.9% changed, 93.3% unknown"
    label = pixels(page.find_all("img")[-1]).convert("L")
    assert [label.getpixel((at, at)) for at in (0, 32, 63)] == [255, 0, 127]
    splits, _, labels, *_ = zip(page.texts("thead th:last-child"), (it[0][-1] for it in cells(page)), strict=True)
    assert (splits, labels) == (("changed, % of all pixels", "3.9"), ("changed, % of labelled pixels", "58.0"))
