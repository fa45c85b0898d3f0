"""What the benchmark runs: Qwen3-VL-2B's shapes, with answers as uneven as LEVIR-CD's."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
from jaxtyping import Bool, Int

from quakecd.train.method.batch import Batch
from quakecd.train.models.backbone import ModelConfig
from quakecd.train.models.decoder import DecoderConfig
from quakecd.train.models.families import published_config
from quakecd.train.models.hub import read_config
from quakecd.train.planning.work import Workload
from quakecd.train.policy.conditioners import Labels
from quakecd.train.policy.tokens import NO_TOKEN
from quakecd.train.workflows.recipe import Recipe
from quakecd.train.workflows.stand_ins import random_policy

_CHANGED_MASKS = (37, 45, 50, 56, 61, 65, 68, 73, 78, 87, 96, 111, 140, 170, 191, 218, 263, 304, 386)
LENGTHS = np.array([(33, 33)] * 45 + [(mask, 67) for mask in _CHANGED_MASKS])
"""The tokens of a mask and of its template trace: 64 quantiles over 523 windows of whole LEVIR-CD training scenes."""
TAGS = 3
"""Those around the trace, and the end."""

TOY = Path(__file__).parents[2] / "packages" / "train" / "tests" / "fixtures" / "untied"
FULL = ["lora.rank=0", 'stages.traces.trains=["vision", "decoder"]']
ANSWERS, GROUP = 32, 8


def load(small: bool, overrides: Sequence[str] = (), devices: int = 1) -> tuple[Recipe, ModelConfig]:
    """`qwen-2b-lora`, with 32 answers on each device in a step."""
    answers = devices * (GROUP if small else ANSWERS)
    keys = [f"stages.{name}.steps=0" for name in ("masks", "preferences", "reward")]
    keys += [f"stages.{name}.{key}" for name in ("traces", "grpo") for key in ("microbatches=1", "steps=1000")]
    keys += [f"stages.traces.batch={answers}", f"stages.grpo.batch={answers // GROUP}"]
    keys += ["lora.rank=2", "decoding.mask_budget=100", "decoding.trace_budget=70"] * small
    recipe = Recipe.load("qwen-2b-lora", [*keys, *overrides])
    config = read_config(TOY) if small else published_config(recipe.base or "")
    assert config is not None
    return recipe, config


def for_decoding(recipe: Recipe) -> Recipe:
    """With budgets that end an answer where the longest of LENGTHS ends."""
    mask, trace = np.minimum(LENGTHS[-1], (recipe.decoding.mask_budget, recipe.decoding.trace_budget)).tolist()
    return recipe.replace(decoding=dataclasses.replace(recipe.decoding, mask_budget=mask, trace_budget=trace))


def numbers_in_a_pass(text: DecoderConfig, cached: float, copies: int = 1) -> float:
    """The least that decoding must read: each copy of the layers and the head, and the `cached` tokens."""
    heads = text.num_attention_heads + text.num_key_value_heads
    layer = text.hidden_size * (2 * heads * text.head_dim + 3 * text.intermediate_size)
    cache = cached * 2 * text.num_key_value_heads * text.head_dim
    return text.num_hidden_layers * (copies * layer + cache) + copies * text.hidden_size * text.vocab_size


def evenly(count: int) -> Int[np.ndarray, "count 2"]:
    """So many of LENGTHS, evenly spaced and ending with the longest."""
    return LENGTHS[(np.arange(1, count + 1) * len(LENGTHS) - 1) // count]


def masks_of(lengths: Int[np.ndarray, "count"], recipe: Recipe) -> Bool[np.ndarray, "count side side"]:
    """Houses are scattered one by one, and each mask stops where its tokens come nearest to its length."""
    codec, lengths = recipe.dialect.codec(), lengths.clip(max=recipe.decoding.mask_budget - 20)
    stages = np.zeros((128, codec.height, codec.width), bool)
    for count, (top, left) in enumerate(np.random.default_rng(0).integers(codec.height - 16, size=(127, 2)), 1):
        stages[count:, top : top + 16, left : left + 16] = True
    tokens = np.count_nonzero(jax.jit(codec.encode)(stages), axis=-1)
    return stages[abs(tokens[None] - lengths[:, None]).argmin(1)]


def uneven(batch: Batch, count: int, recipe: Recipe) -> Batch:
    """A random batch's prompts, with `count` labels and traces of LEVIR-CD's lengths."""
    masks, traces = evenly(count).T
    word, slots = np.asarray(batch.traces)[0, 0], np.arange(recipe.decoding.trace_budget + 1)
    ids = np.where(slots[None] < traces[:, None], word, NO_TOKEN).astype(np.int32)
    return Batch(batch.prompt, Labels(masks_of(masks, recipe)), ids, np.ones(count, bool))


def lengths_of_a_batch(recipe: Recipe, config: ModelConfig) -> tuple[int, list[int]]:
    """The tokens of a prompt, and of each answer, in the batch that SFT is timed on."""
    policy, (masks, traces) = (
        jax.eval_shape(lambda: random_policy(recipe, config)),
        evenly(recipe.stages["traces"].batch).T,
    )
    tokens = np.count_nonzero(jax.jit(policy.codec.encode)(masks_of(masks, recipe)), axis=-1)
    return Workload.of(policy).prompt, (tokens + traces + TAGS).tolist()
