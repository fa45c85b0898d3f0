"""Tiny real models for the tests."""

import functools
import json
import tarfile
from pathlib import Path

import jax
import numpy as np
from flax import nnx

from quakecd.train.folders import write_json
from quakecd.train.model.config import Compute, Config
from quakecd.train.model.qwen import Qwen3VL
from quakecd.train.model.weights import save_model
from quakecd.train.pipeline.scratch import Scratch
from quakecd.train.policy.policy import Policy
from quakecd.train.policy.settings import INSTRUCTION, Decoding, Dialect, PolicySettings, TileOptions
from quakecd.train.policy.tokens import Tokens, train_tokenizer
from quakecd.train.runtime.stage import Batch

FIXTURES = Path(__file__).with_name("fixtures")
SIDE = 64
SPARE_ROWS = 40
ALL_TILE_OPTIONS = TileOptions(positions=True, feed=True, head=True)


@functools.cache
def tokenizer():
    return train_tokenizer([INSTRUCTION], 300)


@functools.cache
def _model(tied, seed):
    config = Scratch(vision_layers=1, vision_width=16, text_layers=1, text_width=32, head_dim=16)
    config = config.config(tokenizer().get_vocab()) | {"tie_word_embeddings": tied}
    config["text_config"]["vocab_size"] += SPARE_ROWS
    return jax.jit(lambda key: Qwen3VL(Config.from_dict(config), Compute(), nnx.Rngs(key)))(jax.random.key(seed))


def policy(decoding=Decoding(), tiles=ALL_TILE_OPTIONS, tied=True, seed=0):  # noqa: B008
    settings = PolicySettings(dialect=Dialect(window=SIDE), tiles=tiles, decoding=decoding)
    model = jax.tree.map(lambda weight: weight.copy(), _model(tied, seed))
    return Policy(model, Tokens.of(tokenizer(), INSTRUCTION), settings, nnx.Rngs(seed))


def batch(size, seed=0):
    """Random images, with masks from empty to intricate."""
    rng = np.random.default_rng(seed)
    leaves = rng.random((size, SIDE // 8, SIDE // 8)) < np.linspace(0, 0.6, size)[:, None, None] ** 2
    pairs = rng.integers(0, 256, (size, 2, SIDE, SIDE, 3), np.uint8)
    return Batch(pairs, leaves.repeat(8, 1).repeat(8, 2), np.zeros((size, 0), np.int32), np.zeros(size, bool))


def real_config(size):
    return json.loads((FIXTURES / "qwen3-vl" / size / "config.json").read_text())


def write_real_tokenizer(folder):
    with tarfile.open(FIXTURES / "qwen3-vl" / "tokenizer.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    write_json(folder / "config.json", real_config("8B"))


def write_pretrained(folder, tied, width=8):
    """A random checkpoint in Qwen's format, with its real tokenizer and all 151,936 rows."""
    write_real_tokenizer(folder)
    config = real_config("2B") | {"tie_word_embeddings": tied}
    config["text_config"] |= {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": 2}
    config["text_config"] |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    config["text_config"] |= {"tie_word_embeddings": tied}
    config["text_config"]["rope_scaling"]["mrope_section"] = [4, 2, 2]
    config["vision_config"] |= {"depth": 2, "hidden_size": 16, "intermediate_size": 32, "num_heads": 2}
    config["vision_config"] |= {"out_hidden_size": width, "deepstack_visual_indexes": [0]}
    write_json(folder / "config.json", config)
    save_model(jax.jit(lambda: Qwen3VL(Config.from_dict(config), Compute(), nnx.Rngs(0)))(), folder, "bfloat16")
