import collections
import hashlib
import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import rasterio
from PIL import Image

from quakecd.data.corpus import building, scenes
from quakecd.data.corpus.building import build_corpus
from quakecd.data.corpus.generated import generate_scene, write_scenes
from quakecd.data.corpus.storage import Corpus
from quakecd.data.errors import InputError
from quakecd.data.io.options import ReadOptions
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


@pytest.mark.slow
def test_scenes_become_windows_and_validation_comes_from_whole_training_scenes(source, tmp_path):
    corpus = build_corpus([source], tmp_path / "corpus")
    by_split = {split: {e.scene for e in corpus.entries if e.split == split} for split in ("train", "val", "test")}
    assert [len(names) for names in by_split.values()] == [18, 2, 1]
    assert all(name.startswith("train/") for name in by_split["val"] - by_split["train"])
    assert len(corpus.training("rl")) == round(0.2 * len(corpus.training("all")))

    entry = next(entry for entry in corpus.entries if entry.id == "made/train/00003@0,256")
    scene, window = generate_scene(np.random.default_rng([0, 3]), 300), corpus.window(entry)
    np.testing.assert_array_equal(window.pair[:, :, :44], [scene.before[:256, 256:], scene.after[:256, 256:]])
    np.testing.assert_array_equal(window.change[:, :44], scene.change[:256, 256:])
    assert (window.known.sum(), entry.changed) == (256 * 44, window.change.sum())
    assert {id for id, trace in corpus.read_traces().items() if trace.negative} == {e.id for e in corpus.training("rl")}


@pytest.mark.slow
def test_the_seed_alone_decides_the_bytes(source, tmp_path, monkeypatch):
    for module in (building, scenes):
        monkeypatch.setattr(module, "MANY_SCENES", 1)  # So that several workers are processes.
    monkeypatch.setattr(building, "WINDOWS_PER_SHARD", 32)
    one, many, reseeded = (
        build_corpus([source], tmp_path / str(index), workers=workers, seed=seed)
        for index, (workers, seed) in enumerate([(1, 0), (3, 0), (1, 1)])
    )
    assert files(one.folder) == files(many.folder)
    assert one.training("rl") != reseeded.training("rl")
    with pytest.raises(InputError, match="other files or options"):
        build_corpus([source], one.folder, workers=1, seed=1)


KILLED_BUILD = """
import os, signal, sys
from pathlib import Path
from quakecd.data.corpus import building

building.curate = lambda *args, **options: os.kill(os.getpid(), signal.SIGKILL)
building.build_corpus([Path(sys.argv[1])], Path(sys.argv[2]), workers=1)
"""


@pytest.fixture
def small(tmp_path):
    write_scenes(tmp_path / "small", 6, seed=0, side=64)
    return lambda name="corpus": build_corpus([tmp_path / "small"], tmp_path / name, side=64)


def test_a_killed_build_is_not_a_corpus_and_the_next_clears_it(small, tmp_path):
    killed = subprocess.run([sys.executable, "-c", KILLED_BUILD, tmp_path / "small", tmp_path / "corpus"], check=False)
    assert killed.returncode == -signal.SIGKILL
    assert list(tmp_path.rglob("*.arrayrecord"))
    with pytest.raises(InputError, match="is not a corpus"):
        Corpus(tmp_path / "corpus")
    assert files(small().folder) == files(small("unbroken").folder)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["corpus", "small", "unbroken"]


def test_a_build_that_the_first_release_left_unfinished_is_replaced(small, tmp_path):
    (tmp_path / "corpus").mkdir()
    for name in ("unfinished", "tiles-00000.arrayrecord", "tiles-00001.arrayrecord"):
        (tmp_path / "corpus" / name).write_text("old")
    with pytest.raises(InputError, match="was not finished"):
        Corpus(tmp_path / "corpus")
    assert files(small().folder) == files(small("unbroken").folder)


def test_each_file_is_decoded_once(small, monkeypatch):
    """GDAL keeps what it has decoded for as long as a file stays open."""
    readers, open_file = collections.defaultdict(set), rasterio.DatasetReader

    def spy(path):
        raster = open_file(path)
        read, opening = raster.read, object()
        raster.read = lambda *args, **options: readers[str(path)].add(opening) or read(*args, **options)
        return raster

    monkeypatch.setattr("quakecd.data.io.rasters._opened", spy)
    small()
    assert [len(openings) for openings in readers.values()] == [1] * 18


def flip_a_bit(content):
    return content[:5000] + bytes([content[5000] ^ 1]) + content[5001:]


DAMAGE = {
    "a flipped bit": ("tiles-00000.arrayrecord", flip_a_bit),
    "a cut shard": ("tiles-00000.arrayrecord", lambda content: content[:50_000]),
    "a cut index": ("tiles.jsonl", lambda content: content.partition(b"\n")[2]),
    "an edited index": ("tiles.jsonl", lambda content: content.replace(b'"val"', b'"train"')),
    "a manifest without a key": ("corpus.json", lambda content: content.replace(b'"side"', b'"sidE"')),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_named_and_building_again_mends_it_and_keeps_the_traces(kind, small):
    (name, damage), folder = DAMAGE[kind], small().folder
    (folder / "traces.jsonl").write_text((folder / "traces.jsonl").read_text().replace("template", "imported"))
    whole = files(folder)
    (folder / name).write_bytes(damage(whole[name]))
    with pytest.raises(InputError, match=f"{name} is (damaged|cut off).*command that built it again"):
        list(map(Corpus(folder).window, Corpus(folder).entries))
    assert files(small().folder) == whole


def test_a_sound_shard_of_another_corpus_is_found_out(small, tmp_path):
    write_scenes(tmp_path / "other", 6, seed=1, side=64)
    corpus, other = small(), build_corpus([tmp_path / "other"], tmp_path / "second", side=64)
    shutil.copy(other.folder / "tiles-00000.arrayrecord", corpus.folder)
    with pytest.raises(InputError, match="small/00000@0,0 does not match its checksum"):
        corpus.window(corpus.entries[0])


def write_partly_labelled(folder):
    for number in range(4):
        image = (np.arange(48 * 64 * 3) * (number + 3) % 251 + 1).astype(np.uint8).reshape(48, 64, 3)
        label = np.zeros((48, 64), np.uint8)
        label[8:24, 8 * number : 48], label[20:40, :12] = 1, 9
        for name, pixels in (("A", image), ("B", image[::-1]), ("label", label)):
            (folder / name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / name / f"{number}.png")
    rows = [f"A/{number}.png,B/{number}.png,label/{number // 2}.png" for number in range(4)]
    (folder / "pairs.csv").write_text("\n".join(["before,after,label", *rows]))


def test_unknown_ground_keeps_its_pixels_and_the_fingerprint_that_format_1_gave_it(tmp_path):
    write_partly_labelled(tmp_path / "set")
    sources, options = [tmp_path / "set", tmp_path / "set" / "pairs.csv"], ReadOptions.parse(ignore_values=[9])
    corpus = build_corpus(sources, tmp_path / "corpus", side=32, options=options)
    window = corpus.window(corpus.entries[0])
    assert (corpus.has_unknown_ground, window.pair.all(), window.known.all()) == (True, True, False)
    traces = hashlib.sha256((corpus.folder / "traces.jsonl").read_bytes()).hexdigest()
    assert (corpus.manifest["fingerprint"][:16], traces[:16]) == ("b875b5c4fc0e0eca", "f494c6b94bd72703")


def test_a_later_format_is_named(tmp_path):
    (tmp_path / "corpus.json").write_text(json.dumps({"format": 4}))
    with pytest.raises(InputError, match="has format 4"):
        Corpus(tmp_path)


def test_the_noise_filter_drops_training_windows_only(tmp_path):
    for seed, split in enumerate(("train", "val", "test")):
        write_scenes(tmp_path / "source" / split, 3, seed, side=64)
        for index, pixels in enumerate((12, 13, 0)):  # 12 of a leaf's 64 pixels are under a fifth.
            mask = np.zeros((64, 64), bool)
            mask[8:16, 8:16].flat[:pixels] = True
            write_mask(tmp_path / "source" / split / "label" / f"{index:05}.png", mask)
    corpus = build_corpus([tmp_path / "source"], tmp_path / "corpus", side=64)
    assert corpus.manifest["dropped"] == [{"id": "source/train/00000@0,0", "reason": "boundary noise"}]
    assert len(corpus.entries) == 8


@pytest.mark.slow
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
    ids = [entry.id for entry in corpus.entries] + [window["id"] for window in corpus.manifest["dropped"]]
    assert collections.Counter(id.partition("/")[0] for id in ids) == {
        "levir": 3243,
        "dsifn": 10,
        "cdd": 3,
        "planted": 6,
    }
