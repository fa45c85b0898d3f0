"""The grammar for transformers' `generate`. Tensors are used by their own methods, so torch is never imported."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from quakecd.codec.alphabet import BAR, FOREIGN, OPEN
from quakecd.codec.automaton import INSIDE, UNOPENED, Automaton, State

if TYPE_CHECKING:
    from jaxtyping import Array, Int

    from quakecd.codec.codec import Codec
    from quakecd.codec.vocabulary import Vocabulary


class MaskLogitsProcessor:
    """Holds each answer to some text, then one valid mask, then the end token.

    It serves greedy search, sampling and beam search, for one call of `generate` after another.

    Args:
        codec: The mask's size and dialect.
        vocabulary: The tokenizer's ids for the mask's symbols.
        end_id: The token that ends an answer.
        max_new_tokens: The same as `generate` is given. Every mask is closed, and its answer ended, within it.
        trace_budget: The most tokens of text before the mask.
    """

    def __init__(
        self, codec: Codec, vocabulary: Vocabulary, *, end_id: int, max_new_tokens: int, trace_budget: int = 0
    ) -> None:
        self._automaton, self._vocabulary = Automaton(codec), vocabulary
        least = max(trace_budget, 0) + self._automaton.shortest + 1
        if trace_budget < 0 or max_new_tokens < least:
            raise ValueError(f"trace_budget must be 0 or more, and max_new_tokens at least {least}")
        if end_id in vocabulary.ids[OPEN:]:
            raise ValueError(f"end_id {end_id} is one of the mask's own tokens")
        self._end, self._most, self._trace_budget = end_id, max_new_tokens, trace_budget
        self._rows: dict[tuple[int, ...], int] = {}
        self._state, self._written = self._automaton.start(), 0

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        """`scores[batch, vocabulary]`, at minus infinity for each token that may not follow `input_ids`."""
        self._follow(list(map(tuple, input_ids.tolist())))
        stage = np.asarray(self._state.stage)
        in_trace = (stage == UNOPENED) & (self._written < self._trace_budget)
        legal = np.array(self._automaton.legal(self._state, self._most - self._written - 1))[:, :FOREIGN]
        legal[in_trace, BAR:] = True  # Digits and separators are ordinary text too.

        result = scores + scores.new_tensor(np.where(in_trace, 0, -np.inf)[:, None])
        ids = list(self._vocabulary.ids)
        result[:, ids] = scores[:, ids] + scores.new_tensor(np.where(legal, 0, -np.inf))
        result[:, self._end] = scores[:, self._end] + scores.new_tensor(np.where(stage > INSIDE, 0, -np.inf))
        return result

    def _follow(self, rows: list[tuple[int, ...]]) -> None:
        """Rows are known by their tokens, since beams change places. Rows that continue none begin a new call."""
        if all(row[:-1] in self._rows for row in rows):
            parents, last = np.array([(self._rows[row[:-1]], row[-1]) for row in rows], np.int32).T
            self._state = _step(self._automaton, self._vocabulary, self._state, parents, last)
            self._written += 1
        else:
            self._state, self._written = self._automaton.start((len(rows),)), 0
        self._rows = {row: index for index, row in enumerate(rows)}


@functools.partial(jax.jit, static_argnums=(0, 1))
def _step(
    automaton: Automaton, vocabulary: Vocabulary, state: State, parents: Int[Array, "rows"], ids: Int[Array, "rows"]
) -> State:
    state, symbols = jax.tree.map(lambda field: field[parents], state), vocabulary.to_symbols(ids)
    in_trace = (state.stage == UNOPENED) & (symbols != OPEN)
    return jax.tree.map(functools.partial(jnp.where, in_trace), state, automaton.step(state, symbols))
