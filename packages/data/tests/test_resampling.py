"""A model sees square pixels of a size that it works at, or the imagery is refused."""

import dataclasses

import numpy as np
import pytest
import rasterio
from rasterio import Affine, warp

from quakecd.data.errors import InputError
from quakecd.data.io.notes import notes_on_imagery, profile_of
from quakecd.data.io.options import ImageryProfile, PixelRange, ReadOptions
from quakecd.data.io.pairs import Pair

MODEL = ReadOptions(trained=ImageryProfile(pixel_size=0.5, pixel_range=PixelRange(finest=0.3, coarsest=0.5, limit=3)))


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, size, side=120, crs="EPSG:32633", corner=(500_000, 6_650_000)):
    transform = Affine.translation(*corner) @ Affine.scale(size, -size)
    with rasterio.open(name, "w", "GTiff", side, side, 1, crs, transform, "uint8") as raster:
        raster.write(np.full((1, side, side), 9, np.uint8))
    return name


def warnings(pair):
    return [note for note in notes_on_imagery([pair]) if note.startswith("warning")]


@pytest.mark.parametrize(("own", "seen"), [(0.1, 0.3), (0.29, 0.29), (0.4, 0.4), (0.51, 0.51), (0.6, 0.5), (3, 0.5)])
def test_imagery_is_brought_to_the_nearest_size_that_the_model_works_at(own, seen):
    pair = Pair.find(write("a.tif", own), "a.tif", MODEL)
    assert pair.model_grid.resolution == pytest.approx(seen, rel=0.01)
    assert (pair.grid.shape, pair.model_grid is pair.grid, warnings(pair)) == ((120, 120), own == seen, [])


def test_a_model_that_stores_no_range_gets_one_around_what_it_saw():
    assert ImageryProfile(pixel_size=10).working_range == PixelRange(finest=7, coarsest=10, limit=60)
    assert ImageryProfile(pixel_size=30, resolution=2).working_range == PixelRange(finest=2, coarsest=2, limit=45)
    assert ImageryProfile().working_range is None


@pytest.mark.parametrize("options", [MODEL, ReadOptions()])
def test_degrees_far_from_the_equator_are_made_square(options):
    name = write("a.tif", 5e-6, crs="EPSG:4326", corner=(10, 60))
    pair = Pair.find(name, name, options)
    assert (pair.grid.aspect, pair.model_grid.aspect) == pytest.approx((2, 1), rel=0.02)
    assert pair.model_grid.resolution == pytest.approx(pair.grid.resolution, rel=0.01)
    assert Pair.find(name, name, dataclasses.replace(options, resample=False)).model_grid == pair.grid


@pytest.mark.parametrize("order", [1, -1])
def test_the_map_is_on_the_finer_dates_grid(order):
    pair = Pair.find(*(write("coarse.tif", 1.5, 40), write("fine.tif", 0.5))[::order], MODEL)
    assert (pair.grid.shape, pair.model_grid.shape) == ((120, 120), (120, 120))


def test_bounds_are_in_the_earlier_dates_coordinates_on_either_grid():
    (x,), (y,) = warp.transform("EPSG:32633", "EPSG:3857", [500_000], [6_650_000])
    dates = write("a.tif", 1.5, 40), write("b.tif", 1, crs="EPSG:3857", corner=(x, y))
    pair = Pair.find(*dates, MODEL, (500_010, 6_649_970, 500_030, 6_649_990))
    assert (pair.grid.crs, pair.grid.shape) == ("EPSG:3857", (40, 40))


@pytest.mark.parametrize("sizes", [(30, 30), (10, 0.5), (0.5, 4)])
def test_imagery_that_is_too_coarse_is_refused_with_the_command_that_trains_on_it(sizes):
    dates = write("old one.tif", sizes[0]), write("b.tif", sizes[1])
    command = "quakecd train tune --before 'old one.tif' --after b.tif --labels LABELS --bands 1 --find any "
    with pytest.raises(InputError, match=rf"(?s)has {max(sizes)} m a pixel.*3 m or finer.*{command}"):
        Pair.find(*dates, dataclasses.replace(MODEL, bands=("1",), target="any"))

    taught = Pair.find(*dates, dataclasses.replace(MODEL, training=True))
    assert (taught.model_grid, warnings(taught)) == (taught.grid, [])
    later = Pair.find(*dates, ReadOptions(trained=profile_of([taught])))
    assert later.model_grid == taught.model_grid


def test_imagery_that_is_far_too_fine_is_refused():
    with pytest.raises(InputError, match=r"works at 21 m\. Make a coarser copy"):
        Pair.find(write("a.tif", 0.3), None, ReadOptions(trained=ImageryProfile(pixel_size=30)))


def test_training_sees_what_prediction_does_and_the_tuned_model_keeps_to_it():
    taught = Pair.find(write("a.tif", 2), "a.tif", dataclasses.replace(MODEL, training=True))
    later = Pair.find("a.tif", "a.tif", ReadOptions(trained=profile_of([taught])))
    assert taught.model_grid == later.model_grid == Pair.find("a.tif", "a.tif", MODEL).model_grid


@pytest.mark.parametrize(
    ("own", "choice"), [(30, {"resample": False}), (2, {"resolution": 2}), (6, {"resolution": 0.5})]
)
def test_the_users_own_choice_is_obeyed_and_warned_of(own, choice):
    pair = Pair.find(write("a.tif", own), "a.tif", dataclasses.replace(MODEL, **choice))
    assert pair.model_grid.resolution == pytest.approx(choice.get("resolution", own), rel=0.01)
    assert len(warnings(pair)) == 1
