"""Generation, with no return to the host between tokens, and the masks and traces that come of it."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from quakecd.codec import Status
from quakecd.train.distributed.sharding import constrain, gather_weight
from quakecd.train.models.backbone import ImageFeatures
from quakecd.train.models.decoder import Cache
from quakecd.train.models.lora import merge_adapters
from quakecd.train.policy.grammar import DONE, AnswerGrammar, AnswerState
from quakecd.train.policy.next_token import Choice, NextToken
from quakecd.train.policy.policy import Context, Find, Pairs, Policy

FIRST_CAPACITY = 128
DECODE_LOOP = "decode_loop"
"""Its name in profiles and in compiled programs."""


class Samples(NamedTuple):
    """A group of answers to each prompt, as tokens and decoded."""

    ids: Int[Array, "*batch length"]
    """Padded after the end token."""
    token_mask: Bool[Array, "*batch length"]
    """False for padding."""
    log_probs: Float[Array, "*batch length"]
    """Under the distribution that was sampled, temperature and grammar included; 0 for padding."""
    entropy: Float[Array, "*batch length"]
    """Of that distribution."""
    masks: Bool[Array, "*batch side side"]
    """Empty where an answer does not parse."""
    status: Int[Array, "*batch"]
    """A `quakecd.codec.Status`."""
    traces: Int[Array, "*batch slots"]
    """The token ids of each trace, without its tags, and then -1."""
    built: Float[Array, "*batch leaves leaves"] | None = None
    """With `tiles.draft`, each leaf's logit that change there is built and not removed; 0 if it was not taught that."""

    @property
    def parsed(self) -> Bool[Array, "batch group"]:
        """Whether each answer gave a mask, as it stood or after a repair."""
        return self.status < int(Status.GRAMMAR_FAILURE)

    @classmethod
    def decode(
        cls,
        grammar: AnswerGrammar,
        ids: Int[Array, "batch group length"],
        log_probs: Float[Array, "batch group length"],
        entropy: Float[Array, "batch group length"],
    ) -> Self:
        masks, status = grammar.codec.decode(grammar.tokens.vocabulary.to_symbols(ids))
        return cls(ids, ids != grammar.tokens.pad, log_probs, entropy, masks, status, grammar.traces(ids))


class _Loop(NamedTuple):
    chosen: Choice
    """Of every token so far, along a last axis."""
    previous: Int[Array, "batch group"]
    state: AnswerState
    cache: Cache


def generate(
    policy: Policy,
    pairs: Pairs,
    features: ImageFeatures | None = None,
    find: Find = None,
    *,
    key: PRNGKeyArray | None = None,
    group: int = 1,
    temperature: float = 1.0,
    constrained: bool | None = None,
) -> Samples:
    """From images to decoded answers."""
    context, grammar = policy.prefill(pairs, features, find), policy.grammar(pairs.shape[2], constrained)
    return generate_after(policy, context, grammar, key=key, group=group, temperature=temperature)


def generate_after(
    policy: Policy,
    context: Context,
    grammar: AnswerGrammar,
    *,
    key: PRNGKeyArray | None = None,
    group: int = 1,
    temperature: float = 1.0,
) -> Samples:
    """`group` answers to each prompt, or the greedy answer if there is no `key`. No top-k, top-p or penalty applies."""
    policy = for_sampling(policy)
    next_token = NextToken(policy.model, policy.tokens, temperature)

    def sample_token(loop: _Loop) -> _Loop:
        index, tile = loop.cache.filled, grammar.tile(loop.state)
        inputs = policy.decoder_inputs(context, loop.previous[..., None], index[None], tile[..., None])
        hidden, cache = policy.model.decode_step(context.prefix, loop.cache, *inputs)
        token_key = None if key is None else jax.random.fold_in(key, index)
        choice = next_token.choose(hidden[:, :, 0], grammar.allowed(loop.state), token_key)
        chosen = jax.tree.map(lambda whole, new: whole.at[..., index].set(new), loop.chosen, choice)
        return _Loop(chosen, choice.token, grammar.step(loop.state, choice.token), cache)

    shape = (len(context.tiles), group)
    padding = constrain(jnp.full((*shape, grammar.length), policy.tokens.pad, jnp.int32), "batch")
    loop = _Loop(
        chosen=Choice(padding, *[jnp.zeros_like(padding, jnp.float32)] * 2),
        previous=jnp.full(shape, policy.tokens.template[-1], jnp.int32),
        state=grammar.start(shape),
        cache=Cache.after(context.prefix, group, 0, unstacked=policy.model.compute.unroll_decoding),
    )
    # Each token attends to the whole cache, so the cache starts small, and doubles.
    for doublings in range(((grammar.length - 1) // FIRST_CAPACITY).bit_length() + 1):
        cache = loop.cache.grown(min(FIRST_CAPACITY << doublings, grammar.length))
        with jax.named_scope(DECODE_LOOP):
            loop = jax.lax.while_loop(_unfinished, sample_token, loop._replace(cache=cache))
    built = context.draft.built[:, None].repeat(group, 1) if context.draft else None
    return Samples.decode(grammar, *loop.chosen)._replace(built=built)


def for_sampling(policy: Policy) -> Policy:
    """A copy whose decoder and head are cast and gathered once, since each token reads all of them."""
    policy, compute = jax.tree.map(lambda array: array, policy), policy.model.compute
    if compute.unroll_decoding:
        merge_adapters(policy.model.language_model.layers)
    for _, weight in nnx.iter_graph([policy.model.language_model, policy.model.lm_head]):
        if hasattr(weight, "input_rank") or "vocab" in getattr(weight, "axes", ()):
            weight.set_value(weight[...].astype(compute.dtype))
        if hasattr(weight, "axes") and compute.sampling_weights != "sharded":
            weight.set_value(gather_weight(weight)[...])
    if compute.unroll_decoding:
        policy.model.language_model.unstack()
    return policy


def _unfinished(loop: _Loop) -> Bool[Array, ""]:
    return (loop.state.phase != DONE).any() & (loop.cache.filled < loop.cache.capacity)
