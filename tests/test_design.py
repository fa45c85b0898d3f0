"""Rules of the design that import-linter cannot state."""

import ast
import dataclasses
import importlib
import re
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import jaxtyping
import pytest

from quakecd.train import sft_loss
from quakecd.train.models.families import families
from quakecd.train.policy.conditioners import TileOptions
from quakecd.train.stages import STAGE_TYPES

ROOT = Path(__file__).parents[1]
SOURCES = sorted(ROOT.glob("packages/*/src/**/*.py"))
NAMES = {"qwen3_vl": "qwen", "smolvlm": "smolvlm|idefics|siglip"}
STATE = """
import logging, os, random, signal, sys, warnings
import flax.nnx, grain, jax, numpy, optax, rasterio

def state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    seeds = random.getstate(), numpy.random.get_state()[1].tolist()
    return dict(os.environ), handlers, seeds, logging.root.level, list(logging.root.handlers), sys.excepthook

before, config = state(), dict(jax.config.values)
import quakecd.codec
from quakecd.train import *
Recipe.load("nano"), load_policy()
assert state() == before
assert config.items() <= jax.config.values.items()
"""


def test_nothing_outside_a_familys_own_folder_names_it():
    assert {family.__module__.split(".")[-2] for family in families()} == NAMES.keys()
    for folder, pattern in NAMES.items():
        naming = {path for path in SOURCES if re.search(pattern, path.read_text(), re.IGNORECASE)}
        assert {path.parent.name for path in naming} == {folder}, naming


def names_a_tile_option(source):
    """As an attribute of the options, in a key, or by a layer that only one conditioner has."""
    options = "|".join(field.name for field in dataclasses.fields(TileOptions))
    layers = "tile_encoder|prompt_film|leaf_head|tile_feed|scene_summary|draft_head|draft_feed|Draft|FeedConditioner"
    return re.search(
        rf"\b(tiles|options)\.({options})\b|TileOptions\(\w|(get|has)attr\([^,]*tiles|\b({layers})", source
    )


def names_a_stage_kind(source):
    """By its settings' class, its file, its `kind`, or by switching on what it makes."""
    classes, kinds = {each.__name__ for each in STAGE_TYPES}, {each.kind for each in STAGE_TYPES}
    for node in ast.walk(ast.parse(source)):
        text = (
            ast.unparse(node) if isinstance(node, ast.ImportFrom | ast.Compare | ast.Attribute | ast.Subscript) else ""
        )
        words = (
            {each.value for each in ast.walk(node) if isinstance(each, ast.Constant)}
            if isinstance(node, ast.Tuple | ast.Set)
            else set()
        )
        if (
            (isinstance(node, ast.Name) and node.id in classes)
            or re.match(rf"from quakecd\.train\.stages(\.| import .*\b)({'|'.join(kinds)})\b", text)
            or re.fullmatch(r"\w*stage\w*(\.kind|\['kind'])", text)
            or re.search(r"\.makes (is|==|!=|in) .*(PREFERENCES|REWARD_MODEL)", text)
            or (len(words) > 1 and words <= kinds)
        ):
            return ast.unparse(node)
    return None


def test_only_a_conditioners_files_name_a_tile_option():
    assert all(
        map(names_a_tile_option, ["if settings.tiles.draft:", "policy.conditioner.leaf_head", "TileOptions(feed=True)"])
    )
    outside = [path for path in SOURCES if path.parent.name != "conditioners"]
    assert {path.name: found[0] for path in outside if (found := names_a_tile_option(path.read_text()))} == {}


@pytest.mark.parametrize(
    "switch",
    [
        "isinstance(stage, Leaves | Grpo)",
        "stage['kind'] not in NAMES",
        "NAMES = ('preferences', 'reward')",
        "stage.makes is Artifact.REWARD_MODEL",
        "from quakecd.train.stages.sft import build",
    ],
)
def test_each_sort_of_switch_on_a_stage_is_seen(switch):
    assert names_a_stage_kind(switch)


def test_only_a_stages_own_file_and_the_table_of_stages_name_its_kind():
    own = {*(each.kind for each in STAGE_TYPES), "__init__"}
    outside = [
        path
        for path in SOURCES
        if "quakecd/train" in path.as_posix() and not (path.parent.name == "stages" and path.stem in own)
    ]
    assert {path.name: found for path in outside if (found := names_a_stage_kind(path.read_text()))} == {}


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_examples_use_public_names_only(example):
    nodes, manual = list(ast.walk(ast.parse(example.read_text()))), (ROOT / "docs" / "api.md").read_text()
    assert not [name for node in nodes if isinstance(node, ast.Import) for name in node.names if "quakecd" in name.name]
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("quakecd")]
    assert imports
    for node in imports:
        module, names = node.module, {name.name for name in node.names}
        if (module, names) == ("quakecd", {"train"}):
            module, names = "quakecd.train", {*re.findall(r"\btrain\.(\w+)", example.read_text())}
        assert module in ("quakecd.codec", "quakecd.train")
        assert names <= {*importlib.import_module(module).__all__}
    for member in re.findall(r"\b(?:policy|samples|example)\.(\w+)", example.read_text()):
        assert re.search(rf"`(\w+\.)?{member}`", manual)


@pytest.mark.parametrize(("name", "limit"), [("grpo_loop.py", 80), ("own_objective.py", 60)])
def test_the_loops_are_short(name, limit):
    assert len((ROOT / "examples" / name).read_text().splitlines()) < limit


@pytest.mark.slow
def test_the_library_sets_no_global_state():
    result = subprocess.run([sys.executable, "-c", STATE], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


def test_shapes_in_annotations_are_checked_here():
    with pytest.raises(jaxtyping.TypeCheckError):
        sft_loss(jnp.zeros((2, 3)), jnp.ones((1, 3), bool))  # It would broadcast.
