"""The manual's examples. Fenced ones are run; indented ones need a pod, a download or hours, and are only parsed."""

import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest
import rasterio
import typer
from typer.testing import CliRunner

from quakecd.cli.main import app
from quakecd.data.corpus.building import build_corpus
from quakecd.data.corpus.generated import generate_scene, write_scenes
from quakecd.train.training.data import TrainingData
from quakecd.train.workflows import initial_models
from quakecd.train.workflows.recipe import Recipe

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    *sorted(ROOT.glob("docs/*.md")),
    *ROOT.glob("packages/train/src/quakecd/train/*/README.md"),
]
FENCED = re.compile(r"^```(sh|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)
CODE = re.compile(r"^```sh\n(?s:.*?)^```|^    .*", re.MULTILINE)


def commands(text):
    return re.findall(r"^ *(?:uv run )?quakecd ([a-z]+(?: .*)?)$", text.replace("\\\n", ""), re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere_and_every_command_parses(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists()
        assert not anchor or re.search(rf"^#+ {anchor.replace('-', '.')}$", linked.read_text(), re.M | re.I)
    for line in commands("\n".join(CODE.findall(page.read_text()))):
        words = subprocess.check_output(["bash", "-c", f"printf '%s\\n' {line.partition(' > ')[0]}"], text=True)
        name, *arguments = words.splitlines()
        given = typer.main.get_command(app).commands[name].make_context(name, arguments).params
        if name in ("train", "plan"):
            Recipe.load(given["recipe"], given["overrides"] or ()).check()


def write_files_that_the_manual_names():
    scene = generate_scene(np.random.default_rng(0))
    place = {"crs": "EPSG:32614", "transform": rasterio.Affine(0.5, 0, 6e5, 0, -0.5, 33e5), "width": 256, "height": 256}
    for name, year, pixels in (("before", "2016", scene.before), ("after", "2017", scene.after)):
        bands = pixels.transpose(2, 0, 1)
        with rasterio.open(f"{name}.tif", "w", count=3, dtype="uint8", **place) as raster:
            raster.write(bands)
        Path(year).mkdir()
        for band, values in zip(("B04", "B03", "B02"), bands, strict=True):
            with rasterio.open(f"{year}/{band}.jp2", "w", count=1, dtype="uint16", **place) as raster:
                raster.write(values.astype(np.uint16) * 10, 1)
    for seed, (split, count) in enumerate({"train": 5, "val": 1, "test": 1}.items()):
        write_scenes(Path("LEVIR-CD", split), count, seed)
    build_corpus([Path("LEVIR-CD")], Path("corpus"))
    return {"before": scene.before, "after": scene.after}


def shortened(recipe):
    """Only its last stage, for one small step. That is the one which a reward of the manual's reaches."""
    *skipped, last = recipe.stages
    keys = ["steps=1", "batch=4", "microbatches=1", "crop=64", "optimizer=adamw"]
    keys += ["mu=0", "group=2"] if recipe.stages[last].kind == "grpo" else []
    return recipe.override(*(f"stages.{name}.steps=0" for name in skipped), *(f"stages.{last}.{key}" for key in keys))


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if FENCED.search(page.read_text())], ids=lambda it: it.name)
def test_every_fenced_example_runs_with_its_training_cut_to_one_step(page, tmp_path, monkeypatch):
    resolve = initial_models.resolve
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(initial_models, "resolve", lambda recipe, **given: resolve(shortened(recipe), **given))
    monkeypatch.setattr(TrainingData, "validation", [])  # Its programs would take longer to compile than the step.
    names = write_files_that_the_manual_names()
    for language, block in FENCED.findall(page.read_text()):
        if language == "python":
            exec(block, names)
            continue
        assert len(commands(block)) == len(block.splitlines())
        for line in commands(block):
            result = CliRunner().invoke(app, shlex.split(line, comments=True), catch_exceptions=False)
            assert result.exit_code == 0, (line, result.stderr)
