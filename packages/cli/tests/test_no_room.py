"""When a write fails, a command says so, exits with 2, and leaves what was there."""

import contextlib
import resource
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from quakecd.cli.main import app
from quakecd.data.corpus.generated import write_scenes
from quakecd.data.errors import OutputError
from quakecd.data.io.options import ImageryProfile
from quakecd.data.io.review_settings import ReviewSettings
from quakecd.maps.calibration import UNCALIBRATED
from quakecd.maps.folders import predict_files
from quakecd.maps.prediction import Prediction


def run(command):
    return CliRunner().invoke(app, command, catch_exceptions=False)


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@contextlib.contextmanager
def size_limit(most):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (most, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_scenes(Path("data"), 2, seed=0, side=64)


@pytest.mark.parametrize(
    "command",
    [
        "decode mask.txt --size 64x64 -o new/mask.tif",
        "decode mask.txt --size 64x64 -o new/mask.png",
        "corpus data -o new/corpus",
        "evaluate data -o new/report --predictions data/label",
    ],
)
def test_a_command_that_runs_out_of_room_leaves_nothing(command):
    Path("mask.txt").write_text(run("encode data/label/00000.png").stdout)
    assert run(command.replace("new/", "roomy/")).exit_code == 0  # It also compiles what the command needs.
    before = contents()
    with size_limit(60):
        result = run(command)
    assert (result.exit_code, contents()) == (2, before)
    assert "error: new/" in result.stderr
    assert "could not be written" in result.stderr


class Specks:
    window, batch, profile = 64, 1, ImageryProfile()
    images, review_settings = 2, ReviewSettings()
    grain, calibration, terms, turns, close_ups = 1, UNCALIBRATED, None, False, False

    def __call__(self, pairs, prompts):
        return Prediction(pairs[:, 0, ..., 0] % 8 == 0, np.zeros(len(pairs), int), [""] * len(pairs))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["map.tif", "map.png", "change.gpkg", "change.geojson"])
@pytest.mark.parametrize("share", [0.2, 0.99])
def test_a_prediction_that_runs_out_of_room_spoils_no_earlier_one(name, share):
    def predict():
        output, polygons = (name, None) if "map" in name else ("map.tif", Path(name))
        predict_files(Specks, "data/A/00000.png", "data/B/00000.png", Path(output), polygons=polygons, overwrite=True)

    predict()
    before = contents()
    with size_limit(int(share * Path(name).stat().st_size)), pytest.raises(OutputError, match=name):
        predict()
    assert contents() == before
