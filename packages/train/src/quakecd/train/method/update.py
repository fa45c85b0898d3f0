"""One optimiser update, from gradients accumulated over microbatches."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Bool, Float, PRNGKeyArray, Real

from quakecd.train.distributed.sharding import constrain, constrain_weights

MOST_BUCKETS, STEPS_A_BUCKET, LEAST_BUCKET = 4, 150, 64

type Metrics = dict[str, Real[Array, ""]]
type Loss = Callable[[Any, Any], tuple[Float[Array, ""], Metrics]]
"""Of a model and examples. The loss and each metric is a sum over examples, so any split of a batch adds up alike."""
type Gradient = Callable[[Any], tuple[nnx.State, Metrics]]
type Step = Callable[[Learner, Frozen, Any, PRNGKeyArray], tuple[Learner, Metrics]]


class Answers(Protocol):
    """Examples with answers that are padded at the end."""

    @property
    def token_mask(self) -> Bool[Array, "*batch length"]:
        """The tokens that have a loss."""

    def cut(self, length: int) -> Self: ...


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


def bucketed(gradient: Gradient, longest: int, steps: int | None) -> Gradient:
    """Runs each microbatch at the least of a few lengths that holds its answers. The devices choose, not the host.

    Each length is compiled, so a stage of few `steps` has fewer.
    """
    wanted = MOST_BUCKETS if steps is None else min(steps // STEPS_A_BUCKET + 2, MOST_BUCKETS)
    count = max(1, min(wanted, longest // LEAST_BUCKET))
    lengths = [-(-longest * part // count) for part in range(1, count + 1)]

    def at_least_length(answers: Answers) -> tuple[nnx.State, Metrics]:
        needed = jnp.where(answers.token_mask.reshape(-1, longest).any(0), jnp.arange(longest) + 1, 0).max()
        branches = [lambda length=length: gradient(answers.cut(length)) for length in lengths]
        return jax.lax.switch((jnp.array(lengths) < needed).sum(), branches)

    return at_least_length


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
