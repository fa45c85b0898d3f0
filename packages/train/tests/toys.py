"""Tiny real models for the tests."""

import functools
import json
import re
import tarfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import tokenizers
from flax import nnx
from transformers import PreTrainedTokenizerFast

from quakecd.data.traces import template
from quakecd.train.checkpoints.model_folder import tokens_for
from quakecd.train.checkpoints.tokenizer_files import with_new_tokens
from quakecd.train.distributed.folders import write_json
from quakecd.train.method.batch import Batch
from quakecd.train.method.reward_model import RewardModel
from quakecd.train.method.sft import encode_targets
from quakecd.train.method.update import Frozen, Learner
from quakecd.train.models.compute import Compute
from quakecd.train.models.families import parse_config, scratch_config, scratch_tokenizer
from quakecd.train.models.qwen3_vl.config import CONFIGS, Config
from quakecd.train.models.scratch import Scratch
from quakecd.train.models.weights import abstract_model, named_weights, save_model
from quakecd.train.policy.conditioners import Labels, TileOptions
from quakecd.train.policy.parts import split_policy
from quakecd.train.policy.policy import Policy
from quakecd.train.policy.sampler import Samples
from quakecd.train.policy.settings import INSTRUCTION, Decoding, Dialect, PolicySettings
from quakecd.train.stages import build
from quakecd.train.training.optimizer import build_optimizer

FIXTURES = Path(__file__).with_name("fixtures")
SIDE = 64
CHAT = Config.chat
SPARE_ROWS = 41
ALL_TILE_OPTIONS = TileOptions(positions=True, feed=True, head=True)


def train_tokenizer(texts, size):
    return with_new_tokens(scratch_tokenizer(texts, size), CHAT)


@functools.cache
def tokenizer():
    return train_tokenizer([INSTRUCTION], 300)


@functools.cache
def _model(tied, seed, depth):
    config = Scratch(vision_layers=1, vision_width=16, text_layers=depth, text_width=32, head_dim=8)
    config = scratch_config(config, tokenizer().get_vocab()) | {"tie_word_embeddings": tied}
    config["text_config"]["vocab_size"] += SPARE_ROWS
    return random_model(config, seed)


def random_model(config, seed=0):
    """Filled by NumPy: compiling the real initialiser would take longer than most tests."""
    model, rng = abstract_model(parse_config(config), Compute()), np.random.default_rng(seed)
    for tensors, weight in named_weights(model):
        noise = rng.normal(0, np.prod(tensors.shape[1:]) ** -0.5, weight.shape)
        values = noise if len(tensors.shape) > 1 else np.full(weight.shape, tensors.names[0].endswith("weight"))
        weight.set_value(jax.device_put(values.astype(np.float32)))
    return model


@functools.cache
def tokens(settings):
    return tokens_for(tokenizer(), CHAT, settings)


def policy(decoding=Decoding(), tiles=ALL_TILE_OPTIONS, tied=True, seed=0, depth=1, **settings):  # noqa: B008
    settings = PolicySettings(dialect=Dialect(window=SIDE), tiles=tiles, decoding=decoding, **settings).with_trace(True)
    model = jax.tree.map(lambda weight: jax.device_put(np.array(weight)), _model(tied, seed, depth))
    return Policy(model, tokens(settings), settings, nnx.Rngs(seed))


def reward_model(decoding, seed=1):
    base = policy(decoding, seed=seed)
    model = RewardModel(base.model, base.tokens, base.settings, nnx.Rngs(seed))
    model.score_head.weight[...] *= 10
    return model


def take_steps(stage, model, batch, optimizer=None, steps=1, step=None, **scorers):
    """The model after some steps, and the metrics of each."""
    optimizer = optimizer or build_optimizer(stage, 100 * build(stage).shape.updates)
    graph, weights, rest = split_policy(model, stage.trains)
    reference = weights if build(stage).shape.keeps_reference else None
    frozen, step, history = Frozen(graph, rest, reference, **scorers), (step or build(stage).step)(optimizer), []
    learner = jax.jit(lambda weights: Learner(jax.tree.map(jnp.copy, weights), optimizer.init(weights)))(weights)
    for _ in range(steps):
        learner, metrics = step(learner, frozen, batch, jax.random.key(0))
        history.append(metrics)
    return frozen.model(learner.weights), history


def assert_close(ours, theirs, atol):
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=atol, rtol=0, equal_nan=False), ours, theirs)


def changed(before, after):
    pairs = zip(nnx.to_flat_state(nnx.state(before)), jax.tree.leaves(nnx.state(after)), strict=True)
    return {".".join(map(str, path)) for (path, old), new in pairs if not np.array_equal(old[...], new)}


def answers(texts, length):
    """Token ids, padded."""
    ids = tokenizer()(texts, padding="max_length", max_length=length, add_special_tokens=False)["input_ids"]
    return np.array(ids, np.int32)


def samples(grammar, ids):
    """As if the sampler had written these answers."""
    return Samples.decode(grammar, jnp.asarray(ids), *jnp.zeros((2, *ids.shape)))


def targets(grammar, batch):
    return encode_targets(grammar, batch.labels.masks, batch.traces, batch.own_trace)


def batch(size, seed=0):
    """Random images, with masks from empty to intricate."""
    rng = np.random.default_rng(seed)
    leaves = rng.random((size, SIDE // 8, SIDE // 8)) < np.linspace(0, 0.6, size)[:, None, None] ** 2
    pairs = rng.integers(0, 256, (size, 2, SIDE, SIDE, 3), np.uint8)
    return without_traces(pairs, leaves.repeat(8, 1).repeat(8, 2))


def without_traces(pairs, masks):
    return Batch(_plain_policy().prompt(pairs), Labels(masks))


def relabelled(batch, **labels):
    return batch._replace(labels=batch.labels._replace(**labels))


@functools.cache
def _plain_policy():
    return policy(tiles=TileOptions())


def real_config(size):
    return json.loads((CONFIGS / f"Qwen3-VL-{size}-Instruct.json").read_text())


def write_real_tokenizer(folder):
    with tarfile.open(FIXTURES / "qwen3-vl" / "tokenizer.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    write_json(folder / "config.json", real_config("8B"))


def write_pretrained(folder, tied, width=8, loudness=1):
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
    model = random_model(config)
    model.language_model.norm.weight[...] *= loudness
    save_model(model, folder, "bfloat16")


def write_smolvlm(folder, reserved=24):
    """A random checkpoint with SmolVLM's special tokens and 2 x 2 visual tokens. Its vocabulary has no spare row."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    words = re.findall("[A-Za-z ]+", Path(template.__file__).read_text() + INSTRUCTION)  # So that traces are short.
    core.train_from_iterator(words, tokenizers.trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    special = ["<|im_start|>", "<|im_end|>", "<global-img>", "<fake_token_around_image>", "<image>"]
    special += [*(f"<|reserved_special_token_{number}|>" for number in range(reserved)), "<end_of_utterance>"]
    core.add_special_tokens(special)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<|im_end|>", eos_token="<end_of_utterance>")
    tokenizer.chat_template = (
        "<|im_start|>User:{% for part in messages[0].content %}{{ part.text or '<image>' }}{% endfor %}"
        "<end_of_utterance>{{ '\\n' }}Assistant:"
    )
    tokenizer.save_pretrained(folder)
    text = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = {
        "model_type": "idefics3",
        "image_token_id": core.token_to_id("<image>"),
        "text_config": text | {"model_type": "llama", "vocab_size": len(tokenizer)},
        "vision_config": vision | {"image_size": 32, "patch_size": 8},
    }
    write_json(folder / "config.json", config)
    save_model(random_model(config), folder, "bfloat16")
