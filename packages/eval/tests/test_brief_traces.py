import numpy as np
import pytest

from quakecd.data.corpus.generated import generate_scene
from quakecd.data.corpus.tiling import LabelledWindow
from quakecd.data.traces import brief, template
from quakecd.data.traces.claims import agreement_of, agrees, check, check_both, tally
from quakecd.data.traces.kinds import region_kinds

TRUE = "I find change, with much of it at the upper left. It covers 5 to 12% of the area. Most of it was built."


def window(sign=1):
    change = np.zeros((96, 96), bool)
    change[:26, :26] = True
    pair = np.stack([np.full((96, 96, 3), grey, np.uint8) for grey in (100, 150)])
    return LabelledWindow(pair, change, np.ones_like(change), (sign * change).astype(np.int8))


def test_both_templates_are_true_of_any_mask():
    for seed in range(12):
        rng = np.random.default_rng(seed)
        before, after, change = generate_scene(rng, 128)
        kinds = region_kinds(change, rng.normal(size=(16, 16))) if seed % 2 else None
        made = LabelledWindow(np.stack([before, after]), change, np.ones_like(change), kinds)
        assert agrees(brief.describe(template.measure(made)), made)
        assert agrees(template.describe(template.measure(made), rng), made)


def test_every_share_is_in_the_range_that_names_it():
    for share in np.geomspace(0.001, 100, 300):
        low, high = brief.RANGES[np.searchsorted(brief.STEPS, share)]
        assert low <= share <= high


@pytest.mark.parametrize(
    ("old", "new", "false"),
    [
        ("upper left", "centre", {"place"}),
        ("5 to 12", "8 to 20", {"area"}),
        ("5 to 12", "0 to 100", {"area"}),
        ("was built", "was removed", {"kind"}),
        (brief.KINDS[2], brief.KINDS[1], {"kind"}),
        (brief.KINDS[2], brief.TONES[2], {"kind"}),
        ("built.", "built. built.", {"change"}),
        ("built.", f"built. {brief.KINDS[2]}", {"change", "kind"}),
        ("built.", f"built. {brief.DENIAL}", {"change"}),
    ],
)
def test_a_false_claim_or_a_stutter_is_caught(old, new, false):
    assert brief.describe(template.measure(window())) == TRUE
    trace = TRUE.replace(old, new)
    assert {claim for claim, holds in check(trace, template.measure(window())).items() if not holds} == false
    assert agreement_of(trace, window(), True) == 1 - len(false) / 4
    assert agrees(trace, window()) is False


def test_saying_less_does_not_pay_and_other_words_are_not_judged():
    assert agreement_of(TRUE.removesuffix(brief.KINDS[2]), window(), True) == 0.75
    assert agrees(TRUE.removesuffix(brief.KINDS[2]), window()) is False
    assert agrees(brief.DENIAL, window()) is False
    assert agrees("A new barn.", window()) is None


def test_without_kinds_the_kind_is_told_by_brightness_and_a_label_does_not_judge_it():
    assert brief.describe(template.measure(window(0))).endswith("became brighter.")
    assert tally([check_both(TRUE, window(), window(0))])["kind"] == {"made": 1, "predicted": 1, "true": None}
    assert tally([check_both(TRUE, window(), window(-1))])["kind"]["true"] == 0
