import json
import shutil

import jax
import numpy as np
import pytest
from typer.testing import CliRunner

import toys
from quakecd.cli.main import app
from quakecd.data.corpus.generated import write_scenes
from quakecd.data.io.labels import read_label
from quakecd.data.io.pairs import Pair
from quakecd.eval.metrics import Counts, summarise
from quakecd.train import Detector, train
from quakecd.train.checkpoints import packed
from quakecd.train.checkpoints.manifest import Manifest
from quakecd.train.checkpoints.model_folder import ModelAndTokenizer
from quakecd.train.distributed.sharding import MeshShape
from quakecd.train.models.hub import locate
from quakecd.train.workflows.recipe import Recipe


def quakecd(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)


def test_it_is_small_and_its_recipe_is_the_built_in_one():
    assert sum(file.stat().length for file in locate("levir").iterdir()) < 8e6
    assert Recipe.load(locate("levir") / "recipe.toml") == Recipe.load("levir")


def test_packing_rounds_to_float16_and_damage_is_named(tmp_path):
    folder, mesh = shutil.copytree(locate("levir"), tmp_path / "copy"), MeshShape().build()
    policy = jax.tree.map(lambda weight: np.asarray(weight) / 3, ModelAndTokenizer.load(folder, mesh).policy)
    packed.pack(policy, folder)
    rounded = jax.tree.map(lambda weight: weight.astype(np.float16), policy)
    toys.assert_close(ModelAndTokenizer.load(folder, mesh).policy, rounded, atol=0)
    (folder / packed.FILE).write_bytes((folder / packed.FILE).read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"policy\.safetensors is damaged"):
        Detector.load(folder)


def test_a_folder_that_is_no_resnet_is_refused(tmp_path):
    write_scenes(tmp_path / "data", 3, 0)
    result = quakecd("train", "levir", "--data", tmp_path / "data", "-o", tmp_path / "run", f"tower.resnet={tmp_path}")
    assert result.exit_code == 2
    assert "is not a ResNet-18" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("command", ["predict", "explain", "evaluate"])
def test_it_says_its_terms(command, tmp_path):
    write_scenes(tmp_path / "data", 1, 0)
    inputs = [tmp_path / "data"] if command == "evaluate" else [tmp_path / "data" / date for date in "AB"]
    result = quakecd(
        command, *inputs, "--model", "levir", "-o", tmp_path / ("maps" if command == "predict" else "page.html")
    )
    assert result.exit_code == 0
    assert all(words in result.stderr for words in ("levir model", "academic use only", "0.5 m", "built or removed"))


@pytest.mark.slow
def test_evaluate_compares_models_with_the_last_first_and_samples_with_a_fixed_seed(tmp_path):
    write_scenes(tmp_path / "data", 1, 0)
    models = ["--model", "levir", "--model", shutil.copytree(locate("levir"), tmp_path / "twin")]
    result = json.loads(quakecd("evaluate", tmp_path / "data", "-o", tmp_path, *models, "--samples", 3).stdout)
    assert [method["name"] for method in result["methods"]] == ["twin", "levir"]
    assert result["methods"][0]["statuses"]["VALID"] == 1
    assert (result["most_different"], result["comparisons"][0]["difference"]["f1"]) == ([], 0)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["general", "general-1", "levir"])
def test_it_finds_real_buildings(real_data, model):
    detector, counts, val = Detector.load(model), [], real_data / "levir" / "val"
    labels = sorted((val / "label").iterdir())[::8]
    pairs = [Pair.find(*(val / date / f"{label.stem}.jpg" for date in "AB")).read_whole() for label in labels]
    found = detector(*(np.vstack([pair.images[date] for pair in pairs]) for date in (0, 1)))
    for change, label in zip(np.split(found.change, len(labels)), map(read_label, labels), strict=True):
        counts.append(Counts.of(change, label.change, label.known))
    assert summarise(counts)["accumulated"]["f1"] > 0.7


@pytest.mark.slow
@pytest.mark.parametrize("f1", [0.6, 0.4])
def test_tuning_moves_every_weight_but_the_resnets_unless_that_lowers_f1(f1, tmp_path, monkeypatch):
    scores = iter([0.5, f1])
    monkeypatch.setattr("quakecd.train.training.validation.answer_scores", lambda *_, **__: {"f1": next(scores)})
    write_scenes(tmp_path / "data", 3, 0)
    overrides = ["stages.traces.steps=2", "stages.traces.crop=64", "stages.traces.optimizer=adamw"]
    result = train("tune", tmp_path / "data", tmp_path / "run", init="levir", overrides=overrides)
    assert result["stages"]["traces"]["f1"] == max(f1, 0.5)
    before, after = (
        ModelAndTokenizer.load(model, MeshShape().build()).policy for model in (locate("levir"), tmp_path / "run")
    )
    everything = toys.changed(before, jax.tree.map(lambda weight: np.asarray(weight) + 1, before))
    trained = {name for name in everything if ".trunk." not in name}
    assert trained != everything
    assert toys.changed(before, after) == (trained if f1 > 0.5 else set())
    parent, own = Manifest.read(locate("levir")), Manifest.read(tmp_path / "run")
    assert own.calibrations
    assert (own.calibrations == parent.calibrations) == (f1 < 0.5)
    assert f1 > 0.5 or own.imagery.working_range == parent.imagery.working_range


@pytest.mark.slow
def test_the_demo_runs_every_stage_and_goes_on_in_its_own_folder_only(tmp_path, monkeypatch):
    monkeypatch.setattr("quakecd.train.workflows.demo.SCENES", {"train": 4, "val": 1, "test": 1})
    stages = Recipe.load("demo").stages
    short = [f"stages.{name}.steps=1" for name in stages] + ["dialect.window=64", "stages.grpo.group=2"]
    short += [f"stages.{name}.optimizer=adamw" for name in stages if name != "preferences"]  # Quicker to compile.
    first, again = (json.loads(quakecd("demo", "-o", tmp_path / "demo", *short).stdout) for _ in range(2))
    assert list(first["stages"]) == list(stages)
    assert (again["stages"], again["accumulated"]) == (first["stages"], first["accumulated"])
    assert all((tmp_path / "demo" / file).exists() for file in ("maps/00000.png", "report/report.html"))
    assert "already exists" in quakecd("demo", "-o", tmp_path).stderr
