"""A model that is as sure of a leaf as it became brighter, and scenes for it."""

from pathlib import Path

import numpy as np
import pyogrio
import rasterio
import shapely

from quakecd.data.corpus.scenes import open_scenes
from quakecd.data.corpus.sources import find_scenes
from quakecd.data.io.options import AS_IS, ImageryProfile, ReadOptions, SinglePair
from quakecd.data.io.review_settings import ReviewSettings
from quakecd.data.traces import brief
from quakecd.data.work import quietly, tell_nobody
from quakecd.maps.calibration import UNCALIBRATED
from quakecd.maps.folders import predict_files
from quakecd.maps.prediction import Prediction
from quakecd.maps.windows import MaskOptions

UTM = {"crs": "EPSG:32633", "transform": rasterio.Affine(0.5, 0, 500_000, 0, -0.5, 6_650_000)}
GREY = 125
MARKUP = "</script><script>window.ran = 1</script><img src=x onerror='window.ran = 1'> {{ 1 + 1 }}"


class Brightening:
    """It is blind in a `margin` of leaves along the edges of its windows."""

    window, batch, grain, profile = 64, 4, 4, ImageryProfile()
    images, review_settings, terms, turns, close_ups = 2, ReviewSettings(), None, False, False

    def __init__(self, margin=0, calibration=UNCALIBRATED, trace=brief.DENIAL):
        self.margin, self.calibration, self.trace, self.fingerprint = margin, calibration, trace, ""

    def __call__(self, pairs, prompts):
        leaves = pairs[..., 0].astype(np.float32).reshape(-1, 2, 16, 4, 16, 4).mean((3, 5))
        built = (leaves[:, 1] - leaves[:, 0]) / 100
        confidence = np.abs(built) * np.pad(np.ones((16 - 2 * self.margin,) * 2, np.float32), self.margin)
        masks = (confidence > 0.5).repeat(4, 1).repeat(4, 2)
        return Prediction(masks, np.zeros(len(pairs), int), [self.trace] * len(pairs), confidence, built)


class Bright(Brightening):
    """It marks what is bright in one image."""

    images, review_settings = 1, ReviewSettings(prompt=MARKUP)

    def __call__(self, pairs, prompts):
        return Prediction(pairs[:, 0, ..., 0] > GREY + 50, np.zeros(len(pairs), int), [""] * len(pairs))


class SeesCloud(Brightening):
    """It would also take the cloud for change."""

    def __call__(self, pairs, prompts):
        answer = super().__call__(pairs, prompts)
        return answer._replace(hidden=np.float32(answer.built > 1.15))


def write_dates(difference, place=UTM, names=("before.tif", "after.tif")):
    for name, values in zip(names, (GREY + 0 * difference, GREY + difference), strict=True):
        Path(name).parent.mkdir(exist_ok=True)
        with rasterio.open(name, "w", "GTiff", *values.shape[::-1], 1, dtype="uint8", **place) as raster:
            raster.write(values.astype(np.uint8), 1)


def three_regions():
    """A sure one that was built, a small one that was removed, and one that is less sure."""
    difference = np.zeros((128, 192))
    difference[8:28, 8:48], difference[80:96, 84:100], difference[72:120, 140:184] = 100, -90, 70
    return difference


SURE, SMALL, UNSURE = (three_regions() == value for value in (100, -90, 70))
CLOUD = np.zeros((128, 192), bool)
CLOUD[40:72, 40:120] = True  # Across two borders of windows.


def predict(model=None, dates=("before.tif", "after.tif"), output="map.tif", threshold=None, overlap=False, **options):
    options = {name: Path(value) if isinstance(value, str) else value for name, value in options.items()}
    load, reading = lambda: model or Brightening(), options.pop("reading", ReadOptions(register=False))
    return predict_files(
        load,
        *dates,
        Path(output),
        options=reading,
        mask_options=MaskOptions(threshold, overlap),
        overwrite=True,
        **options,
    )


def read(name="map.tif"):
    with rasterio.open(name) as raster:
        return raster.read(1)


def read_features(name):
    about, _, shapes, columns = pyogrio.raw.read(name, layer="change")
    return shapely.from_wkb(shapes), dict(zip(about["fields"], columns, strict=True))


def truth_of(labels, labelled=None):
    """The change and the known ground that a review gives `three_regions`' files."""
    scenes = find_scenes([SinglePair("before.tif", "after.tif", labels, labelled)]).scenes
    opened = open_scenes(scenes, AS_IS, 1, quietly, tell_nobody)
    assert not opened.faults
    return opened.pairs[0].truth.at(np.arange(128), np.arange(192))
