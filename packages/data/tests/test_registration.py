"""Offsets between the dates."""

import numpy as np
import pytest
import rasterio
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from quakecd.data.corpus.building import build_corpus
from quakecd.data.errors import InputError
from quakecd.data.io.names import match_dates
from quakecd.data.io.notes import notes_on_findings
from quakecd.data.io.options import ReadOptions, SinglePair
from quakecd.data.io.pairs import Pair
from quakecd.data.io.registration import Offset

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


@pytest.fixture
def small_blocks(monkeypatch):
    """So that a small scene has many blocks and levels."""
    monkeypatch.setattr("quakecd.data.io.registration.SIDE", 96)


def registered(folder, before, after, **options):
    findings, files = [], (write(folder / "a.tif", before), write(folder / "b.tif", after))
    seen = Pair.find(*files, ReadOptions.parse(register=True, **options)).read_whole(findings.append)
    return seen, findings[-1], " ".join(notes_on_findings(findings))


@settings(max_examples=8)
@given(st.integers(-32, 32), st.integers(3, 32), st.sampled_from(["before", "after"]))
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


@pytest.mark.parametrize("shift", [(0, 0), (12, -20)])
@pytest.mark.parametrize("gaps", ["lines", "specks"])
def test_it_is_found_among_gaps_and_is_not_their_own(tmp_path, gaps, shift):
    missing = np.arange(320)[:, None] % 6 == 0 if gaps == "lines" else np.random.default_rng(0).random((320, 320)) < 0.2
    dates = (np.where(missing, np.nan, seen_from(ground(0), *at))[:256, :256] for at in ((0, 0), shift))
    offset = registered(tmp_path, *dates)[1]
    assert (offset.is_measured, offset[1:3]) == (True, shift)


FILLS = [
    (np.uint8, 0, {}),
    (np.uint8, 255, {"nodata": 255}),
    (np.uint16, 0, {}),
    (np.int16, -9999, {}),
    (np.float32, -3e38, {}),
]
FILLED = [(where, *fill) for where in ("parcel", "specks") for fill in FILLS] + [("parcel", np.uint8, 255, {})]
PLACE = np.add.outer(1j * np.arange(-160, 160), np.arange(-160, 160))
MISSING = {
    "parcel": (abs(PLACE) > 135 + 20 * np.sin(9 * np.angle(PLACE))) | (abs(PLACE) < 45),
    "specks": np.random.default_rng(0).random((320, 320)) < 0.15,
}


def offset_among_fill(folder, dates, missing, dtype, value, options):
    files = [write(folder / f"{n}.tif", np.where(missing, value, it.astype(dtype))) for n, it in enumerate(dates)]
    Pair.find(*files, ReadOptions.parse(register=True, **options)).read_whole((findings := []).append)
    return next(it for it in findings if isinstance(it, Offset))


@pytest.mark.parametrize(("where", "dtype", "value", "options"), FILLED)
def test_untagged_fill_that_the_dates_share_does_not_hide_it(tmp_path, where, dtype, value, options):
    after = seen_from(ground(0), 12, -20) // 4 + seen_from(ground(1)) // 2  # As faint a match as real dates give.
    offset = offset_among_fill(tmp_path, (seen_from(ground(0)), after), MISSING[where], dtype, value, options)
    assert offset[1:3] == (12, -20)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(("where", "dtype", "value", "options"), FILLED)
def test_untagged_fill_is_no_match_at_a_coarse_level(tmp_path, where, dtype, value, options):
    offset = offset_among_fill(tmp_path, (ground(0, 320), ground(1, 320)), MISSING[where], dtype, value, options)
    assert not offset.is_measured


@pytest.mark.parametrize(("later", "expected"), [(0, (True, 6, -9)), (1, (False, 0, 0))])
def test_a_parcel_that_fills_no_quarter_of_a_block_is_measured(tmp_path, later, expected):
    dates = seen_from(ground(0)), seen_from(ground(later), 6, -9)
    offset = offset_among_fill(tmp_path, dates, abs(PLACE) > 60, np.uint8, 0, {})
    assert (offset.is_measured, offset.down, offset.right) == expected


@pytest.mark.parametrize("value", [0, 255])
def test_a_thin_border_of_a_jpeg_is_no_match(tmp_path, value):
    turned = (PLACE * np.exp(0.03j)).view(float).reshape(320, 320, 2)
    dates = (np.where(abs(turned).max(-1) > 158, value, ground(seed, 320)) for seed in (0, 1))
    files = [write(tmp_path / f"{n}.tif", it, compress="jpeg") for n, it in enumerate(dates)]
    Pair.find(*files, ReadOptions.parse(register=True)).read_whole((findings := []).append)
    assert not findings[-1].is_measured


def test_a_border_that_was_found_around_an_area_does_not_reach_beyond_it(tmp_path, monkeypatch):
    monkeypatch.setattr("quakecd.data.io.date_reader.MAX_PIXELS", 0)
    white = np.arange(320) < 60
    dates = (np.where(white, 255, seen_from(ground(0), *at)) for at in ((0, 0), (4, 21)))
    files = [write(tmp_path / f"{n}.tif", date) for n, date in enumerate(dates)]
    pair = Pair.find(*files, ReadOptions.parse(register=True), (500_000, 6_649_950, 500_025, 6_650_000))
    pair.read_whole((findings := []).append)
    assert findings[-1][1:3] == (4, 21)


def test_a_pixel_or_two_are_left_alone_in_silence(tmp_path):
    seen, _, note = registered(tmp_path, seen_from(ground(0)), after := seen_from(ground(0), 1, -2))
    assert (note, (seen.images[1, ..., 0] == after).all()) == ("", True)


@pytest.mark.parametrize(("down", "right"), [(0, 55), (-70, 70), (48, -3)])
def test_an_offset_of_a_quarter_of_the_scene_is_found(tmp_path, small_blocks, down, right):
    scene = ground(0)
    dates = scene[70:350, 70:350], scene[70 - down : 350 - down, 70 - right : 350 - right]
    assert registered(tmp_path, *dates)[1][1:3] == (down, right)


@pytest.mark.parametrize("period", [11, 24, 48])
@pytest.mark.parametrize("share", [0, 0.5])
def test_replanted_rows_move_nothing(tmp_path, period, share):
    rows, columns = np.mgrid[:320, :320]
    trees = (np.hypot((columns + by) % period - period / 2, rows % period - period / 2) < period / 4 for by in (0, 5))
    dates = (
        np.uint8(share * seen_from(ground(0)) + 0.1 * seen_from(ground(n + 1)) + 90 * it) for n, it in enumerate(trees)
    )
    _, offset, note = registered(tmp_path, *dates)
    assert (offset.down, offset.right, "warning" in note) == (0, 0, False)


def test_an_orchard_does_not_hide_the_offset_of_the_ground_beside_it(tmp_path):
    scene, (rows, columns) = ground(0, 612), np.mgrid[:612, :612]
    scene[:, :330] = (60 + 120 * (np.hypot(rows % 20 - 10, columns % 20 - 10) < 6))[:, :330]
    assert registered(tmp_path, seen_from(scene), seen_from(scene, 14, -33))[1][1:3] == (14, -33)


@pytest.mark.parametrize("options", [{}, {"resolution": 2}, {"nodata": 128}])
def test_the_offset_is_that_of_the_files_whatever_the_area_and_the_options(tmp_path, options):
    files = write(tmp_path / "a.tif", seen_from(ground(0))), write(tmp_path / "b.tif", seen_from(ground(0), 4, 21))
    pair = Pair.find(*files, ReadOptions.parse(register=True, **options), (500_010, 6_649_980, 500_020, 6_649_990))
    pair.read_whole((findings := []).append)
    assert findings[0][1:3] == (4, 21)


@pytest.mark.parametrize(("side", "border"), [(260, 0), (260, 60), (420, 60)])
def test_other_ground_is_not_moved_and_is_warned_of_if_it_is_too_large_to_have_all_changed(
    tmp_path, small_blocks, side, border
):
    before, after = seen_from(ground(0, side)), seen_from(ground(1, side))
    before[:, :border] = after[:, :border] = 0
    seen, _, note = registered(tmp_path, before, after)
    assert ("may not show the same ground" in note) == (side == 420)
    assert ("Not registered" in note) == (side == 260)
    assert (seen.images[1, ..., 0] == after).all()


def test_an_offset_that_differs_across_the_scene_is_refused(tmp_path):
    scene = ground(0, 612)
    after = np.hstack([seen_from(scene, 20, 0)[:, :256], seen_from(scene, -20, 0)[:, 256:]])
    with pytest.raises(InputError, match=r"b\.tif from the earlier date differs across the scene.*--no-register"):
        registered(tmp_path, seen_from(scene), after)


@pytest.mark.parametrize(("degrees", "scale", "stays"), [(1.2, 1, "before"), (-5, 1, "after"), (3, 1.05, "before")])
def test_a_rotation_and_a_scale_are_undone(tmp_path, degrees, scale, stays):
    scene, turn = ground(0, 612), np.exp(-1j * np.radians(degrees)) / scale
    matrix = np.array([[turn.real, turn.imag], [-turn.imag, turn.real]])
    after = seen_from(ndimage.affine_transform(scene, matrix, 305.5 - matrix @ [305.5, 305.5], order=1), 9, -14)
    (images, valid), offset, note = registered(tmp_path, seen_from(scene), after, labels_on=stays)
    assert (offset.degrees, 100 * offset.scale) == pytest.approx((degrees, 100 * scale), abs=0.3)
    assert (offset.down, offset.right, "was turned by" in note) == (9, -14, True)
    assert np.corrcoef(images[:, valid, 0])[0, 1] > 0.9


@pytest.mark.parametrize("register", [None, True])
def test_a_corpus_is_registered_on_request(tmp_path, register):
    dates = seen_from(ground(0)), seen_from(ground(0), 10, 10), np.zeros((320, 320), np.uint8)
    pair = SinglePair(*(write(tmp_path / f"{name}.tif", it) for name, it in zip("abl", dates, strict=True)))
    corpus = build_corpus([pair], tmp_path / "corpus", options=ReadOptions.parse(register=register))
    assert np.array_equal(*corpus.window(corpus.entries[0]).pair) == bool(register)


@pytest.mark.parametrize(("name", "dates"), [("whu/val", "AB"), ("levir/val", "AB"), ("clcd/val", ("time1", "time2"))])
def test_aligned_tiles_draw_no_warning(real_data, name, dates):
    findings = []
    for files in match_dates(*(real_data / name / date for date in dates))[:4]:
        Pair.find(*files, ReadOptions(register=True)).read_whole(findings.append)
    assert not [note for note in notes_on_findings(findings) if note.startswith("warning")]
