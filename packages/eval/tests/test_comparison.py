import dataclasses
import shutil
from pathlib import Path

import numpy as np
import pytest
import rasterio
from scipy import stats

from made_up import SIDE, boxes, loader, whiteness, write_scene
from quakecd.data.corpus.tiling import LabelledWindow
from quakecd.data.errors import InputError
from quakecd.data.io.options import ImageryProfile, ReadOptions
from quakecd.data.traces.template import describe, measure
from quakecd.eval.comparison import compare
from quakecd.eval.report import evaluate_files

SHAPE = (SIDE, SIDE)


def top_half(pairs):
    found = whiteness(pairs)
    return found._replace(mask=found.mask & boxes(SHAPE, (0, 0, 16, SIDE)))


def write(count):
    """Scene n has a box of 16 rows and 4n + 4 columns, which `whiteness` finds whole and `top_half` in half."""
    for index in range(count):
        write_scene(Path("set"), f"{index:02}", *[boxes(SHAPE, (8, 8, 24, 4 * index + 12))] * 2)


def evaluate(last, *others):
    shutil.rmtree("report", ignore_errors=True)
    return evaluate_files(Path("set"), Path("report"), load=last, load_others=others)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_two_models_by_hand():
    write(10)
    result = evaluate(loader(name="child"), loader(top_half, name="parent"), loader(name="twin"))
    alone = evaluate(loader(name="child"))
    assert all(result[key] == alone[key] for key in ("accumulated", "per_image", "worst", "best"))
    assert result["methods"][0] == alone["methods"][0]
    parent, twin = result["comparisons"]
    assert parent["difference"] == pytest.approx({"precision": 0, "recall": 1 / 2, "f1": 1 / 3, "iou": 1 / 2})
    assert parent["intervals"]["f1"] == pytest.approx([1 / 3, 1 / 3])
    assert (parent["against"], parent["scenes_better"], parent["scenes_worse"]) == ("parent", 10, 0)
    assert parent["f1_difference_by_scene"] == pytest.approx({f"set/{index:02}": 1 / 3 for index in range(10)})
    assert twin["intervals"]["f1"] == [0, 0]
    assert result["most_different"] == [f"set/{index:02}@0,0" for index in (9, 8, 7, 6)]
    assert result["summary"] == (
        "On 10 scenes, child finds 100% of the labelled change, and 100% of what it marks is right: F1 100.0. "
        "Its F1 is 33.3 points above that of parent, which is more than chance (95% interval +33.3 to +33.3). "
        "Its F1 is that of twin on every scene."
    )


def test_too_few_scenes_give_no_interval_and_no_window_is_both_best_and_worst():
    write(6)
    result = evaluate(loader(top_half, name="child"), loader(name="parent"))
    assert result["comparisons"][0]["intervals"] is None
    assert "at least 10 scenes, and there are 6" in Path(result["page"]).read_text()
    assert "33.3 points below that of parent, on too few scenes" in result["summary"]
    assert sorted(result["worst"] + result["best"]) == [f"set/{index:02}@0,0" for index in range(6)]


def test_each_method_has_its_losses_and_its_worst_windows():
    write(2)
    write_scene(Path("set"), "empty", boxes(SHAPE), boxes(SHAPE, (32, 0, 33, 3)))
    write_scene(Path("set"), "tie", *[boxes(SHAPE, (0, 0, 8, 8))] * 2)
    result = evaluate_files(Path("set"), Path("report"), load=loader(top_half), predictions=["set/predicted"])
    half = {"by": pytest.approx(1 / 3), "f1": pytest.approx(2 / 3), "winner_f1": 1, "winner_wrong_pixels": 0}
    assert result["comparisons"][0]["losses"] == [
        {"scene": "set/01", "wrong_pixels": 64, **half},
        {"scene": "set/00", "wrong_pixels": 32, **half},
    ]
    assert result["comparisons"][0]["other_losses"] == [
        {"scene": "set/empty", "by": 1, "f1": 0, "winner_f1": 1, "wrong_pixels": 3, "winner_wrong_pixels": 0}
    ]
    assert [method["worst"] for method in result["methods"]] == [["set/01@0,0", "set/00@0,0"], ["set/empty@0,0"]]
    assert result["worst"] == result["methods"][0]["worst"]


def test_the_interval_is_scipys_paired_bootstrap_over_scenes():
    rng = np.random.default_rng(0)
    first = rng.integers(0, 1000, (40, 1, 3)) * rng.integers(1, 4, (40, 2, 3))
    other = first + rng.integers(0, 200, first.shape)

    def gain(scenes):
        hits, false_alarms, misses = np.stack([first[scenes], other[scenes]]).sum((1, 2)).T
        return np.subtract(*(2 * hits / (2 * hits + false_alarms + misses)))

    verdicts = (
        [{"counts": counts, "agreement": 0.0, "claims": {}} for counts in each.reshape(-1, 3).tolist()]
        for each in (first, other)
    )
    ours = compare(*verdicts, np.arange(40).repeat(2), list(map(str, range(40))))["intervals"]["f1"]
    theirs = stats.bootstrap([np.arange(40)], gain, method="percentile", rng=rng).confidence_interval
    assert ours == pytest.approx(theirs, abs=0.05 * (theirs.high - theirs.low))


def truthful(pairs):
    found, rng = whiteness(pairs), np.random.default_rng(0)
    windows = (LabelledWindow(*both, np.ones(SHAPE, bool)) for both in zip(pairs, found.mask, strict=True))
    return found._replace(trace=[describe(measure(window), rng) for window in windows])


def test_a_trace_is_checked_against_its_whole_mask_where_ground_is_unlabelled():
    known = boxes(SHAPE, (0, 0, 16, 32))
    write_scene(Path("set"), "1", boxes(SHAPE, (0, 0, 16, 16)), boxes(SHAPE, (0, 0, 48, 16)), known)
    assert evaluate(loader(truthful))["methods"][0]["traces"]["agreement"]["all"] == 1


def test_agreement_is_reported_and_compared():
    write(3)
    write_scene(Path("set"), "empty", boxes(SHAPE), boxes(SHAPE))
    denying = loader(lambda pairs: whiteness(pairs, "Looking closer, no part needs marking."), name="parent")
    result = evaluate(loader(truthful), denying)
    assert [method["traces"]["agreement"] for method in result["methods"]] == [
        {"all": 1, "changed": 1, "changed_wholly_true": 1},
        {"all": 0.25, "changed": 0, "changed_wholly_true": 0},
    ]
    assert result["comparisons"][0]["difference"]["agreement"] == 1


@pytest.mark.parametrize(
    "change",
    [
        {"side": 128},
        {"profile": lambda row: ImageryProfile(bands=("3", "2", "1"))},
        {"profile": lambda row: ImageryProfile(stretched=True)},
    ],
)
def test_models_that_need_other_windows_are_refused(change):
    write(1)
    with pytest.raises(InputError, match="cannot be shown the same windows"):
        evaluate(loader(), lambda: dataclasses.replace(loader(name="other")(), **change))


def test_models_are_compared_only_if_they_would_see_one_pixel_size():
    def seeing(**profile):
        return lambda: dataclasses.replace(loader(name=str(profile))(), profile=lambda row: ImageryProfile(**profile))

    write(1)
    for path in Path("set").glob("*/*.png"):
        with rasterio.open(path, "r+") as raster:
            raster.crs, raster.transform = "EPSG:32633", rasterio.Affine(1, 0, 5e5, 0, -1, 5e6)
    assert len(evaluate(seeing(pixel_size=0.5), seeing(resolution=0.5))["methods"]) == 2
    with pytest.raises(InputError, match="differ in --resolution"):
        evaluate(seeing(pixel_size=0.5), seeing(pixel_size=1.0))


def test_an_option_settles_what_two_models_remember_differently():
    write(1)
    other, options = (
        dataclasses.replace(loader(name="other")(), profile=lambda row: ImageryProfile(bands=("3", "2", "1"))),
        ReadOptions.parse("1,2,3"),
    )
    result = evaluate_files(Path("set"), Path("report"), load=loader(), load_others=[lambda: other], options=options)
    assert result["comparisons"][0]["difference"]["f1"] == 0
