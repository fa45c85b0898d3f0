import collections
import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from quakecd.data.corpus import building
from quakecd.data.corpus.building import build_corpus
from quakecd.data.corpus.generated import generate_scene, write_scenes
from quakecd.data.corpus.storage import Corpus
from quakecd.data.errors import InputError
from quakecd.data.io.rasters import write_mask

COPIES = {
    "renamed.png": lambda image: image[:256, :256],
    "recompressed.jpg": lambda image: image[256:512, :256],
    "flipped.png": lambda image: image[:256, 256:512][:, ::-1],
    "turned.png": lambda image: np.rot90(image[256:512, 256:512]),
    "cut.png": lambda image: image[101:357, 173:429],
    "all at once.jpg": lambda image: image[230:486, 67:323][::-1],
}


def plant_leaks(test, name, split):
    """Copies of a test scene, of each kind. Gives their names."""
    for folder in ("A", "B", "label"):
        image = np.asarray(Image.open(test / folder / name))
        (split / folder).mkdir(parents=True, exist_ok=True)
        for copy, make in COPIES.items():
            Image.fromarray(make(image)).save(split / folder / copy, quality=70)
    return {copy[:-4] for copy in COPIES}


def leaked(corpus):
    return {leak["id"].rpartition("/")[2].partition("@")[0]: leak["copy_of"] for leak in corpus.manifest["leaks"]}


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources") / "made"
    write_scenes(folder / "train", 20, seed=0, side=300)
    write_scenes(folder / "test", 1, seed=1, side=512)
    return folder


def test_scenes_become_tiles_and_validation_comes_from_whole_training_scenes(source, tmp_path):
    corpus = build_corpus([source], tmp_path / "corpus")
    scenes = {split: {e.scene for e in corpus.entries if e.split == split} for split in ("train", "val", "test")}
    assert [len(names) for names in scenes.values()] == [18, 2, 1]
    assert all(name.startswith("train/") for name in scenes["val"] - scenes["train"])
    assert len(corpus.training("rl")) == round(0.2 * len(corpus.training("all")))

    entry = next(entry for entry in corpus.entries if entry.id == "made/train/00003@0,256")
    scene, tile = generate_scene(np.random.default_rng([0, 3]), 300), corpus.window(entry)
    np.testing.assert_array_equal(tile.pair[:, :, :44], [scene.before[:256, 256:], scene.after[:256, 256:]])
    np.testing.assert_array_equal(tile.change[:, :44], scene.change[:256, 256:])
    assert (tile.known.sum(), entry.changed) == (256 * 44, tile.change.sum())
    assert {id for id, trace in corpus.read_traces().items() if trace.negative} == {e.id for e in corpus.training("rl")}


def test_the_seed_alone_decides_the_bytes(source, tmp_path, monkeypatch):
    monkeypatch.setattr(building, "MANY_SCENES", 1)  # So that several workers are processes.
    monkeypatch.setattr(building, "TILES_PER_SHARD", 32)
    one, many, reseeded = (
        build_corpus([source], tmp_path / str(index), workers=workers, seed=seed)
        for index, (workers, seed) in enumerate([(1, 0), (3, 0), (1, 1)])
    )
    assert files(one.folder) == files(many.folder)
    assert one.training("rl") != reseeded.training("rl")
    with pytest.raises(InputError, match="other files or options"):
        build_corpus([source], one.folder, seed=1)


KILLED_BUILD = """
import os, signal, sys
from pathlib import Path
from quakecd.data.corpus import building
from quakecd.data.corpus.tiling import LabelledWindow

building.TILES_PER_SHARD, write, folder = 16, LabelledWindow.to_bytes, Path(sys.argv[2])

def die_in_the_third_shard(tile):
    if (folder / "tiles-00001.arrayrecord").exists():
        os.kill(os.getpid(), signal.SIGKILL)
    return write(tile)

LabelledWindow.to_bytes = die_in_the_third_shard
building.build_corpus([Path(sys.argv[1])], folder, workers=1)
"""


def test_a_killed_build_is_not_a_corpus_and_goes_on_where_it_stopped(source, tmp_path, monkeypatch):
    folder = tmp_path / "corpus"
    assert (
        subprocess.run([sys.executable, "-c", KILLED_BUILD, source, folder], check=False).returncode == -signal.SIGKILL
    )
    with pytest.raises(InputError, match="was not finished"):
        Corpus(folder)
    with pytest.raises(InputError, match="other files or options"):
        build_corpus([source], folder, seed=1)
    monkeypatch.setattr(building, "TILES_PER_SHARD", 16)
    inode = (folder / "tiles-00001.arrayrecord").stat().st_ino
    assert files(build_corpus([source], folder).folder) == files(build_corpus([source], tmp_path / "unbroken").folder)
    assert (folder / "tiles-00001.arrayrecord").stat().st_ino == inode


def test_damage_and_a_later_format_are_named(source, tmp_path):
    build_corpus([source], folder := tmp_path / "corpus")
    with (folder / "tiles-00000.arrayrecord").open("r+b") as shard:
        shard.seek(5000)
        shard.write(b"damage")
    with pytest.raises(InputError, match=r"tiles-00000\.arrayrecord is damaged"):
        Corpus(folder).window(Corpus(folder).entries[0])
    (folder / "tiles.jsonl").write_text((folder / "tiles.jsonl").read_text().partition("\n")[2])
    with pytest.raises(InputError, match=r"tiles\.jsonl is cut off"):
        Corpus(folder)
    (folder / "corpus.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(InputError, match="has format 2"):
        Corpus(folder)


def test_the_noise_filter_drops_training_tiles_only(tmp_path):
    for seed, split in enumerate(("train", "val", "test")):
        write_scenes(tmp_path / "source" / split, 3, seed, side=64)
        for index, pixels in enumerate((12, 13, 0)):  # 12 of a leaf's 64 pixels are under a fifth.
            mask = np.zeros((64, 64), bool)
            mask[8:16, 8:16].flat[:pixels] = True
            write_mask(tmp_path / "source" / split / "label" / f"{index:05}.png", mask)
    corpus = build_corpus([tmp_path / "source"], tmp_path / "corpus", side=64)
    assert corpus.manifest["dropped"] == [{"id": "source/train/00000@0,0", "reason": "boundary noise"}]
    assert len(corpus.entries) == 8


@pytest.mark.parametrize("keep_leaks", [False, True])
def test_each_kind_of_leak_is_found_across_sources_and_nothing_else(source, tmp_path, keep_leaks):
    planted = plant_leaks(source / "test", "00000.png", tmp_path / "other")
    corpus = build_corpus([source, tmp_path / "other"], tmp_path / "corpus", keep_leaks=keep_leaks)
    assert leaked(corpus) == dict.fromkeys(planted, "made/test/00000")
    assert {entry.scene for entry in corpus.entries if entry.source == "other"} == (planted if keep_leaks else set())
    assert sum(entry.split == "test" for entry in corpus.entries) == 4


@pytest.mark.slow
def test_three_real_data_sets_make_one_corpus_with_only_the_planted_leaks(real_data, tmp_path):
    planted = plant_leaks(real_data / "levir/test", "test_8.png", tmp_path / "planted")
    sources = [real_data / "levir", real_data / "dsifn", real_data / "cdd", tmp_path / "planted"]
    corpus = build_corpus(sources, tmp_path / "corpus")
    shutil.rmtree(corpus.folder)
    assert leaked(corpus) == dict.fromkeys(planted, "levir/test/test_8")
    ids = [entry.id for entry in corpus.entries] + [tile["id"] for tile in corpus.manifest["dropped"]]
    assert collections.Counter(id.partition("/")[0] for id in ids) == {
        "levir": 3243,
        "dsifn": 10,
        "cdd": 3,
        "planted": 6,
    }
