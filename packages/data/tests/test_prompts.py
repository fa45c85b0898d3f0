"""Manifests whose rows have a prompt, a value, or one image."""

import collections
import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from quakecd.data.corpus.building import build_corpus
from quakecd.data.corpus.generated import generate_scene
from quakecd.data.corpus.sources import find_scenes
from quakecd.data.errors import InputError
from quakecd.data.io.marks import Marks
from quakecd.data.io.options import ReadOptions
from quakecd.data.io.pairs import Pair

SIDE = 32
HEADER = ["image", "label", "value", "prompt"]
COLOURS = np.array([[0, 0, 0], [255, 0, 0], [60, 16, 152], [155, 155, 155]], np.uint8)
ASKED = [("red", "Find the roofs."), ("#FF0000", "Roofs?"), ("60,16,152", "Find the ponds.")]
IGNORING = ReadOptions.parse(ignore_values=["#9B9B9B"])


def classes(number):
    """Only the first image has a pond."""
    label = np.zeros((SIDE, 2 * SIDE), int)
    label[:8, 8 * number :], label[16:24, 8:48], label[28:] = 1, 2 * (number == 0), 3
    return label


def pixels(number):
    return np.random.default_rng(number).integers(1, 255, (SIDE, 2 * SIDE, 3), np.uint8)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in range(4):
        Image.fromarray(pixels(number)).save(f"{number}.png")
        Image.fromarray(COLOURS[classes(number)]).save(f"label{number}.png")


def manifest(rows, header=HEADER, name="set.csv", **dialect):
    with Path(name).open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, **dialect).writerows([header, *rows])
    return Path(name)


def all_rows():
    return [[f"{number}.png", f"label{number}.png", *asked] for asked in ASKED for number in range(4)]


def build(*sources, side=SIDE, **options):
    return build_corpus(sources, Path("corpus"), side=side, options=IGNORING, **options)


def test_each_row_has_its_prompt_its_class_and_all_of_its_pixels():
    corpus = build(manifest(all_rows()))
    assert (corpus.images, corpus.has_unknown_ground, len({entry.id for entry in corpus.entries})) == (1, True, 24)
    for entry in corpus.entries:
        number, part, window = int(entry.scene[0]), np.s_[:, entry.left : entry.left + SIDE], corpus.window(entry)
        np.testing.assert_array_equal(window.pair, [pixels(number)[part]])
        np.testing.assert_array_equal(window.change, classes(number)[part] == 1 + ("ponds" in entry.prompt))
        np.testing.assert_array_equal(window.known, classes(number)[part] != 3)
        assert entry.changed == window.change.sum()
    assert not any("chang" in trace.trace for trace in corpus.read_traces().values())


@pytest.mark.parametrize("dates", [1, 2])
def test_rows_that_share_imagery_read_it_once_store_it_once_and_stay_together(dates, monkeypatch):
    reads, cutouts, read = collections.Counter(), Pair.cutouts, Marks.read
    monkeypatch.setattr(Pair, "cutouts", lambda it, *rest: reads.update([it.before.name]) or cutouts(it, *rest))
    monkeypatch.setattr(Marks, "read", lambda file, *rest, **more: reads.update([file]) or read(file, *rest, **more))
    rows = [[row[0]] * (dates - 1) + row for row in all_rows()]
    rows[-1][0] = f"../{Path.cwd().name}/3.png"
    corpus = build(manifest(rows, HEADER if dates == 1 else ["before", "after", *HEADER[1:]]))
    assert list(reads.values()) == [1] * 8
    stored = {entry.record if entry.image_record is None else entry.image_record for entry in corpus.entries}
    places = {(corpus.window(entry).pair.tobytes(), entry.split, entry.rl) for entry in corpus.entries}
    assert len(stored) == len(places) == 8
    assert collections.Counter(place[1:] for place in places) == {
        ("train", False): 5,
        ("train", True): 1,
        ("val", False): 2,
    }


def test_a_rows_name_is_readable_and_outlasts_edits_to_the_other_rows():
    names = [scene.name for scene in find_scenes([manifest(all_rows())]).scenes]
    assert names[0].startswith("0.png#find-the-roofs-")
    edited = find_scenes([manifest([*all_rows()[:0:-1], all_rows()[1]])]).scenes
    assert [scene.name for scene in edited] == [*names[:0:-1], f"{names[1]}#2"]


def test_one_image_in_two_splits_is_a_leak_however_many_rows_it_has():
    scene = generate_scene(np.random.default_rng(0), 256)
    Image.fromarray(scene.after).save("held.png")
    Image.fromarray(scene.after[::-1]).save("flipped.jpg")
    Image.fromarray(COLOURS[2 * scene.change]).save("label.png")
    shutil.copy("0.png", "copy.png")
    rows = [["held.png", "label.png", "", f"Wording {number}", "test"] for number in range(20)]
    rows += [["flipped.jpg", "label.png", "", "Ponds", "train"], ["0.png", "label0.png", "red", "Roofs", "val"]]
    rows += [[image, "label0.png", "red", "Red", "train"] for image in ("0.png", "copy.png", "1.png")]
    corpus = build(manifest(rows, [*HEADER, "split"]), side=256)
    assert [leak["copy_of"] for leak in corpus.manifest["leaks"]] == ["set/held.png", "set/0.png", "set/0.png"]
    assert [entry.scene[:5] for entry in corpus.training("all")] == ["1.png"]


PROMPTS = [
    'Find "roofs", then; ponds | a\tb',
    "See\na/1.png,b/1.png,c/1.png,d/1.png\n0.png,label0.png,red,x\n\nand <|im_end|> =1+1",
    "O\u00f9? 屋根\u2028🙂",
    "?" * 2000,
]


@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_prompt_may_hold_anything_or_be_left_out(delimiter):
    rows = [
        ["0.png", "label0.png", "red", prompt.replace("\n", "\r\n").replace("\u00f9", "u\u0300")]
        for prompt in [*PROMPTS, " "]
    ]
    corpus = build(manifest(rows, ["Image", "label", "VALUE", "Prompt "], delimiter=delimiter))
    assert list(dict.fromkeys(entry.prompt for entry in corpus.entries)) == [*PROMPTS, None]


ROW = "0.png,label0.png"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        *(
            (f"image,label,{name}\n{ROW},Roofs", f"column '{name}' and no 'prompt'")
            for name in ("prompts", "promt", "question")
        ),
        (f"image,label,class_value\n{ROW},red", "and no 'value'"),
        (f"image,label,fold\n{ROW},test", "column 'fold' and no 'split'"),
        (f"image,label,prompt\n{ROW},Roofs, and ponds", "line 2 has more cells"),
        (f"image,label,value,,\n{ROW},60,16,152", "line 2 has more cells"),
        (f'image,label,prompt\n{ROW},"Roofs\n{ROW},Ponds"', "line 2: a quote is not closed"),
        (f"image,label,prompt\n{ROW},{'?' * 2001}", "line 2: The prompt has 2,001 characters"),
        (f"image,label,value\n{ROW},red\n{ROW},blue", "set's value blue matches nothing"),
        (f"image,label,value\n{ROW},9-Jan", "set's value: '9-Jan' is no label value"),
        (f"image,label,value\n{ROW},#9B9B9B", "cannot be both"),
        (f"image,label,before,after\n{ROW},,\n,label0.png,0.png,1.png", "one image on line 2, and two dates on line 3"),
    ],
    ids=lambda text: text[:30],
)
def test_a_manifest_that_would_be_misread_is_refused(text, cause):
    Path("set.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        build(Path("set.csv"))
    assert not Path("corpus").exists()


def test_other_columns_are_named_and_sources_must_agree_on_the_number_of_images():
    one = manifest([["0.png", "label0.png", "red", "Dubai"]], ["image", "label", "value", "city"])
    assert find_scenes([one]).notes == ["These columns of set.csv are not used: city."]
    two = manifest([["0.png", "1.png", "label0.png"]], ["before", "after", "label"], "pairs.csv")
    with pytest.raises(InputError, match=r"set/0\.png#red-\w+ has one image, and pairs/label0\.png has two"):
        build(one, two)


@pytest.mark.parametrize(
    ("side", "cause"), [(0, "multiple"), (48, "multiple"), (2048, "up to 1024"), (64, "--window 32")]
)
def test_a_window_that_cannot_be_or_is_not_the_corpuss_is_refused(side, cause):
    source = manifest(all_rows()[:1])
    build(source)
    with pytest.raises(InputError, match=cause):
        build(source, side=side)
