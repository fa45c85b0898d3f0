"""Generation, with no return to the host between tokens, and the masks and traces that come of it.

It is speculative: a pass runs the decoder on a few guessed tokens, and chooses a token at each place as it would have
alone. Those up to the first that differs from its guess are kept, so the distribution is exactly the model's.
"""

import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from quakecd.codec import Status
from quakecd.train.distributed.sharding import constrain, gather_weight, on_cpu
from quakecd.train.models.attention import best_kernel
from quakecd.train.models.cache import Cache, FusedCache, SharedCache
from quakecd.train.models.layers import SHALLOW
from quakecd.train.models.lora import merge_adapters
from quakecd.train.policy.compaction import Rows
from quakecd.train.policy.grammar import CLASSES, DONE, AnswerGrammar, AnswerState
from quakecd.train.policy.next_token import Choice, NextToken
from quakecd.train.policy.policy import Context, Policy
from quakecd.train.policy.prompt import Prompt
from quakecd.train.policy.speculation import speculate

FIRST_CAPACITY = 128
COMPACTION = 4
"""Once only one answer in so many is unfinished, those go on by themselves."""
LEAST_COMPACTED = 8
"""For fewer answers, or short ones, a second loop would take longer to compile than it saves."""
MOST_TOKENS_PER_PASS = 4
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
    """If the conditioner gives it: each leaf's logit that change there is built and not removed; 0 if not taught."""
    positions_run: Int[Array, "*batch"] | None = None
    """What the decoder spent on each answer: its tokens, wrong guesses, and passes spent waiting for the others."""
    symbol_probs: Float[Array, "*batch length classes"] | None = None
    """If they were asked for: at each place, of each class of token but ordinary text."""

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


class _Answers(NamedTuple):
    """Each array begins with the axes batch and group."""

    chosen: Choice
    """Of every token so far."""
    symbol_probs: Float[Array, "batch group length classes"] | None
    recent: Int[Array, "batch group 2"]
    state: AnswerState
    positions_run: Int[Array, "batch group"]


class _Loop(NamedTuple):
    answers: _Answers
    cache: Cache
    passes: Int[Array, ""]

    @property
    def unfinished(self) -> Bool[Array, "batch group"]:
        return (self.answers.state.phase != DONE) & (self.cache.filled < self.answers.chosen.token.shape[-1])


def generate(
    policy: Policy,
    prompt: Prompt,
    *,
    key: PRNGKeyArray | None = None,
    group: int = 1,
    temperature: float = 1.0,
    constrained: bool | None = None,
) -> Samples:
    """From prompts to decoded answers."""
    context, grammar = policy.context(prompt), policy.grammar(prompt.side, constrained)
    return generate_after(policy, context, grammar, key=key, group=group, temperature=temperature)


def generate_after(
    policy: Policy,
    context: Context,
    grammar: AnswerGrammar,
    *,
    key: PRNGKeyArray | None = None,
    group: int = 1,
    temperature: float = 1.0,
    with_probs: bool = False,
) -> Samples:
    """`group` answers to each prompt, or the greedy answer if there is no `key`. No top-k, top-p or penalty applies."""
    (_, prefix), policy, shape = (
        policy.model.prefill(context.prompts),
        for_sampling(policy),
        (len(context.tiles), group),
    )
    rows = Rows.of(*shape)
    advance = functools.partial(_advance, policy, grammar, NextToken(policy.model, policy.tokens, temperature), key)
    depth, unrolled = _tokens_per_pass(policy, grammar, rows.each), bool(policy.model.language_model.unstacked)
    cache: Cache
    if unrolled and best_kernel(prefix.keys, policy.model.compute.attention) == "cudnn":
        cache, shorter = FusedCache.after(prefix, group, grammar.length + max(depth, MOST_TOKENS_PER_PASS)), []
        repays = depth < MOST_TOKENS_PER_PASS  # Otherwise a pass already costs little more than reading the weights.
    else:
        # Each token attends to the whole of this cache, so it starts small, and doubles.
        cache, repays = SharedCache.after(prefix, group, 0, unrolled=unrolled), rows.each >= LEAST_COMPACTED
        shorter = [it for it in (grammar.length // 4, grammar.length // 2) if it >= FIRST_CAPACITY]
    compacted = rows.each // COMPACTION if repays and grammar.length > 2 * FIRST_CAPACITY else 0

    def run(loop: _Loop, context: Context, capacity: int, depth: int, leaving: int) -> _Loop:
        """Until the cache is full, or no shard has more than `leaving` unfinished answers."""

        def goes_on(loop: _Loop) -> Bool[Array, ""]:
            most = loop.unfinished.reshape(rows.shards, -1).sum(-1).max()
            return (most > leaving) & (loop.cache.filled.max(where=loop.unfinished, initial=0) + depth <= capacity)

        loop = loop._replace(cache=loop.cache.grown(capacity))
        with jax.named_scope(DECODE_LOOP):
            return jax.lax.while_loop(goes_on, functools.partial(advance, context, depth), loop)

    loop = _start(policy, cache, grammar, shape, with_probs)
    for length in [*shorter, grammar.length]:
        loop = run(loop, context, length + depth - 1, depth, compacted)
    answers = loop.answers
    if compacted:
        kept, depth = rows.first(loop.unfinished, compacted), max(depth, _tokens_per_pass(policy, grammar, compacted))
        few = _Loop(kept.take(answers), loop.cache.taken(kept.take, kept.take_prompts), loop.passes)
        few = run(few, kept.take_prompts(context), grammar.length + depth - 1, depth, 0)
        answers = kept.put(answers, few.answers)
    return Samples.decode(grammar, *answers.chosen)._replace(
        built=jax.tree.map(lambda built: built[:, None].repeat(group, 1), context.conditioning.built),
        positions_run=answers.positions_run,
        symbol_probs=answers.symbol_probs,
    )


def _start(policy: Policy, cache: Cache, grammar: AnswerGrammar, shape: tuple[int, int], with_probs: bool) -> _Loop:
    padding = constrain(jnp.full((*shape, grammar.length), policy.tokens.pad, jnp.int32), "batch")
    answers = _Answers(
        chosen=Choice(padding, *[jnp.zeros_like(padding, jnp.float32)] * 2),
        symbol_probs=jnp.zeros((*padding.shape, len(CLASSES)), jnp.float32) if with_probs else None,
        recent=jnp.full((*shape, 2), policy.tokens.template.tail[-1], jnp.int32),
        state=grammar.start(shape),
        positions_run=jnp.zeros(shape, jnp.int32),
    )
    return _Loop(answers, cache, jnp.int32(0))


def _tokens_per_pass(policy: Policy, grammar: AnswerGrammar, answers: int) -> int:
    """As many as keep a pass within about twice the time of reading the weights. Short answers would not repay them."""
    in_all = 0 if grammar.length <= FIRST_CAPACITY else 32 if on_cpu() else 128
    return policy.model.compute.tokens_per_pass or min(max(in_all // answers, 1), MOST_TOKENS_PER_PASS)


def _advance(
    policy: Policy,
    grammar: AnswerGrammar,
    next_token: NextToken,
    key: PRNGKeyArray | None,
    context: Context,
    depth: int,
    loop: _Loop,
) -> _Loop:
    """One pass of the decoder, which adds from 1 to `depth` tokens to each unfinished answer."""
    (answers, cache, passes), offsets = loop, jnp.arange(depth)[None, None]
    speculation, places = speculate(grammar, answers.state, answers.recent, depth), cache.filled[..., None] + offsets
    previous = jnp.concatenate([answers.recent[..., 1:], speculation.tokens[..., :-1]], axis=-1)
    inputs = policy.decoder_inputs(context, previous, places, grammar.tile(speculation.states))
    hidden, extended = policy.model.decode_step(cache, *inputs)
    pass_key = None if key is None else jax.random.fold_in(key, passes)
    choice = next_token.choose(jax.lax.collapse(hidden, 1, 3), jax.lax.collapse(speculation.allowed, 1, 3), pass_key)
    choice = jax.tree.map(lambda field: field.reshape(places.shape), choice)

    wrong = choice.token != speculation.tokens
    is_kept = (wrong.cumsum(-1) == wrong) & (speculation.states.phase != DONE) & (places < grammar.length)
    count = is_kept.sum(-1, dtype=jnp.int32)

    def last_kept(field: Array) -> Array:
        return jnp.take_along_axis(field, jnp.maximum(count - 1, 0)[..., None], axis=-1)[..., 0]

    def append(whole: Array, new: Array) -> Array:
        put = jax.vmap(jax.vmap(lambda whole, at, new: whole.at[at].set(new, mode="drop")))
        return put(whole, jnp.where(is_kept, places, grammar.length), new)

    probs = None if answers.symbol_probs is None else next_token.symbol_probs(hidden, speculation.allowed)
    chosen, probs = jax.tree.map(append, (answers.chosen, answers.symbol_probs), (choice, probs))
    state = grammar.step(jax.tree.map(last_kept, speculation.states), token := last_kept(choice.token))
    answers = _Answers(chosen, probs, jnp.stack([last_kept(previous), token], -1), state, answers.positions_run + depth)
    return _Loop(answers, extended._replace(filled=cache.filled + count), passes + 1)


def for_sampling(policy: Policy) -> Policy:
    """A copy whose decoder and head are cast and gathered once, since each token reads all of them."""
    policy, compute = jax.tree.map(lambda array: array, policy), policy.model.compute
    unrolls = compute.unroll_decoding
    if unrolls is None:  # A CPU takes minutes to compile many layers.
        unrolls = not on_cpu() or policy.model.config.text.num_hidden_layers <= SHALLOW
    if unrolls:
        merge_adapters(policy.model.language_model.layers)
    for _, weight in nnx.iter_graph([policy.model.language_model, policy.model.lm_head]):
        if hasattr(weight, "input_rank") or "vocab" in getattr(weight, "axes", ()):
            weight.set_value(weight[...].astype(compute.dtype))
        if hasattr(weight, "axes") and compute.sampling_weights != "sharded":
            weight.set_value(gather_weight(weight)[...])
    if unrolls:
        policy.model.language_model.unstack()
    return policy
