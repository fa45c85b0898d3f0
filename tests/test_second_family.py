"""The recipe `smolvlm` on a tiny random checkpoint of that family: the same code path as the real model's."""

import json

import jax
import numpy as np
import pytest
import tiny
from safetensors.numpy import load_file

import toys
from quakecd.codec import TOKENS
from quakecd.data.corpus.storage import Corpus
from quakecd.train import Detector, InputError, Recipe, load_policy, train
from quakecd.train.distributed.sharding import MeshShape
from quakecd.train.inference.export import export
from quakecd.train.training import feature_cache
from quakecd.train.training.feature_cache import FeatureCache
from quakecd.train.workflows.plan import plan

STAGES = list(Recipe.load("smolvlm").stages)
SMALL = ["dialect.window=64", "dialect.leaf=16", "tiles.layers=[1]", "lora.rank=2", "validation_tiles=4"]
SMALL += [f"stages.{name}.{key}" for name in STAGES for key in ("steps=2", "batch=4")]
SMALL += ["stages.leaves.optimizer=adamw", "stages.grpo.microbatches=1", "stages.grpo.group=2"]
PLAIN = [
    "tiles={}",
    "stages.masks.learning_rate=0.01",
    *(f"stages.{name}.steps=0" for name in STAGES if name != "masks"),
]
TABLES = ("model.text_model.embed_tokens.weight", "lm_head.weight")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    toys.write_smolvlm(folder := tmp_path_factory.mktemp("base"))
    return folder


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return tiny.corpus(tmp_path_factory.mktemp("data"))


@pytest.mark.release
@pytest.mark.slow
def test_every_stage_runs_on_cached_features_and_leaves_the_tower_alone(base, corpus, tmp_path):
    result = train("smolvlm", corpus, tmp_path, init=base, overrides=[*SMALL, "stages.masks.steps=0"])
    assert list(result["stages"]) == [name for name in STAGES if name != "masks"]
    first = tiny.log(tmp_path, "grpo")[0]
    assert (first["kl"] < 1e-9, first["log_prob_gap"] < 1e-5, first["reward/trace"] > 0) == (True, True, True)
    before, after = load_policy(base, Recipe.load("smolvlm", SMALL))[0], load_policy(tmp_path)[0]
    moved = {name.split(".")[1] for name in toys.changed(before, after) if "adapter" not in name}
    assert moved == {"tile_encoder", "leaf_head", "tile_feed", "scene_summary"}
    assert Detector.load(tmp_path)(*np.zeros((2, 8, 8, 3), np.uint8)).answered.all()


@pytest.mark.slow
def test_the_cache_changes_nothing_that_is_learned_and_lora_exports_21_new_rows(base, corpus, tmp_path):
    for cached in ("true", "false"):
        train("smolvlm", corpus, tmp_path / cached, init=base, overrides=[*SMALL, *PLAIN, f"cache_features={cached}"])
    losses = [[record["loss"] for record in tiny.log(tmp_path / cached, "masks")] for cached in ("true", "false")]
    np.testing.assert_allclose(*losses, rtol=1e-5)

    export(tmp_path / "true", exported := tmp_path / "exported")
    before, after = (load_file(folder / "model.safetensors") for folder in (base, exported))
    policy, _ = load_policy(exported)
    assert before.keys() == after.keys()
    for name in TABLES:
        assert tuple(np.flatnonzero((before[name] != after[name]).any(-1))) == policy.tokens.new
    assert len(policy.tokens.new) == 21
    assert json.loads((exported / "preprocessor_config.json").read_text())["do_image_splitting"] is False


@pytest.mark.parametrize("reserved", [24, 5, 0])
def test_new_tokens_take_reserved_rows_and_the_tables_grow_only_if_those_run_out(reserved, tmp_path):
    toys.write_smolvlm(tmp_path, reserved)
    policy, tokenizer = load_policy(tmp_path, Recipe.load("smolvlm", [*SMALL, *PLAIN]))
    text, old = f"<think></think>{''.join(TOKENS)}", load_file(tmp_path / "model.safetensors")["lm_head.weight"]
    ids = tokenizer.encode(text, add_special_tokens=False)
    assert (sorted(ids), tokenizer.decode(ids, skip_special_tokens=True)) == (sorted(policy.tokens.new), text)
    assert not {*ids} & {*policy.tokens.banned}
    assert policy.tokens.image in policy.tokens.banned
    head = np.asarray(policy.model.lm_head.weight[...])
    assert (len(head) == len(old)) == (reserved >= 21)
    assert max(ids) < len(head) == policy.model.config.text.vocab_size
    kept = np.setdiff1d(np.arange(len(old)), ids)
    np.testing.assert_array_equal(head[kept], old[kept].astype(np.float32))


@pytest.mark.slow
def test_cached_features_are_the_towers_and_a_damaged_file_is_made_again(base, corpus, monkeypatch):
    (policy, _), mesh = load_policy(base, Recipe.load("smolvlm", SMALL)), MeshShape().build()
    pair, cache = Corpus(corpus).window(Corpus(corpus).entries[0]).pair, FeatureCache(policy, (1,), mesh)
    live = jax.jit(lambda model: model.encode_images(pair[None], (1,)))(policy.model)
    first = cache(pair)
    np.testing.assert_allclose(first.tokens, live.tokens[0], atol=1e-5)
    np.testing.assert_allclose(np.float32(first.patches), np.float32(live.patches[0]), rtol=2**-7)

    stored, store = [], feature_cache.FeatureCache._store
    monkeypatch.setattr(FeatureCache, "_store", lambda *arguments: stored.append(store(*arguments)))
    np.testing.assert_array_equal(cache(pair[::-1]).tokens, first.tokens[::-1])
    assert not stored
    file = next(cache.folder.iterdir())
    content = bytearray(file.read_bytes())
    content[300] ^= 1
    file.write_bytes(content)
    np.testing.assert_equal(tuple(cache(pair)), tuple(first))
    assert len(stored) == 1

    assert FeatureCache(policy, (2,), mesh).folder != cache.folder
    policy.model.visual.post_layernorm.bias[...] += 1
    assert FeatureCache(policy, (1,), mesh).folder != cache.folder


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["tiles.positions=true"], "row and a column, which SmolVLM lacks"),
        (["dialect.window=128"], "8 x 8 of any window. Set dialect.window=256"),
        (["tiles.layers=[13]"], "from 1 to 12"),
        (["cache_features=false", "stages.masks.crop=128"], "would enlarge a crop"),
        (["augment.jitter=0.1"], "the same images in each epoch"),
        (["stages.masks.trains=['vision']"], "cache_features needs the model's own tower, frozen"),
    ],
)
def test_what_the_model_or_the_cache_cannot_do_is_refused_with_the_remedy(keys, message):
    with pytest.raises(InputError, match=message):
        plan("smolvlm", "l4", keys)


def test_a_plan_counts_the_published_number_of_weights():
    only_masks = [*PLAIN, "lora.rank=0", "compute.dtype=float32"]
    assert plan("smolvlm", "l4", only_masks)["stages"]["masks"]["bytes"]["weights"] == 4 * 256_484_928
