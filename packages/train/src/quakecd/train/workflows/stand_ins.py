"""A recipe's models and steps with random weights and no tokenizer. Under `eval_shape`, they are shapes alone."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from quakecd.codec import Vocabulary
from quakecd.codec.alphabet import FOREIGN, TILE
from quakecd.train.method.preferences import RANKS
from quakecd.train.method.reward_model import Comparisons, RewardModel
from quakecd.train.method.stage import Artifact, Batch, Stage
from quakecd.train.method.update import Frozen, Learner
from quakecd.train.models.backbone import ModelConfig
from quakecd.train.planning.memory import Arguments
from quakecd.train.policy.parts import Part, split_policy
from quakecd.train.policy.policy import Policy, random_backbone
from quakecd.train.policy.settings import PolicySettings
from quakecd.train.policy.tokens import NO_TOKEN, Tokens
from quakecd.train.training.optimizer import build_optimizer
from quakecd.train.workflows.initial_models import make_trainable
from quakecd.train.workflows.recipe import Recipe

TEMPLATE_TOKENS = 12
"""About what a chat template adds to two images and an instruction."""
CHARACTERS_PER_TOKEN = 4


def stand_in_tokens(config: ModelConfig, instruction: str) -> Tokens:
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


def random_arguments(recipe: Recipe, config: ModelConfig, name: str) -> Arguments:
    """Those of a stage's step, as a run would hold them."""
    stage: Any = recipe.stages[name]
    if stage.makes is Artifact.REWARD_MODEL:
        model = _random_model(RewardModel, recipe, config, recipe.policy, stage.trained_parts)
    else:
        settings = recipe.policy.with_trace(stage.writes_trace(before=stage.sampling is not None))
        model = _random_model(Policy, recipe, config, settings, recipe.policy_parts)
    graph, weights, rest = split_policy(model, stage.trained_parts)
    learner, frozen = Learner(weights, ()), Frozen(graph, rest)
    if stage.makes is not Artifact.PREFERENCES:
        learner = Learner(weights, build_optimizer(stage, 100).init(weights))
        frozen = frozen._replace(reference=jax.tree.map(jnp.copy, weights) if stage.keeps_reference else None)
    if Artifact.REWARD_MODEL in stage.needs(name):
        frozen = frozen._replace(reward_model=_random_model(RewardModel, recipe, config, recipe.policy, ()))
    return Arguments(learner, frozen, _batch(stage, model))


def random_policy(recipe: Recipe, config: ModelConfig) -> Policy:
    """The policy that a run ends with, all in the precision that it computes in."""
    return _random_model(Policy, recipe, config, recipe.policy.with_trace(True), ())


def _random_model(
    kind: type[Policy], recipe: Recipe, config: ModelConfig, settings: PolicySettings, trains: tuple[Part, ...]
) -> Policy:
    rngs = nnx.Rngs(recipe.seed)
    backbone = random_backbone(config, recipe.compute, settings, rngs)
    tokens = stand_in_tokens(config, recipe.instruction)
    return make_trainable(kind(backbone, tokens, settings, rngs), recipe, trains)


def _batch(stage: Stage, model: Policy) -> Batch | Comparisons:
    """Noise, with a trace as long as its budget and a quarter of the tiles changed."""
    side, key, word = stage.side(model.settings), jax.random.key(0), model.tokens.template[0]
    pairs, budget = jax.random.bits(key, (stage.batch, 2, side, side, 3), jnp.uint8), model.grammar(side).trace_budget
    if stage.makes is Artifact.REWARD_MODEL:
        prefers = jnp.triu(jnp.ones((stage.batch, len(RANKS), len(RANKS)), bool), 1)
        return Comparisons(pairs, jnp.full((stage.batch, len(RANKS), budget), word), prefers)
    masks = jax.random.bernoulli(key, 0.25, (stage.batch, side // TILE, side // TILE)).repeat(TILE, 1).repeat(TILE, 2)
    traces = jnp.full((stage.batch, budget + 1), word).at[:, -1].set(NO_TOKEN)
    return Batch(pairs, masks, traces, jnp.ones(stage.batch, bool))
