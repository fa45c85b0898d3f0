"""Cheap guesses at an answer's next tokens, for speculative decoding. A wrong guess costs time, and changes nothing."""

import dataclasses
from collections import Counter
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from quakecd.codec import tree
from quakecd.codec.alphabet import BAR, BG, CLOSE, FG, FOREIGN, NEWLINE, OPEN, STAR, ZERO
from quakecd.train.distributed.sharding import on_cpu
from quakecd.train.policy.grammar import CLASSES, TRACE, AnswerGrammar, AnswerState

_PREFERENCE = np.zeros(len(CLASSES), np.int32)
_PREFERENCE[ZERO:FOREIGN] = np.arange(1, 11)
_PREFERENCE[[FG, OPEN, CLOSE, BAR, NEWLINE]] = 11


class Speculation(NamedTuple):
    """For the next few positions of each answer, if every guess before them is right."""

    tokens: Int[Array, "batch group *depth"]
    states: AnswerState
    allowed: Bool[Array, "batch group *depth classes"]


def speculate(
    grammar: AnswerGrammar, state: AnswerState, recent: Int[Array, "batch group 2"], depth: int
) -> Speculation:
    """A forced token is always guessed. Otherwise a trace follows the template, and a mask is plain."""
    constrained = dataclasses.replace(grammar, constrained=True)

    def one(now: tuple[AnswerState, Array], _: None) -> tuple[tuple[AnswerState, Array], Speculation]:
        state, recent = now
        token = _plainest(grammar, state, recent[..., 1], legal := constrained.allowed(state))
        if grammar.writes_trace and grammar.tokens.phrases:
            token = jnp.where((state.phase == TRACE) & legal[..., FOREIGN], _usual_word(grammar, recent), token)
        after = grammar.step(state, token), jnp.stack([recent[..., 1], token], axis=-1)
        return after, Speculation(token, state, legal if grammar.constrained else grammar.allowed(state))

    if depth == 1:
        return jax.tree.map(lambda it: it[:, :, None], Speculation(recent[..., 1], state, grammar.allowed(state)))
    _, guesses = jax.lax.scan(one, (state, recent), length=depth, unroll=not on_cpu())
    return jax.tree.map(lambda it: jnp.moveaxis(it, 0, 2), guesses)


def _plainest(
    grammar: AnswerGrammar,
    state: AnswerState,
    previous: Int[Array, "batch group"],
    legal: Bool[Array, "batch group classes"],
) -> Int[Array, "batch group"]:
    """A tile that is begun is filled, the next is empty, and an empty one runs to the end of its row."""
    ids, classes = grammar.tokens.of_classes, CLASSES[None, None]
    begins_tile = (state.mask.pending == tree.root(grammar.codec.depth))[..., None]
    favoured = ((classes == BG) & begins_tile) | ((classes == STAR) & (previous == ids[BG])[..., None])
    return jnp.asarray(ids)[jnp.where(legal, _PREFERENCE[None, None] + 20 * favoured, -1).argmax(-1)]


def _usual_word(grammar: AnswerGrammar, recent: Int[Array, "batch group 2"]) -> Int[Array, "batch group"]:
    """What most often follows the last two tokens in the template's traces, or else the last one."""
    text = grammar.tokens.phrases
    commonest: dict[tuple[int, int], int] = {}
    for (first, second, third), _ in Counter(zip(text, text[1:], text[2:], strict=False)).most_common():
        commonest.setdefault((first, second), third)
    matches = recent[..., None, :] == np.array([*commonest], np.int32)[None, None]
    return jnp.array([*commonest.values()], jnp.int32)[(2 * matches[..., 1] + matches[..., 0]).argmax(-1)]
