import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from made_up import SIDE, StandIn, boxes, whiteness, write_scene
from quakecd.data.corpus import ground, leaks
from quakecd.data.corpus.building import build_corpus
from quakecd.data.corpus.storage import Corpus
from quakecd.data.errors import InputError
from quakecd.data.io.options import ReadOptions
from quakecd.eval.methods import Method
from quakecd.eval.report import evaluate_files
from quakecd.eval.representations import Pixels


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def trained_on(corpus):
    method = Method.of_model("model", StandIn(whiteness, corpus.side), Pixels())
    return lambda: dataclasses.replace(method, trained_ground=ground.of_entries(corpus, corpus.training("all")))


@pytest.fixture
def corpus():
    """Of a data set that is not divided, with windows too small for landmarks."""
    for index in range(10):
        speck = index == 3  # It is dropped as noise, and must not join the held-out scene.
        write_scene(Path("set"), str(index), *[boxes((SIDE, SIDE), (8, 8, *[9 if speck else 24] * 2))] * 2)
    return build_corpus([Path("set")], Path("corpus"), side=SIDE)


def test_an_undivided_data_set_is_scored_on_what_training_held_out_for_every_method(corpus):
    result = evaluate_files(Path("set"), Path("report"), load=trained_on(corpus), predictions=["set/predicted"])
    (held,) = [entry for entry in corpus.entries if entry.split == "val"]
    assert (result["left_out"], result["best"]) == (9, [f"set/{held.scene}@0,0"])
    assert [method["scenes"]["images"] for method in result["methods"]] == [1, 1]
    assert "left out: 9 windows" in result["summary"]


@pytest.mark.parametrize("asked", [{"keep_leaks": True}, {"split": "train"}])
def test_trained_ground_is_scored_if_it_is_asked_for(corpus, asked):
    result = evaluate_files(Path("set"), Path("report"), load=trained_on(corpus), **asked)
    assert (result["left_out"], result["images"]) == (0, 10)


def test_trained_ground_is_known_though_cropped_turned_and_recompressed():
    def save(folder, name, image, suffix):
        for part, pixels in (
            ("A", image),
            ("B", image),
            ("label", np.uint8(255) * boxes(image.shape[:2], (8, 8, 80, 80))),
        ):
            Path(folder, part).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(Path(folder, part, f"{name}.{'png' if part == 'label' else suffix}"))

    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(2, 256, 256, 1)), (0, 2, 2, 0))
    seen, new = np.uint8((128 + 250 * noise).clip(1, 254).repeat(3, -1))
    save("set/train", "seen", seen, "png")
    save("set/val", "new", new, "png")
    sparse = np.full((256, 256), 127, np.uint8)  # As a review is: no landmark lies wholly on labelled ground.
    sparse[8:40, 8:40], sparse[60:90, 8:40] = 255, 0
    Image.fromarray(sparse).save("set/train/label/seen.png")
    load = trained_on(build_corpus([Path("set")], Path("corpus"), options=ReadOptions(ignore_values=("127",))))
    save("other", "copy", np.rot90(seen[20:, 30:]), "jpg")
    with pytest.raises(InputError, match="ground that the model trained on"):
        evaluate_files(Path("other"), Path("report"), load=load)
    save("other", "fresh", new, "jpg")
    assert evaluate_files(Path("other"), Path("report"), load=load)["images"] == 1


def test_an_older_corpus_gives_the_same_ground_and_damage_is_named(corpus):
    stored = ground.of_entries(corpus, some := corpus.training("sft"))
    Path("corpus", ground.FILE).write_bytes(b"PK")
    with pytest.raises(InputError, match=r"ground\.npz is damaged"):
        ground.of_entries(corpus, some)
    Path("corpus/corpus.json").write_text(json.dumps(corpus.manifest | {"format": 2}))
    read_through = ground.of_entries(Corpus("corpus"), some)
    np.testing.assert_array_equal(read_through, stored[stored["scene"] != leaks.scene_key("set/3")])
    assert len(ground.joined(stored, read_through)) == len(np.unique(stored)) > len(np.unique(read_through))
