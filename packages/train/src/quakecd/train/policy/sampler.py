"""Generation, with no return to the host between tokens."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from quakecd.train.distributed.sharding import constrain
from quakecd.train.models.decoder import Cache
from quakecd.train.policy.grammar import DONE, Phases, Progress
from quakecd.train.policy.next_token import Choices
from quakecd.train.policy.policy import Context, Policy

FIRST_CAPACITY = 128


class Answers(NamedTuple):
    ids: Int[Array, "batch group length"]
    """Padded after the end token."""
    log_probs: Float[Array, "batch group length"]
    """Under the distribution that was sampled, temperature and grammar included; 0 for padding."""
    entropy: Float[Array, "batch group length"]
    """Of that distribution."""


class _Loop(NamedTuple):
    answers: Answers
    previous: Int[Array, "batch group"]
    progress: Progress
    cache: Cache


def sample(
    policy: Policy,
    context: Context,
    phases: Phases,
    *,
    key: PRNGKeyArray | None = None,
    group: int = 1,
    temperature: float = 1.0,
) -> Answers:
    """`group` answers to each prompt, or the greedy answer if there is no `key`. No top-k, top-p or penalty applies."""
    choices = Choices(policy.model, policy.tokens, temperature)

    def write_token(loop: _Loop) -> _Loop:
        index = loop.cache.filled
        inputs = policy.inputs(context, loop.previous[..., None], index[None], phases.tile(loop.progress)[..., None])
        hidden, cache = policy.model.step(context.prefix, loop.cache, *inputs)
        token_key = None if key is None else jax.random.fold_in(key, index)
        choice = choices.choose(hidden[:, :, 0], phases.allowed(loop.progress), token_key)
        answers = Answers(*(whole.at[..., index].set(new) for whole, new in zip(loop.answers, choice, strict=True)))
        return _Loop(answers, choice.token, phases.step(loop.progress, choice.token), cache)

    shape = (len(context.prefix.valid), group)
    empty = constrain(jnp.full((*shape, phases.length), policy.tokens.pad, jnp.int32), "batch")
    loop = _Loop(
        answers=Answers(empty, *[jnp.zeros_like(empty, jnp.float32)] * 2),
        previous=jnp.full(shape, policy.tokens.template[-1], jnp.int32),
        progress=phases.start(shape),
        cache=Cache.after(context.prefix, group, 0),
    )
    # Each token reads the whole cache, so it starts small, and doubles.
    for doublings in range(((phases.length - 1) // FIRST_CAPACITY).bit_length() + 1):
        cache = loop.cache.grown(min(FIRST_CAPACITY << doublings, phases.length))
        loop = jax.lax.while_loop(_goes_on, write_token, loop._replace(cache=cache))
    return loop.answers


def _goes_on(loop: _Loop) -> Bool[Array, ""]:
    return (loop.progress.phase != DONE).any() & (loop.cache.filled < loop.cache.capacity)
