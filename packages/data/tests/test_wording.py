import hashlib
import re

import numpy as np
import pytest

from quakecd.data.corpus.tiling import LabelledWindow
from quakecd.data.traces import template
from quakecd.data.traces.claims import agrees
from quakecd.data.traces.wording import describe, falsified, sample_text

SIDE = 48


def windows(images, rng):
    """Empty and full masks, then boxes; half of those on two dates say what was built."""
    for number in range(60):
        mask = np.full((SIDE, SIDE), number == 1)
        for top, left, height, width in rng.integers(1, SIDE - 1, (number % 4 * (number > 1), 4)):
            mask[top : top + height, left : left + width] = True
        pair = np.full((images, SIDE, SIDE, 3), 100, np.uint8)
        pair[-1][mask] = rng.integers(70, 130, 3)
        kinds = mask * np.where(np.arange(SIDE) < rng.integers(SIDE), 1, -1) * (images == 2 and number % 8 < 4)
        yield LabelledWindow(pair, mask, np.ones_like(mask), kinds.astype(np.int8))


@pytest.mark.parametrize("images", [1, 2])
@pytest.mark.parametrize("wording", ["full", "brief"])
def test_traces_are_true_negatives_are_false_and_the_sample_text_has_their_words(wording, images):
    rng, words = np.random.default_rng(0), set()
    for window in windows(images, rng):
        facts = template.measure(window)
        true, false = describe(facts, wording, rng), falsified(facts, SIDE, wording, rng)
        assert agrees(true, window) is True, true
        assert agrees(false, window) is False, false
        words |= set(re.findall("[a-z]+", f"{true} {false}".lower()))
    assert words <= set(re.findall("[a-z]+", " ".join(sample_text(wording, images)).lower()))
    assert bool(words & {"change", "changed", "later", "date", "before", "became", "built"}) == (images == 2)


def test_one_image_compares_its_mask_with_the_rest():
    image, mask = np.full((1, SIDE, SIDE, 3), 100, np.uint8), np.zeros((SIDE, SIDE), bool)
    mask[:12, :12], image[0, :12, :12] = True, 40
    window = LabelledWindow(image, mask, np.ones_like(mask))
    trace = describe(template.measure(window), "brief", np.random.default_rng(0))
    assert trace == (
        "I find it, with much of it at the upper left. It covers 3 to 8% of the area. It is darker than the rest."
    )
    assert agrees(trace.replace("find it", "find change"), window) is False
    assert agrees(trace.replace("darker", "brighter"), window) is False


def test_the_texts_that_released_models_learned_stay_the_same():
    rng, texts = np.random.default_rng(0), []
    for facts in map(template.measure, windows(2, np.random.default_rng(1))):
        texts += [describe(facts, "full", rng), describe(facts, "brief", rng), falsified(facts, SIDE, "full", rng)]
    assert hashlib.sha256("\n".join(texts).encode()).hexdigest()[:16] == "e6746c08be12c7ce"
