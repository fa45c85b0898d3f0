"""What a released version stored must open whole in every later one. tools/freeze_formats.py makes the fixtures."""

import json
import shutil
import tarfile
import zlib
from pathlib import Path

import numpy as np
import pytest
from stored import contents

from quakecd.data.corpus.building import build_corpus
from quakecd.data.corpus.storage import Corpus
from quakecd.data.io.options import SinglePair
from quakecd.train import Callback, Recipe, encode_answers, load_policy, log_probs, open_corpus, train
from quakecd.train.checkpoints.manifest import Manifest
from quakecd.train.checkpoints.run_folder import policy_folder
from quakecd.train.models.hub import locate


def extract(name, folder):
    with tarfile.open(Path(__file__).with_name("fixtures") / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return json.loads((folder / "contents.json").read_text())


@pytest.fixture(scope="module")
def second(tmp_path_factory):
    """What d7aea0a stored, and what that release read in it."""
    return (folder := tmp_path_factory.mktemp("format-2")), extract("format-2", folder)


def results_of(run):
    return [json.loads(path.read_text()) for path in sorted(run.glob("stages/*/result.json"))]


def windows(corpus):
    return [
        [it.id, it.target, zlib.crc32(it.pair.tobytes()), it.mask.sum(), it.known.sum(), it.trace]
        for it in open_corpus(corpus)
    ]


@pytest.mark.parametrize("name", ["format-1", pytest.param("run-format-2", marks=pytest.mark.slow)])
def test_a_stored_corpus_run_recipe_and_preference_set_open_whole(name, tmp_path):
    expected, found = extract(name, tmp_path), contents(tmp_path)
    assert found["exact"] == expected["exact"]
    for key, values in expected["computed"].items():
        np.testing.assert_allclose(found["computed"][key], values, rtol=0, atol=1e-4, equal_nan=False)

    run = tmp_path / "run"
    results = results_of(run)
    assert list(train(run / "recipe.toml", tmp_path / "corpus", run)["stages"].values()) == results


def test_corpora_of_format_2_keep_their_windows_targets_and_change_types(second):
    folder, expected = second
    assert {name: windows(folder / name) for name in expected["corpora"]} == expected["corpora"]
    corpus = Corpus(folder / "corpus")
    assert [corpus.window(entry).kinds.sum() for entry in corpus.entries] == expected["kinds"]


@pytest.mark.parametrize("review", ["review.gpkg", "review.geojson"])
def test_a_stored_review_teaches_what_it_taught(review, second, tmp_path):
    folder, expected = second
    build_corpus([SinglePair(folder / "before.tif", folder / "after.tif", folder / review)], tmp_path / "corpus")
    # A review holds no traces. That release's template gave areas as shares of the judged ground alone.
    assert [it[:-1] for it in windows(tmp_path / "corpus")] == [it[:-1] for it in expected["corpora"]["reviewed"]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "corpus"), [("from-general", "corpus"), ("names-shipped", "corpus"), ("export", "two-targets")]
)
def test_a_stored_model_gives_each_target_the_log_probabilities_that_it_gave(model, corpus, second):
    (policy, _), example = load_policy(second[0] / model), open_corpus(second[0] / corpus)[0]
    ids = encode_answers(policy, example.mask[None])[0][..., :24]
    for find, expected in second[1]["log_probs"][model].items():
        prompt = policy.prompt(example.pair[None], policy.settings.query(find).target)
        np.testing.assert_allclose(
            log_probs(policy, prompt, ids, constrained=False).ravel(), expected, atol=1e-4, rtol=1e-5
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "corpus", "name"), [("tune", "reviewed", "from-general"), (None, "plain", "names-shipped")]
)
def test_a_stored_run_is_known_as_finished_by_the_call_that_made_it(recipe, corpus, name, second, tmp_path):
    run = shutil.copytree(second[0] / name, tmp_path / name)
    keys = ["stages.traces.steps=2", "stages.traces.batch=4", 'stages.traces.trains=["decoder"]'] if recipe else []
    assert Recipe.load(run / "recipe.toml").base == ("general" if recipe else "levir")
    assert [
        *train(recipe or run / "recipe.toml", second[0] / corpus, run, overrides=keys)["stages"].values()
    ] == results_of(run)
    assert "academic use only" in Manifest.read(run).terms


def test_a_run_that_began_from_general_goes_on_meaning_those_weights(second, tmp_path):
    class Stop(Callback):
        def on_start(self, run, recipe):
            raise LookupError(recipe["base"])

    old, data = shutil.copytree(second[0] / "from-general", tmp_path / "old"), second[0] / "reviewed"
    copy = shutil.copy(old / "recipe.toml", tmp_path)
    for recipe, output, base in [
        (old / "recipe.toml", "again", "general-1"),
        (copy, "old", "general-1"),
        (copy, "old", "general-1"),  # The last call rewrote its run.json.
        (copy, "new", "general"),
    ]:
        with pytest.raises(LookupError, match=f"^{base}$"):
            train(recipe, data, tmp_path / output, callbacks=[Stop()])
    shutil.rmtree(old / "stages")
    assert policy_folder(old) == locate("general-1")


@pytest.mark.slow
def test_an_unfinished_run_with_two_targets_goes_on_with_the_losses_that_it_would_have_had(second, tmp_path):
    run = shutil.copytree(second[0] / "unfinished", tmp_path / "run")
    train(run / "recipe.toml", second[0] / "two-targets", run)
    losses = [json.loads(line)["loss"] for line in (run / "metrics.jsonl").open() if '"loss"' in line]
    np.testing.assert_allclose(losses, second[1]["losses_after_resume"], atol=1e-4)
