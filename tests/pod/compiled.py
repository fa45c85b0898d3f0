"""A stage's real step, lowered from shapes."""

import jax

from quakecd.train.distributed.sharding import batch_sharding, weight_shardings
from quakecd.train.training.optimizer import build_optimizer
from quakecd.train.workflows.stand_ins import random_arguments


def lower(recipe, config, name, mesh, platform):
    """The lowered step, at the longest answers, and its arguments."""
    stage = recipe.stages[name]
    optimizer, shapes = build_optimizer(stage, 100), jax.eval_shape(lambda: random_arguments(recipe, config, name))

    def step(learner, frozen, batch):
        return stage.longest_step(optimizer)(learner, frozen, batch, jax.random.key(0))

    shardings = *weight_shardings(shapes[:2], mesh), jax.tree.map(lambda _: batch_sharding(mesh), shapes.batch)
    arguments = jax.tree.map(
        lambda at, on: jax.ShapeDtypeStruct(at.shape, at.dtype, sharding=on), tuple(shapes), shardings
    )
    with jax.sharding.use_abstract_mesh(getattr(mesh, "abstract_mesh", mesh)):
        return jax.jit(step, donate_argnums=0).trace(*arguments).lower(lowering_platforms=(platform,)), arguments
