import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
from affine import dumpsw
from rasterio import warp

from quakecd.data.corpus.building import build_corpus
from quakecd.data.corpus.generated import write_scenes
from quakecd.data.corpus.sources import find_labels, find_scenes
from quakecd.data.errors import InputError
from quakecd.data.io.options import ReadOptions, SinglePair
from quakecd.data.io.rasters import write_mask

LAYOUTS = {
    "levir": "{split}/{folder}/{name}.png",
    "sysu": "SYSU/{split}/{sysu}/{name}.PNG",
    "cdd": "Real/subset/{split}/{cdd}/{name}.png",
    "by role": "{folder}/{split}/{name}.png",
    "bit": "{folder}/{name}.png",
}
SPLITS = ["train", "train", "val", "test"]


@pytest.fixture(autouse=True)
def flat(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_scenes(Path("flat"), 4, seed=0, side=32)


def lay_out(pattern):
    for index, split in enumerate(SPLITS):
        for names in zip(("A", "B", "label"), ("time1", "Time2", "label"), ("A", "B", "OUT"), strict=True):
            folders = dict(zip(("folder", "sysu", "cdd"), names, strict=True))
            other = {"A": "T_1", "B": "T_2", "label": "GT"}[names[0]]
            inner = pattern.format(split=split, name=index, other=other, **folders)
            target = Path("source", inner)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(f"flat/{names[0]}/{index:05}.png", target)
            for stray in (".DS_Store", "Thumbs.db", f"._{target.name}", "x.png.aux.xml"):
                target.with_name(stray).touch()


def pixels_of(scene):
    def read(file):
        with rasterio.open(file) as raster:
            return raster.read().tobytes()

    return [read(file) for file in (scene.before, scene.after, scene.label)]


def content(*paths):
    found = find_scenes([Path(path) for path in paths])
    assert found.faults == []
    return sorted((scene.split, pixels_of(scene)) for scene in found.scenes)


def expected():
    return sorted(zip(SPLITS, map(pixels_of, find_scenes([Path("flat")]).scenes), strict=True))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_scenes_as_a_folder_and_as_a_zip(layout):
    lay_out(LAYOUTS[layout])
    if layout == "bit":
        Path("source/list").mkdir()
        for split, text in {
            "train": "\ufeff0.png\r\n1.PNG\r\n\r\n",
            "val": "2",
            "test": " 3.png\n",
            "demo": "0",
        }.items():
            Path(f"source/list/{split}.txt").write_bytes(text.encode())
    assert content("source") == content(shutil.make_archive("download", "zip", ".", "source")) == expected()
    assert len(find_labels(Path("source"))) == len(find_labels(Path("download.zip"))) == 4


@pytest.mark.parametrize(
    ("pattern", "line"),
    [
        ("{folder}/{split}_{name}.png", None),
        ("{folder}/city{name}-{split}.png", None),
        ("{split}_set/{other}/{name}.png", None),
        ("{split}/{other}/test_{name}.png", None),
        ("{folder}/p {name}.png", "p {name}.png"),
        ("{other}/{name}.png", "./T_1/{name}.png T_2/{name}.png GT/{name}.png"),
        ("set/{folder}/{name}.png", "D:\\data\\A\\{name}.jpg,1"),
        ("{split}/{folder}/{name}.png", "{name}"),
    ],
)
@pytest.mark.parametrize("lists", ["{}.txt", "ImageSets/Main/{}_list.txt"])
def test_splits_are_read_from_names_and_from_lists_wherever_they_stand(pattern, line, lists):
    lay_out(pattern)
    Path("source/train_log.txt").write_text("epoch 1")
    for split in {*SPLITS} if line else ():
        (path := Path("source", lists.format(split))).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n".join(line.format(name=name) for name, own in enumerate(SPLITS) if own == split))
    assert content("source") == content(shutil.make_archive("download", "zip", ".", "source")) == expected()


def test_a_list_cannot_train_on_a_held_out_folder_or_leave_a_scene_out():
    lay_out(LAYOUTS["levir"])
    Path("source/train.txt").write_text("0\n3\n9")
    assert find_scenes([Path("source")]).faults == [
        "source/train.txt names 9, which has no files",
        "source/test/A/3.png: the lists and folders put it in test and train",
    ]
    Path("flat/train.txt").write_text("00000\n00001\n00002")
    assert find_scenes([Path("flat")]).faults == ["flat/A/00003.png: the lists and folders put it in no split"]


def test_a_folder_of_zips_is_read_in_place_and_a_zip_of_zips_is_named():
    lay_out(LAYOUTS["levir"])
    parts = [shutil.make_archive(f"download/levir-{split}", "zip", f"source/{split}") for split in {*SPLITS}]
    assert content("download") == content(*parts) == expected()
    with pytest.raises(InputError, match=r"It holds levir-test\.zip.*Unpack the outer one"):
        content(shutil.make_archive("outer", "zip", "download"))


def test_a_manifest_with_no_splits_takes_them_from_its_paths():
    lay_out(LAYOUTS["levir"])
    rows = [
        ",".join(f"{Path.cwd()}/source/{it}/{f}/{n}.png" for f in ("A", "B", "label")) for n, it in enumerate(SPLITS)
    ]
    Path("pairs.csv").write_text("\n".join(["before,after,label", *rows]))
    assert content("pairs.csv") == expected()


def test_a_mask_folder_gives_way_to_a_label_folder_and_second_is_all_that_is_not_white():
    lay_out(LAYOUTS["levir"])
    for extra in ("train/mask", "train/label1", "figures/gt"):
        shutil.copytree("flat/label", f"source/{extra}")
    assert content("source") == expected()

    classes = np.full((3, 32, 32), 255, np.uint8)
    classes[:, :8], classes[:2, 8:16] = 128, 0
    for folder in ("im1", "im2", "label1", "label2"):
        Path("second", folder).mkdir(parents=True)
        write_raster(f"second/{folder}/1.tif", classes if "label" in folder else np.full_like(classes, 90))
    for options, rows in ((ReadOptions(), 16), (ReadOptions(change_values=("blue",)), 8)):
        (entry,) = build_corpus([Path("second")], Path(f"corpus{rows}"), side=32, options=options).entries
        assert entry.changed == 32 * rows


def test_splits_that_are_downloaded_apart_are_one_source():
    lay_out(LAYOUTS["levir"])
    parts = [shutil.make_archive(split, "zip", f"source/{split}") for split in ("train", "val", "test")]
    assert content(*parts) == expected()
    assert len({scene.source for scene in find_scenes([Path(part) for part in parts]).scenes}) == 1


@pytest.mark.parametrize(("separator", "slash"), [(",", "/"), (";", "\\"), ("\t", "/"), (", ", "/")])
def test_a_manifest_as_spreadsheets_save_it(separator, slash):
    rows = [["Split", "note", "Before", "AFTER ", "label"]]
    rows += [
        [split.title(), "", *(f"{f}{slash}{n:05}.png" for f in ("A", "B", "label"))] for n, split in enumerate(SPLITS)
    ]
    text = "\n".join(map(separator.join, [*rows, [""] * 5]))
    Path("flat/pairs.csv").write_text(text, "utf-8-sig", newline="\r\n")
    assert content("flat/pairs.csv") == expected()


def test_a_manifest_without_its_columns_says_so():
    Path("pairs.csv").write_text("\nold,new,mask\n")
    with pytest.raises(InputError, match=r"no line that names the columns.*'old,new,mask'"):
        content("pairs.csv")


def write_manifest(above="", separator=",", notes=("",) * 4, encoding="utf-8"):
    rows = [["before", "after", "label", "split", "note"]]
    rows += [[*(f"{f}/{n:05}.png" for f in ("A", "B", "label")), SPLITS[n], notes[n]] for n in range(4)]
    Path("flat/pairs.csv").write_text(above + "\n".join(map(separator.join, rows)), encoding)
    return "flat/pairs.csv"


@pytest.mark.parametrize(
    "saved",
    [
        {"above": "sep=;\n", "separator": ";"},
        {"above": 'My pairs, before and after: 12" pixels\n,,,\n\n'},
        {"notes": ['"two,\nlines"', '12" tall', "", ""]},
    ],
)
def test_every_row_of_a_manifest_is_read_whatever_surrounds_it(saved):
    assert content(write_manifest(**saved)) == expected()


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ({"notes": ["", '"new roofs', "", ""]}, "line 3: a quote is not closed"),
        ({"notes": ["", '"new roofs', "", 'old roofs"']}, "line 3: a quote is not closed.*runs over the rows below"),
        ({"encoding": "utf-16"}, "not UTF-8 text"),
    ],
)
def test_a_manifest_that_would_lose_rows_is_refused(saved, message):
    with pytest.raises(InputError, match=message):
        content(write_manifest(**saved))


@pytest.mark.parametrize("spell", [lambda name: name.replace("/", "\\"), "./{}".format], ids=["backslash", "dot"])
def test_a_zip_is_read_however_it_spells_its_paths(spell):
    lay_out(LAYOUTS["levir"])
    with zipfile.ZipFile("set.zip", "w") as archive:
        for path in Path("source").rglob("*.png"):
            archive.writestr(spell(path.as_posix()), path.read_bytes())
    assert content("set.zip") == expected()


def test_the_folders_of_s2looking_and_names_in_two_unicode_forms_are_paired():
    for old, new, name in (("A", "Image1", "\u00e9"), ("B", "Image2", "e\u0301"), ("label", "label", "\u00c9")):
        Path("source/train", new).mkdir(parents=True)
        shutil.copy(f"flat/{old}/00000.png", f"source/train/{new}/{name}.png")
    assert content("source") == [("train", pixels_of(find_scenes([Path("flat")]).scenes[0]))]


def test_bad_files_are_listed_together_before_any_work_or_else_skipped():
    write_scenes(Path("bad"), 6, seed=0, side=64)
    Path("bad/B/00000.png").unlink()
    Path("bad/A/00001.png").write_bytes(Path("bad/A/00001.png").read_bytes()[:-500])
    shutil.copy("flat/label/00000.png", "bad/label/00002.png")
    shutil.copy("bad/A/00003.png", "bad/label/00003.png")
    with pytest.raises(
        InputError, match=r"(?s)--skip-bad.*00000.*no after.*00001.*cannot be read.*00002.*32 x 32.*00003"
    ):
        build_corpus([Path("bad")], Path("corpus"))
    assert not Path("corpus").exists()
    corpus = build_corpus([Path("bad")], Path("corpus"), skip_bad=True)
    assert ([entry.scene for entry in corpus.entries], len(corpus.manifest["skipped"])) == (["00004", "00005"], 4)


GRID = {"crs": "EPSG:32633", "transform": rasterio.Affine(0.5, 0, 500_000, 0, -0.5, 5_000_000)}
CHANGE = np.zeros((300, 420), bool)
CHANGE[40:100, 100:160] = CHANGE[200:230, 10:50] = True


def write_raster(name, bands, grid=GRID):
    count, height, width = bands.shape
    with rasterio.open(name, "w", "GTiff", width, height, count, dtype=bands.dtype, **grid) as raster:
        raster.write(bands)
    return Path(name)


def write_polygons(name, boxes, crs, **fields):
    """Each box is a top, a bottom, a left and a right, in pixels."""
    boxes = [
        shapely.box(*GRID["transform"] @ (left, bottom), *GRID["transform"] @ (right, top))
        for top, bottom, left, right in boxes
    ]
    shapes = [shapely.from_geojson(json.dumps(warp.transform_geom(GRID["crs"], crs, box))) for box in boxes]
    pyogrio.raw.write(
        name,
        shapely.to_wkb(np.array(shapes, object)),
        list(fields.values()),
        list(fields),
        geometry_type="Polygon",
        crs=crs,
    )
    return Path(name)


def build_pair(labels, labelled=None, tell=lambda note: None, **options):
    """The corpus, and its masks of change and of known ground put together again."""
    dates = np.random.default_rng(0).integers(1, 256, (2, 3, 300, 420), np.uint8)
    pair = SinglePair(write_raster("before.tif", dates[0]), write_raster("after.tif", dates[1]), labels, labelled)
    corpus = build_corpus(
        [pair], Path("corpus"), options=ReadOptions.parse(**options), side=32, keep_leaks=True, tell=tell
    )
    masks = np.zeros((2, 320, 448), bool)
    for entry in corpus.entries:
        window = corpus.window(entry)
        masks[:, entry.top : entry.top + 32, entry.left : entry.left + 32] = window.change, window.known
        pixels = dates[:, :, entry.top : entry.top + 32, entry.left : entry.left + 32].transpose(0, 2, 3, 1)
        np.testing.assert_array_equal(window.pair[:, : pixels.shape[1], : pixels.shape[2]], pixels)
    return corpus, *masks[:, :300, :420]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["raster", "plain raster", "geojson", "gpkg", "shp"])
def test_one_huge_pair_with_labels_of_any_kind(kind):
    if "raster" in kind:
        labels = write_raster("labels.tif", CHANGE[None].astype(np.uint8) + 1, {} if "plain" in kind else GRID)
    else:
        crs = "EPSG:4326" if kind == "geojson" else "EPSG:3857"
        labels = write_polygons(f"labels.{kind}", [(40, 100, 100, 160), (200, 230, 10, 50)], crs)
    corpus, change, known = build_pair(labels)
    assert not corpus.has_unknown_ground  # The padding beyond the scene is no imagery.
    noisy = len(corpus.manifest["dropped"])
    np.testing.assert_array_equal(change, CHANGE & known)
    assert known.sum() == CHANGE.size - noisy * 32**2
    blocks = [{(e.top // 128, e.left // 128) for e in corpus.entries if e.split == split} for split in ("train", "val")]
    assert (len(blocks[0]), len(blocks[1])) == (11, 1)


def test_ground_outside_the_labelled_area_is_left_out():
    labels = write_raster("labels.tif", CHANGE[None].astype(np.uint8))
    corpus, change, known = build_pair(labels, write_polygons("area.geojson", [(0, 150, 0, 140)], "EPSG:4326"))
    assert corpus.has_unknown_ground
    assert known[:150, :140].all()
    assert (known.sum(), change.sum()) == (150 * 140, 60 * 40)


def test_a_label_raster_in_another_crs_counts_only_where_it_lies():
    # This CRS is the imagery's with another false easting. The labels are coarser, and cover the top half.
    crs = "+proj=tmerc +lon_0=15 +k=0.9996 +x_0=0 +datum=WGS84"
    grid = {"crs": crs, "transform": rasterio.Affine(1, 0, 0, 0, -1, 5_000_000)}
    _, change, known = build_pair(write_raster("labels.tif", CHANGE[None, :150:2, ::2].astype(np.uint8), grid))
    np.testing.assert_array_equal(change[:150], CHANGE[:150])
    assert known[:150].all()
    assert not known[150:].any()


def test_polygons_that_lie_elsewhere_are_refused():
    with pytest.raises(InputError, match=r"No polygon of far\.gpkg lies on before\.tif"):
        build_pair(write_polygons("far.gpkg", [(9000, 9100, 0, 50)], "EPSG:4326"))


BOXES = [(40, 100, 100, 160), (200, 230, 10, 50), (0, 20, 0, 20), (90, 120, 150, 200)]


@pytest.mark.parametrize("kinds", [np.array(["new", "new", "old", "cloud"], object), np.array([1, 1, 2, 9])])
def test_polygons_are_told_apart_by_an_attribute(kinds):
    labels = write_polygons("labels.gpkg", BOXES, "EPSG:3857", kind=kinds)
    corpus, change, known = build_pair(labels, change_values=[f"kind={kinds[0]}"], ignore_values=[f"kind={kinds[3]}"])
    assert known.sum() == CHANGE.size - 30 * 50
    np.testing.assert_array_equal(change, CHANGE & known)
    assert corpus.manifest["labels"]["before.tif"] == {
        "change": [f"kind={kinds[0]}"],
        "no_change": ["0", f"kind={kinds[2]}"],
        "ignored": [f"kind={kinds[3]}"],
        "changed_share": change.sum() / known.sum(),
    }


@pytest.mark.parametrize(
    ("value", "message"),
    [(1, "matches nothing.*kind=new"), ("kind=7", "the values 0, kind=1, kind=2"), ("sort=1", "Its fields are: kind")],
)
def test_a_value_that_names_no_polygon_is_refused(value, message):
    with pytest.raises(InputError, match=message):
        build_pair(
            write_polygons("labels.gpkg", BOXES, "EPSG:3857", kind=np.array([1, 1, 2, 2])), change_values=[value]
        )


def test_a_file_with_no_polygons_is_an_empty_label_with_a_warning():
    told = []
    _, change, known = build_pair(write_polygons("labels.gpkg", [], "EPSG:4326"), tell=told.append)
    assert (change.any(), known.all()) == (False, True)
    assert any("are all empty" in note for note in told)


def write_rings(*polygons):
    features = [{"type": "Feature", "geometry": {"type": "Polygon", "coordinates": rings}} for rings in polygons]
    crs = {"type": "name", "properties": {"name": GRID["crs"]}}
    Path("labels.geojson").write_text(json.dumps({"type": "FeatureCollection", "crs": crs, "features": features}))
    return Path("labels.geojson")


RING = [GRID["transform"] @ corner for corner in [(100, 40), (160, 40), (160, 100), (100, 100)]]


def test_an_open_ring_is_closed_and_an_empty_polygon_is_passed_over():
    assert build_pair(write_rings([RING], []))[1].sum() == 60 * 60


def test_a_ring_that_encloses_nothing_is_named():
    with pytest.raises(InputError, match="feature 2 has a ring that encloses nothing"):
        build_pair(write_rings([RING], [RING[:1]]))


def test_a_label_that_is_stored_south_up_or_placed_by_a_world_file_is_read_where_it_lies():
    south_up = GRID["transform"] @ rasterio.Affine(1, 0, 0, 0, -1, 300)
    write_mask(Path("labels.png"), CHANGE[::-1])
    Path("labels.pgw").write_text(dumpsw(south_up))
    _, change, known = build_pair(Path("labels.png"))
    np.testing.assert_array_equal(change, CHANGE & known)
    Path("labels.pgw").write_text(dumpsw(rasterio.Affine.translation(100_000, 0) @ south_up))
    with pytest.raises(InputError, match=r"labels\.png does not overlap before\.tif"):
        build_pair(Path("labels.png"))


def test_only_ground_that_is_marked_changed_or_unchanged_is_labelled():
    unchanged = np.zeros_like(CHANGE)
    unchanged[250:] = True
    write_mask(Path("labels.png"), CHANGE)
    write_mask(Path("unchanged.png"), unchanged)
    np.testing.assert_array_equal(build_pair(Path("labels.png"), unchanged="unchanged.png")[2], CHANGE | unchanged)


def test_a_data_set_takes_a_folder_of_unchanged_masks():
    shutil.copytree("flat/label", "unchanged")
    scenes = find_scenes([Path("flat")], Path("unchanged")).scenes
    assert [scene.unchanged for scene in scenes] == [f"unchanged/{number:05}.png" for number in range(4)]
    Path("unchanged/00002.png").unlink()
    assert find_scenes([Path("flat")], Path("unchanged")).faults == [
        "flat/label/00002.png: unchanged has no file(s) of that name"
    ]
