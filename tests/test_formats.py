"""What a released version stored must open whole in every later one. tools/freeze_formats.py makes the fixtures."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from stored import contents

from quakecd.train import train


@pytest.mark.parametrize("name", ["format-1"])
def test_a_stored_corpus_run_recipe_and_preference_set_open_whole(name, tmp_path):
    with tarfile.open(Path(__file__).with_name("fixtures") / f"{name}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    found, expected = contents(tmp_path), json.loads((tmp_path / "contents.json").read_text())
    assert found["exact"] == expected["exact"]
    for key, values in expected["computed"].items():
        np.testing.assert_allclose(found["computed"][key], values, rtol=0, atol=1e-4, equal_nan=False)

    run = tmp_path / "run"
    results = [json.loads(path.read_text()) for path in sorted(run.glob("stages/*/result.json"))]
    assert list(train(run / "recipe.toml", tmp_path / "corpus", run)["stages"].values()) == results
