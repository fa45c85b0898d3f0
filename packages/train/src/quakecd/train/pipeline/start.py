"""The policy that a run starts from: random, pretrained, or already tuned."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh

from quakecd.data.errors import InputError
from quakecd.train.model.config import Config
from quakecd.train.model.hub import read_config, read_json
from quakecd.train.model.lora import add_adapters, merge_adapters
from quakecd.train.model.qwen import Qwen3VL
from quakecd.train.model.weights import load_model
from quakecd.train.pipeline.recipe import Recipe
from quakecd.train.policy.bundle import Bundle, Manifest, require_qwen_image_settings
from quakecd.train.policy.policy import Policy
from quakecd.train.policy.tokens import Tokens, add_mask_tokens, load_tokenizer, train_tokenizer
from quakecd.train.runtime.optimizer import trained
from quakecd.train.sharding import create_sharded


def inherit(recipe: Recipe, base: Path) -> Recipe:
    """A tuned model keeps its prompt, its dialect and its tile options."""
    read_config(base)  # A wrong folder is refused now, before the data is read.
    if (manifest := Manifest.read(base)) is None:
        return recipe
    tuned = manifest.policy
    decoding = recipe.decoding
    if tuned.dialect != recipe.dialect:  # The recipe's budget was meant for masks of another length.
        decoding = dataclasses.replace(decoding, mask_budget=max(decoding.mask_budget, tuned.decoding.mask_budget))
    return dataclasses.replace(
        recipe, instruction=tuned.instruction, dialect=tuned.dialect, tiles=tuned.tiles, decoding=decoding
    )


def starting_policy(recipe: Recipe, base: Path | None, mesh: Mesh, traces: Sequence[str]) -> Bundle:
    """Weights that some stage trains are float32; the others are held in the dtype of the computation."""
    tuned = Manifest.read(base) if base else None
    if base is None:
        bundle = _from_scratch(recipe, mesh, traces)
    elif tuned:
        bundle = Bundle.load(base, mesh, recipe.compute)
    else:
        bundle = _from_pretrained(recipe, base, mesh)
    knows_traces = tuned is not None and tuned.policy.decoding.trace_budget > 0
    parts = {part for stage in recipe.active_stages.values() for part in stage.trains}
    is_trained = trained(parts, adapters=recipe.lora.rank > 0)

    def prepare(policy: Policy) -> Policy:
        policy.settings = recipe.policy if knows_traces else recipe.policy.with_trace_budget(0)
        merge_adapters(policy.model)
        if recipe.lora.rank:
            add_adapters(policy.model, recipe.lora, policy.tokens.new, nnx.Rngs(recipe.seed))
        for path, weight in nnx.to_flat_state(nnx.state(policy)):
            weight.set_value(weight[...].astype(jnp.float32 if is_trained(path, weight) else recipe.compute.dtype))
        return policy

    return dataclasses.replace(bundle, policy=create_sharded(prepare, mesh, bundle.policy), lora=recipe.lora)


def _from_scratch(recipe: Recipe, mesh: Mesh, traces: Sequence[str]) -> Bundle:
    if recipe.scratch is None:
        raise InputError("The recipe names no model. Give it a `base` or a [scratch] table, or pass --init.")
    tokenizer = train_tokenizer([recipe.instruction] * max(1, len(traces)) + [*traces], recipe.scratch.tokenizer_size)
    config, tokens = recipe.scratch.config(tokenizer.get_vocab()), Tokens.of(tokenizer, recipe.instruction)

    def create() -> Policy:
        rngs = nnx.Rngs(recipe.seed)
        return Policy(Qwen3VL(Config.from_dict(config), recipe.compute, rngs), tokens, recipe.policy, rngs)

    return Bundle(create_sharded(create, mesh), tokenizer, config, recipe.lora)


def _from_pretrained(recipe: Recipe, base: Path, mesh: Mesh) -> Bundle:
    config = read_config(base)
    require_qwen_image_settings(base)
    tokenizer = load_tokenizer(base)
    known = len(tokenizer)
    add_mask_tokens(tokenizer)
    tokens = Tokens.of(tokenizer, recipe.instruction)
    if tokens.used > config.text.vocab_size or tokens.image != config.image_token_id:
        raise InputError(
            f"The tokenizer in {base} does not fit its config.json: with the mask tokens it needs {tokens.used} of "
            f"{config.text.vocab_size} rows, and its image token is {tokens.image} where the model's is "
            f"{config.image_token_id}. Use the original checkpoint's files."
        )

    def create(model: Qwen3VL) -> Policy:
        rngs = nnx.Rngs(recipe.seed)
        for table in model.token_tables:
            table.weight[...] = _with_new_rows(table.weight[...], known, tokens.used, rngs())
        return Policy(model, tokens, recipe.policy, rngs)

    policy = create_sharded(create, mesh, load_model(base, recipe.compute, mesh), donate=True)
    return Bundle(policy, tokenizer, read_json(base / "config.json"), recipe.lora)


def _with_new_rows(table: jax.Array, start: int, stop: int, key: jax.Array) -> jax.Array:
    """New tokens start near the mean of the known ones, so they disturb no prediction, and apart from each other."""
    known = table[:start].astype(jnp.float32)
    noise = jax.random.normal(key, (stop - start, table.shape[1]))
    rows = known.mean(0, keepdims=True) + 0.1 * known.std(0, keepdims=True) * noise
    return table.at[start:stop].set(rows.astype(table.dtype))
