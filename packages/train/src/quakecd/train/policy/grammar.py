"""What an answer may say next: a trace, then a mask, then the end. The sampler and the trainer share it."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from quakecd.codec import Automaton, Codec
from quakecd.codec.alphabet import BAR, FOREIGN, OPEN, PAD, SIZE
from quakecd.codec.automaton import State
from quakecd.train.policy.tokens import NO_TOKEN, Tokens

TRACE, MASK, DONE = range(3)

# Tokens come in a few classes: the codec's symbols, where FOREIGN stands for all ordinary text, and then these.
THINK, END_THINK, END = range(SIZE, SIZE + 3)
CLASSES = np.arange(END + 1)


class AnswerState(NamedTuple):
    phase: Int[Array, "*batch"]
    spent: Int[Array, "*batch"]
    """Tokens written in this phase."""
    mask: State


@dataclasses.dataclass(frozen=True, kw_only=True)
class AnswerGrammar:
    """An answer is `<think>TRACE</think><seg>MASK</seg>` and the end token. Trace and mask each have a budget."""

    tokens: Tokens
    codec: Codec
    constrained: bool
    """If not, any token may come next, and only the budgets end a phase."""
    writes_trace: bool
    trace_limit: int
    mask_limit: int

    @property
    def automaton(self) -> Automaton:
        return Automaton(self.codec)

    @property
    def trace_budget(self) -> int:
        return self.trace_limit if self.writes_trace else 0

    @property
    def mask_budget(self) -> int:
        return min(self.mask_limit, self.codec.max_length)

    @property
    def length(self) -> int:
        """The most tokens in an answer."""
        return (self.trace_budget + 2 if self.writes_trace else 0) + self.mask_budget + 1

    def start(self, shape: tuple[int, ...]) -> AnswerState:
        phase = jnp.full(shape, TRACE if self.writes_trace else MASK, jnp.int32)
        return AnswerState(phase, jnp.zeros(shape, jnp.int32), self.automaton.start(shape))

    def step(self, state: AnswerState, ids: Int[Array, "*batch"]) -> AnswerState:
        symbol = self.tokens.vocabulary.to_symbols(ids)
        leaves_trace = (state.phase == TRACE) & ((ids == self.tokens.end_think) | (symbol == OPEN))
        phase = jnp.where(leaves_trace, MASK, state.phase)
        spent = jnp.where(leaves_trace, symbol == OPEN, state.spent + 1)
        ends = (ids == self.tokens.end) | ((phase == MASK) & (spent > self.mask_budget))
        return AnswerState(jnp.where(ends, DONE, phase), spent, self._step_mask(state.mask, symbol))

    def follow(self, ids: Int[Array, "*batch length"]) -> AnswerState:
        """The state before each token of whole answers. Only the mask's takes a loop, which is dropped if unused."""
        start, symbols = self.start(ids.shape[:-1]), self.tokens.vocabulary.to_symbols(ids)
        _, masks = jax.lax.scan(
            lambda now, it: (self._step_mask(now, it), now), start.mask, jnp.moveaxis(symbols, -1, 0)
        )

        def count_before(flags: Bool[Array, "*batch length"]) -> Int[Array, "*batch length"]:
            return flags.cumsum(-1, dtype=jnp.int32) - flags

        leaves_trace = (ids == self.tokens.end_think) | (symbols == OPEN)
        in_trace = (count_before(leaves_trace) == 0) & self.writes_trace
        spent = jnp.where(in_trace, count_before(in_trace), count_before(~in_trace | (symbols == OPEN)))
        done = (count_before(ids == self.tokens.end) > 0) | (~in_trace & (spent > self.mask_budget))
        phase = jnp.where(done, DONE, jnp.where(in_trace, TRACE, MASK)).astype(jnp.int32)
        return AnswerState(phase, spent, jax.tree.map(lambda field: jnp.moveaxis(field, 0, -1), masks))

    def _step_mask(self, state: State, symbol: Int[Array, "*batch"]) -> State:
        in_mask = (symbol == OPEN) | (self.automaton.tile(state) >= 0)
        return jax.tree.map(lambda new, old: jnp.where(in_mask, new, old), self.automaton.step(state, symbol), state)

    def traces(self, ids: Int[Array, "*batch length"]) -> Int[Array, "*batch slots"]:
        """What each answer says before its mask, without the tags, then NO_TOKEN."""
        tokens, budget = self.tokens, self.trace_budget
        words = jnp.where(ids[..., :1] == tokens.think, ids[..., 1 : budget + 1], ids[..., :budget])
        ends = jnp.isin(words, jnp.array([tokens.end_think, tokens.open_mask, tokens.end, tokens.pad]))
        return jnp.where(ends.cumsum(-1) > 0, NO_TOKEN, words)

    def tile(self, state: AnswerState) -> Int[Array, "*batch"]:
        """The tile that the next token describes, or -1."""
        return self.automaton.tile(state.mask)

    def allowed(self, state: AnswerState) -> Bool[Array, "*batch classes"]:
        """The classes of token that may come next. There is always one."""
        token_class = jax.lax.broadcast_to_rank(jnp.asarray(CLASSES), state.phase.ndim + 1)
        phase, spent = state.phase[..., None], state.spent[..., None]
        in_trace = in_mask = token_class != PAD
        if self.constrained:
            in_trace = jnp.where(
                spent == 0,
                token_class == THINK,
                ((token_class >= BAR) & (token_class <= FOREIGN)) | (token_class == END_THINK),
            )
            legal = self.automaton.legal(state.mask, self.mask_budget - state.spent)
            legal = jnp.pad(legal, [(0, 0)] * state.phase.ndim + [(0, len(CLASSES) - SIZE)])
            in_mask = jnp.where(legal.any(-1, keepdims=True), legal, token_class == END)
        in_trace = jnp.where(spent > self.trace_budget, token_class == END_THINK, in_trace)
        return jnp.where(phase == TRACE, in_trace, jnp.where(phase == MASK, in_mask, token_class == PAD))
