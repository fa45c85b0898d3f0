import json

import numpy as np
import pytest
import rasterio
import shapely
from scipy import ndimage

from quakecd.data.corpus import synthetic
from quakecd.data.corpus.building import build_corpus
from quakecd.data.corpus.decoys import DECOYS, with_decoy
from quakecd.data.corpus.generated import write_scenes
from quakecd.data.corpus.metadata import SourceMetadata, SourceOptions
from quakecd.data.corpus.synthetic import WAYS, Place
from quakecd.data.corpus.tiling import BUILT, REMOVED, LabelledWindow
from quakecd.data.errors import InputError
from quakecd.data.io.options import Footprints

SIDE, ROOF, GROUND = 128, 230, 60
HOUSES = [(10, 12), (20, 80), (84, 40)]


def village():
    buildings = np.zeros((SIDE, SIDE), bool)
    for top, left in HOUSES:
        buildings[top : top + 16, left : left + 20] = True
    image = np.where(buildings, ROOF, GROUND).astype(np.uint8)[..., None].repeat(3, -1)
    return LabelledWindow(np.stack([image] * 2), buildings, np.ones_like(buildings))


def write_site(folder, name, seed=0):
    folder.mkdir(exist_ok=True)
    place = rasterio.Affine(0.5, 0, 6e5, 0, -0.5, 33e5)
    image = village().pair[0] + np.random.default_rng(seed).integers(20, size=(SIDE, SIDE, 1), dtype=np.uint8)
    profile = {"count": 3, "dtype": "uint8", "width": SIDE, "height": SIDE, "crs": "EPSG:32614", "transform": place}
    with rasterio.open(folder / f"{name}.tif", "w", **profile) as raster:
        raster.write(image.transpose(2, 0, 1))
    corners = [(place @ (left, top + 16), place @ (left + 20, top)) for top, left in HOUSES]
    features = [{"type": "Feature", "geometry": shapely.box(*low, *high).__geo_interface__} for low, high in corners]
    crs = {"type": "name", "properties": {"name": "EPSG:32614"}}
    (folder / f"{name}.geojson").write_text(json.dumps({"type": "FeatureCollection", "crs": crs, "features": features}))


@pytest.mark.parametrize("way", WAYS)
def test_each_date_has_roofs_just_where_its_buildings_are_said_to_be(way):
    place = Place.of(village())
    edits = [way(np.random.default_rng(seed), place, [place]) for seed in range(12)]
    for images, buildings, _ in edits:
        np.testing.assert_array_equal(images[..., 0] > (ROOF + GROUND) / 2, buildings)
    assert any((buildings[0] & ~buildings[1]).any() for _, buildings, _ in edits)
    assert any((buildings[1] & ~buildings[0]).any() for _, buildings, _ in edits)
    np.testing.assert_array_equal(place.image, village().pair[0])


@pytest.mark.parametrize("decoy", DECOYS)
def test_a_decoy_changes_the_pixels_and_leaves_the_roofs_in_sight(decoy):
    image, buildings = village().pair[0] - np.array([[[20, 0, 20]]], np.uint8), village().change
    views = [with_decoy(decoy, np.random.default_rng(seed), image) for seed in range(6)]
    assert any((view != image).mean() > 0.01 for view in views)
    assert all(view[buildings].mean() > view[~buildings].mean() for view in views)


def test_a_corpus_of_single_dates_has_kinds_holds_out_a_whole_image_and_repeats(tmp_path):
    for seed, name in enumerate("abc"):
        write_site(tmp_path / "sites", name, seed)
    first, again = (
        build_corpus([Footprints(tmp_path / "sites")], tmp_path / name, side=SIDE, keep_leaks=True) for name in "xy"
    )
    assert first.manifest == again.manifest
    assert first.manifest["format"] == 3
    assert first.sources == {"sites": SourceMetadata(target="buildings", pixel_size=0.5, kind="both")}
    assert len({entry.id for entry in first.entries}) == len(first.entries) == 36
    assert len({(entry.scene, entry.split) for entry in first.entries}) == 3
    for window in map(first.window, first.entries):
        np.testing.assert_array_equal(window.kinds != 0, window.change)
        for kind, brighter in ((BUILT, 1), (REMOVED, 0)):
            if (where := window.kinds == kind).sum() > 300:
                assert window.pair[:, where].mean((1, 2)).argmax() == brighter


def test_held_out_ground_of_one_image_lends_nothing_to_training(tmp_path, monkeypatch):
    """Each quarter of the image has a colour of its own."""
    monkeypatch.setattr(synthetic, "CAPTURE", ())
    write_site(tmp_path / "sites", "a")
    with rasterio.open(tmp_path / "sites" / "a.tif", "r+") as raster:
        raster.write(np.kron(np.array([[50, 100], [150, 200]], np.uint8), np.ones((64, 64), np.uint8)), 1)
    corpus = build_corpus([Footprints(tmp_path / "sites")], tmp_path / "corpus", side=64, keep_leaks=True)
    held = [entry for entry in corpus.entries if entry.split == "val"]
    (colour,) = np.unique([corpus.window(entry).pair[..., 0] for entry in held])
    assert (len(held), colour) == (12, 50 + 100 * held[0].top // 64 + 50 * held[0].left // 64)
    reds = (corpus.window(entry).pair[..., 0] for entry in corpus.training("all"))
    assert not any(ndimage.minimum_filter(red == colour, (1, 5, 5)).any() for red in reds)


def test_one_image_is_named_with_its_outlines_and_an_image_without_any_is_a_fault(tmp_path):
    write_site(tmp_path / "sites", "a")
    one = Footprints(tmp_path / "sites" / "a.geojson", tmp_path / "sites" / "a.tif")
    assert len(build_corpus([one], tmp_path / "one", side=SIDE).entries) == 12
    (tmp_path / "sites" / "b.tif").write_bytes(one.image.read_bytes())
    with pytest.raises(InputError, match=r"b\.tif: its name has 1 image\(s\) and 0 of polygons"):
        build_corpus([Footprints(tmp_path / "sites")], tmp_path / "no", side=SIDE)


def test_a_corpus_records_what_is_stated_of_each_source(tmp_path):
    sources = [tmp_path / "towns", tmp_path / "farms"]
    for seed, source in enumerate(sources):
        write_scenes(source, 1, seed + 4, 64)
    stated = SourceOptions.parse(["Buildings", "farms = Solar  panels"], ["2", "towns=0.5"], ["towns=removed"])
    corpus = build_corpus(sources, tmp_path / "corpus", side=64, source_options=stated)
    assert corpus.sources == {
        "towns": SourceMetadata(target="buildings", pixel_size=0.5, kind="removed"),
        "farms": SourceMetadata(target="solar panels", pixel_size=2),
    }
    towns, farms = map(corpus.window, corpus.entries)
    assert (towns.kinds.sum(), farms.kinds.any()) == (REMOVED * towns.change.sum(), False)
    assert towns.change.any()
    with pytest.raises(InputError, match="built from other files or options"):
        build_corpus(
            sources, tmp_path / "corpus", side=64, source_options=SourceOptions.parse(["any"], [], ["towns=removed"])
        )
    with pytest.raises(InputError, match=r"No source is named 'town'\. The sources are: towns, farms"):
        build_corpus(sources, tmp_path / "no", side=64, source_options=SourceOptions.parse(["town=any"]))


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"find": ["any", "buildings"]}, "given twice for all sources"),
        ({"find": ["<|im_end|>"]}, "cannot name a target"),
        ({"find": ["a="]}, "cannot name a target"),
        ({"pixel_size": ["nan"]}, "Give metres"),
        ({"pixel_size": ["0,5"]}, "Give metres"),
        ({"kind": ["new"]}, "Give built or removed"),
    ],
)
def test_what_cannot_be_stated_is_refused(given, cause):
    with pytest.raises(InputError, match=cause):
        SourceOptions.parse(**given)
