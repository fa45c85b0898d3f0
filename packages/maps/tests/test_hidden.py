"""Ground that a model says is under cloud."""

import json
from pathlib import Path

import numpy as np
import pytest
import rasterio

from quakecd.eval.scoring import score_files
from quakecd.maps.detection import cut_arrays, detect
from quakecd.maps.summary import in_words
from stand_in import CLOUD, GREY, SURE, UTM, SeesCloud, predict, read, three_regions, write_dates

DIFFERENCE = np.where(CLOUD, 130, three_regions())


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_dates(DIFFERENCE)


@pytest.mark.parametrize("overlap", [False, True])
def test_it_is_nodata_and_no_region_and_its_area_is_given(overlap):
    result = predict(SeesCloud(), polygons="change.gpkg", confidence="chance.tif", overlap=overlap)
    np.testing.assert_array_equal(read() == 127, CLOUD)
    np.testing.assert_array_equal(np.isnan(read("chance.tif")), CLOUD)
    assert result["kinds"]["built"]["pixels"] < 3200
    assert result["hidden"] == {"pixels": 32 * 80, "area_m2": pytest.approx(640, rel=1e-3)}
    assert result["answered_pixels"] == (~CLOUD).sum()
    assert "Cloud hides 641 m²" in in_words(result)
    assert "Cloud" not in in_words(predict())
    assert in_words(result | {"regions": 0}).startswith("Cloud hides 641 m²")


@pytest.mark.parametrize("shape", [(100, 96), (64, 76)])
def test_it_reaches_the_edge_of_a_scene_that_ends_within_a_block(shape):
    write_dates(np.full(shape, 120))
    result = predict(SeesCloud())
    assert (read() == 127).all()
    assert in_words(result).endswith("Nothing could be mapped.")
    assert result["changed_share"] is None


def test_ground_that_some_windows_mark_and_others_hide_is_not_unchanged():
    class Undecided(SeesCloud):
        turns = True

        def __call__(self, pairs, prompts):
            answer = super().__call__(pairs, prompts)
            return answer._replace(confidence=0.45 * answer.hidden, hidden=0.45 * answer.hidden)

    predict(Undecided(), overlap=True)
    assert (read()[48:64, 48:112] == 127).all()


def test_a_roof_is_known_by_the_windows_that_see_its_outline():
    class LostWithoutGround(SeesCloud):
        def __call__(self, pairs, prompts):
            answer = super().__call__(pairs, prompts)
            hidden = np.float32(answer.confidence > 0.5) * (answer.confidence.mean((1, 2), keepdims=True) > 0.95)
            return answer._replace(confidence=answer.confidence * (1 - hidden), hidden=hidden)

    roof = np.pad(np.ones((104, 104), bool), (48, 40))
    write_dates(100 * roof)
    predict(LostWithoutGround(), overlap=False)
    assert (read()[roof] == 127).any()
    predict(LostWithoutGround(), overlap=True)
    assert not (read() == 127).any()


@pytest.mark.parametrize("overlap", [False, True])
def test_cloud_that_the_scenes_edge_cuts_is_no_roof(overlap):
    class MisledByBlack(SeesCloud):
        def __call__(self, pairs, prompts):
            answer = super().__call__(pairs, prompts)
            return answer._replace(hidden=answer.hidden * pairs.all((1, 2, 3, 4))[:, None, None])

    write_dates(np.pad(np.full((40, 84), 120), [(0, 60), (0, 0)]) + np.pad(np.full((20, 12), 80), [(80, 0), (72, 0)]))
    predict(MisledByBlack(), overlap=overlap)
    assert (read()[:36] == 127).all()
    assert (read()[82:, 74:] == 255).all()  # A roof there stays one.
    assert not read()[48:76].any()


def test_hiding_change_does_not_raise_a_score():
    predict(SeesCloud())
    with rasterio.open("label.tif", "w", "GTiff", 192, 128, 1, dtype="uint8", **UTM) as raster:
        raster.write(np.uint8(SURE | CLOUD) * 255, 1)
    recall = score_files(Path("map.tif"), Path("label.tif"))["accumulated"]["recall"]
    assert recall == pytest.approx(SURE.sum() / (SURE | CLOUD).sum())


def test_a_detection_does_not_answer_there():
    dates = [np.uint8(GREY + it)[..., None].repeat(3, -1) for it in (0 * DIFFERENCE, DIFFERENCE)]
    found = detect(SeesCloud(), cut_arrays(dates, 64))
    np.testing.assert_array_equal(found.answered, ~CLOUD)
    assert found.change[SURE].mean() > 0.9
    assert not found.change[CLOUD].any()


def test_a_warning_gives_its_share_of_the_scene_and_the_page_shows_that():
    [warning] = [note for note in predict(SeesCloud(), page="page.html")["notes"] if "cloud hides" in note]
    assert warning.startswith("warning: cloud hides 10% of")
    assert "cloud hides 10% of" in Path("page.html").read_text().partition("</header>")[0]


def test_a_window_that_is_all_hidden_has_no_trace():
    difference = np.zeros((64, 128))
    difference[:, :64] = 130
    write_dates(difference)
    predict(SeesCloud())
    lines = map(json.loads, Path("map.traces.jsonl").read_text().splitlines())
    assert [(bool(it["trace"]), it["trace_agrees"]) for it in lines] == [(False, None), (True, True)]


def test_the_summary_lists_an_overcast_date():
    ground = np.random.default_rng(0).integers(300, 1500, (3, 16, 16), np.uint16).repeat(6, 1).repeat(6, 2)
    for name, values in {"before.tif": ground, "after.tif": np.full_like(ground, 7000)}.items():
        with rasterio.open(name, "w", "GTiff", 96, 96, 3, dtype="uint16", **UTM) as raster:
            raster.write(values)
    assert predict(SeesCloud())["overcast"] == ["after.tif"]
