"""A recipe's models and steps as shapes alone: no weights, no tokenizer and no devices."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from quakecd.codec import Vocabulary
from quakecd.codec.alphabet import FOREIGN
from quakecd.train.method.grpo import Grpo
from quakecd.train.method.preferences import RANKS
from quakecd.train.method.reward_model import Comparisons, Reward
from quakecd.train.method.stage import Batch, PolicyTraining, Training
from quakecd.train.method.update import Frozen, Learner
from quakecd.train.models.qwen3_vl.config import Config
from quakecd.train.policy.policy import Policy, random_backbone
from quakecd.train.policy.reward_model import RewardModel
from quakecd.train.policy.tokens import NO_TOKEN, Tokens
from quakecd.train.training.optimizer import build_optimizer, split
from quakecd.train.workflows.initial_models import make_trainable, policy_parts
from quakecd.train.workflows.recipe import STAGES, Recipe

TEMPLATE_TOKENS = 12
"""What Qwen's chat template adds to two images and an instruction."""
CHARACTERS_PER_TOKEN = 4


class Arguments(NamedTuple):
    """Of a stage's step, but for the random key."""

    learner: Learner
    frozen: Frozen
    batch: Any


def stand_in_tokens(config: Config, instruction: str) -> Tokens:
    """Ids that give a prompt and a vocabulary of the right sizes."""
    image, words = config.image_token_id, TEMPLATE_TOKENS + len(instruction) // CHARACTERS_PER_TOKEN
    ids = [token for token in range(FOREIGN + 5) if token != image]
    think, end_think, end, word = ids[FOREIGN : FOREIGN + 4]
    return Tokens(
        vocabulary=Vocabulary(tuple(ids[:FOREIGN])),
        image=image,
        think=think,
        end_think=end_think,
        end=end,
        banned=(image,),
        used=config.text.vocab_size,
        template=(word, image, word, image, *[word] * (words - 2)),
    )


def random_model(recipe: Recipe, config: Config, name: str) -> Policy:
    """The model that the stage works on, as a run would hold it. Call it under `eval_shape` for its shapes."""
    stage, rngs = recipe.stages[name], nnx.Rngs(recipe.seed)
    parts = random_backbone(config, recipe.compute, recipe.policy, rngs), stand_in_tokens(config, recipe.instruction)
    if isinstance(stage, Reward):
        return make_trainable(RewardModel(*parts, recipe.policy, rngs), recipe, stage.trains)
    writes_trace = not isinstance(stage, PolicyTraining) or stage.writes_trace(before=isinstance(stage, Grpo))
    settings = recipe.policy if writes_trace else recipe.policy.with_trace_budget(0)
    return make_trainable(Policy(*parts, settings, rngs), recipe, policy_parts(recipe))


def random_arguments(recipe: Recipe, config: Config, name: str) -> Arguments:
    stage, model = recipe.stages[name], random_model(recipe, config, name)
    if not isinstance(stage, Training):
        return Arguments(Learner(nnx.State({}), ()), Frozen(*nnx.split(model)), _batch(recipe, stage, model))
    graph, weights, rest = split(model, stage.trains)
    reference = jax.tree.map(jnp.copy, weights) if stage.keeps_reference else None
    frozen = Frozen(graph, rest, reference)
    if isinstance(stage, Grpo) and stage.mu:
        judging = dataclasses.replace(recipe, stages={name: Reward(batch=1, learning_rate=1)})
        reward_model = jax.tree.map(
            lambda weight: weight.astype(recipe.compute.dtype), random_model(judging, config, name)
        )
        frozen = frozen._replace(reward_model=reward_model)
    return Arguments(Learner(weights, build_optimizer(stage, 100).init(weights)), frozen, _batch(recipe, stage, model))


def _batch(recipe: Recipe, stage: STAGES, model: Policy) -> Batch | Comparisons:
    """Noise, with a trace as long as its budget and a quarter of the tiles changed."""
    side = (stage.crop if isinstance(stage, PolicyTraining) else None) or recipe.dialect.window
    key, budget, word = jax.random.key(0), model.settings.decoding.trace_budget, model.tokens.template[0]
    pairs = jax.random.bits(key, (stage.batch, 2, side, side, 3), jnp.uint8)
    if isinstance(stage, Reward):
        prefers = jnp.triu(jnp.ones((stage.batch, len(RANKS), len(RANKS)), bool), 1)
        return Comparisons(pairs, jnp.full((stage.batch, len(RANKS), budget), word), prefers)
    masks = jax.random.bernoulli(key, 0.25, (stage.batch, side // 32, side // 32)).repeat(32, 1).repeat(32, 2)
    traces = jnp.full((stage.batch, budget + 1), word).at[:, -1].set(NO_TOKEN)
    return Batch(pairs, masks, traces, jnp.ones(stage.batch, bool))
