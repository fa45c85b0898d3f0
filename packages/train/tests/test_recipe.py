import re
from pathlib import Path

import pytest

from quakecd.data.errors import InputError
from quakecd.train.distributed.sharding import MeshShape
from quakecd.train.policy.conditioners import TileOptions
from quakecd.train.policy.settings import Dialect
from quakecd.train.workflows.recipe import BUILT_IN, Recipe, _keys


@pytest.mark.parametrize("name", sorted(path.stem for path in BUILT_IN.glob("*.toml")))
def test_a_resolved_recipe_reads_back_the_same_as_windows_saves_it(name, tmp_path):
    recipe = Recipe.load(name)
    recipe.check()
    (tmp_path / "mine.toml").write_text(recipe.to_toml(), encoding="utf-8-sig", newline="\r\n")
    assert Recipe.load(tmp_path / "mine.toml") == recipe
    assert list(Recipe.load(tmp_path / "mine.toml").stages) == list(recipe.stages)


@pytest.mark.parametrize("name", ["paper", "qwen-2b-lora"])
def test_each_value_is_marked_as_the_papers_or_ours(name):
    lines = re.findall(r"^(?!format)\w+ = .*", (BUILT_IN / f"{name}.toml").read_text(), re.MULTILINE)
    assert len(lines) > 20
    assert [line for line in lines if not re.search(r" # (paper|ours)\b", line)] == []


def test_the_paper_recipe_has_every_extension_off():
    recipe = Recipe.load("paper")
    assert (recipe.dialect, recipe.tiles, recipe.decoding.constrained) == (Dialect(), TileOptions(), False)


def test_the_paper_recipe_does_not_open_with_empty_masks():
    assert Recipe.load("paper").stages["masks"].order == "shortest_change_first"


def test_a_recipe_extends_a_built_in_one_or_a_file_beside_it_but_not_itself(tmp_path):
    (tmp_path / "base.toml").write_text('extends = "nano"\nseed = 3\n[stages.grpo]\nkl = 0.5')
    (tmp_path / "mine.toml").write_text('extends = "base.toml"\n[stages.grpo]\nsteps = 7')
    assert Recipe.load(tmp_path / "mine.toml") == Recipe.load(
        "nano", ["seed=3", "stages.grpo.kl=0.5", "stages.grpo.steps=7"]
    )
    (tmp_path / "base.toml").write_text('extends = "mine.toml"')
    with pytest.raises(InputError, match="extends itself"):
        Recipe.load(tmp_path / "mine.toml")


def test_overrides_are_toml_or_plain_text():
    recipe = Recipe.load("nano", ["stages.grpo.steps=0", "stages.masks.trains=['decoder']", "compute.dtype=bfloat16"])
    assert "grpo" not in recipe.jobs
    assert (recipe.stages["masks"].trains, recipe.compute.dtype) == (("decoder",), "bfloat16")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            "stages.masks.lerning_rate=1",
            r"stages.masks.lerning_rate: no such key; did you mean stages.NAME.learning_rate",
        ),
        ("leaf=4", "did you mean dialect.leaf"),
        ("stages.sft.steps=1", "stages are leaves"),
        ("dialect.leaf=5", "1, 2, 4, 8, 16, 32"),
        ("stages.masks.batch=0", "stages.masks.batch: .*greater than or equal to 1"),
        ("stages.masks.learning_rate=inf", "finite"),
        ("stages.masks.crop=512", "at most dialect.window"),
        ("tiles.head=false", "stages.leaves: it needs tiles.head"),
        ("decoding.mask_budget=100", "at least 129"),
        ("seed", "not key=value"),
        ("format.x=1", "format is a value"),
        ("format=2", "format"),
    ],
)
def test_a_mistake_names_its_key(override, message):
    with pytest.raises(InputError, match=message):
        Recipe.load("nano", [override]).check()


@pytest.mark.parametrize("shape", [{"data": 3}, {"fsdp": 3}, {"fsdp": -1}, {"tensor": 0}])
def test_a_mesh_must_use_the_devices_exactly(shape):
    with pytest.raises(InputError, match="4 device"):
        MeshShape(**shape).build()


def test_the_manual_explains_every_key():
    manual = (Path(__file__).parents[3] / "docs" / "recipes.md").read_text()
    assert [key for key in _keys() if not re.search(rf"[`\[]{key.removeprefix('stages.NAME.')}[`\].]", manual)] == []


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        ("seed = " + "[" * 5000 + "]" * 5000, [], "nested too deeply"),
        ("seed = 1", ["seed=" + "[" * 5000], "seed: Input should be a valid integer"),
        ('[[stages]]\nkind = "sft"', ["stages.masks.steps=1"], r"as in \[stages.masks]"),
        ('[[stages]]\nkind = "sft"', ["seed=1"], "stages: Input should be a valid dictionary"),
    ],
    ids=["nested file", "nested override", "a list of stages, overridden", "a list of stages"],
)
def test_toml_of_the_wrong_shape_is_refused(text, overrides, message, tmp_path):
    (tmp_path / "recipe.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        Recipe.load(tmp_path / "recipe.toml", overrides)


def test_the_agreement_reward_needs_room_for_traces():
    Recipe.load("agree").check()
    with pytest.raises(InputError, match="its reward reads traces"):
        Recipe.load("agree", ["decoding.trace_budget=0"]).check()
