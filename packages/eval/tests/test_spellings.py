"""However a pair and its label are saved, every command scores them as it scores the clean ones, or refuses them."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
import rasterio
from hypothesis import given
from hypothesis import strategies as st
from rasterio import Affine

from made_up import boxes
from quakecd.data.corpus.building import build_corpus
from quakecd.data.errors import InputError
from quakecd.data.io.options import ImageryProfile, ReadOptions, SinglePair
from quakecd.data.io.review_settings import ReviewSettings
from quakecd.eval.methods import Method
from quakecd.eval.metrics import Counts, summarise
from quakecd.eval.report import evaluate_files
from quakecd.eval.representations import Pixels
from quakecd.eval.scoring import score_files
from quakecd.maps.calibration import UNCALIBRATED
from quakecd.maps.folders import predict_files
from quakecd.maps.prediction import Prediction

SHAPE = (64, 96)
TRANSFORM = Affine(1, 0, 500_000, 0, -1, 5_000_000)
BUILT, TRUE = boxes(SHAPE, (6, 10, 26, 50), (40, 70, 50, 90)), boxes(SHAPE, (10, 14, 30, 54), (52, 4, 58, 20))
MISSING = boxes(SHAPE, (0, 80, 64, 96))


class Reddening:
    """It tells red from blue, so it notices bands in the wrong order."""

    window, batch, profile = 32, 4, ImageryProfile()
    images, review_settings = 2, ReviewSettings()
    grain, calibration, terms, turns, close_ups = 1, UNCALIBRATED, None, False, False

    def __call__(self, pairs, prompts):
        masks = pairs[:, 1, ..., 0].astype(int) - pairs[:, 0, ..., 0] > 60
        return Prediction(masks, np.zeros(len(pairs), int), [""] * len(pairs))


def clean_dates():
    """Both have bright and dark red, so a stretch treats them alike."""
    before = np.full((3, *SHAPE), 60, np.uint8)
    before[0, 32:38] = 220
    after = before.copy()
    after[0, BUILT] = 220
    return before, after


GRIDS = {
    "as it is": lambda bands: (bands, TRANSFORM),
    "south up": lambda bands: (bands[:, ::-1], TRANSFORM @ Affine(1, 0, 0, 0, -1, SHAPE[0])),
    "transposed": lambda bands: (bands.swapaxes(1, 2), TRANSFORM @ Affine(0, 1, 0, 1, 0, 0)),
    "finer": lambda bands: (bands.repeat(2, 1).repeat(2, 2), TRANSFORM @ Affine.scale(0.5)),
    "larger": lambda bands: (np.pad(bands, [(0, 0), (8, 0), (0, 8)], "edge"), TRANSFORM @ Affine.translation(0, -8)),
}
DEPTHS = {
    "8-bit": (lambda bands: bands, [255, 0]),
    "16-bit": (lambda bands: bands.astype(np.uint16) * 16 + 1000, [0, 65535]),
    "float": (lambda bands: bands.astype(np.float32) / 255, [-999, np.nan]),
}
COLOURS = {
    "0 and 1": ([0], [1], None),
    "1 and 2": ([1], [2], None),
    "0 and 255": ([0], [255], None),
    "red on black": ([0, 0, 0], [255, 0, 0], None),
    "red on white": ([255, 255, 255], [255, 0, 0], None),
    "black on transparent": ([0, 0, 0, 0], [0, 0, 0, 255], None),
    "red on blue": ([0, 0, 255], [255, 0, 0], "red"),
    "7 on 9": ([9], [7], "7"),
}
"""The ground, the change, and the `--change-value` that is needed."""


def write(path, bands, grid="as it is", **profile):
    bands, transform = GRIDS[grid](bands)
    count, height, width = bands.shape
    with rasterio.open(
        path, "w", "GTiff", width, height, count, "EPSG:32633", transform, bands.dtype, **profile
    ) as file:
        file.write(bands)
    return path


def evaluate(data, folder, options, **others):
    def load():
        return Method.of_model("model", Reddening(), Pixels())

    return evaluate_files(data, folder, load=load, options=options, **others)


def predict_then_score(pair, folder, options):
    predict_files(Reddening, pair.before, pair.after, folder / "map.tif", options=options)
    return score_files(folder / "map.tif", pair.labels, options)


@pytest.mark.slow
@given(
    depth=st.sampled_from(list(DEPTHS)),
    order=st.permutations(range(3)),
    grids=st.tuples(st.sampled_from(["as it is", "south up", "transposed"]), *[st.sampled_from(list(GRIDS))] * 2),
    fill=st.tuples(st.integers(0, 1), st.integers(0, 1), st.booleans()),
    colours=st.sampled_from(list(COLOURS)),
)
def test_any_spelling_scores_as_the_clean_one_does_or_is_refused_until_it_is_settled(
    depth, order, grids, fill, colours
):
    (convert, fills), (date, which, tagged), (ground, change, needed) = DEPTHS[depth], fill, COLOURS[colours]
    dates = [convert(bands)[order] for bands in clean_dates()]
    dates[date][:, MISSING] = fills[which]
    label = np.where(TRUE[..., None], np.uint8([[change]]), np.uint8([[ground]])).transpose(2, 0, 1)
    bands = [order.index(colour) + 1 for colour in range(3)]
    scale = 2 if grids[1] == "finer" else 1  # The map is on the finer date's grid.
    expected = summarise([Counts.of(*(each.repeat(scale, 0).repeat(scale, 1) for each in (BUILT, TRUE, ~MISSING)))])

    with tempfile.TemporaryDirectory() as name:
        folder, profile = Path(name), {"nodata": fills[which]} if tagged else {}
        files = [write(folder / f"{n}.tif", dates[n], grids[n], **profile) for n in range(2)]
        pair = SinglePair(*files, write(folder / "label.tif", label, grids[2]))
        if needed:
            with pytest.raises(InputError, match="--change-value"):
                evaluate(pair, folder / "report", ReadOptions.parse(bands=bands))
        options = ReadOptions.parse(bands, 1 if scale == 2 else None, change_values=[needed] if needed else [])
        assert predict_then_score(pair, folder, options) == expected
        assert expected.items() <= evaluate(pair, folder / "report", options)["methods"][0]["scenes"].items()


@pytest.fixture
def pair(tmp_path):
    dates = (write(tmp_path / f"{n}.tif", np.uint16(bands) * 16) for n, bands in enumerate(clean_dates()))
    return SinglePair(*dates, write(tmp_path / "label.tif", np.uint8(TRUE[None])))


@pytest.mark.slow
@pytest.mark.parametrize("resolution", [0.3, 1, 1.7, 3])
def test_evaluating_is_predicting_then_scoring_at_any_resolution(resolution, pair, tmp_path):
    unchanged = write(tmp_path / "unchanged.tif", np.uint8(boxes(SHAPE, (0, 0, 45, 96))[None]))
    options = ReadOptions(resolution=resolution, unchanged=unchanged)
    scores = predict_then_score(pair, tmp_path, options)
    result = evaluate(pair, tmp_path / "report", options, predictions=[str(tmp_path / "map.tif")])
    assert 0.4 < scores["accumulated"]["f1"] < 0.9
    assert scores.items() <= result["methods"][0]["scenes"].items()
    assert scores.items() <= result["methods"][1]["scenes"].items()


def test_a_corpus_holds_what_a_model_is_shown_and_says_how_it_was_prepared(pair, tmp_path):
    options = ReadOptions.parse(bands="1,2,3", resolution=2)
    corpus = build_corpus([pair], tmp_path / "corpus", options=options, side=32, keep_leaks=True)
    assert corpus.profile == ImageryProfile(
        bands=("1", "2", "3"), band_count=3, resolution=2, pixel_size=2, stretched=True
    )
    told = []
    result = evaluate(tmp_path / "corpus", tmp_path / "report", options, split="all", tell=told.append)
    assert result["accumulated"] == summarise([Counts.of(BUILT, TRUE, TRUE | True)])["accumulated"]
    assert result["labels"] == {
        "0.tif": {"change": ["1"], "no_change": ["0"], "ignored": [], "changed_share": TRUE.mean()}
    }
    assert "have no effect" in told[0]
