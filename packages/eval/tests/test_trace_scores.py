import dataclasses
import json
import os

import numpy as np
import pytest

from made_up import boxes
from quakecd.data.corpus.generated import generate_scene
from quakecd.data.corpus.tiling import LabelledWindow
from quakecd.data.errors import InputError
from quakecd.data.traces.claims import CLAIMS, agreement_of, check, check_both, tally
from quakecd.data.traces.template import Facts, contradict, describe, measure
from quakecd.eval.reranker import Reranker

FACTS = Facts(light=0, regions=8, places=(0, 3), percent=12, largest=(40, 80), tone=1)


@pytest.mark.parametrize("seed", range(20))
def test_a_template_trace_is_true_in_every_claim_and_its_negative_is_not(seed):
    rng = np.random.default_rng(seed)
    before, after, change = generate_scene(rng, 64 if seed % 2 else 192)
    facts = measure(LabelledWindow(np.stack([before, after]), change, np.ones_like(change)))
    assert check(describe(facts, rng), facts) == dict.fromkeys(CLAIMS if facts.regions else ["change"], True)
    assert not all(check(describe(contradict(facts, len(change), rng), rng), facts).values())


@pytest.mark.parametrize(
    ("said", "false"),
    [
        ({"regions": 10, "percent": 9, "largest": (50, 60), "places": (4, 0)}, []),
        ({"regions": 11}, ["regions"]),
        ({"percent": 8}, ["area"]),
        ({"largest": (80, 40)}, ["extent"]),
        ({"places": (3, 1)}, ["place"]),
        ({"places": (0, 1, 2, 3)}, ["place"]),
        ({"tone": 0}, ["tone"]),
        ({"regions": 0}, ["change"]),
    ],
)
def test_each_claim_is_judged_by_itself(said, false):
    verdicts = check(describe(dataclasses.replace(FACTS, **said), np.random.default_rng(0)), FACTS)
    assert [claim for claim, holds in verdicts.items() if not holds] == false


def test_agreement_tells_the_predicted_mask_from_the_true_one():
    true = LabelledWindow(np.zeros((2, 64, 64, 3), np.uint8), boxes((64, 64)), np.ones((64, 64), bool))
    predicted = true._replace(change=boxes((64, 64), (0, 0, 2, 2)))
    traces = describe(measure(predicted), np.random.default_rng(0)), "The ground changed, and I count on a new road."
    checked = [check_both(trace, predicted, true) for trace in traces]
    assert tally(checked) == {claim: {"made": 1, "predicted": 1, "true": 0} for claim in CLAIMS}


def window_with(*corners):
    return LabelledWindow(np.zeros((2, 64, 64, 3), np.uint8), boxes((64, 64), *corners), np.ones((64, 64), bool))


WHERE = "Looking closer, I find change mainly at the upper left."
SIZE = " I count one region, covering about 6% of the area; it spans 16 pixels across and 16 down."
TONE = " Later, that ground is about as bright on average."
DENIAL = "Looking closer, no part needs marking."


@pytest.mark.parametrize(
    ("trace", "marks", "label_has_change", "share"),
    [
        (WHERE + SIZE + TONE, True, True, 1),
        (WHERE + SIZE, True, True, 5 / 6),
        (WHERE, True, True, 2 / 6),
        ("", True, True, 0),
        (WHERE + SIZE + TONE + TONE, True, True, 5 / 6),
        (WHERE + SIZE + SIZE.replace("one region", "two regions") + TONE, True, True, 3 / 6),
        (WHERE.replace("left", "left and the upper left") + SIZE + TONE, True, True, 5 / 6),
        (WHERE.replace("left", "left and the top and the left and the centre") + SIZE + TONE, True, True, 5 / 6),
        (WHERE.replace("left", "left and the moon") + SIZE + TONE, True, True, 5 / 6),
        (WHERE + SIZE + TONE, True, False, 0),
        (WHERE + SIZE + TONE, False, False, 0),
        (DENIAL, False, False, 1),
        (DENIAL, False, True, 0),
        (DENIAL, True, True, 0),
        (DENIAL + DENIAL, False, False, 0),
        (DENIAL + SIZE, False, False, 0),
        (DENIAL + WHERE + SIZE + TONE, True, True, 0),
        ("", False, False, 0),
    ],
)
def test_neither_saying_less_nor_hedging_raises_agreement(trace, marks, label_has_change, share):
    assert agreement_of(trace, window_with(*[(0, 0, 16, 16)] * marks), label_has_change) == share


def reranker(name):
    if not (folder := os.environ.get("QUAKECD_TEST_RERANKERS")):
        pytest.skip(f"no reranker: set QUAKECD_TEST_RERANKERS to a folder that holds cross-encoder's {name}")
    return Reranker(f"{folder}/{name}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "nothing", "expected"),
    [
        ("ms-marco-MiniLM-L6-v2", "", [-2.799205, -10.493540, -7.474056, -0.023751]),
        ("nli-MiniLM2-L6-H768", " ", [5.098950, -3.431859, -0.334980, 2.423426]),
    ],
)
def test_the_reranker_gives_the_logits_of_transformers(name, nothing, expected):
    """The expected values are from transformers 5.27 on torch. The last pair is cut to 512 tokens."""
    reference = "New houses stand at the upper left, where there was a field."
    traces = ["Several buildings were built in the top left corner.", "Nothing changed between the two dates.", nothing]
    scores = reranker(name)([reference] * 3 + ["Café démoli 建筑"], [*traces, "The café is gone. " * 200])
    np.testing.assert_allclose(scores, expected, atol=1e-4)


def test_another_kind_of_model_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": ["BertModel"]}))
    with pytest.raises(InputError, match="not a BERT or RoBERTa cross-encoder"):
        Reranker(str(tmp_path))
