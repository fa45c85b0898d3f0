import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from quakecd.cli.main import app
from quakecd.data.corpus.generated import write_scenes
from quakecd.data.io.labels import read_label
from quakecd.data.io.rasters import write_mask


def run(command):
    return CliRunner().invoke(app, command, catch_exceptions=False)


@pytest.fixture(autouse=True)
def mask(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mask = np.zeros((45, 70), bool)
    mask[3:30, 60:] = mask[44, 0] = True
    write_mask(Path("mask.png"), mask)
    return mask


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_encode_pads_and_decode_crops(mask, encoding):
    Path("mask.txt").write_text(run("encode mask.png --leaf 1 --compact").stdout, encoding, newline="\r\n")
    result = run("decode mask.txt --size 45x70 -o back.png --leaf 1 --compact --json")
    assert json.loads(result.stdout)["status"] == "VALID"
    np.testing.assert_array_equal(read_label(Path("back.png")).change, mask)


def test_text_that_does_not_parse_decodes_to_nodata():
    Path("mask.txt").write_text("<seg><FG>")
    assert run("decode mask.txt --size 32x32 -o back.png").stdout.startswith("TRUNCATED")
    assert not read_label(Path("back.png")).known.any()


def test_the_oracle_is_the_score_of_a_round_trip():
    Path("mask.txt").write_text(run("encode mask.png --min-cover 0.5").stdout)
    run("decode mask.txt --size 45x70 -o back.png")
    scores = json.loads(run("score back.png mask.png --json").stdout)["accumulated"]
    assert json.loads(run("oracle mask.png --min-cover 0.5 --json").stdout)["accumulated"] == scores
    assert 0.5 < scores["f1"] < 1
    assert f"{100 * scores['f1']:.2f}" in run("score back.png mask.png").stdout


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("encode [red]no.png", "[red]no.png cannot be read"),
        ("encode mask.png --leaf 3", "1, 2, 4, 8, 16, 32"),
        ("decode mask.png --size 32x32 -o out.png", "not UTF-8"),
        ("decode no.txt --size 32x32 -o out.png", "no.txt"),
        ("decode no.txt --size 32 -o out.png", "as in 256x256"),
        ("decode no.txt --size 99999x99999 -o out.png", "over the limit"),
        ("decode no.txt --size 32x32 -o out.jpg", "lossless"),
        ("score mask.png data/train/label", "all be files, or all be folders"),
        ("score mask.png data/train/label/00000.png", "45 x 70"),
        ("score data/train/A data/train/label", "what means change is unclear"),
        ("score mask.png mask.png --change-value 7", "matches nothing"),
        ("encode caf\udce9.png", "is not UTF-8"),
        ("decode no.txt --size 32x32 -o caf\udce9.png", "is not UTF-8"),
        ("predict mask.png mask.png -o out.png --nodata white", "Give a number"),
        ("evaluate -o out", "Give either DATA, or a single pair"),
        ("train nano -o run --data data --before mask.png --after mask.png --labels mask.png", "Give either --data"),
        ("oracle nowhere", "nowhere does not exist"),
        ("predict mask.png mask.png -o out.png --model nowhere", "nowhere is not a folder"),
        ("predict mask.png mask.png -o out.png --model data", "config.json cannot be read"),
        ("predict mask.png mask.png -o mask.png --model data", "mask.png already exists"),
        ("predict nowhere elsewhere -o out --model data", "nowhere cannot be read"),
        ("predict mask.png no.png -o out.png --model data", "no.png cannot be read"),
        ("predict mask.png data/*.jp2 -o out.png --model data", "No file matches data/*.jp2"),
        ("predict mask.png mask.png -o mask.png --overwrite --model data", "is an input"),
        ("predict data/train/A data/train/B -o data/train/B --overwrite --model data", "is an input"),
        ("predict data/train/A data/train/B -o out.tif --model data", "quoted globs: 'data/train/A/*'"),
        ("predict mask.png mask.png -o out.jpg --model data", "lossless"),
        ("predict mask.png mask.png -o out.png --polygons out.shp --model data", "End its name in .gpkg or .geojson"),
        ("predict mask.png mask.png -o out.png --min-area 5 --model data", "needs --polygons"),
        ("predict mask.png mask.png -o out.png --polygons a.gpkg --min-area 5 --model data", "areas are unknown"),
        ("predict mask.png mask.png -o out.png --resolution 1 --model data", "its resolution is unknown"),
        ("predict mask.png mask.png -o out.png --bands 1,2 --model data", "Name red, green and blue"),
        ("predict mask.png mask.png -o out.png --bands 3,2,1 --model data", "mask.png has no band 3"),
        ("predict mask.png mask.png -o out.png --aoi no.gpkg --model data", "--aoi is no.gpkg"),
        ("predict mask.png mask.png -o out.png --aoi -9,-9,-1,-1 --model data", "within 0,0,70,45"),
        ("train nanno --data data -o run", "prompts, qwen-2b-lora"),
        ("train nano --data data/train/A -o run stages.grpo.microbatches=1", "no known layout"),
        ("train nano --data data -o run stages.grpo.microbatches=1", "no training window in the subset 'rl'"),
        ("corpus nowhere -o out", "nowhere does not exist"),
        ("corpus mask.png -o out", "not a folder, a whole zip file or a .csv"),
        ("corpus data -o data", "data already exists"),
        ("corpus -o data", "data is not a corpus"),
        ("corpus --before mask.png -o out", "all of --before, --after and --labels"),
        ("corpus data -o out --dry-run", "both --teacher and --teacher-url"),
        ("train nano --data data -o data stages.grpo.microbatches=1", "data already exists"),
        ("train nano --data data -o run stages.masks.batch=6", "a multiple of 4"),
        ("train nano --data data -o run --init data", "config.json cannot be read"),
        ("export data -o out", "config.json cannot be read"),
    ],
)
def test_bad_input_exits_2_with_its_cause_and_leaves_nothing(command, message):
    write_scenes(Path("data/train"), 1, seed=0, side=64)
    result = run(command)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert sorted(path.name for path in Path().iterdir()) == ["data", "mask.png"]


def test_a_corpus_is_built_checked_by_hand_and_corrected():
    write_scenes(Path("<b>data"), 5, seed=0)
    built = json.loads(run("corpus <b>data -o corpus --export-traces traces.jsonl --json").stdout)
    assert (built["tiles"], built["rl"], built["traces"]) == ({"train": 4, "val": 1, "test": 0}, 1, {"template": 5})

    line = json.loads(Path("traces.jsonl").read_text().splitlines()[0])
    Path("fixed.jsonl").write_text(json.dumps(line | {"trace": "Nothing changed. <script>alert(1)</script>"}))
    result = run("corpus -o corpus --import-traces fixed.jsonl --teacher any --teacher-url http://127.0.0.1 --dry-run")
    assert "1 imported, 4 template. Flagged: 1." in result.stdout
    assert "would get 5 request(s)" in result.stdout
    card = Path("corpus/card.html").read_text()
    assert "&lt;script&gt;alert(1)" in card
    assert not [markup for markup in ("<script", "<b>", "http") if markup in card]


def test_an_option_that_is_given_twice_is_used_twice_or_warned_of():
    result = run("encode mask.png --leaf 4 --leaf=16 --change-value 255 --change-value white")
    assert result.stdout == run("encode mask.png --leaf 16").stdout
    assert [line for line in result.stderr.splitlines() if "warning" in line] == [
        "warning: --leaf is given 2 times, and only the last is used."
    ]
    assert "warning: --split is given 2 times" in run("evaluate nowhere -o out --split a --split b").stderr
    assert "warning: seed is given 2 times" in run("train nanno --data data -o run seed=1 seed=2").stderr


def test_a_file_in_a_data_set_whose_name_is_not_utf8_is_named_and_can_be_skipped():
    write_scenes(Path("data"), 2, seed=0, side=64)
    for file in Path("data").glob("*/00001.png"):
        file.rename(file.with_stem("caf\udce9"))
    assert "not UTF-8. Rename it" in run("corpus data -o corpus").stderr
    assert json.loads(run("corpus data -o corpus --skip-bad --json").stdout)["skipped"] == 1


def test_a_score_says_which_score_it_is():
    assert "the change class, against the original labels" in run("score mask.png mask.png").stdout


def test_help_does_not_import_jax():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-c", "from quakecd.cli.main import app; app(['train', '--help'])"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "--data" in result.stdout
    assert "typer" in result.stderr
    assert "jax" not in result.stderr
