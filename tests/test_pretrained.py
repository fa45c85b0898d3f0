"""A checkpoint in Qwen's format goes in, is tuned, and comes out again. `tools/reference` takes it on to torch."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import toys
from quakecd.data.corpus.generated import write_scenes
from quakecd.train import Detector, train
from quakecd.train.checkpoints.tokenizer_files import load_tokenizer
from quakecd.train.distributed.sharding import MeshShape
from quakecd.train.inference.export import export
from quakecd.train.models.layers import LowRank
from quakecd.train.models.lora import adapters
from quakecd.train.models.weights import named_weights
from quakecd.train.workflows.initial_models import initial_policy, resolve
from quakecd.train.workflows.recipe import Recipe

pytestmark = pytest.mark.slow

AS_EXPORTED = ["mesh.data=1", "mesh.fsdp=-1"]  # On another mesh, a sum may round the other way.
SMALL = ["dialect.window=32", "stages.grpo.group=2", "stages.grpo.mu=0", 'stages.masks.trains=["decoder"]']
SMALL += [f"stages.{stage}.steps=0" for stage in ("traces", "preferences", "reward")]
SMALL += [
    f"stages.{stage}.{setting}"
    for stage in ("masks", "grpo")
    for setting in ("steps=2", "batch=4", "microbatches=1", "learning_rate=0.01")
]
NEW = slice(151_669, 151_688)
TABLES = ("model.language_model.embed_tokens.weight", "lm_head.weight")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrained")
    toys.write_pretrained(folder / "base", tied=False)
    write_scenes(folder / "data" / "train", 3, seed=0, side=64)
    train("qwen-2b-lora", folder / "data", folder / "run", init=folder / "base", overrides=SMALL)
    export(folder / "run", folder / "exported")
    return folder


def test_lora_changes_the_decoder_and_the_19_rows_and_nothing_else(folder):
    base, tuned = (load_file(folder / name / "model.safetensors") for name in ("base", "exported"))
    assert {name: (array.shape, array.dtype) for name, array in tuned.items()} == {
        name: (array.shape, array.dtype) for name, array in base.items()
    }
    changed = {name for name in base if not np.array_equal(base[name], tuned[name])}
    assert changed == {*TABLES, *(name for name in base if "language_model" in name and "_proj" in name)}
    for name in TABLES:
        assert np.flatnonzero((base[name] != tuned[name]).any(-1)).tolist() == list(range(NEW.start, NEW.stop))


def test_an_export_carries_its_tokenizer_prompt_and_dialect(folder):
    exported = folder / "exported"
    tokenizer = load_tokenizer(exported)
    assert tokenizer.decode(tokenizer.encode("<seg><BG>*2</seg>"), skip_special_tokens=True) == "<seg><BG>*2</seg>"
    assert tokenizer.encode("<seg>") == [NEW.start]
    assert Recipe.load("paper").instruction in (exported / "README.md").read_text()
    assert "Codec(height=32, width=32, leaf=8" in (exported / "README.md").read_text()
    assert not {"top_k", "top_p"} & json.loads((exported / "generation_config.json").read_text()).keys()
    image = np.zeros((40, 40, 3), np.uint8)
    assert Detector.load(exported)(image, image).answered.all()


def test_new_rows_are_initialised_once_and_masters_are_float32(folder):
    recipe = Recipe.load("paper", [*SMALL, "stages.masks.trains=['decoder']"])
    model = initial_policy(recipe, folder / "exported", MeshShape(data=1, fsdp=4).build(), []).policy.model
    tuned = load_file(folder / "exported" / "model.safetensors")
    np.testing.assert_array_equal(model.lm_head.weight[...], tuned["lm_head.weight"].astype(np.float32))
    assert {weight.dtype.name for weight in jax.tree.leaves(model.language_model)} == {"float32"}
    assert {weight.dtype.name for weight in jax.tree.leaves(model.visual)} == {"bfloat16"}


@pytest.mark.parametrize("rank", [0, 2])
def test_a_run_that_starts_from_a_lora_run_merges_its_adapters_and_begins_new_ones(rank, folder):
    recipe, base, _ = resolve(
        Recipe.load("qwen-2b-lora", [*SMALL, *AS_EXPORTED, f"lora.rank={rank}"]), init=folder / "run"
    )
    model = initial_policy(recipe, base, recipe.mesh.build(), []).policy.model
    merged = load_file(folder / "exported" / "model.safetensors")
    for tensors, weight in (each for each in named_weights(model) if ".adapter." not in each[0].names[0]):
        for layer, name in enumerate(tensors.names):
            values = np.asarray(weight[layer] if tensors.stacked else weight[...]).astype(merged[name].dtype)
            np.testing.assert_array_equal(values.ravel(), merged[name].ravel(), name)
    updates = [each.up if isinstance(each, LowRank) else each.delta for each in adapters(model)]
    assert len(updates) == (7 + 2 if rank else 0)
    assert not any(update[...].any() for update in updates)


def test_an_untuned_model_cannot_predict(folder):
    with pytest.raises(ValueError, match="never taught the mask language"):
        Detector.load(folder / "base")
