"""A stage's real step, lowered from shapes."""

import jax

from quakecd.train.distributed.sharding import batch_sharding, weight_shardings
from quakecd.train.method.sft import Sft, write_answers
from quakecd.train.training.optimizer import build_optimizer
from quakecd.train.workflows.stand_ins import random_arguments


def lower(recipe, config, name, mesh, platform):
    """The lowered step, at the longest answers, and its arguments."""
    stage = recipe.stages[name]
    optimizer, shapes = build_optimizer(stage, 100), jax.eval_shape(lambda: random_arguments(recipe, config, name))

    def step(learner, frozen, batch):
        if not isinstance(stage, Sft):
            return stage.step(optimizer)(learner, frozen, batch, jax.random.key(0))
        phases = stage.phases(frozen.model(learner.weights), batch.pairs.shape[2])
        return stage.learn(optimizer, learner, frozen, batch, write_answers(phases, batch), phases.length)

    shardings = *weight_shardings(shapes[:2], mesh), jax.tree.map(lambda _: batch_sharding(mesh), shapes.batch)
    arguments = jax.tree.map(
        lambda at, on: jax.ShapeDtypeStruct(at.shape, at.dtype, sharding=on), tuple(shapes), shardings
    )
    with jax.sharding.use_abstract_mesh(getattr(mesh, "abstract_mesh", mesh)):
        return jax.jit(step, donate_argnums=0).trace(*arguments).lower(lowering_platforms=(platform,)), arguments
