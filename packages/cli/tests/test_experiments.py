import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from made_up import boxes, write_scene
from quakecd.cli.main import app


def run(command):
    return CliRunner().invoke(app, command, catch_exceptions=False)


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_scene(Path("data"), "scene", boxes((32, 32), (0, 0, 8, 8)), boxes((32, 32), (0, 0, 8, 16)))


def test_scoring_alone_needs_no_model():
    table = run("evaluate data -o first --predictions data/predicted@flat").stdout.splitlines()
    assert table[1].split() == ["predicted", "50.00", "100.00", "66.67", "-", "66.67", "40.00", "166.67"]
    result = json.loads(run("evaluate data -o second --predictions data/predicted --json").stdout)
    assert (
        json.loads(run("score data/predicted data/label --json").stdout).items()
        <= result["methods"][0]["scenes"].items()
    )


def test_the_flat_oracle_is_printed_beside_the_quadtree():
    rows = [line.split()[:4] for line in run("oracle data --flat").stdout.splitlines()[1:3]]
    assert rows == [["leaf8", "100.00", "100.00", "100.00"], ["flat", "25.00", "100.00", "40.00"]]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("evaluate nowhere -o out --model data", "nowhere does not exist"),
        ("evaluate data -o out --model nowhere", "nowhere is not a folder"),
        ("evaluate data -o out --model data --split test", "has no test split"),
        ("evaluate data -o data/A/scene.png --model data", "scene.png already exists"),
        ("evaluate data -o out --predictions data/predicted --reranker data", "reranker data cannot be loaded"),
        ("explain data/A data/B -o out.png --model data", "End it in .html"),
        ("explain data/A data/B -o out.html --model data", "config.json cannot be read"),
        ("sweep nano --data nowhere -o out seed=1,2 --reranker none", "nowhere does not exist"),
        ("sweep nano --data data -o data seed=1,2", "data already exists"),
    ],
)
def test_bad_input_exits_2_with_its_cause_and_leaves_nothing(command, message):
    result = run(command)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert [path.name for path in Path().iterdir()] == ["data"]
