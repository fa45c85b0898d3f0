"""Folders of scenes: stopped and resumed, and shared between processes."""

import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from quakecd.data.errors import InputError
from quakecd.data.io.options import ImageryProfile, ReadOptions
from quakecd.data.io.rasters import write_image
from quakecd.data.io.registration import Offset, UnevenOffsetError
from quakecd.data.io.review_settings import ReviewSettings
from quakecd.data.work import Team
from quakecd.maps.calibration import UNCALIBRATED
from quakecd.maps.folders import predict_files
from quakecd.maps.prediction import Prediction

SCENES = 5


class Marker:
    """Marks what differs. The earlier date of scene n is 10 + n all over."""

    window, batch, profile = 32, 1, ImageryProfile()
    images, review_settings = 2, ReviewSettings()
    grain, calibration, terms, turns, close_ups = 1, UNCALIBRATED, None, False, False

    def __init__(self, stop_at=None, fingerprint="one"):
        self.stop_at, self.fingerprint, self.scenes = stop_at, fingerprint, set()

    def __call__(self, pairs, prompts):
        if (scene := int(pairs[0, 0, 0, 0, 0]) - 10) == self.stop_at and scene in self.scenes:
            raise KeyboardInterrupt
        self.scenes.add(scene)
        return Prediction((pairs[:, 0] != pairs[:, 1]).any(-1), np.zeros(1, int), [f"scene {scene}"])


@pytest.fixture(autouse=True)
def dates(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in "AB":
        Path(folder).mkdir()
    for number in range(SCENES):
        write_image(Path(f"A/{number}.png"), image := np.full((32, 64, 3), 10 + number, np.uint8))
        image[4 : 8 + number, 20:40] = 200
        write_image(Path(f"B/{number}.png"), image)


def predict(model, name, **others):
    result = predict_files(lambda: model, "A", "B", Path(name), polygons=Path(f"{name}.geojson"), **others)
    files = {path.name: path.read_bytes() for path in Path(name).iterdir()}
    return files, json.loads(Path(f"{name}.geojson").read_text()), result["changed_share"], result["windows"]


def stop_in_the_fourth_scene():
    with pytest.raises(KeyboardInterrupt):
        predict(Marker(stop_at=3), "maps")
    assert not Path("maps").exists()


def test_a_stopped_command_goes_on_from_its_finished_scenes():
    stop_in_the_fourth_scene()
    assert predict(model := Marker(), "maps") == predict(Marker(), "whole")
    assert model.scenes == {3, 4}
    assert not list(Path().glob(".*"))


def test_pairs_that_cannot_be_registered_are_named_together_and_the_rest_are_kept(monkeypatch):
    def measure(read, scene, shrinks, file):
        if Path(file).stem in "13":
            raise UnevenOffsetError("uneven.")
        return Offset(file)

    monkeypatch.setattr("quakecd.data.io.pairs.measure_offset", measure)
    with pytest.raises(InputError, match=r"uneven. Move these pairs out.*\s+B/1.png\s+B/3.png$"):
        predict(first := Marker(), "maps")
    for path in Path().glob("[AB]/[13].png"):
        path.unlink()
    predict(second := Marker(), "maps")
    assert (first.scenes, second.scenes) == ({0, 2, 4}, set())


def test_a_command_that_fails_deletes_no_finished_scene(monkeypatch):
    def refuse(*arguments):
        raise InputError("refused")

    stop_in_the_fourth_scene()
    with pytest.raises(InputError):
        predict_files(refuse, "A", "B", Path("maps"))
    with monkeypatch.context() as patch:
        patch.setattr("quakecd.maps.outputs.write_styles", refuse)
        with pytest.raises(InputError):
            predict(second := Marker(), "maps")
    predict(third := Marker(), "maps")
    assert (second.scenes, third.scenes) == ({3, 4}, set())


@pytest.mark.parametrize(
    ("fingerprint", "options", "touched", "again"),
    [
        ("two", ReadOptions(), "", {0, 1, 2}),
        ("one", ReadOptions(nodata=7), "", {0, 1, 2}),
        ("one", ReadOptions(), "B/1.png", {1}),
    ],
)
def test_a_finished_scene_is_not_kept_for_another_model_option_or_file(fingerprint, options, touched, again):
    stop_in_the_fourth_scene()
    os.utime(touched or ".", (0, 0))
    predict(model := Marker(fingerprint=fingerprint), "maps", options=options)
    assert model.scenes == again | {3, 4}


def test_each_process_of_a_team_maps_its_own_scenes():
    barrier, results = threading.Barrier(2, timeout=60), [None, None]

    def member(index):
        def each(action):
            results[index] = action()
            barrier.wait()
            copied = json.loads(json.dumps(results))
            barrier.wait()
            return copied

        return predict(model := Marker(), "maps", team=Team(index, 2, each)), model.scenes

    with ThreadPoolExecutor(2) as pool:
        whole = predict(Marker(), "whole")
        assert list(pool.map(member, range(2))) == [(whole, {0, 1}), (whole, {2, 3, 4})]
