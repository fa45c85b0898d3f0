import resource

import jax
import numpy as np
import pytest
from etils.epath import Path

import toys
from quakecd.data.errors import InputError
from quakecd.train.checkpoints import saving
from quakecd.train.checkpoints.saving import WEIGHTS, Progress, Saver
from quakecd.train.distributed.sharding import MESH_AXES, MeshShape, create_sharded


@pytest.fixture
def folder(tmp_path):
    return Path(tmp_path) / "étape 1"


@pytest.mark.parametrize("devices", [4, 2, 1])
def test_a_checkpoint_opens_on_another_mesh(devices, folder):
    policy = create_sharded(lambda policy: policy, MeshShape(data=1, fsdp=2, tensor=2).build(), toys.policy())
    with Saver(folder) as saver:
        saver.save(Progress(step=9), policy)
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:devices], (1, -1, 1)), MESH_AXES)
    restored = saving.restore(folder, 9, WEIGHTS, jax.eval_shape(lambda: policy), mesh)
    jax.tree.map(np.testing.assert_array_equal, restored, policy)
    assert restored.tile_feed.weight[...].addressable_shards[0].data.shape == (32, 64 // devices)


def test_the_latest_and_the_best_are_kept_and_a_half_written_one_is_not_seen(folder):
    with Saver(folder) as saver:
        for step, best in ((8, 8), (9, 9), (10, 9), (11, 9)):
            saver.save(Progress(step=step, best_step=best, best_scores={"f1": 0.5}), {"x": jax.numpy.ones(2)})
    (folder / "12").mkdir()
    assert saving.saved_steps(folder) == [9, 11]
    assert saving.read_progress(folder) == Progress(step=11, best_step=9, best_scores={"f1": 0.5})


def test_a_full_disk_fails_the_save_and_spoils_no_earlier_checkpoint(folder):
    weights = {"x": jax.device_put(np.random.default_rng(0).random(2**20, np.float32))}
    with Saver(folder) as saver:
        saver.save(Progress(step=1), weights)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(InputError, match="2 could not be saved"), Saver(folder) as saver:
            saver.save(Progress(step=2), weights)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert saving.saved_steps(folder) == [1]
    np.testing.assert_array_equal(saving.restore(folder, 1, WEIGHTS, weights, MeshShape().build())["x"], weights["x"])
