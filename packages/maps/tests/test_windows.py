"""The one walker: what it blends, what it skips, and the flags that choose."""

import json
from pathlib import Path

import numpy as np
import pytest

from quakecd.data.corpus.building import build_corpus
from quakecd.data.errors import InputError
from quakecd.data.io.options import AS_IS, ReadOptions
from quakecd.data.io.rasters import write_image, write_mask
from quakecd.data.traces import brief
from quakecd.data.traces.template import PLACES, Facts, describe
from quakecd.eval.methods import Method
from quakecd.eval.metrics import Counts, summarise
from quakecd.eval.report import evaluate_files
from quakecd.eval.representations import Pixels
from quakecd.maps.detection import cut_arrays, detect
from quakecd.maps.windows import ONE_GRID, MaskOptions, choose_protocol
from stand_in import GREY, Brightening, predict, read, write_dates

BLENDED = MaskOptions(overlap=True)


class Counting(Brightening):
    seen = 0

    def __call__(self, pairs, prompts):
        self.seen += len(pairs)
        return super().__call__(pairs, prompts)


def dates(change):
    return [np.uint8(GREY + 100 * change * later)[..., None].repeat(3, -1) for later in (0, 1)]


@pytest.mark.parametrize("options", [ONE_GRID, BLENDED, MaskOptions(0.3, overlap=True)])
def test_files_arrays_a_data_set_and_its_corpus_get_one_mask(options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    change, known = np.zeros((150, 170), bool), np.ones((150, 170), bool)
    change[40:145, 30:166], known[:60, :64] = True, False
    for folder, image in zip("AB", dates(change), strict=True):
        Path("set/test", folder).mkdir(parents=True)
        write_image(Path("set/test", folder, "1.png"), image)
    Path("set/test/label").mkdir()
    write_mask(Path("set/test/label/1.png"), change, known)
    model, reading = Brightening(margin=1), ReadOptions(register=False)

    found = detect(model, cut_arrays(dates(change), 64), options).change
    assert found[50:135, 40:156].all() == options.overlap
    predict(model, ("set/test/A/1.png", "set/test/B/1.png"), threshold=options.threshold, overlap=options.overlap)
    np.testing.assert_array_equal(read() == 255, found)
    build_corpus([Path("set")], Path("corpus"), side=64)
    for data in ("set", "corpus"):
        result = evaluate_files(
            Path(data),
            Path(f"{data}.html"),
            load=lambda: Method.of_model("", model, Pixels(), options),
            options=reading,
        )
        assert result["accumulated"] == summarise([Counts.of(found, change, known)])["accumulated"]


def test_shifted_windows_run_only_over_what_the_grid_found():
    change = np.zeros((256, 512), bool)
    detect(model := Counting(), cut_arrays(dates(change), 64), BLENDED)
    assert model.seen == 32
    change[100:104, 100:104] = True
    detect(model := Counting(), cut_arrays(dates(change), 64), BLENDED)
    assert 32 + 4 <= model.seen <= 32 + 8  # One or two of each shifted grid hold that leaf.


def test_at_the_edge_each_grid_keeps_its_own_leaves_and_sees_no_black():
    seen = []

    class Listening(Brightening):
        def __call__(self, pairs, prompts):
            seen.extend(pairs[:, 0, :, 0, 0])
            return super().__call__(pairs, prompts)

    before = np.full((192, 64, 3), 10, np.uint8)
    before[0] = 200
    detect(Listening(), cut_arrays([before, np.full_like(before, 255)], 64), BLENDED)
    assert np.min(seen) > 0
    assert len({column.argmax() for column in seen if column.max() == 200}) == 4


def test_a_scene_of_one_window_keeps_the_mask_that_its_tokens_spell():
    images = dates(np.random.default_rng(0).random((16, 16)).repeat(4, 0).repeat(4, 1))
    plain, blended = (detect(Brightening(), cut_arrays(images, 64), it).change for it in (ONE_GRID, BLENDED))
    assert 0.3 < plain.mean() < 0.7
    np.testing.assert_array_equal(blended, plain)


@pytest.mark.parametrize("shape", [(64, 64), (64, 150), (150, 170)])
def test_turned_windows_are_turned_back(shape):
    change = np.zeros(shape, bool)
    change[8:28, 36:60] = change[40:60, 4:16] = True
    before, after = dates(change)
    after[40:60, 4:16] = GREY - 100
    (model := Brightening()).turns = True
    options = MaskOptions(threshold=0.5)
    upright, turned = (detect(it, cut_arrays([before, after], 64), options) for it in (Brightening(), model))
    np.testing.assert_array_equal(turned.kinds, upright.kinds)
    assert (turned.kinds[18, 48], turned.kinds[50, 10]) == (1, -1)


def test_turns_fill_in_what_a_model_misses_in_one_orientation():
    class BlindInOneCorner(Counting):
        def __call__(self, pairs, prompts):
            pairs = pairs.copy()
            pairs[:, :, :32, :32] = GREY
            return super().__call__(pairs, prompts)

    change = np.zeros((64, 64), bool)
    change[8:24, 8:24] = change[40:56, 40:56] = True
    for turns, seen in ((False, 1), (True, 5)):
        (model := BlindInOneCorner()).turns = turns
        found = detect(model, cut_arrays(dates(change), 64), BLENDED).change
        assert (found[16, 16], found[48, 48], model.seen) == (turns, True, seen)


@pytest.mark.parametrize("turns", [False, True])
@pytest.mark.parametrize("shape", [(64, 64), (30, 150), (150, 170)])
def test_close_ups_draw_truer_edges(shape, turns):
    change = (np.indices(shape) % [[[19]], [[23]]] < 7).all(0)
    errors = []
    for close_ups in (False, True):
        model = Brightening()
        model.turns, model.close_ups = turns, close_ups
        errors.append((detect(model, cut_arrays(dates(change), 64), BLENDED).change != change).sum())
    assert errors[1] < 0.8 * errors[0]


def test_close_ups_add_no_region_and_leave_no_hole():
    change = np.zeros((128, 128), bool)
    change[8:72, 8:72] = True
    fine = change.copy()
    fine[42:45, 42:45], fine[82:85, 42:45] = False, True  # Each fills a close-up's leaf, and no other.
    (model := Counting()).close_ups = True
    found = detect(model, cut_arrays(dates(fine), 64), BLENDED).change
    assert found[10:70, 10:70].all()
    assert not found[76:].any()

    (model := Counting()).close_ups = True
    detect(model, cut_arrays(dates(change & False), 64), BLENDED)
    assert model.seen == 4


@pytest.mark.parametrize(("low", "high", "agrees"), [(1, 3, False), (5, 12, True)])
def test_a_trace_is_checked_against_the_part_of_a_window_that_the_scene_reaches(
    low, high, agrees, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    difference = np.zeros((32, 32))
    difference[:8, :8] = 100
    write_dates(difference)
    predict(Brightening(trace=f"{brief.WHERE.format(PLACES[0])} {brief.HOW_MUCH.format(low, high)} {brief.KINDS[2]}"))
    assert json.loads(Path("map.traces.jsonl").read_text())["trace_agrees"] is agrees


@pytest.mark.parametrize(("largest", "agrees"), [((8, 12), True), ((21, 16), False)])
def test_a_region_keeps_its_size_in_pixels_at_a_scenes_edge(largest, agrees, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    difference = np.zeros((24, 48))
    difference[:8, :12] = 100
    write_dates(difference)
    facts = Facts(light=1, regions=1, places=(0,), percent=8, largest=largest, tone=1)
    predict(Brightening(trace=describe(facts, np.random.default_rng(0))))
    assert json.loads(Path("map.traces.jsonl").read_text())["trace_agrees"] is agrees


def test_the_papers_protocol_has_no_overlap_registration_or_resampling():
    options, masks = choose_protocol(AS_IS, paper_protocol=True)
    assert (options.registering().register, options.resample, masks) == (False, False, ONE_GRID)
    assert choose_protocol(AS_IS) == (AS_IS, BLENDED)
    assert choose_protocol(AS_IS, refine=False)[1] == ONE_GRID
    assert choose_protocol(AS_IS, refine=False, overlap=True)[1] == BLENDED
    for options, overlap in ((AS_IS, True), (ReadOptions(resolution=1), None)):
        with pytest.raises(InputError, match="--paper-protocol has no"):
            choose_protocol(options, overlap=overlap, paper_protocol=True)
