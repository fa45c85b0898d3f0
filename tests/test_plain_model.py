"""The export of the recipe `plain`. `tools/reference/check.sh` holds transformers' `generate` to it."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from quakecd.cli.main import app
from quakecd.train.checkpoints.manifest import Manifest
from quakecd.train.policy.conditioners import TileOptions

PLAIN = Path(__file__).with_name("fixtures") / "plain"


def test_it_is_small_adds_nothing_to_qwen3_vl_and_says_its_terms():
    manifest = Manifest.read(PLAIN)
    assert sum(file.stat().st_size for file in PLAIN.iterdir()) < 12e6
    assert (manifest.policy.tiles, manifest.policy.tower) == (TileOptions(), None)
    assert "academic use only" in manifest.terms


@pytest.mark.slow
def test_it_finds_the_change_in_levir_cds_test_scenes_from_its_tokens(real_data, tmp_path):
    command = ["evaluate", real_data / "levir/test", "--model", PLAIN, "--paper-protocol", "-o", tmp_path / "report"]
    result = json.loads(CliRunner().invoke(app, [*map(str, command), "--json"], catch_exceptions=False).stdout)
    assert (result["left_out"], result["images"]) == (0, 5)
    assert result["accumulated"]["f1"] > 0.68
