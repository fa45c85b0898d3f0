"""A toy goes through SFT and GRPO on four devices, by the commands that a user would type."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from typer.testing import CliRunner

from quakecd.cli.main import app
from quakecd.data.corpus.building import build_corpus
from quakecd.data.corpus.generated import write_scenes
from quakecd.data.io.labels import read_label
from quakecd.data.io.pairs import Pair
from quakecd.train import Detector, train
from quakecd.train.checkpoints.model_folder import ModelAndTokenizer
from quakecd.train.distributed.sharding import MeshShape
from quakecd.train.training.data import Prompter, TrainingData
from quakecd.train.training.validation import outcomes
from quakecd.train.workflows.recipe import Recipe

pytestmark = pytest.mark.slow

RECIPE = Path(__file__).with_name("toy.toml")


def quakecd(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    for seed, (split, count, side) in enumerate([("train", 40, 256), ("val", 4, 256), ("test", 3, 300)]):
        write_scenes(folder / split, count, seed, side)
    return folder


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    assert jax.device_count() == 4
    result = quakecd("train", RECIPE, "--data", data, "-o", folder / "first")
    assert list(json.loads(result.stdout)["stages"]) == ["masks", "grpo"]
    return (folder / "first").rename(folder / "moved")


def test_it_finds_the_change_in_scenes_that_it_never_saw(data, run, tmp_path):
    test = data / "test"
    predicted = json.loads(quakecd("predict", test / "A", test / "B", "-o", tmp_path / "masks", "--model", run).stdout)
    assert predicted["windows"]["VALID"] == 3 * 25
    scores = json.loads(quakecd("score", tmp_path / "masks", test / "label").stdout)
    assert scores["accumulated"]["f1"] > 0.6  # Calling every pixel changed scores about 0.15.

    detector = Detector.load(run)
    before, after = Pair.find(*(test / date / "00000.png" for date in "AB")).read_whole().images
    change = detector(before, after).change
    np.testing.assert_array_equal(change, read_label(tmp_path / "masks" / "00000.png").change)
    assert detector(after, after).change.sum() < 0.25 * change.sum()
    with pytest.raises(ValueError, match=r"uint8\[height, width, 3\]"):
        detector(before, after / 255)


def test_sft_lowers_the_loss_and_grpo_raises_the_reward(data, run, tmp_path):
    log = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    losses = [record["token_loss"] for record in log if "token_loss" in record]
    assert losses[-1] < losses[0] / 5

    corpus, mesh = build_corpus([data], tmp_path / "corpus", side=64), MeshShape().build()
    used = TrainingData(corpus=corpus, traces={}, most_validation=64)
    windows = Prompter(used, ModelAndTokenizer.load(run, mesh)).windows(used.validation * 8)
    policies = (ModelAndTokenizer.load(folder, mesh).policy for folder in (run / "stages" / "01-masks", run))
    sampled = (outcomes(policy, windows, mesh, jax.random.key(0)) for policy in policies)
    before, after = (outcome.reward.mean() for outcome in sampled)
    assert after > before + 0.01


@pytest.mark.release
def test_a_tuned_model_keeps_its_dialect_and_its_skill_under_another_recipe(data, run, tmp_path):
    overrides = [
        *(f"stages.{stage}.steps=0" for stage in ("traces", "preferences", "reward", "grpo")),
        "stages.masks.steps=1",
        "stages.masks.microbatches=1",
        'stages.masks.trains=["decoder"]',
        "compute.remat=false",
    ]
    result = train("qwen-2b-lora", data, tmp_path / "again", init=run, overrides=[*overrides, "lora.rank=2"])
    assert Recipe.load(tmp_path / "again" / "recipe.toml").dialect == Recipe.load(RECIPE).dialect
    ours, theirs = (folder / "stages" / "01-masks" / "tokenizer.json" for folder in (tmp_path / "again", run))
    assert ours.read_text() == theirs.read_text()
    assert result["stages"]["masks"]["f1"] > 0.6


def test_export_refuses_tile_options_and_says_why(run, tmp_path):
    result = quakecd("export", run, "-o", tmp_path / "out")
    assert result.exit_code == 2
    assert "tiles.positions and tiles.feed. transformers cannot run" in result.stderr
    assert not list(tmp_path.iterdir())


def test_a_run_from_a_later_format_or_with_a_damaged_checkpoint_is_refused(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    for file in copy.rglob("*.ocdbt"):
        file.write_bytes(b"")
    with pytest.raises(ValueError, match=r"is damaged \(weights/\S+ is unreadable\)\. Restore it"):
        Detector.load(copy)
    (copy / "run.json").write_text('{"format": 3}')
    with pytest.raises(ValueError, match="has format 3"):
        Detector.load(copy)
