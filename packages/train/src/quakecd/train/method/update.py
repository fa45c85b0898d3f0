"""One optimiser update, from gradients accumulated over microbatches."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Float, Real

from quakecd.train.distributed.sharding import constrain, constrain_weights

type Metrics = dict[str, Real[Array, ""]]
type Loss = Callable[[Any, Any], tuple[Float[Array, ""], Metrics]]
"""Of a model and examples. The loss and each metric is a sum over examples, so any split of a batch adds up alike."""
type Gradient = Callable[[Any], tuple[nnx.State, Metrics]]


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
    reward_model: Any = None
    terms: tuple[Any, ...] = ()
    """A user's `RewardTerm`s."""

    def model(self, weights: nnx.State | None) -> Any:
        return nnx.merge(self.graph, weights, self.rest)


def gradient_of(loss: Loss, weights: nnx.State, frozen: Frozen) -> Gradient:
    def gradient(examples: Any) -> tuple[nnx.State, Metrics]:
        differentiate = jax.value_and_grad(lambda weights: loss(frozen.model(weights), examples), has_aux=True)
        (value, metrics), grads = differentiate(weights)
        return constrain_weights(grads), {"loss": value, **metrics}

    return gradient


def accumulate(gradient: Gradient, examples: Any, microbatches: int) -> tuple[nnx.State, Metrics]:
    if microbatches == 1:
        return gradient(examples)

    def split(array: Array) -> Array:
        # Every microbatch takes a part of each device's examples, so nothing moves between devices.
        parts = array.reshape(len(array) // microbatches, microbatches, *array.shape[1:])
        return constrain(parts.swapaxes(0, 1), None, "batch")

    parts, once = jax.tree.map(split, examples), jax.jit(gradient)  # One trace serves the shapes and the loop.
    zeros = jax.tree.map(jnp.zeros_like, once.eval_shape(jax.tree.map(operator.itemgetter(0), parts)))
    return jax.lax.scan(lambda total, part: (jax.tree.map(jnp.add, total, once(part)), None), zeros, parts)[0]


def update(
    gradient: Gradient, learner: Learner, examples: Any, optimizer: optax.GradientTransformation, microbatches: int
) -> tuple[Learner, Metrics]:
    grads, metrics = accumulate(gradient, examples, microbatches)
    updates, state = optimizer.update(grads, learner.optimizer_state, learner.weights)
    weights: Any = optax.apply_updates(learner.weights, updates)
    # The loop stops on a norm that is not finite, so ruined weights are never saved.
    norms = {"gradient_norm": optax.tree.norm(grads), "weight_norm": optax.tree.norm(weights)}
    return constrain_weights(Learner(weights, state)), metrics | norms
