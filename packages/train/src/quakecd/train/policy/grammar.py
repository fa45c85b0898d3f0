"""What an answer may say next: a trace, then a mask, then the end. Sampler and trainer both ask here."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from quakecd.codec import Automaton, Codec
from quakecd.codec.alphabet import BAR, FOREIGN, OPEN, PAD, SIZE
from quakecd.codec.automaton import State
from quakecd.train.policy.settings import Decoding
from quakecd.train.policy.tokens import Tokens

TRACE, MASK, DONE = range(3)

# Tokens come in a few kinds: the codec's symbols, where FOREIGN stands for all ordinary text, and then these.
THINK, END_THINK, END = range(SIZE, SIZE + 3)
KINDS = np.arange(END + 1)


class Progress(NamedTuple):
    phase: Int[Array, "*batch"]
    spent: Int[Array, "*batch"]
    """Tokens written in this phase."""
    grammar: State


@dataclasses.dataclass(frozen=True)
class Phases:
    """An answer is `<think>TRACE</think><seg>MASK</seg>` and the end token. Trace and mask each have a budget."""

    tokens: Tokens
    codec: Codec
    decoding: Decoding

    @property
    def automaton(self) -> Automaton:
        return Automaton(self.codec)

    @property
    def mask_budget(self) -> int:
        return min(self.decoding.mask_budget, self.codec.max_length)

    @property
    def length(self) -> int:
        """The most tokens in an answer."""
        return (self.decoding.trace_budget + 2 if self.decoding.trace_budget else 0) + self.mask_budget + 1

    def start(self, shape: tuple[int, ...]) -> Progress:
        phase = jnp.full(shape, TRACE if self.decoding.trace_budget else MASK, jnp.int32)
        return Progress(phase, jnp.zeros(shape, jnp.int32), self.automaton.start(shape))

    def step(self, progress: Progress, ids: Int[Array, "*batch"]) -> Progress:
        symbol = self.tokens.vocabulary.to_symbols(ids)
        leaves_trace = (progress.phase == TRACE) & ((ids == self.tokens.end_think) | (symbol == OPEN))
        phase = jnp.where(leaves_trace, MASK, progress.phase)
        spent = jnp.where(leaves_trace, symbol == OPEN, progress.spent + 1)
        ends = (ids == self.tokens.end) | ((phase == MASK) & (spent > self.mask_budget))
        in_mask = (symbol == OPEN) | (self.tile(progress) >= 0)
        stepped = self.automaton.step(progress.grammar, symbol)
        grammar = jax.tree.map(lambda new, old: jnp.where(in_mask, new, old), stepped, progress.grammar)
        return Progress(jnp.where(ends, DONE, phase), spent, grammar)

    def follow(self, ids: Int[Array, "*batch length"]) -> Progress:
        """The progress before each token of whole answers."""
        start = self.start(ids.shape[:-1])
        _, before = jax.lax.scan(lambda now, token: (self.step(now, token), now), start, jnp.moveaxis(ids, -1, 0))
        return jax.tree.map(lambda field: jnp.moveaxis(field, 0, -1), before)

    def tile(self, progress: Progress) -> Int[Array, "*batch"]:
        """The tile that the next token describes, or -1."""
        return self.automaton.tile(progress.grammar)

    def allowed(self, progress: Progress) -> Bool[Array, "*batch kinds"]:
        """The kinds of token that may come next. There is always one."""
        kind = jax.lax.broadcast_to_rank(jnp.asarray(KINDS), progress.phase.ndim + 1)
        phase, spent = progress.phase[..., None], progress.spent[..., None]
        in_trace = in_mask = kind != PAD
        if self.decoding.constrained:
            in_trace = jnp.where(spent == 0, kind == THINK, ((kind >= BAR) & (kind <= FOREIGN)) | (kind == END_THINK))
            legal = self.automaton.legal(progress.grammar, self.mask_budget - progress.spent)
            legal = jnp.pad(legal, [(0, 0)] * progress.phase.ndim + [(0, len(KINDS) - SIZE)])
            in_mask = jnp.where(legal.any(-1, keepdims=True), legal, kind == END)
        in_trace = jnp.where(spent > self.decoding.trace_budget, kind == END_THINK, in_trace)
        return jnp.where(phase == TRACE, in_trace, jnp.where(phase == MASK, in_mask, kind == PAD))
