"""What a stored model remembers, and what is said when a run is damaged or incomplete."""

import json
import shutil

import numpy as np
import pytest
import rasterio
import tiny
from typer.testing import CliRunner

from quakecd.cli.main import app
from quakecd.data.corpus.generated import generate_scene
from quakecd.data.errors import InputError
from quakecd.data.io.options import ImageryProfile
from quakecd.data.io.rasters import write_mask
from quakecd.train import Detector, train
from quakecd.train.checkpoints.manifest import Manifest

pytestmark = pytest.mark.slow

BRIEF = ["stages.traces.steps=2", "stages.traces.crop=64", "stages.traces.optimizer=adamw"]
BRIEF += ["stages.traces.keep_start=false"]  # A start that is kept also keeps its own pixel size.


def write_pair(folder, metres=None):
    """16-bit, with five bands of which the first three are blue, green and red."""
    side = round(256 / (metres or 0.5))
    scene = generate_scene(np.random.default_rng(0), side)
    place = {"crs": "EPSG:32614", "transform": rasterio.Affine(metres, 0, 5e5, 0, -metres, 33e5)} if metres else {}
    for name, pixels in (("a.tif", scene.before), ("b.tif", scene.after)):
        with rasterio.open(folder / name, "w", None, side, side, 5, dtype="uint16", **place) as raster:
            raster.write(np.uint16(pixels).transpose(2, 0, 1)[[2, 1, 0, 0, 0]] * 16)
    write_mask(folder / "label.png", scene.change)
    return folder / "a.tif", folder / "b.tif", folder / "label.png"


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    train("tune", write_pair(folder), folder / "run", init="levir", overrides=BRIEF, bands="3,2,1")
    return folder / "run"


def test_a_tuned_model_keeps_its_parents_pixel_size_and_terms_and_its_own_bands(tuned, tmp_path, capsys):
    assert Manifest.read(tuned).imagery == ImageryProfile(
        bands=("3", "2", "1"), band_count=5, pixel_size=0.5, stretched=True
    )
    assert Manifest.read(tuned).policy.resolution == 0.5
    alone = shutil.copytree(tuned / "stages" / "01-traces", tmp_path / "alone")
    notes = Detector.load(alone).predict(*write_pair(tmp_path, metres=2)[:2], tmp_path / "map.tif")["notes"]
    assert notes[0] == "Red, green and blue are read from bands 3, 2, 1."
    assert "The imagery is resampled to 0.5 m a pixel, which the model works at." in notes
    assert "tuned from the levir model. It was trained on LEVIR-CD, whose terms" in capsys.readouterr().err


def test_tuning_again_reads_the_same_bands_and_takes_the_new_pixel_size(tuned, tmp_path):
    train("tune", write_pair(tmp_path, metres=2), tmp_path / "run", init=tuned, overrides=BRIEF)
    manifest = Manifest.read(tmp_path / "run")
    assert (manifest.imagery.bands, manifest.imagery.pixel_size) == (("3", "2", "1"), 2)
    assert manifest.imagery.resolution == 0.5
    assert "academic use only" in manifest.terms


def test_a_flipped_bit_is_named_and_the_remedy_works(tuned, tmp_path):
    run = shutil.copytree(tuned, tmp_path / "run")
    largest = max((run / "stages/01-traces/2").rglob("*"), key=lambda path: path.stat().st_size)
    content = bytearray(largest.read_bytes())
    content[len(content) // 2] ^= 1
    largest.write_bytes(content)
    with pytest.raises(InputError, match=r"weights/\S+ (does not match its checksum|is unreadable).*remove its stage"):
        Detector.load(run)

    shutil.rmtree(run / "stages/01-traces")
    (run / "metrics.jsonl").write_bytes((run / "metrics.jsonl").read_bytes()[:-20])
    train("tune", write_pair(tmp_path), run, init="levir", overrides=BRIEF, bands="3,2,1")
    Detector.load(run)
    steps = [[json.loads(line)["step"] for line in (each / "metrics.jsonl").open()] for each in (run, tuned)]
    assert steps[0] == steps[1]


@pytest.mark.parametrize(
    ("before", "after", "bands", "labels", "unchanged"),
    [
        ("oscd-bercy/before/*", "oscd-bercy/after/*", "B04,B03,B02", "oscd-bercy/bercy-cm.tif", None),
        ("taizhou/2000TM", "taizhou/2003TM", "3,2,1", "taizhou/change.bmp", "taizhou/unchanged.bmp"),
    ],
    ids=["Sentinel-2", "Landsat"],
)
def test_a_real_pair_is_trained_on_and_evaluated_as_it_comes(
    real_data, tmp_path, monkeypatch, before, after, bands, labels, unchanged
):
    def run(*arguments):
        result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    monkeypatch.chdir(tmp_path)
    before, after, labels = real_data / before, real_data / after, real_data / labels
    known = ["--unchanged", real_data / unchanged] if unchanged else []
    pair = ["--before", before, "--after", after, "--labels", labels, *known]
    run("train", "tune", *pair, "--bands", bands, "-o", "run", "stages.traces.steps=10", BRIEF[-1])
    evaluated = run("evaluate", *pair, "--model", "run", "-o", "report", "--keep-leaks")  # It remembers its bands.
    run("predict", before, after, "--model", "run", "-o", "map.tif")
    assert evaluated["accumulated"] == run("score", "map.tif", labels, *known)["accumulated"]
    assert evaluated["methods"][0]["tiles"]["images"] == 4
    losses = [record["loss"] for record in tiny.log(tmp_path / "run", "traces")]
    assert sum(losses[-3:]) < sum(losses[:3])
