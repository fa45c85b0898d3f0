"""The models that a run starts from: random, pretrained, or already tuned."""

import collections
import dataclasses
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils.epath import Path, PathLike
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float, PRNGKeyArray

from quakecd.data.errors import InputError
from quakecd.data.traces.wording import sample_text
from quakecd.train.checkpoints import run_folder
from quakecd.train.checkpoints.manifest import Manifest
from quakecd.train.checkpoints.model_folder import ModelAndTokenizer, tokens_for
from quakecd.train.checkpoints.tokenizer_files import load_tokenizer, with_new_tokens
from quakecd.train.distributed.folders import absolute, read_json
from quakecd.train.distributed.sharding import create_sharded
from quakecd.train.method.reward_model import RewardModel
from quakecd.train.models.backbone import Backbone, ModelConfig, Tower
from quakecd.train.models.families import parse_config, scratch_config, scratch_tokenizer
from quakecd.train.models.hub import (
    GENERAL,
    GENERAL_1,
    IN_WHEEL,
    locate,
    locate_weights,
    names_wheel_model,
    read_config,
    require_image_settings,
    wheel_model,
)
from quakecd.train.models.lora import add_adapters, merge_adapters
from quakecd.train.models.weights import abstract_model, load_model
from quakecd.train.policy.parts import Part, trained_paths
from quakecd.train.policy.policy import Policy, random_backbone
from quakecd.train.policy.settings import PolicySettings
from quakecd.train.stages.unfinished import note_on_stage
from quakecd.train.training.monitor import report
from quakecd.train.workflows.recipe import Recipe

ROW_MULTIPLE = 128
"""A token table that has to grow grows to a multiple of this, so that it can be sharded."""
_UNSET = PolicySettings()


def resolve(
    recipe: Recipe, *, init: PathLike | None = None, weights: bool = True
) -> tuple[Recipe, Path | None, ModelConfig]:
    """The recipe as it will run, checked; its base's folder; and the architecture. `init` replaces the base."""
    if init is not None:
        named = init if isinstance(init, str) else str(absolute(init))  # A path is never the wheel's model.
        recipe = recipe.replace(base=named, scratch=None)
    elif recipe.names_no_model:
        recipe = recipe.replace(base=GENERAL)
    if recipe.base is None:
        base, config, recipe = None, _scratch_architecture(recipe), _with_found_tower(recipe)
    else:
        base = run_folder.policy_folder(given := locate(recipe.base, weights=weights))
        if note := note_on_stage(given):
            report(note)
        config, recipe = read_config(base), _starting_from(recipe, recipe.base, Manifest.read(base))
    recipe.check()
    recipe.check_model(config)
    return recipe, base, config


def init_as_begun(recipe: Recipe, init: PathLike | None, runs: Iterable[PathLike]) -> PathLike | None:
    """`init`; or `general-1`, if the call means `general` and one of these runs began when that was its name."""
    means_general = recipe.base == GENERAL or recipe.names_no_model if init is None else init == GENERAL
    if means_general and any(run_folder.knows_general_1_as_general(Path(run)) for run in runs):
        return wheel_model(GENERAL_1)
    return init


def _starting_from(recipe: Recipe, base: str, tuned: Manifest | None) -> Recipe:
    """A tuned model keeps what it was built with."""
    if not names_wheel_model(base) and (given := Path(base).expanduser()).is_dir():
        recipe = recipe.replace(base=str(absolute(given)))  # So that it is found from any directory.
    if tuned is None:
        if recipe.tower:
            raise InputError(f"{recipe.base} has a vision tower of its own. Use a recipe with no [tower] table.")
        return recipe
    decoding = recipe.decoding
    if tuned.policy.dialect != recipe.dialect:  # The recipe's budget was meant for masks of another length.
        budget = max(decoding.mask_budget, tuned.policy.decoding.mask_budget)
        decoding = dataclasses.replace(decoding, mask_budget=budget)
    trains_on_turns = all(recipe.augment_in(name).turns for name in recipe.jobs)
    decoding = dataclasses.replace(
        decoding,
        refine_edges=decoding.refine_edges or tuned.policy.decoding.refine_edges,
        turn_windows=decoding.turn_windows or (tuned.policy.decoding.turn_windows and trains_on_turns),
        close_ups=decoding.close_ups or tuned.policy.decoding.close_ups,
    )
    images = recipe.images or tuned.policy.images
    taught = {target.name: target for target in tuned.policy.targets if images == tuned.policy.images}
    targets = (*taught.values(), *(target for target in recipe.targets if target.name not in taught))
    kept = {
        name: getattr(tuned.policy, name) for name in ("instruction", "instruction_tokens", "dialect", "tiles", "tower")
    }
    if changed := [it for it, value in kept.items() if _overruled(getattr(recipe, it), value, getattr(_UNSET, it))]:
        report(f"{recipe.base} is tuned, and keeps its own {', '.join(changed)}.")
    wording = recipe.wording or tuned.policy.wording
    return recipe.replace(decoding=decoding, targets=targets, images=images, wording=wording, **kept)


def _overruled(asked: Any, kept: Any, unset: Any) -> bool:
    """Of a table, only the keys that the recipe sets count."""
    if dataclasses.is_dataclass(unset):
        return any(_overruled(getattr(asked, key), getattr(kept, key), it) for key, it in vars(unset).items())
    return asked not in (kept, unset)


def _with_found_tower(recipe: Recipe) -> Recipe:
    """With any `scratch.vision_from` checked, and named so that it is found from any directory."""
    assert recipe.scratch is not None
    if (name := recipe.scratch.vision_from) is None:
        return recipe
    folder = run_folder.policy_folder(given := locate(name))
    lender, own = Manifest.read(folder), _scratch_architecture(recipe).vision
    if not lender or lender.policy.tower != recipe.tower or read_config(folder).vision != own:
        raise InputError(
            f"scratch.vision_from: {name} was not trained with this recipe's tower. Give it the same sizes."
        )
    found = str(absolute(given)) if Path(name).expanduser().is_dir() else name
    return recipe.replace(scratch=dataclasses.replace(recipe.scratch, vision_from=found))


def _scratch_architecture(recipe: Recipe) -> ModelConfig:
    """Its vocabulary is not known until the tokenizer is trained, and is left empty."""
    assert recipe.scratch is not None
    return parse_config(scratch_config(recipe.scratch, collections.defaultdict(int)))


def pretrained_base(recipe: Recipe) -> Path:
    """The checkpoint that the first of a line of runs started from."""
    assert recipe.base is not None
    first = str(run_folder.first_base(recipe.base))
    return IN_WHEEL.get(first) or locate(first)


def tell_terms(recipe: Recipe, base: Path | None) -> None:
    if base in IN_WHEEL.values() and (tuned := Manifest.read(base)) and tuned.terms:
        report(f"The new model inherits the terms of {recipe.base}. {tuned.terms}")


def initial_policy(
    recipe: Recipe, base: Path | None, mesh: Mesh, traces: Sequence[str] = (), prompts: Sequence[str] = ()
) -> ModelAndTokenizer:
    """From scratch, its tokenizer is trained on the `traces` and `prompts` of the training windows."""
    model = _load(recipe, base, mesh) if base else _from_scratch(recipe, mesh, traces, prompts)
    settings = recipe.policy.with_trace(model.policy.settings.writes_trace)
    return _rebuilt(Policy, model, settings, recipe, recipe.trained_parts(), mesh)


def initial_reward_model(recipe: Recipe, trains: Collection[Part], origin: Path, mesh: Mesh) -> ModelAndTokenizer:
    return _rebuilt(RewardModel, _load(recipe, origin, mesh), recipe.policy, recipe, trains, mesh)


def _rebuilt(
    model_class: type[Policy],
    model: ModelAndTokenizer,
    settings: PolicySettings,
    recipe: Recipe,
    trains: Collection[Part],
    mesh: Mesh,
) -> ModelAndTokenizer:
    """The same weights under new settings. Layers that those call for, as for a new target, are added."""
    tokens = tokens_for(model.tokenizer, model.policy.model.config.chat, settings)

    def create(old: Policy) -> Policy:
        new = model_class(old.model, tokens, settings, nnx.Rngs(recipe.seed))
        new.conditioner.inherit(old.conditioner)
        return make_trainable(new, recipe, trains)

    policy = create_sharded(create, mesh, model.policy)
    return dataclasses.replace(model, policy=policy, lora=recipe.lora, calibrations=())


def make_trainable(policy: Policy, recipe: Recipe, parts: Collection[Part]) -> Policy:
    """With fresh adapters if the recipe has any. Trained weights are float32; the rest, the computation's dtype."""
    merge_adapters(policy.model)
    if recipe.lora.rank:
        add_adapters(policy.model, recipe.lora, policy.tokens.new, nnx.Rngs(recipe.seed))
    trained = trained_paths(policy, parts)
    for path, weight in nnx.to_flat_state(nnx.state(policy)):
        weight.set_value(weight[...].astype(jnp.float32 if path in trained else recipe.compute.dtype))
    return policy


def _load(recipe: Recipe, folder: Path, mesh: Mesh) -> ModelAndTokenizer:
    if Manifest.read(folder):
        return ModelAndTokenizer.load(folder, mesh, recipe.compute)
    return _from_pretrained(recipe, folder, mesh)


def _from_scratch(recipe: Recipe, mesh: Mesh, traces: Sequence[str], prompts: Sequence[str]) -> ModelAndTokenizer:
    assert recipe.scratch is not None
    settings, chat = recipe.policy, _scratch_architecture(recipe).chat
    # The corpus's own template traces are in the full wording.
    each_time = [
        *settings.instructions,
        *(sample_text("brief", settings.images) if settings.wording == "brief" else ()),
    ]
    texts = [*each_time * max(1, len(traces)), *traces, *prompts]
    tokenizer = with_new_tokens(scratch_tokenizer(texts, recipe.scratch.tokenizer_size), chat)
    config = scratch_config(recipe.scratch, tokenizer.get_vocab())
    tokens = tokens_for(tokenizer, chat, settings)

    def create(tower: Tower | None = None) -> Policy:
        rngs = nnx.Rngs(recipe.seed)
        model = random_backbone(parse_config(config), recipe.compute, recipe.policy, rngs)
        if tower:
            model.visual = tower
        elif recipe.tower:
            recipe.tower.load_pretrained(model.visual.frozen, locate_weights)
        return Policy(model, tokens, recipe.policy, rngs)

    if recipe.scratch.vision_from is None:
        return ModelAndTokenizer(create_sharded(create, mesh), tokenizer, config, recipe.lora)
    # It keeps the lender's terms, imagery and trained ground, which belong to the tower.
    lender = ModelAndTokenizer.load(locate(recipe.scratch.vision_from), mesh, recipe.compute)
    policy = create_sharded(create, mesh, lender.policy.model.visual)
    return dataclasses.replace(lender, policy=policy, tokenizer=tokenizer, config=config)


def _from_pretrained(recipe: Recipe, base: Path, mesh: Mesh) -> ModelAndTokenizer:
    config, content, tokenizer = read_config(base), read_json(base / "config.json"), load_tokenizer(base)
    require_image_settings(base, config)
    known = tokenizer.get_vocab()
    tokenizer = with_new_tokens(tokenizer, config.chat)
    tokenizer.chat_template = config.chat.answering_template(tokenizer)
    tokens = tokens_for(tokenizer, config.chat, recipe.policy)
    if len(known) > config.text.vocab_size or tokens.image != config.image_token_id:
        raise InputError(
            f"The tokenizer in {base} does not fit its config.json: it has {len(known)} tokens for "
            f"{config.text.vocab_size} rows, and its image token is {tokens.image} where the model's is "
            f"{config.image_token_id}. Use the original checkpoint's files."
        )
    if grows := tokens.used > config.text.vocab_size:
        content = _with_vocab_size(content, -(-tokens.used // ROW_MULTIPLE) * ROW_MULTIPLE)
    added = sorted(index for name, index in tokenizer.get_vocab().items() if name not in known)

    def create(model: Backbone) -> Policy:
        rngs, model = nnx.Rngs(recipe.seed), _padded_like(model, abstract_model(parse_config(content), recipe.compute))
        for table in model.token_tables if added else ():
            table.weight[...] = _with_new_rows(table.weight[...], added, rngs())
        return Policy(model, tokens, recipe.policy, rngs)

    policy = create_sharded(create, mesh, load_model(base, recipe.compute, mesh), donate=not grows)
    return ModelAndTokenizer(policy, tokenizer, content, recipe.lora)


def _with_vocab_size(config: dict[str, Any], size: int) -> dict[str, Any]:
    return config | {"vocab_size": size, "text_config": config["text_config"] | {"vocab_size": size}}


def _padded_like(model: Backbone, shapes: Backbone) -> Backbone:
    """The model's weights in the structure of `shapes`, with zeros where that is larger."""
    leaves, structure = jax.tree.flatten(shapes)
    pairs = zip(jax.tree.leaves(model), leaves, strict=True)
    padded = [jnp.pad(old, [(0, extra) for extra in np.subtract(new.shape, old.shape)]) for old, new in pairs]
    return jax.tree.unflatten(structure, padded)


def _with_new_rows(table: Float[Array, "rows width"], ids: list[int], key: PRNGKeyArray) -> Float[Array, "rows width"]:
    """New tokens start near the mean of the known ones, so they disturb no prediction, and apart from each other."""
    known = table[: ids[0]].astype(jnp.float32)
    noise = jax.random.normal(key, (len(ids), table.shape[1]))
    rows = known.mean(0, keepdims=True) + 0.1 * known.std(0, keepdims=True) * noise
    return table.at[jnp.array(ids)].set(rows.astype(table.dtype))
