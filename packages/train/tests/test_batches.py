import jax
import numpy as np
import pytest

from quakecd.codec import Codec
from quakecd.data.datasets import read_splits
from quakecd.data.rasters import write_image, write_mask
from quakecd.train.runtime.augment import Augment, jitter_colours
from quakecd.train.runtime.batches import Batches
from quakecd.train.sharding import MeshShape
from quakecd.train.stages.sft import Sft


@pytest.fixture(scope="module")
def tiles(tmp_path_factory):
    """In tile n the earlier date is n all over, and the later one is white on n squares of change."""
    folder = tmp_path_factory.mktemp("data")
    for name in ("A", "B", "label"):
        (folder / "train" / name).mkdir(parents=True)
    for index in range(8):
        mask = np.zeros((128, 128), bool)
        for square in range(index):
            mask[3 + 16 * square : 7 + 16 * square, 40 + 9 * square : 43 + 9 * square] = True
        write_image(folder / f"train/A/{index}.png", np.full((128, 128, 3), index, np.uint8))
        write_image(folder / f"train/B/{index}.png", mask[..., None] * np.uint8([255, 254, 253]))
        write_mask(folder / f"train/label/{index}.png", mask)
    return read_splits(folder, 128)[0]


def batches(tiles, seed=(0, 1), **stage):
    stage = Sft(**{"batch": 8, "steps": 20, "learning_rate": 1} | stage)
    return Batches(tiles=tiles, stage=stage, augment=Augment(turns=True), codec=Codec(128, 128), seed=seed)


def test_a_batch_depends_only_on_seed_stage_and_step(tiles):
    whole = batches(tiles, crop=64).at(7)
    np.testing.assert_array_equal(batches(tiles, crop=64).at(7, slice(4, 8)).pairs, whole.pairs[4:])
    np.testing.assert_array_equal(list(batches(tiles, crop=64).on(MeshShape().build()))[7].pairs, whole.pairs)
    for other in (
        batches(tiles, crop=64).at(8),
        batches(tiles, (0, 2), crop=64).at(7),
        batches(tiles, (1, 1), crop=64).at(7),
    ):
        assert not np.array_equal(other.pairs, whole.pairs)


def test_an_epoch_holds_each_tile_once(tiles):
    assert sorted(batches(tiles).at(3).pairs[:, 0, 0, 0, 0]) == list(range(8))
    assert len(batches(tiles, steps=None, epochs=2.5, batch=4)) == 5


def test_crops_and_turns_move_the_mask_with_the_images(tiles):
    for step in range(20):
        pairs, masks = batches(tiles, crop=32, focus=1).at(step)
        assert masks.any((1, 2)).all()
        np.testing.assert_array_equal(pairs[:, 1], masks[..., None] * np.uint8([255, 254, 253]))


def test_turns_reach_all_eight_orientations(tiles):
    rng = np.random.default_rng(0)
    views = (Augment(turns=True).view(rng, tiles.pairs[3], tiles.change[3], 128, on_change=False) for _ in range(99))
    assert len({mask.tobytes() for _, mask in views}) == 8


def test_shortest_first(tiles):
    ordered = batches(tiles, order="shortest_first", batch=2, steps=4)
    assert [index for step in range(4) for index in ordered.at(step).pairs[:, 0, 0, 0, 0]] == list(range(8))


def test_jitter_treats_each_date_by_itself_and_moves_nothing():
    pairs = np.full((4, 2, 8, 8, 3), 100, np.uint8)
    pairs[:, :, 2, 5] = 200
    jittered = np.asarray(jitter_colours(pairs, jax.random.key(0), 0.2))
    assert len({tuple(colour) for colour in jittered[:, :, 0, 0].reshape(8, 3)}) == 8
    assert (jittered.sum(-1).reshape(8, 64).argmax(-1) == 21).all()
    np.testing.assert_array_equal(jitter_colours(pairs, jax.random.key(0), 0.0), pairs)
