"""One optimiser update, from gradients accumulated over microbatches."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray, Real

from quakecd.train.distributed.sharding import constrain, constrain_weights

type Metrics = dict[str, Real[Array, ""]]
type Loss = Callable[[Any, Any], tuple[Float[Array, ""], Metrics]]
"""Of a model and examples. The loss and each metric is a sum over examples, so any split of a batch adds up alike."""
type Gradient = Callable[[Any], tuple[nnx.State, Metrics]]
type Step = Callable[[Learner, Frozen, Any, PRNGKeyArray], tuple[Learner, Metrics]]


class Room(NamedTuple):
    """The static shape of a microbatch's answers."""

    tokens: int
    """Packed, on one shard."""
    longest: int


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

    @property
    def reference_model(self) -> Any:
        return None if self.reference is None else self.model(self.reference)


def gradient_of(loss: Loss, weights: nnx.State, frozen: Frozen) -> Gradient:
    def gradient(examples: Any) -> tuple[nnx.State, Metrics]:
        differentiate = jax.value_and_grad(lambda weights: loss(frozen.model(weights), examples), has_aux=True)
        (value, metrics), grads = differentiate(weights)
        return constrain_weights(grads), {"loss": value, **metrics}

    return gradient


def accumulate(gradient: Gradient, examples: Any, microbatches: int) -> tuple[nnx.State, Metrics]:
    """Every microbatch takes a part of each device's examples, so nothing moves between devices."""
    if microbatches == 1:
        return gradient(examples)

    @jax.jit  # One trace serves the shapes and the loop.
    def of_microbatch(part: Any) -> tuple[nnx.State, Metrics]:
        return gradient(jax.tree.map(lambda array: constrain(array, "batch"), part))

    return optax.microbatch(of_microbatch, 0, len(jax.tree.leaves(examples)[0]) // microbatches)(examples)


def update(
    gradient: Gradient, learner: Learner, examples: Any, optimizer: optax.GradientTransformation, microbatches: int
) -> tuple[Learner, Metrics]:
    grads, metrics = accumulate(gradient, examples, microbatches)
    updates, state = optimizer.update(grads, learner.optimizer_state, learner.weights)
    weights: Any = optax.apply_updates(learner.weights, updates)
    # The loop stops on a norm that is not finite, so ruined weights are never saved.
    norms = {"gradient_norm": optax.tree.norm(grads), "weight_norm": optax.tree.norm(weights)}
    return constrain_weights(Learner(weights, state)), metrics | norms
