import json
import pathlib
import resource

import jax
import numpy as np
import pytest
from etils.epath import Path

import toys
from quakecd.data.errors import InputError
from quakecd.train.checkpoints import checksums, saving
from quakecd.train.checkpoints.saving import TRAINING, WEIGHTS, Progress, Saver
from quakecd.train.distributed.folders import write_json
from quakecd.train.distributed.sharding import MESH_AXES, MeshShape, batch_sharding, create_sharded
from quakecd.train.stages.unfinished import note_on_stage
from quakecd.train.training.logs import StageLog


@pytest.fixture
def folder(tmp_path):
    return Path(tmp_path) / "étape 1"


@pytest.mark.slow
@pytest.mark.parametrize("devices", [4, 2, 1])
def test_a_checkpoint_opens_on_another_mesh(devices, folder):
    policy = create_sharded(lambda policy: policy, MeshShape(data=1, fsdp=2, tensor=2).build(), toys.policy())
    with Saver(folder) as saver:
        saver.save(Progress(step=9), policy)
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:devices], (1, -1, 1)), MESH_AXES)
    restored = saving.restore(folder, 9, WEIGHTS, jax.eval_shape(lambda: policy), mesh)
    jax.tree.map(np.testing.assert_array_equal, restored, policy)
    assert restored.conditioner.tile_feed.weight[...].addressable_shards[0].data.shape == (32, 64 // devices)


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


def save_steps(folder, *progresses):
    with Saver(folder) as saver:
        for progress in progresses:
            saver.save(progress, {"x": jax.numpy.arange(4096.0) + progress.step}, {"moment": jax.numpy.ones(2)})


def flip_a_bit(folder):
    largest = max(pathlib.Path(folder).rglob("*"), key=lambda path: path.is_file() and path.stat().st_size)
    content = bytearray(largest.read_bytes())
    content[len(content) // 2] ^= 1
    largest.write_bytes(content)


@pytest.mark.parametrize("part", [WEIGHTS, TRAINING, "."])
def test_a_resume_falls_back_from_a_damaged_checkpoint_to_the_one_before(part, folder):
    save_steps(folder, *(Progress(step=step) for step in (1, 2, 3)))
    assert saving.resume_from(folder, pytest.fail) == Progress(step=3)
    if part == ".":
        (folder / "3" / "_CHECKPOINT_METADATA").unlink()
    else:
        flip_a_bit(folder / "3" / part)
    told = []
    assert saving.resume_from(folder, told.append) == Progress(step=2)
    assert ["3 is damaged" in note for note in told] == [True]
    assert saving.saved_steps(folder) == [2]

    flip_a_bit(folder / "2" / WEIGHTS)
    with pytest.raises(InputError, match=r"2 is damaged \(weights/x (does not match its checksum|is unreadable)\)"):
        saving.resume_from(folder, pytest.fail)
    assert saving.saved_steps(folder) == [2]


def test_a_check_holds_one_shard_of_stacked_layers_at_a_time(folder, monkeypatch):
    sharding = jax.NamedSharding(MeshShape(data=1, fsdp=2, tensor=2).build(), jax.P(None, "fsdp", "tensor"))
    layers = jax.device_put(np.random.default_rng(0).random((3, 8, 6), np.float32), sharding)
    with Saver(folder) as saver:
        saver.save(Progress(step=1), {"w": layers})
    shapes, checksum = [], checksums._checksum
    monkeypatch.setattr(checksums, "CHUNK_BYTES", 100)
    monkeypatch.setattr(
        checksums, "_checksum", lambda piece, *more: shapes.append(piece.shape) or checksum(piece, *more)
    )
    assert saving.resume_from(folder, pytest.fail) == Progress(step=1)
    assert shapes == [(2, 4, 3), (1, 4, 3)] * 4


def test_a_save_reads_no_array_back_and_its_checksums_are_the_same_on_any_mesh(folder, monkeypatch):
    rng, mesh = np.random.default_rng(0), MeshShape(data=2, tensor=2).build()
    arrays = {"w": rng.normal(size=(8, 3, 6)).astype(np.float32), "h": rng.normal(size=(4, 2)).astype("bfloat16")}
    split = jax.device_put(arrays, batch_sharding(mesh)) | {"count": jax.numpy.int32(7)}
    read, crc32 = [], checksums._crc32
    monkeypatch.setattr(checksums, "_crc32", lambda path: read.append(path.parent.name) or crc32(path))
    with Saver(folder) as saver:
        saver.save(Progress(step=1), split)
    assert read
    assert "d" not in read
    saving.require_sound(folder, 1, WEIGHTS)
    stored = json.loads((folder / "1" / "checksums.json").read_text())
    assert stored["arrays"] == jax.tree.map(int, checksums._on_devices({WEIGHTS: split}))

    arrays["w"][[0, 1]] = arrays["w"][[1, 0]]
    stored["arrays"][WEIGHTS]["w"] = int(checksums.array_checksums({WEIGHTS: arrays})[WEIGHTS]["w"])
    write_json(folder / "1" / "checksums.json", stored)
    with pytest.raises(InputError, match="weights/w does not match its checksum"):
        saving.require_sound(folder, 1, WEIGHTS)


def test_a_run_that_lacks_its_last_stage_says_which_it_loads(folder):
    stages = {"sft": {"kind": "sft"}, "grpo": {"kind": "grpo"}, "reward": {"kind": "reward"}}
    stages["skipped"] = {"kind": "sft", "steps": 0}
    stages = {name: stage | {"batch": 1, "learning_rate": 1} for name, stage in stages.items()}
    write_json(
        folder / "run.json", {"format": 1, "base": None, "settings": {"stages": stages, "stage_order": [*stages]}}
    )

    def begin(name):
        write_json(folder / "stages" / name / "quakecd.json", {})
        save_steps(folder / "stages" / name, Progress(step=1))
        return note_on_stage(folder)

    assert begin("01-sft").endswith(f"its stage 02-grpo, so the model is the one in {folder}/stages/01-sft.")
    assert begin("02-grpo").endswith("stages/02-grpo.")
    write_json(folder / "stages" / "02-grpo" / "result.json", {})
    assert note_on_stage(folder) is None


def test_a_cut_log_loses_only_its_last_line(folder, capsys):
    folder.mkdir()
    (folder / "metrics.jsonl").write_text('{"stage": "sft", "step": 1}\n{"stage": "sft", "st')
    log = StageLog(folder, "grpo", 0)
    log.record(1, "train", 0, {})
    log.close()
    assert [json.loads(line)["stage"] for line in (folder / "metrics.jsonl").open()] == ["sft", "grpo"]
    assert "1 damaged line(s)" in capsys.readouterr().err
