"""The grammar as a state machine, for holding a sampler to valid masks."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from quakecd.codec import tree
from quakecd.codec.alphabet import BAR, CLOSE, FOREIGN, NEWLINE, OPEN, SIZE, STAR, TILE, ZERO
from quakecd.codec.decoder import NO_STAR

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Bool, Int

    from quakecd.codec.codec import Codec

UNOPENED, INSIDE, CLOSED, DEAD = range(4)
NEVER = 2**29  # More symbols than any budget, yet safe to add to.


class State(NamedTuple):
    """Where a batch of walks stands. A pytree; read it through the `Automaton`."""

    stage: Int[Array, "*batch"]
    row: Int[Array, "*batch"]
    column: Int[Array, "*batch"]
    pending: Int[Array, "*batch"]
    repeat: Int[Array, "*batch"]


@dataclasses.dataclass(frozen=True)
class Automaton:
    """Accepts exactly the sequences that `codec` decodes as valid, less those with counts if it has `runs=False`.

    It is total: an illegal symbol leads to a dead state, which has no tile and no legal symbol. Every method works on
    any batch shape, under `jit`.

    >>> from quakecd.codec import Codec
    >>> codec = Codec(32, 64)
    >>> automaton = Automaton(codec)
    >>> state = automaton.start()
    >>> for symbol in codec.from_text("<seg><BG>"):
    ...     state = automaton.step(state, symbol)
    >>> codec.to_text(automaton.legal(state).nonzero()[0]), int(automaton.remaining(state))
    ('|*', 3)
    """

    codec: Codec

    @property
    def shortest(self) -> int:
        """The length of the shortest valid mask, and so the least budget."""
        columns = self.codec.columns
        row = 3 + len(str(columns)) if self.codec.runs and columns > 1 else 2 * columns
        return self.codec.rows * row + 1

    def start(self, shape: tuple[int, ...] = ()) -> State:
        """The state before <seg>."""
        fields = UNOPENED, 0, 0, tree.root(self.codec.depth), NO_STAR
        return State(*(jnp.full(shape, field, jnp.int32) for field in fields))

    @functools.partial(jax.jit, static_argnums=0)
    def step(self, state: State, symbol: Int[Array, "*batch"]) -> State:
        """The state after one more symbol."""
        codec, symbol = self.codec, symbol.astype(jnp.int32)
        is_node, is_digit = tree.is_node(symbol), (symbol >= ZERO) & (symbol < FOREIGN)
        children = tree.quadrants(symbol)
        end = state.column + jnp.maximum(state.repeat, 1)
        may_end = (state.repeat == NO_STAR) | (state.repeat >= codec.least_count)
        row_full, last_row = end == codec.columns, state.row == codec.rows - 1
        fits = jnp.where(
            state.pending != 0,
            is_node & ((children == 0) | (tree.next_node(state.pending)[0] > 0)),
            ((symbol == STAR) & (state.repeat == NO_STAR) & codec.runs)
            | (is_digit & (state.repeat != NO_STAR) & ((state.repeat > 0) | (symbol != ZERO)))
            | (may_end & (symbol == jnp.where(row_full, jnp.where(last_row, CLOSE, NEWLINE), BAR))),
        )
        pending = jnp.where(is_node, tree.visit(state.pending, children, codec.compact), 0)
        moved = State(
            stage=jnp.where(symbol == CLOSE, CLOSED, state.stage.clip(min=INSIDE)),
            row=state.row + (symbol == NEWLINE).astype(jnp.int32),
            column=jnp.where(symbol == NEWLINE, 0, jnp.where(symbol == BAR, end, state.column)),
            pending=jnp.where(is_node | is_digit | (symbol == STAR), pending, tree.root(codec.depth)),
            repeat=jnp.where(is_digit, 10 * state.repeat + symbol - ZERO, jnp.where(symbol == STAR, 0, NO_STAR)),
        )
        alive = jnp.where(state.stage == UNOPENED, symbol == OPEN, (state.stage == INSIDE) & fits)
        alive &= self._to_end_of_row(moved) < NEVER
        dead = state._replace(stage=jnp.full_like(state.stage, DEAD))
        return jax.tree.map(lambda new, old: jnp.where(alive, new, old), moved, dead)

    @functools.partial(jax.jit, static_argnums=0)
    def legal(self, state: State, budget: Int[ArrayLike, "*#batch"] = NEVER) -> Bool[Array, "*batch symbols"]:
        """Which symbols may come next, if the mask must be closed within `budget` symbols, the next one included."""

        def allows(symbol: Int[Array, ""]) -> Bool[Array, "*batch"]:
            return self.remaining(self.step(state, symbol)) < jnp.minimum(budget, NEVER)

        return jax.vmap(allows, out_axes=-1)(jnp.arange(SIZE))

    @functools.partial(jax.jit, static_argnums=0)
    def remaining(self, state: State) -> Int[Array, "*batch"]:
        """The fewest symbols that finish the mask: 0 once it is closed, and more than any budget when dead."""
        whole_row = self._fresh(jnp.int32(self.codec.columns))
        inside = (
            lax.population_count(state.pending)
            + self._to_end_of_row(state)
            + (self.codec.rows - 1 - state.row) * whole_row
            + 1
        )
        by_stage = [state.stage == UNOPENED, state.stage == INSIDE, state.stage == CLOSED]
        return jnp.select(by_stage, [inside + 1, inside, 0], NEVER)

    def tile(self, state: State) -> Int[Array, "*batch"]:
        """The raster index of the tile that the next symbol describes, or -1 outside the mask.

        A count and a separator belong to the first tile of the run that they end.
        """
        cells = TILE // self.codec.cell
        index = state.row // cells * (self.codec.columns // cells) + state.column // cells
        return jnp.where(state.stage == INSIDE, index, -1)

    def cell(self, state: State) -> Int[Array, "*batch"]:
        """As `tile`, on the codec's own rows and columns."""
        return jnp.where(state.stage == INSIDE, state.row * self.codec.columns + state.column, -1)

    def _fresh(self, tiles: Int[Array, "*batch"]) -> Int[Array, "*batch"]:
        """The fewest symbols for a separator and then `tiles` more tiles; none for none."""
        if not self.codec.runs:
            return 2 * tiles
        digits = sum((tiles >= 10**power).astype(jnp.int32) for power in range(len(str(self.codec.columns))))
        return jnp.where(tiles > 1, 3 + digits, 2 * tiles)

    def _to_end_of_row(self, state: State) -> Int[Array, "*batch"]:
        """The fewest symbols that fill the row once the current tree is complete."""
        room = self.codec.columns - state.column
        starless = state.repeat == NO_STAR
        fewest = jnp.where(starless, self._fresh(room - 1), NEVER)
        if self.codec.runs:
            for digits in range(len(str(self.codec.columns)) + 1):
                # The best use of so many more digits is the largest count that fits.
                lowest = state.repeat.clip(0, room // 10**digits + 1) * 10**digits
                count = jnp.minimum(lowest + 10**digits - 1, room)
                cost = starless.astype(jnp.int32) + digits + self._fresh(room - count)
                fewest = jnp.minimum(
                    fewest, jnp.where((lowest <= room) & (count >= self.codec.least_count), cost, NEVER)
                )
        return fewest
