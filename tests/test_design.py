"""Rules of the design that import-linter cannot state."""

import ast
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


def test_nothing_switches_on_a_stages_type():
    kinds = "Stage|Training|PolicyTraining|Leaves|Sft|Preferences|Reward|Grpo"
    switch = re.compile(rf"isinstance\([^()]*\b({kinds})\b|case ({kinds})\(|stage\.kind (==|!=|in)")
    assert switch.search("isinstance(stage, Leaves | Grpo)")
    assert [path for path in SOURCES if switch.search(path.read_text())] == []


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_examples_use_public_names_only(example):
    nodes, manual = list(ast.walk(ast.parse(example.read_text()))), (ROOT / "docs" / "api.md").read_text()
    assert not [name for node in nodes if isinstance(node, ast.Import) for name in node.names if "quakecd" in name.name]
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("quakecd")]
    assert imports
    for node in imports:
        assert node.module in ("quakecd.codec", "quakecd.train")
        assert {name.name for name in node.names} <= {*importlib.import_module(node.module).__all__}
    for member in re.findall(r"\b(?:policy|samples|example)\.(\w+)", example.read_text()):
        assert re.search(rf"`(\w+\.)?{member}`", manual)


def test_the_grpo_example_is_short():
    assert len((ROOT / "examples" / "grpo_loop.py").read_text().splitlines()) < 80


def test_the_library_sets_no_global_state():
    result = subprocess.run([sys.executable, "-c", STATE], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


def test_shapes_in_annotations_are_checked_here():
    with pytest.raises(jaxtyping.TypeCheckError):
        sft_loss(jnp.zeros((2, 3)), jnp.ones((1, 3), bool))  # It would broadcast.
