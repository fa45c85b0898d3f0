"""`quakecd calibrate`, with a stand-in for the network: it is 0.9 sure of whatever is white in the later date."""

import json
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from made_up import boxes, write_scene
from quakecd.cli.main import app
from quakecd.maps.prediction import Prediction
from quakecd.train.checkpoints.manifest import Manifest
from quakecd.train.inference.predictor import Predictor
from quakecd.train.models.hub import locate

SHAPE = (64, 64)


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    """It is right of a half and a quarter of what it marks on validation, and of all on the test split."""

    def answer(self, pairs, prompts):
        masks = (pairs[:, 1] == 255).all(-1)
        return Prediction(masks, np.zeros(len(pairs), int), [""] * len(pairs), np.float32(0.9) * masks)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Predictor, "__call__", answer)
    monkeypatch.setattr(Predictor, "close_ups", False)
    for split, name, rows in (("val", "1", 16), ("val", "2", 8), ("test", "3", 32), ("train", "4", 32)):
        write_scene(Path("set", split), name, boxes(SHAPE, (8, 8, 8 + rows, 40)), boxes(SHAPE, (8, 8, 40, 40)))


def calibrate(arguments):
    return CliRunner().invoke(app, f"calibrate {arguments} --no-register", catch_exceptions=False)


def test_it_fits_on_validation_and_keeps_the_other_targets():
    (report,) = json.loads(calibrate("general set --find any -o copy --json").stdout)["targets"]
    assert (report["target"], report["scenes"], report["error_after"]) == ("any", 2, 0)
    assert report["error_across_halves"] == pytest.approx(0.25)
    buildings, anything = Manifest.read("copy").calibrations
    assert (buildings, anything(np.array(0.9))) == (Manifest.read(locate("general")).calibrations[0], 0.375)

    assert "copy is calibrated" in calibrate("copy set/val").stdout
    assert Manifest.read("copy").calibrations == (anything, anything)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("general set", "general is part of quakecd, so it is not altered. Add -o"),
        ("general set/test -o copy", "has no val split"),
        ("general set/train -o copy", "has no val split"),
        ("general set -o set", "set already exists"),
    ],
)
def test_it_refuses_the_wheels_models_and_other_splits(arguments, message):
    result = calibrate(arguments)
    assert (result.exit_code, [path.name for path in Path().iterdir()]) == (2, ["set"])
    assert message in result.stderr
