from dataclasses import replace

import jax
import numpy as np
import pytest

import toys
from quakecd.data.errors import InputError
from quakecd.data.io.labels import read_label
from quakecd.data.io.options import ImageryProfile
from quakecd.data.io.rasters import write_image, write_mask
from quakecd.data.io.review_settings import ReviewSettings
from quakecd.eval.explain import explain_files
from quakecd.maps.calibration import UNCALIBRATED
from quakecd.maps.prediction import Prediction
from quakecd.train.checkpoints.model_folder import ModelAndTokenizer
from quakecd.train.distributed.sharding import MeshShape
from quakecd.train.inference.detector import Detector
from quakecd.train.inference.predictor import Explainer, Predictor
from quakecd.train.models.lora import Lora
from quakecd.train.policy.policy import Policy
from quakecd.train.policy.targets import PROMPTED, Target


class Differences:
    window, batch, profile = 32, 4, ImageryProfile()
    images, review_settings = 2, ReviewSettings()
    grain, calibration, terms, turns, close_ups = 1, UNCALIBRATED, None, False, False

    def __call__(self, pairs, prompts):
        return Prediction((pairs[:, 0] != pairs[:, 1]).any(-1), np.zeros(len(pairs), int), [""] * len(pairs))


def test_paths_give_the_same_answer_in_memory_and_on_disk(tmp_path, capsys):
    change, seen = np.random.default_rng(0).random((2, 40, 70)) < 0.7
    earlier = np.indices(change.shape).sum(0) % 2 == 0
    before, after = str(tmp_path / "before.png"), tmp_path / "after.png"
    write_mask(tmp_path / "before.png", earlier)
    write_mask(after, earlier ^ change, seen)
    detector = Detector(Differences())
    detection = detector(before, after)
    np.testing.assert_array_equal([detection.change, detection.answered], [change & seen, seen])
    assert "warning" not in capsys.readouterr().err

    result = detector.predict(before, after, str(tmp_path / "map.tif"), polygons=str(tmp_path / "map.gpkg"))
    written = read_label(tmp_path / "map.tif")
    np.testing.assert_array_equal([written.change, written.known], [change & seen, seen])
    assert capsys.readouterr().err.splitlines() == result["notes"]
    with pytest.raises(InputError, match="Index an array yourself"):
        detector(*np.zeros((2, 8, 8, 3), np.uint8), bands="3,2,1")


@pytest.fixture
def prompted():
    """A model of single images that was taught two prompts."""
    policy = toys.policy(images=1, targets=(Target(name=PROMPTED, examples=("Find roads.", "Find water.")),))
    return ModelAndTokenizer(policy, toys.tokenizer(), {}, Lora()), MeshShape().build()


def test_a_model_of_prompts_needs_one_and_one_image(prompted):
    detector, image = Detector(Predictor(*prompted)), np.ones((8, 8, 3), np.uint8)
    with pytest.raises(InputError, match=r"needs one.*Find roads"):
        detector(image)
    with pytest.raises(InputError, match="reads one image"):
        detector(image, image, prompt="Find roads.")
    settings = Predictor(*prompted, name="me/model").asking(prompt=" Find sand. ").review_settings
    assert settings == ReviewSettings(model="me/model", prompt="Find sand.")


def test_windows_are_not_turned_for_a_model_that_takes_prompts(prompted):
    named = ModelAndTokenizer(toys.policy(), toys.tokenizer(), {}, Lora())
    for model, turns in ((named, True), (prompted[0], False)):
        settings = model.policy.settings
        model.policy.settings = replace(settings, decoding=replace(settings.decoding, turn_windows=True))
        assert Predictor(model, prompted[1]).turns == turns


@pytest.mark.slow
def test_a_model_that_gives_nan_is_refused_and_maps_nothing(tmp_path):
    policy = jax.tree.map(lambda weight: weight * np.nan, toys.policy())
    detector = Detector(Predictor(ModelAndTokenizer(policy, toys.tokenizer(), {}, Lora()), MeshShape().build()))
    write_image(image := tmp_path / "a.png", np.full((8, 8, 3), 9, np.uint8))
    write_image(other := tmp_path / "b.png", np.full((8, 8, 3), 99, np.uint8))
    with pytest.raises(InputError, match="gives NaN"):
        detector.predict(image, other, tmp_path / "map.png")
    assert not (tmp_path / "map.png").exists()


@pytest.mark.slow
def test_prompts_of_different_lengths_share_a_program_and_explain_shows_one_image(prompted, tmp_path, monkeypatch):
    traced, context = [], Policy.context
    monkeypatch.setattr(Policy, "context", lambda *given: traced.append(None) or context(*given))
    explainer = Explainer(*prompted)
    images = np.random.default_rng(0).integers(1, 255, (1, 1, toys.SIDE, toys.SIDE, 3), np.uint8).repeat(2, 0)
    both = explainer(images, ["a", "the place"])
    alone = explainer.asking(prompt="a")(images)
    np.testing.assert_allclose(alone.confidence[0], both.confidence[0], atol=1e-5)
    assert np.abs(alone.confidence[1] - both.confidence[1]).max() > 1e-4
    assert len(traced) == 1

    write_image(tmp_path / "image.png", images[0, 0])
    explain_files(lambda: explainer.asking(prompt="<b>"), tmp_path / "image.png", None, tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert ("<q>&lt;b&gt;</q>" in page, page.count('<figure class="date">')) == (True, 1)
