"""Data sets whose later image is white exactly where a trivial predictor will mark change."""

import json

import numpy as np

from quakecd.data.io.options import ImageryProfile
from quakecd.data.io.rasters import write_image, write_mask
from quakecd.data.io.review_settings import ReviewSettings
from quakecd.eval.methods import Method
from quakecd.eval.representations import Pixels
from quakecd.maps.calibration import UNCALIBRATED
from quakecd.maps.prediction import Prediction

SIDE = 64


def boxes(shape, *corners):
    mask = np.zeros(shape, bool)
    for top, left, bottom, right in corners:
        mask[top:bottom, left:right] = True
    return mask


def write_scene(folder, name, true, predicted, known=None):
    """The ground is noise, so that no two scenes are taken for copies."""
    for role in ("A", "B", "label", "predicted"):
        (folder / role).mkdir(parents=True, exist_ok=True)
    ground = np.random.default_rng(list(f"{folder.name}{name}".encode())).integers(1, 200, (*true.shape, 3), np.uint8)
    write_image(folder / "A" / f"{name}.png", ground)
    write_image(folder / "B" / f"{name}.png", np.where(predicted[..., None], np.uint8(255), ground))
    write_mask(folder / "label" / f"{name}.png", true, known)
    write_mask(folder / "predicted" / f"{name}.png", predicted)


def write_answers(path, answers):
    path.write_text("".join(json.dumps({"id": key, "answer": text}) + "\n" for key, text in answers.items()))


def whiteness(pairs, trace=""):
    return Prediction(mask=(pairs[:, 1] == 255).all(-1), status=np.zeros(len(pairs), int), trace=[trace] * len(pairs))


class StandIn:
    """A model that answers by a function of its images."""

    batch, profile, calibration, turns, close_ups = 8, ImageryProfile(), UNCALIBRATED, False, False
    images, review_settings = 2, ReviewSettings()

    def __init__(self, predict, window=SIDE):
        self.predict, self.window = predict, window

    def __call__(self, pairs, prompts):
        return self.predict(pairs)


def loader(predict=whiteness, representation=Pixels(), name="model"):  # noqa: B008
    return lambda: Method.of_model(name, StandIn(predict), representation)
