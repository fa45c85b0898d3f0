"""Sweeps with a stand-in for the trainer, whose model marks as many rows as its recipe's seed."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

import toys
from made_up import SIDE, boxes, loader, whiteness, write_scene
from quakecd.data.errors import InputError
from quakecd.train.distributed.folders import write_json
from quakecd.train.workflows import sweep as module
from quakecd.train.workflows.initial_models import resolve
from quakecd.train.workflows.recipe import Recipe

WINDOW = f"dialect.window={SIDE}"
RECIPE = '[scratch]\n[decoding]\ntrace_budget = 8\n[stages.grpo]\nkind = "grpo"\nbatch = 4\nlearning_rate = 1e-3\n'


class ByLength:
    def __init__(self, name):
        self.name = name

    def __call__(self, references, traces):
        return np.array([len(trace) for trace in traces], float)


@pytest.fixture(autouse=True)
def trained(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("recipe.toml").write_text(RECIPE)
    for split, rows in (("train", 8), ("val", 8), ("test", 16)):
        write_scene(Path("data", split), "scene", boxes((SIDE, SIDE), (0, 0, rows, SIDE)), boxes((SIDE, SIDE)))
    recipes = {}

    def train(recipe, data, output, *, init, overrides):
        recipes[output] = Recipe.load(recipe, overrides)
        if recipes[output].seed == 13:
            raise InputError("Training diverged.")

    def load_method(run, options):
        rows = recipes[run].seed
        mask = boxes((SIDE, SIDE), (0, 0, rows, SIDE))
        return loader(lambda pairs: whiteness(pairs, "x" * rows)._replace(mask=[mask] * len(pairs)))()

    for name, stand_in in {"train": train, "load_method": load_method, "Reranker": ByLength}.items():
        monkeypatch.setattr(module, name, stand_in)
    return recipes


def sweep(*settings, **options):
    return module.sweep("recipe.toml", Path("data"), Path("out"), [*settings, WINDOW], **options)


@pytest.mark.slow
def test_each_combination_is_trained_and_scored_on_validation(trained):
    result = sweep("seed=2,4", "stages.grpo.alpha:stages.grpo.beta=0.3:0.7,0.5:0.5", reranker="by length")
    runs = [(plan.seed, plan.stages["grpo"].alpha, plan.stages["grpo"].beta) for plan in trained.values()]
    assert runs == [(2, 0.3, 0.7), (2, 0.5, 0.5), (4, 0.3, 0.7), (4, 0.5, 0.5)]
    with Path(result["table"]).open() as file:
        rows = [(row["seed"], row["stages.grpo.beta"], row["recall"], row["reranker"]) for row in csv.DictReader(file)]
    assert rows[1:3] == [("2", "0.5", "0.25", "2.0"), ("4", "0.7", "0.5", "4.0")]
    assert json.loads(Path("out/sweep.json").read_text())["rows"] == result["rows"]
    first, second = result["settings_compared"]
    assert (first["seeds"], first["mean"]["recall"], first["difference"]) == (2, 0.375, None)
    assert first["deviation"]["recall"] == pytest.approx(np.std([0.25, 0.5], ddof=1))
    assert (second["values"]["stages.grpo.beta"], second["difference"]["f1"], second["intervals"]) == ("0.5", 0, None)
    assert Path(result["plot"]).read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_sweep_that_fails_keeps_its_rows_and_goes_on_in_the_same_run_folders():
    with pytest.raises(InputError, match="diverged"):
        sweep("seed=2,13")
    (first,) = json.loads(Path("out/sweep.json").read_text())["rows"]
    rows = sweep("seed=4,2", split="test")["rows"]
    assert (rows[1]["run"], rows[1]["recall"], rows[1]["reranker"]) == (first["run"], 2 / 16, None)


@pytest.mark.slow
def test_a_stored_run_is_found_by_its_recipe_whatever_its_folder_is_named(trained):
    sweep("seed=2,4")
    settings = Recipe.load("recipe.toml", ["seed=4", WINDOW]).to_dict() | {"stage_order": ["grpo"], "rewards": {}}
    del settings["instruction_tokens"], settings["stages"]["grpo"]["gate"]  # Keys that it was stored without.
    write_json("out/runs/seed=4-0123abcd/run.json", {"format": 1, "base": None, "settings": settings})
    assert sweep("seed=2,4")["rows"][1]["run"] == "runs/seed=4-0123abcd"


@pytest.mark.slow
def test_values_stay_text_in_the_table_the_plot_and_the_folders(trained):
    sweep(r'instruction==SUM(A1),"../a, b: $x_^$"', "seed=1")
    assert [plan.instruction for plan in trained.values()] == ["=SUM(A1)", "../a, b: $x_^$"]
    assert {run.parent for run in trained} == {Path("out/runs")}
    assert Path("out/sweep.csv").read_text().splitlines()[1].startswith("'=SUM(A1),")


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        (["dialect.leaf=8,3"], {}, "leaf must be one of"),
        (["dialect.laef=4,8"], {}, "did you mean dialect.leaf"),
        (["seed"], {}, "neither key=a,b,c"),
        (["seed:validation_tiles=1:2,3"], {}, "neither key=a,b,c"),
        (["seed=1"], {}, "these values make 1"),
        (["seed=1,2", "seed=3"], {}, "given twice"),
        (["stages.grpo.kl=0.1,0.10"], {}, "gives the same recipe"),
        ([f"seed={','.join(map(str, range(300)))}"], {}, "2 to 256 runs"),
        (["seed=1,2"], {"split": "tset"}, "no tset split"),
    ],
)
def test_a_fault_is_found_before_anything_is_trained(trained, settings, options, message):
    with pytest.raises(InputError, match=message):
        sweep(*settings, **options)
    assert not trained
    assert not Path("out").exists()


def test_a_sweep_that_began_from_general_goes_on_meaning_those_weights(monkeypatch):
    def train(recipe, data, output, *, init, overrides):
        raise LookupError(f"{output.name} from {init}")

    monkeypatch.setattr(module, "train", train)
    settings = resolve(Recipe.load("tune", ["seed=2"]), init="general-1")[0].to_dict()
    settings |= {"base": "general", "stage_order": ["traces"], "rewards": {}}
    write_json("out/sweep.json", {})
    write_json("out/runs/old/run.json", {"format": 1, "base": "general", "settings": settings})
    write_scene(Path("large", "train"), "scene", *[boxes((512, 512), (0, 0, 8, 512))] * 2)
    with pytest.raises(LookupError, match=r"^old from general-1$"):
        module.sweep("tune", Path("large"), Path("out"), ["seed=2,4"], init="general")


def test_a_tuned_model_cannot_be_swept_over_dialects():
    Path("tuned").mkdir()
    Path("tuned/config.json").write_text(json.dumps(toys.real_config("2B")))
    Path("tuned/quakecd.json").write_text(json.dumps({"format": 1, "policy": {}, "dtype": "float32"}))
    with pytest.raises(InputError, match="keeps its own instruction, dialect"):
        sweep("dialect.leaf=4,8", init="tuned")


def test_another_folder_is_left_alone():
    Path("out/corpora").mkdir(parents=True)
    with pytest.raises(InputError, match="out already exists"):
        sweep("seed=1,2")
