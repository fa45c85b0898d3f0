"""Rows that ask different things of one image."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from made_up import SIDE, StandIn, boxes, loader
from quakecd.cli.summaries import describe_evaluation
from quakecd.data.corpus.building import build_corpus
from quakecd.data.errors import InputError
from quakecd.eval.methods import Method
from quakecd.eval.report import evaluate_files
from quakecd.eval.representations import Pixels
from quakecd.eval.summary import prompts_shown
from quakecd.maps.prediction import Prediction

TOP, BOTTOM = "the top", "<script>the \x1b[2Jbottom"


class Halves(StandIn):
    """It finds all of the top, and half of the bottom."""

    images = 1

    def __call__(self, pairs, prompts):
        masks = {TOP: boxes((SIDE, SIDE), (0, 0, 32, SIDE)), BOTTOM: boxes((SIDE, SIDE), (48, 0, SIDE, SIDE))}
        return Prediction(np.stack([masks[it] for it in prompts]), np.zeros(len(pairs), int), [""] * len(pairs))


def write_manifest(images):
    rows = ["image,label,value,prompt,split"]
    Image.fromarray(np.uint8(1 + boxes((SIDE, 2 * SIDE), (32, 0, SIDE, 2 * SIDE)))).save("label.png")
    for number in range(images):
        Image.fromarray(np.random.default_rng(number).integers(1, 255, (SIDE, 2 * SIDE, 3), np.uint8)).save(
            f"{number}.png"
        )
        rows += [f"{number}.png,label.png,{value},{prompt},test" for value, prompt in ((1, TOP), (2, BOTTOM))]
    Path("rows.csv").write_text("\n".join(rows))
    return Path("rows.csv")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("images", [1, 2])
@pytest.mark.parametrize("built", [False, True])
def test_each_row_is_asked_its_own_prompt_and_an_image_is_one_scene(images, built):
    data = write_manifest(images)
    data = Path(build_corpus([data], Path("corpus"), side=SIDE).folder) if built else data
    result = evaluate_files(data, Path("report"), load=lambda: Method.of_model("model", Halves(None), Pixels()))
    (method,) = result["methods"]
    assert method["prompts"] == {
        TOP: {"precision": 1, "recall": 1, "f1": 1, "iou": 1},
        BOTTOM: {"precision": 1, "recall": 0.5, "f1": 2 / 3, "iou": 0.5},
    }
    assert method["prompt_mean"] == pytest.approx({"precision": 1, "recall": 0.75, "f1": 5 / 6, "iou": 0.75})
    for level in (method["tiles"], method["scenes"]):  # Rows that were drawn apart would spread from 0.5 to 1.
        assert (level["intervals"] and level["intervals"]["accumulated"]["iou"]) == [None, [0.75, 0.75]][images - 1]

    page, said = Path(result["page"]).read_text(), describe_evaluation(result)
    assert ("<script>" in page, "&lt;script&gt;the" in page, "\x1b" in said) == (False, True, False)
    assert "mean of 2 prompt(s)" in said
    assert "change" not in said


def test_a_model_of_pairs_is_refused_single_images():
    with pytest.raises(InputError, match=r"compares two dates, and rows\.csv gives one image"):
        evaluate_files(write_manifest(1), Path("report"), load=loader())
    assert not Path("report").exists()


def test_of_very_many_prompts_the_best_and_the_worst_are_shown():
    method = {"prompts": {str(number): {"iou": number / 100} for number in range(100)}}
    assert prompts_shown(method, 4) == ["99", "98", "1", "0"]
