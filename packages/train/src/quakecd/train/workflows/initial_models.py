"""The models that a run starts from: random, pretrained, or already tuned."""

import collections
import dataclasses
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
from etils.epath import Path
from flax import nnx
from jax.sharding import Mesh

from quakecd.data.errors import InputError
from quakecd.train.checkpoints import run_folder as runs
from quakecd.train.checkpoints.model_folder import Bundle, Manifest, require_qwen_image_settings
from quakecd.train.distributed.folders import read_json
from quakecd.train.distributed.sharding import create_sharded
from quakecd.train.method.reward_model import Reward
from quakecd.train.method.stage import Part, PolicyTraining
from quakecd.train.models.hub import SHIPPED, locate, locate_weights, read_config
from quakecd.train.models.lora import add_adapters, merge_adapters
from quakecd.train.models.qwen3_vl.config import Config
from quakecd.train.models.qwen3_vl.model import Qwen3VL
from quakecd.train.models.towers.convolutional import ConvTower
from quakecd.train.models.towers.resnet import load_trunk
from quakecd.train.models.weights import load_model
from quakecd.train.policy.policy import Policy, random_backbone
from quakecd.train.policy.reward_model import RewardModel
from quakecd.train.policy.tokens import Tokens, add_mask_tokens, load_tokenizer, train_tokenizer
from quakecd.train.training.monitor import console
from quakecd.train.training.optimizer import trained
from quakecd.train.workflows.recipe import Recipe


def resolve(recipe: Recipe, *, weights: bool = True) -> tuple[Recipe, Path | None]:
    """The recipe as it will run, and its base's folder. A tuned model keeps what it was built with."""
    if recipe.base is None:
        return recipe, None
    base = runs.policy_folder(locate(recipe.base, weights=weights))
    read_config(base)  # A wrong folder is refused now, before the data is read.
    if recipe.base != SHIPPED and (given := Path(recipe.base).expanduser()).is_dir():
        recipe = dataclasses.replace(recipe, base=str(given.resolve()))  # So that it is found from any directory.
    if (manifest := Manifest.read(base)) is None:
        if recipe.tower:
            raise InputError(f"{recipe.base} has a vision tower of its own. Use a recipe with no [tower] table.")
        return recipe, base
    tuned, decoding = manifest.policy, recipe.decoding
    if tuned.dialect != recipe.dialect:  # The recipe's budget was meant for masks of another length.
        decoding = dataclasses.replace(decoding, mask_budget=max(decoding.mask_budget, tuned.decoding.mask_budget))
    kept = {name: getattr(tuned, name) for name in ("instruction", "dialect", "tiles", "tower")}
    inherited = dataclasses.replace(recipe, decoding=decoding, **kept)
    if changed := [name for name, value in kept.items() if value != getattr(recipe, name)]:
        console.print(f"{recipe.base} is tuned, and keeps its own {', '.join(changed)}.")
    return inherited, base


def model_config(recipe: Recipe, base: Path | None) -> Config:
    """From scratch, the vocabulary is not known until the tokenizer is trained, and is left empty."""
    if base:
        return read_config(base)
    if recipe.scratch is None:
        raise InputError("The recipe names no model. Give it a `base` or a [scratch] table, or pass --init.")
    return Config.from_dict(recipe.scratch.config(collections.defaultdict(int)))


def pretrained_base(recipe: Recipe) -> Path:
    """The checkpoint that the first of a line of runs started from."""
    assert recipe.base is not None
    return locate(str(runs.first_base(recipe.base)))


def starting_policy(recipe: Recipe, base: Path | None, mesh: Mesh, traces: Sequence[str]) -> Bundle:
    bundle = _load(recipe, base, mesh) if base else _from_scratch(recipe, mesh, traces)
    tuned = Manifest.read(base) if base else None
    knows_traces = tuned is not None and tuned.policy.decoding.trace_budget > 0

    def prepare(policy: Policy) -> Policy:
        policy.settings = recipe.policy if knows_traces else recipe.policy.with_trace_budget(0)
        return make_trainable(policy, recipe, policy_parts(recipe))

    return dataclasses.replace(bundle, policy=create_sharded(prepare, mesh, bundle.policy), lora=recipe.lora)


def starting_reward_model(recipe: Recipe, stage: Reward, origin: Path, mesh: Mesh) -> Bundle:
    bundle = _load(recipe, origin, mesh)

    def prepare(policy: Policy) -> Policy:
        model = RewardModel(policy.model, policy.tokens, recipe.policy, nnx.Rngs(recipe.seed))
        model.scene_summary = policy.scene_summary
        return make_trainable(model, recipe, stage.trains)

    return dataclasses.replace(bundle, policy=create_sharded(prepare, mesh, bundle.policy), lora=recipe.lora)


def policy_parts(recipe: Recipe) -> set[Part]:
    """What some stage trains of the policy."""
    stages = recipe.active_stages.values()
    return {part for stage in stages if isinstance(stage, PolicyTraining) for part in stage.trains}


def make_trainable(policy: Policy, recipe: Recipe, parts: Collection[Part]) -> Policy:
    """With fresh adapters if the recipe has any. Trained weights are float32; the rest, the computation's dtype."""
    merge_adapters(policy.model)
    if recipe.lora.rank:
        add_adapters(policy.model, recipe.lora, policy.tokens.new, nnx.Rngs(recipe.seed))
    is_trained = trained(parts, adapters=recipe.lora.rank > 0)
    for path, weight in nnx.to_flat_state(nnx.state(policy)):
        weight.set_value(weight[...].astype(jnp.float32 if is_trained(path, weight) else recipe.compute.dtype))
    return policy


def _load(recipe: Recipe, folder: Path, mesh: Mesh) -> Bundle:
    if Manifest.read(folder):
        return Bundle.load(folder, mesh, recipe.compute)
    return _from_pretrained(recipe, folder, mesh)


def _from_scratch(recipe: Recipe, mesh: Mesh, traces: Sequence[str]) -> Bundle:
    assert recipe.scratch is not None
    tokenizer = train_tokenizer([recipe.instruction] * max(1, len(traces)) + [*traces], recipe.scratch.tokenizer_size)
    config, tokens = recipe.scratch.config(tokenizer.get_vocab()), Tokens.of(tokenizer, recipe.instruction)

    def create() -> Policy:
        rngs = nnx.Rngs(recipe.seed)
        model = random_backbone(Config.from_dict(config), recipe.compute, recipe.policy, rngs)
        if recipe.tower and isinstance(model.visual, ConvTower):
            load_trunk(model.visual.trunk, locate_weights(recipe.tower.resnet))
        return Policy(model, tokens, recipe.policy, rngs)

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
