"""Offsets between the dates."""

import numpy as np
import pytest
import rasterio
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from quakecd.data.corpus.building import build_corpus
from quakecd.data.io.notes import notes_on_findings
from quakecd.data.io.options import ReadOptions, SinglePair
from quakecd.data.io.pairs import Pair

UTM = {"crs": "EPSG:32633", "transform": rasterio.Affine(0.5, 0, 500_000, 0, -0.5, 6_650_000)}


def ground(seed, side=420):
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(side, side)), 1.5)
    return (128 + 30 * noise / noise.std()).clip(1, 254).astype(np.uint8)


def seen_from(scene, down=0, right=0):
    """The middle of it, with everything lying so much further down and right."""
    return scene[50 - down : -50 - down, 50 - right : -50 - right]


def write(path, values, driver="GTiff", **profile):
    with rasterio.open(path, "w", driver, *values.shape[::-1], 1, dtype=values.dtype, **UTM, **profile) as raster:
        raster.write(values, 1)
    return path


def registered(folder, before, after, **options):
    findings, files = [], (write(folder / "a.tif", before), write(folder / "b.tif", after))
    seen = Pair.find(*files, ReadOptions.parse(register=True, **options)).read_whole(findings.append)
    return seen, findings[-1], " ".join(notes_on_findings(findings))


@given(st.integers(-32, 32), st.integers(6, 32), st.sampled_from(["before", "after"]))
def test_an_offset_is_undone_to_the_pixel_and_the_labelled_date_stays(tmp_path_factory, down, right, stays):
    dates = seen_from(ground(0)), seen_from(ground(0), down, right)
    (images, valid), offset, note = registered(tmp_path_factory.mktemp("pair"), *dates, labels_on=stays)
    assert (offset.down, offset.right) == (down, right)
    assert offset.metres == pytest.approx(0.5 * np.hypot(down, right), rel=1e-3)
    assert f"{right} px right and {abs(down)} px {'up' if down < 0 else 'down'}" in note
    assert valid.sum() == (320 - abs(down)) * (320 - right)
    assert (images[..., 0] == dates[stays == "after"] * valid).all()


def test_it_is_found_through_change_and_another_depth(tmp_path):
    after = seen_from(ground(0), 12, -20).astype(np.uint16) * 20 + 900
    after[:, :200] = seen_from(ground(1))[:, :200].astype(np.uint16) * 20 + 900
    assert registered(tmp_path, seen_from(ground(0)), after)[1][1:3] == (12, -20)


def test_a_few_pixels_are_left_alone_in_silence(tmp_path):
    seen, _, note = registered(tmp_path, seen_from(ground(0)), after := seen_from(ground(0), 3, -2))
    assert (note, (seen.images[1, ..., 0] == after).all()) == ("", True)


@pytest.mark.parametrize("border", [0, 60])
def test_other_ground_is_warned_of_and_not_moved_even_with_a_shared_border(tmp_path, border):
    before, after = seen_from(ground(0)), seen_from(ground(1))
    before[:, :border] = after[:, :border] = 0
    seen, _, note = registered(tmp_path, before, after)
    assert "may not show the same ground" in note
    assert (seen.images[1, ..., 0] == after).all()


def test_an_offset_that_differs_across_the_scene_is_warned_of(tmp_path):
    scene = ground(0, 612)
    after = np.hstack([seen_from(scene, 0, 15)[:, :256], seen_from(scene, 0, -15)[:, 256:]])
    _, offset, note = registered(tmp_path, seen_from(scene), after)
    assert (offset.right, "differs across the scene" in note) == (0, True)


@pytest.mark.parametrize("register", [None, True])
def test_a_corpus_is_registered_on_request(tmp_path, register):
    dates = seen_from(ground(0)), seen_from(ground(0), 10, 10), np.zeros((320, 320), np.uint8)
    pair = SinglePair(*(write(tmp_path / f"{name}.tif", it) for name, it in zip("abl", dates, strict=True)))
    corpus = build_corpus([pair], tmp_path / "corpus", options=ReadOptions.parse(register=register))
    assert np.array_equal(*corpus.window(corpus.entries[0]).pair) == bool(register)
