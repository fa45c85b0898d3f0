import json
import math
import shutil

import huggingface_hub.constants
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import toys
from quakecd.data.errors import InputError
from quakecd.train.distributed.sharding import MeshShape
from quakecd.train.models import weights
from quakecd.train.models.compute import Compute
from quakecd.train.models.families import parse_config
from quakecd.train.models.hub import locate, read_config, require_image_settings
from quakecd.train.models.weights import abstract_model, load_model, named_weights, save_model

NORM = "model.language_model.norm.weight"


def real_model(size):
    return abstract_model(parse_config(toys.real_config(size)), Compute())


def load(folder):
    return load_model(folder, Compute(), MeshShape(data=1, fsdp=2, tensor=2).build())


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(toys.FIXTURES / "untied", tmp_path / "model")


@pytest.mark.parametrize("size", ["4B", "8B"])
def test_every_real_tensor_name_belongs_to_one_weight(size):
    index = json.loads((toys.FIXTURES / "qwen3-vl" / size / weights.INDEX).read_text())
    names = [name for tensors, _ in named_weights(real_model(size)) for name in tensors.names]
    assert sorted(names) == sorted(index["weight_map"])


@pytest.mark.parametrize(("size", "tied"), [("2B", True), ("4B", True), ("8B", False)])
def test_parameter_counts_equal_the_references(size, tied):
    model, counts = real_model(size), json.loads((toys.FIXTURES / "transformers.json").read_text())["parameters"]
    assert sum(math.prod(weight.shape) for weight in jax.tree.leaves(model)) == counts[size]
    assert (model.lm_head is None) == tied


def test_shards_go_out_and_come_back_unchanged(folder):
    original, model = load_file(folder / weights.SINGLE), load(folder)
    (folder / weights.SINGLE).unlink()
    folder.chmod(0o750)
    save_model(model, folder, "float32", shard_bytes=100_000)
    files = list(folder.glob("*.safetensors"))
    assert len(files) > 2
    assert {file.stat().st_mode & 0o777 for file in files} == {0o640}
    np.testing.assert_equal({name: array for file in files for name, array in load_file(file).items()}, original)
    jax.tree.map(np.testing.assert_array_equal, load(folder), model)


def test_each_device_reads_only_its_part(folder, monkeypatch):
    read_part, shapes = weights._read_part, {}

    def spy(tensors, files, index):
        part = read_part(tensors, files, index)
        shapes[tensors.names[0]] = part.shape
        return part

    monkeypatch.setattr(weights, "_read_part", spy)
    weight = load(folder).language_model.layers.mlp.up_proj.weight[...]
    assert weight.shape == (3, 40, 24)
    assert shapes["model.language_model.layers.0.mlp.up_proj.weight"] == (3, 20, 12)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop(NORM), f"{NORM} is missing"),
        (lambda tensors: tensors.update({"model.more": tensors[NORM]}), "model.more is extra"),
        (lambda tensors: tensors.update({NORM: tensors[NORM][:5]}), rf"{NORM} has shape \(5,\), not \(24,\)"),
        (lambda tensors: tensors.update({NORM: tensors[NORM].astype(np.int8)}), "quantised"),
    ],
)
def test_a_wrong_tensor_is_named(folder, edit, message):
    tensors = load_file(folder / weights.SINGLE)
    edit(tensors)
    save_file(tensors, folder / weights.SINGLE)
    with pytest.raises(InputError, match=message):
        load(folder)


@pytest.mark.parametrize("kept", [0, 100, -1, None])
def test_a_cut_off_or_missing_file_is_named(folder, kept):
    file = folder / weights.SINGLE
    file.unlink() if kept is None else file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(InputError, match=r"model\.safetensors is missing, cut off or damaged"):
        load(folder)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"qwen3_vl"', '"qwen3_vl_moe"', "'qwen3_vl_moe'. Only the dense"),
        ('"qwen3_vl"', '"llama"', "'llama'. Only the dense"),
        ('"patch_size": 16', '"patch_size": 14', "patch_size to 14"),
        ('"default"', '"yarn"', "rope_type to 'yarn'"),
        ('"head_dim"', '"other"', "incomplete.*head_dim"),
        ("{", "", "cannot be read"),
    ],
)
def test_another_architecture_is_named(folder, old, new, message):
    (folder / "config.json").write_text((folder / "config.json").read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        load(folder)


def test_an_older_models_image_settings_are_refused(tmp_path):
    (tmp_path / "preprocessor_config.json").write_text('{"image_mean": [0.48, 0.46, 0.41]}')
    with pytest.raises(InputError, match="image_mean"):
        require_image_settings(tmp_path, read_config(toys.FIXTURES / "tied"))


def test_a_hub_name_is_found_in_the_cache_and_otherwise_blames_the_network(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(InputError, match=r"someone/tiny is not a folder, and could not be fetched.*network"):
        locate("someone/tiny")
    repository, commit = tmp_path / "models--someone--tiny", "0" * 40
    shutil.copytree(toys.FIXTURES / "tied", repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    assert load(locate("someone/tiny")).config.tie_word_embeddings
