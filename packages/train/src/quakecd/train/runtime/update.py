"""One optimiser update, from gradients accumulated over microbatches."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Float

from quakecd.train.policy.policy import Policy
from quakecd.train.sharding import constrain

type Metrics = dict[str, Float[Array, ""]]
type Loss = Callable[[Policy, Any], tuple[Float[Array, ""], Metrics]]
"""A loss and its metrics, each a sum over examples, so that any split of a batch adds up to the same."""


class Learner(NamedTuple):
    """What a step changes."""

    weights: nnx.State
    optimizer_state: optax.OptState


class Frozen(NamedTuple):
    """What a step only reads. It is an argument of the step, so it stays sharded and is not compiled in."""

    graph: nnx.GraphDef
    rest: nnx.State
    reference: nnx.State | None = None
    """Earlier values of the trained weights. It shares `rest`, so under LoRA there is no second base model."""

    def policy(self, weights: nnx.State | None) -> Policy:
        return nnx.merge(self.graph, weights, self.rest)


def gradients(
    loss: Loss, weights: nnx.State, frozen: Frozen, examples: Any, microbatches: int
) -> tuple[nnx.State, Metrics]:
    def of(examples: Any) -> tuple[nnx.State, Metrics]:
        differentiate = jax.value_and_grad(lambda weights: loss(frozen.policy(weights), examples), has_aux=True)
        (value, metrics), gradient = differentiate(weights)
        return gradient, {"loss": value, **metrics}

    if microbatches == 1:
        return of(examples)

    def split(array: Array) -> Array:
        # Every microbatch takes a part of each device's examples, so nothing moves between devices.
        return constrain(array.reshape(-1, microbatches, *array.shape[1:]).swapaxes(0, 1), None, "batch")

    parts = jax.tree.map(split, examples)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(of, jax.tree.map(operator.itemgetter(0), parts)))
    return jax.lax.scan(lambda total, part: (jax.tree.map(jnp.add, total, of(part)), None), zeros, parts)[0]


def update(
    loss: Loss,
    learner: Learner,
    frozen: Frozen,
    examples: Any,
    optimizer: optax.GradientTransformation,
    microbatches: int,
) -> tuple[Learner, Metrics]:
    gradient, metrics = gradients(loss, learner.weights, frozen, examples, microbatches)
    changes, state = optimizer.update(gradient, learner.optimizer_state, learner.weights)
    weights: Any = optax.apply_updates(learner.weights, changes)
    return Learner(weights, state), {**metrics, "gradient_norm": optax.tree.norm(gradient)}
