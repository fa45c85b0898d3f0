"""Symbols to leaves: a forgiving parser that reads one symbol of every sequence at a time."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from quakecd.codec import tree
from quakecd.codec.alphabet import BAR, BG, CLOSE, FOREIGN, NEWLINE, OPEN, STAR, ZERO, Status
from quakecd.codec.arrays import CHUNK, by_platform, over_batch, totals

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Int, UInt32

    from quakecd.codec.codec import Codec

NO_STAR = -1
WORD = 32
VALID, DEPTH_OVERFLOW, DIMENSION_MISMATCH, GRAMMAR_FAILURE, TRUNCATED = map(int, Status)


class _Body(NamedTuple):
    """The range from after <seg> through </seg>, which is empty if the wrapper is at fault."""

    symbols: Int[Array, "*batch length"]
    start: Int[Array, "*batch"]
    stop: Int[Array, "*batch"]
    status: Int[Array, "*batch"]


class _Parser(NamedTuple):
    status: Int[Array, ""]
    row: Int[Array, ""]
    column: Int[Array, ""]
    pending: Int[Array, ""]  # See `tree`.
    too_deep: Int[Array, ""]  # Nodes below a leaf that are still to be read and ignored.
    offset: Int[Array, ""]  # The first leaf of the latest node, in Z-order.
    repeat: Int[Array, ""]  # The digits after the star so far, or NO_STAR.
    tile: UInt32[Array, "words"]  # One bit a leaf, in Z-order.


@functools.partial(jax.jit, static_argnames="codec")
def decode_leaves(
    codec: Codec, symbols: Int[Array, "*batch length"]
) -> tuple[Bool[Array, "*batch height width"], Int[Array, "*batch"]]:
    """The leaves and the status of each sequence."""
    axes = symbols.ndim - 1
    if symbols.shape[-1] == 0:
        symbols = jnp.pad(symbols, [(0, 0)] * axes + [(0, 1)])
    bodies = over_batch(_find_body, axes)(symbols)
    together, in_chunks = functools.partial(_parse_together, codec), functools.partial(_parse_in_chunks, codec)
    runs, status = by_platform(bodies, bodies.start, together=together, in_chunks=in_chunks)
    return over_batch(functools.partial(_expand, codec), axes)(runs, status), status


def _find_body(symbols: Int[Array, "length"]) -> _Body:
    length = len(symbols)
    after = jnp.arange(1, length + 1, dtype=jnp.int32)
    is_open, is_close = (symbols == OPEN).astype(jnp.int32), (symbols == CLOSE).astype(jnp.int32)
    opens, closes, start, stop = totals(is_open, is_close, is_open * after, is_close * after, axes=1)
    wrapped = (opens == 1) & (closes == 1) & (start < stop)
    fault = jnp.where((opens == 1) & (closes == 0), TRUNCATED, GRAMMAR_FAILURE)
    status = jnp.where(wrapped, VALID, fault).astype(jnp.int32)
    return _Body(symbols, jnp.where(wrapped, start, length), jnp.where(wrapped, stop, 0), status)


def _parse_together(codec: Codec, bodies: _Body) -> tuple[UInt32[Array, "*batch tiles note"], Int[Array, "*batch"]]:
    """One range for the whole batch keeps the loop's counter a scalar, and skips the padding that all rows share."""
    axes, span = bodies.start.ndim, (bodies.start.min(initial=bodies.symbols.shape[-1]), bodies.stop.max(initial=0))
    # Each step then reads neighbouring bytes. Without the barrier, XLA would undo the transposition.
    columns = lax.optimization_barrier(jnp.moveaxis(bodies.symbols.clip(0, FOREIGN).astype(jnp.uint8), -1, 0))

    def read(index: Int[Array, ""], carry: tuple[_Parser, Array]) -> tuple[_Parser, Array]:
        in_body = (bodies.start <= index) & (index < bodies.stop)
        return over_batch(functools.partial(_read, codec), axes)(*carry, columns[index].astype(jnp.int32), in_body)

    parser, runs = lax.fori_loop(*span, read, over_batch(functools.partial(_begin, codec), axes)(bodies.status))
    return runs[..., :-1, :], parser.status


def _parse_in_chunks(codec: Codec, bodies: _Body) -> tuple[UInt32[Array, "*batch tiles note"], Int[Array, "*batch"]]:
    """A CPU pays for every idle row, so there, answers of like length are parsed together."""
    batch = bodies.start.shape
    order = jnp.argsort(bodies.stop.ravel())
    chunks = jnp.pad(order, (0, -len(order) % CHUNK), mode="edge").reshape(-1, CHUNK)
    flat = jax.tree.map(lambda field: lax.collapse(field, 0, len(batch)), bodies)
    parsed = lax.map(lambda rows: _parse_together(codec, jax.tree.map(lambda field: field[rows], flat)), chunks)
    rank = jnp.zeros_like(order).at[order].set(jnp.arange(len(order))).reshape(batch)
    return jax.tree.map(lambda field: lax.collapse(field, 0, 2)[rank], parsed)


def _begin(codec: Codec, status: Int[Array, ""]) -> tuple[_Parser, UInt32[Array, "tiles+1 note"]]:
    words, zero = -(-(4**codec.depth) // WORD), jnp.zeros_like(status)
    parser = _Parser(
        status=status,
        row=zero,
        column=zero,
        pending=zero + tree.root(codec.depth),
        too_deep=zero,
        offset=zero,
        repeat=zero + NO_STAR,
        tile=jnp.full(words, zero, jnp.uint32),
    )
    return parser, jnp.full((codec.rows * codec.columns + 1, words + 1), zero, jnp.uint32)


def _read(
    codec: Codec, parser: _Parser, runs: UInt32[Array, "tiles+1 note"], symbol: Int[Array, ""], in_body: Bool[Array, ""]
) -> tuple[_Parser, UInt32[Array, "tiles+1 note"]]:
    """Notes each run at its first tile, as its leaves and the column where it ends. The last place is a bin."""
    on_grid = (parser.row < codec.rows) & (parser.column < codec.columns)
    place = jnp.where(on_grid, parser.row * codec.columns + parser.column, len(runs) - 1)
    end = parser.column + jnp.maximum(parser.repeat, 1)
    note = jnp.append(parser.tile, end.astype(jnp.uint32))
    runs = runs.at[place].set(note, mode="promise_in_bounds")  # Written at every symbol; a run's last note stands.
    return jax.tree.map(lambda new, old: jnp.where(in_body, new, old), _advance(codec, parser, symbol), parser), runs


def _advance(codec: Codec, parser: _Parser, symbol: Int[Array, ""]) -> _Parser:
    """Reads one symbol of the body. After a grammar failure only the status has meaning."""
    is_node, is_star, is_digit = tree.is_node(symbol), symbol == STAR, (symbol >= ZERO) & (symbol < FOREIGN)
    ends_row = (symbol == NEWLINE) | (symbol == CLOSE)
    ends_run = ends_row | (symbol == BAR)

    wants_node = (parser.pending | parser.too_deep) != 0
    parses = jnp.where(
        wants_node,
        is_node,
        (is_star & (parser.repeat == NO_STAR))
        | (is_digit & ((parser.repeat > 0) | ((parser.repeat == 0) & (symbol != ZERO))))
        | (ends_run & ((parser.repeat == NO_STAR) | (parser.repeat >= codec.least_count))),
    )

    # Columns and counts saturate just past the row's end, so that no count can wrap around.
    limit = codec.columns + 1
    end = jnp.minimum(parser.column + jnp.maximum(parser.repeat, 1), limit)
    count = jnp.where(is_digit, jnp.minimum(10 * parser.repeat + symbol - ZERO, limit), NO_STAR)
    misfit = (ends_row & (end != codec.columns)) | ((symbol == CLOSE) & (parser.row != codec.rows - 1))

    parser = _read_node(codec, parser, symbol)
    status = jnp.where(parser.too_deep > 0, DEPTH_OVERFLOW, VALID)
    status = jnp.where(parses, jnp.where(misfit, DIMENSION_MISMATCH, status), GRAMMAR_FAILURE)
    return parser._replace(
        status=jnp.maximum(parser.status, status),
        row=parser.row + ends_row.astype(jnp.int32),
        column=jnp.where(ends_row, 0, jnp.where(ends_run, end, parser.column)),
        pending=jnp.where(ends_run, tree.root(codec.depth), parser.pending),
        repeat=jnp.where(is_star, 0, count),
        tile=jnp.where(ends_run, 0, parser.tile),
    )


def _read_node(codec: Codec, parser: _Parser, symbol: Int[Array, ""]) -> _Parser:
    """Walks one node further into the tile, and sets the leaves that it settles. Other symbols change nothing."""
    children = tree.quadrants(symbol)
    ignored = tree.is_node(symbol) & (parser.too_deep > 0)
    placed = tree.is_node(symbol) & ~ignored
    level, quadrant = tree.next_node(parser.pending)
    offset = ((parser.offset >> 2 * level & ~3) | quadrant) << 2 * level

    fills = (symbol != BG) & ((children == 0) | (level == 0))
    pattern = jnp.where(fills, 0xF, jnp.where(codec.compact & (level == 1), children, 0))
    first = offset - WORD * jnp.arange(len(parser.tile))
    block = _low_bits(first + (1 << 2 * level)) & ~_low_bits(first)
    leaves = block & (pattern.astype(jnp.uint32) * 0x11111111)

    buried = jnp.where(ignored | (level == 0), lax.population_count(children), 0)
    return parser._replace(
        pending=jnp.where(placed, tree.visit(parser.pending, children, codec.compact), parser.pending),
        too_deep=parser.too_deep + buried - ignored.astype(jnp.int32),
        offset=jnp.where(placed, offset, parser.offset),
        tile=jnp.where(placed, parser.tile | leaves, parser.tile),
    )


def _low_bits(count: Int[Array, "words"]) -> UInt32[Array, "words"]:
    """Words with their lowest `count` bits set."""
    return jnp.where(count >= WORD, -1, (1 << count.clip(0, WORD - 1)) - 1).astype(jnp.uint32)


def _expand(codec: Codec, runs: UInt32[Array, "tiles note"], status: Int[Array, ""]) -> Bool[Array, "height width"]:
    """Copies each run's tile up to the column where it ends, and unpacks the bits."""
    runs = runs.reshape(codec.rows, codec.columns, -1)
    words, ends = runs[..., :-1], runs[..., -1:]
    for doublings in range((codec.columns - 1).bit_length()):
        widths = [(0, 0), (1 << doublings, 0), (0, 0)]
        words, ends = (jnp.where(ends > 0, part, jnp.pad(part, widths)[:, : codec.columns]) for part in (words, ends))
    column = jnp.arange(codec.columns, dtype=jnp.uint32)[None, :, None]
    words = lax.optimization_barrier(jnp.where((column < ends) & (status < GRAMMAR_FAILURE), words, 0))
    shifts = jnp.arange(min(4**codec.depth, WORD), dtype=jnp.uint32)[None, None, None]
    bits = (words[..., None] >> shifts & 1).astype(bool)
    return tree.from_z_order(bits.reshape(codec.rows, codec.columns, -1), codec.depth)
