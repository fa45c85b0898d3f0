"""The default model, and the names of the models in the wheel."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import rasterio
from scipy import ndimage
from typer.testing import CliRunner

from quakecd.cli.main import app
from quakecd.data.corpus.clouds import under_cloud
from quakecd.data.corpus.generated import generate_scene, write_scenes
from quakecd.data.corpus.tiling import LabelledWindow
from quakecd.data.io.rasters import write_image
from quakecd.data.io.review_settings import ReviewSettings
from quakecd.data.traces.claims import agrees
from quakecd.maps.calibration import UNCALIBRATED
from quakecd.train import Callback, Detector, train
from quakecd.train.checkpoints.manifest import Manifest
from quakecd.train.models.hub import locate
from quakecd.train.workflows.initial_models import resolve
from quakecd.train.workflows.recipe import Recipe

SCENE = 0
REVIEW = "--before", "a.png", "--after", "b.png", "--labels", "change.geojson"


def quakecd(*arguments, status=0):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == status, result.stderr
    return result


def four_scenes():
    scenes = [generate_scene(np.random.default_rng(seed)) for seed in range(4)]
    return [np.vstack([np.hstack([it[date] for it in row]) for row in (scenes[:2], scenes[2:])]) for date in (0, 1)]


def test_it_is_small_and_its_recipe_is_the_built_in_one():
    assert sum(file.stat().length for file in locate("general").iterdir()) < 45e6
    assert sum(file.stat().length for file in locate("general-1").iterdir()) < 16e6
    # The card trains in bfloat16, which is no default since many CPUs lack it.
    assert Recipe.load(locate("general") / "recipe.toml") == Recipe.load("general", ["compute.dtype=bfloat16"])


def test_tune_is_told_of_a_key_that_its_base_overrules_and_of_no_other(capsys):
    assert resolve(Recipe.load("tune"))[0].tiles.hidden
    assert not capsys.readouterr().err
    resolve(Recipe.load("tune", ["dialect.leaf=4"]))
    assert "keeps its own dialect." in capsys.readouterr().err


def test_a_tuned_model_turns_windows_only_if_it_is_tuned_on_turns():
    for turns in (True, False):
        recipe = Recipe.load("tune", [f"augment.turns={str(turns).lower()}"])
        assert resolve(recipe)[0].decoding.turn_windows == turns


def test_a_users_model_wins_over_the_new_names_and_a_data_set_does_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    general, levir = locate("general"), locate("levir")
    assert general == locate(None)
    (tmp_path / "levir" / "train").mkdir(parents=True)
    shutil.copytree(levir, tmp_path / "general")
    assert str(locate("general")) == "general"
    assert [locate(name) for name in (None, "levir")] == [general, levir]


@pytest.mark.parametrize("command", ["predict", "explain", "evaluate"])
def test_a_command_refuses_a_target_that_the_model_was_not_taught(command, tmp_path):
    write_scenes(tmp_path / "data", 1, 0, 64)
    inputs = [tmp_path / "data"] if command == "evaluate" else [tmp_path / "data" / date for date in "AB"]
    output = tmp_path / ("maps" if command == "predict" else "page.html")
    refusal = quakecd(command, *inputs, "-o", output, "--find", "ships", status=2).stderr
    assert "not taught to find 'ships'. It finds: buildings, any" in refusal
    assert all(words in refusal for words in ("general model", "academic use only", "0.2 to 0.5 m", "built or removed"))
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


def test_another_model_of_several_targets_says_which_its_pixel_size_is_for(tmp_path):
    write_scenes(tmp_path, 1, 0, 64)
    mine = shutil.copytree(locate("general"), tmp_path / "mine")
    arguments = tmp_path / "A", tmp_path / "B", "-o", tmp_path / "maps", "--model", mine, "--find", "ships"
    assert "For buildings, it works at about 0.5 m a pixel." in quakecd("predict", *arguments, status=2).stderr


@pytest.mark.slow
@pytest.mark.parametrize("model", ["general", "general-1"])
def test_it_says_what_was_built_and_with_the_dates_swapped_what_was_removed(model):
    before, after, change = generate_scene(np.random.default_rng(SCENE))
    detector = Detector.load(model)
    forward, backward = detector(before, after), detector(after, before)
    both = forward.change & backward.change
    assert (forward.change & change).sum() > 0.5 * (forward.change | change).sum()
    assert both.sum() > 0.85 * (forward.change | backward.change).sum()
    assert (forward.kinds[both] == -backward.kinds[both]).mean() > 0.9
    assert agrees(
        forward.traces[0][0], LabelledWindow(np.stack([before, after]), forward.change, forward.answered, forward.kinds)
    )
    anything = detector(before, after, find="any")
    assert (anything.change != forward.change).any()
    assert not anything.kinds.any()


@pytest.mark.slow
def test_its_map_hardly_depends_on_where_the_windows_lie():
    dates, detector = four_scenes(), Detector.load()
    whole, cut = detector(*dates).change[77:, 77:], detector(*(date[77:, 77:] for date in dates)).change
    assert (whole & cut).sum() > 0.88 * (whole | cut).sum()


@pytest.mark.slow
@pytest.mark.parametrize("form", ["ragged", "round", "small"])
def test_buildings_under_a_thick_cloud_get_no_answer_and_clear_ground_gets_one(form):
    before, after, _ = generate_scene(np.random.default_rng(SCENE))
    detector = Detector.load()
    assert detector(before, after).answered.all()
    clouds = (under_cloud(np.random.default_rng(seed), after, form) for seed in range(4))
    clouded, hidden = zip(*clouds, strict=True)
    for pairs in ([(after, it) for it in clouded], [(it, after) for it in clouded]):
        found = [detector(*pair) for pair in pairs]
        assert not any(it.change.any() for it in found)
        assert np.stack([it.answered for it in found])[np.stack(hidden)].mean() < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("find", ["buildings", "any"])
@pytest.mark.parametrize(("side", "radius", "centre"), [(256, 70, 128), (512, 200, 256), (512, 170, 420)])
def test_cloud_that_is_clipped_to_flat_white_gets_no_answer(find, side, radius, centre):
    ground, detector = four_scenes()[1][:side, :side], Detector.load(find=find)
    billows = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=ground.shape[:2]), 5)
    depth = (
        radius
        - np.hypot(*np.mgrid[:side, :side] - np.reshape([centre, side / 2], (2, 1, 1)))
        + 8 * billows / billows.std()
    )
    clouded = (ground + 100 * depth.clip(0)[..., None]).clip(0, 255).astype(np.uint8)
    for found in (detector(ground, clouded), detector(clouded, ground)):
        assert not found.change.any()
        assert found.answered[ndimage.distance_transform_edt(depth > 2) > 8].mean() < 0.02  # Less a leaf at its rim.


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("slant", [0, 0.4])
def test_an_overcast_date_gets_no_answer_up_to_the_edge_of_its_imagery(tmp_path, order, slant):
    ground, (rows, columns) = four_scenes()[1][:344, :344].transpose(2, 0, 1).clip(1), np.indices((344, 344))
    cloud = np.tile(2400 + 100 * np.sin(rows / 40) * np.sin(columns / 30), (3, 1, 1))
    dates = {tmp_path / "clear.tif": ground, tmp_path / "overcast.tif": cloud.astype(np.uint16)}
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(0.5, 0, 500_000, 0, -0.5, 5_000_000)}
    for name, bands in dates.items():
        with rasterio.open(name, "w", "GTiff", 344, 344, 3, dtype=bands.dtype, nodata=0, **place) as file:
            file.write(bands * (rows >= slant * columns))
    assert not Detector.load()(*[*dates][::order]).answered.any()


@pytest.mark.slow
@pytest.mark.parametrize(("white", "noise"), [(240, 0), (240, 2), (255, 0)])
@pytest.mark.parametrize(("side", "shape"), [(256, (60, 80)), (256, (140, 180)), (512, (350, 450))])
def test_a_new_white_roof_is_a_building_and_no_cloud(side, shape, white, noise):
    before = four_scenes()[0][:side, :side]
    after, roof = before.copy(), np.zeros(before.shape[:2], bool)
    roof[40:, 40:][: shape[0], : shape[1]] = True
    after[np.roll(roof, (5, 5), (0, 1))] //= 3
    after[roof] = np.random.default_rng(0).normal(white, noise, (roof.sum(), 1))
    found = Detector.load()(before, after)
    assert found.change[roof].mean() > 0.8


@pytest.mark.slow
def test_tuning_adds_a_target_and_inherits_the_rest(tmp_path):
    write_scenes(tmp_path / "data", 3, 0)
    short = ["stages.traces.steps=2", "stages.traces.crop=64", "stages.traces.optimizer=adamw"]
    run, dates = tmp_path / "run", [tmp_path / "data" / date / "00000.png" for date in "AB"]
    said = quakecd(
        "train", "tune", "--init", "general", "--data", tmp_path / "data", "--find", "sheds", "-o", run, *short
    )
    assert "inherits the terms of general" in said.stderr
    tuned, general = Manifest.read(run), Manifest.read(locate("general"))
    assert [target.name for target in tuned.policy.targets] == ["buildings", "any", "sheds"]
    assert (tuned.policy.targets[:2], tuned.terms) == (general.policy.targets, general.terms)
    assert tuned.policy.decoding.refine_edges
    assert tuned.policy.decoding.close_ups
    result = quakecd("predict", *dates, "-o", tmp_path / "map.png", "--model", run, "--find", "sheds")
    assert json.loads(result.stdout)["windows"]["VALID"] == 1
    assert all(words in result.stderr for words in ("tuned from the general model", "academic use only"))
    assert "m a pixel" not in result.stderr  # The sheds' pictures did not say.


@pytest.mark.slow
def test_a_prediction_imports_no_training_library_and_misses_none(tmp_path):
    write_scenes(tmp_path, 1, 0)
    program = (
        "import sys; from quakecd.train import Detector\n"
        "Detector.load().predict('A/00000.png', 'B/00000.png', 'map.png')\n"
        "assert not {'grain', 'orbax.checkpoint'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True, capture_output=True, text=True)
    assert "PyTorch" not in done.stderr


def tune_on_review(verdict_of):
    for date, name in enumerate(("a.png", "b.png")):
        write_image(Path(name), np.hstack([generate_scene(np.random.default_rng(seed))[date] for seed in range(3)]))
    quakecd("predict", "a.png", "b.png", "-o", "map.png", "--polygons", "change.geojson")
    content = json.loads(Path("change.geojson").read_text())
    for number, feature in enumerate(content["features"]):
        feature["properties"]["verdict"] = verdict_of(number)
    Path("change.geojson").write_text(json.dumps(content))
    short = ["stages.traces.steps=2", "stages.traces.crop=64", "stages.traces.optimizer=adamw"]
    short += ["stages.traces.keep_start=false"]
    return CliRunner().invoke(app, ["train", "tune", *REVIEW, "-o", "run", *short], catch_exceptions=False)


@pytest.mark.slow
def test_a_review_that_accepts_everything_neither_calibrates_nor_shows_that_tuning_helped(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    said = tune_on_review(lambda number: "accepted")
    assert "it is not known whether training helped" in said.stdout
    assert "mark every pixel that they judge" in said.stderr
    assert not Manifest.read("run").calibrations


@pytest.mark.slow
def test_a_review_goes_straight_into_tune_which_says_whether_it_helped(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    said = tune_on_review(lambda number: "accepted" if number % 3 else "rejected")
    assert "inherits the terms of general" in said.stderr
    assert "on the windows that were held out, F1 in percent" in said.stdout
    buildings, other = Manifest.read("run").calibrations
    assert buildings not in (UNCALIBRATED, Manifest.read(locate("general")).calibrations[0])
    assert other == UNCALIBRATED
    assert buildings(np.zeros(1)) < 0.05  # Though no verdict speaks of the background.
    scored = json.loads(quakecd("evaluate", *REVIEW, "-o", "report", "--model", "run").stdout)
    assert (scored["left_out"], scored["methods"][0]["tiles"]["images"]) == (2, 1)
    refusal = quakecd("train", "nano", *REVIEW, "-o", "nano", status=2)
    assert "stages.preferences needs labels for whole windows" in refusal.stderr


@pytest.mark.parametrize(("drawn_by", "base"), [(None, "general"), ("general-1",) * 2, ("levir",) * 2])
def test_tune_starts_from_the_model_that_drew_a_review_or_else_from_the_default(drawn_by, base, tmp_path):
    class Stop(Callback):
        def on_start(self, run, recipe):
            raise LookupError(recipe["base"])

    write_scenes(tmp_path, 1, 0)
    square = {"type": "Polygon", "coordinates": [[[20, 20], [60, 20], [60, 60], [20, 60], [20, 20]]]}
    fields = {"verdict": "accepted", "settings": ReviewSettings(model=drawn_by).to_json()}
    features = [{"type": "Feature", "geometry": square, "properties": fields}]
    (tmp_path / "review.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    data = tuple(tmp_path / name for name in ("A/00000.png", "B/00000.png", "review.geojson"))
    with pytest.raises(LookupError, match=f"^{base}$"):
        train("tune", data, tmp_path / "run", callbacks=[Stop()])


def test_it_sees_fine_imagery_as_it_is_where_general_1_shrinks_it():
    ranges = [Manifest.read(locate(name)).policy.targets[0].pixel_range for name in ("general", "general-1")]
    assert [it.finest for it in ranges] == [0.2, 0.4]
