import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import quakecd.cli
import quakecd.codec
import quakecd.data
import quakecd.eval
import quakecd.maps
import quakecd.train

ROOT = Path(__file__).parents[1]


def project(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text())["project"]


def requirements(folder):
    return {re.match(r"[\w-]+", line)[0] for line in project(folder)["dependencies"]}


def test_the_wheel_needs_exactly_what_its_members_do():
    members = list((ROOT / "packages").iterdir())
    needed = {name for member in members for name in requirements(member) if not name.startswith("quakecd")}
    assert needed == requirements(ROOT)
    assert {project(member)["version"] for member in members} == {project(ROOT)["version"]}


def test_the_codec_needs_only_jax_and_numpy():
    assert requirements(ROOT / "packages" / "codec") == {"jax", "numpy"}
    script = (
        "import sys; sys.modules.update(jaxtyping=None, flax=None, torch=None, rasterio=None); import quakecd.codec"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


@pytest.mark.slow
def test_the_model_and_the_steps_import_without_grain_or_rasterio():
    script = (
        "import sys; sys.modules.update(grain=None, rasterio=None);"
        "import quakecd.train.method.sft, quakecd.train.method.grpo, quakecd.train.method.reward_model;"
        "from quakecd.train import Detector"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


@pytest.mark.slow
def test_a_built_corpus_is_trained_on_and_scored_without_vector_libraries():
    script = (
        "import sys; sys.modules.update(pyogrio=None, pyproj=None, shapely=None);"
        "import quakecd.train.workflows.train, quakecd.train.inference.evaluation, quakecd.eval.report"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_the_public_names():
    assert quakecd.codec.__all__ == [
        "TOKENS",
        "Automaton",
        "Codec",
        "MaskLogitsProcessor",
        "Status",
        "Vocabulary",
        "gbnf",
        "leaf_reward",
        "mask_reward",
        "text_reward",
        "trl_reward",
    ]
    names = """
        Callback Detector InputError Policy Prompt PythonReward Recipe RewardTerm Rollout WandbCallback
        encode_answers encode_prompts encode_text group_advantages grpo_loss load_policy log_probs open_corpus
        reward_model_loss sample save_policy score_masks sft_loss split_policy train
    """
    assert quakecd.train.__all__ == names.split()
    manual = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in quakecd.train.__all__ if f"`{getattr(quakecd.train, name).__name__}" not in manual] == []
    assert quakecd.cli.__all__ == quakecd.data.__all__ == quakecd.eval.__all__ == quakecd.maps.__all__ == []
