"""A tile's quadtree: the Z-order of its leaves, and a depth-first walk that fits in one integer.

A node's *level* is its height above the leaves, so it covers `4 ** level` of them. The walk keeps the nodes that are
promised but not yet read as a bit set, `pending`: bit `4 * level + quadrant`. The next node is always the lowest bit.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax.numpy as jnp
from jax import lax

from quakecd.codec.alphabet import BAR, BG, FG

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Int, Shaped


def root(depth: int) -> int:
    """The pending nodes at the start of a tile."""
    return 1 << 4 * depth


def is_node(symbol: Int[Array, ""]) -> Bool[Array, ""]:
    return (symbol >= BG) & (symbol < BAR)


def quadrants(symbol: Int[Array, ""]) -> Int[Array, ""]:
    """The quadrants that a <Qabcd> sets, the first in the lowest bit; 0 for any other symbol."""
    bits = jnp.where((symbol > FG) & (symbol < BAR), symbol - FG, 0)
    return (bits >> 3) | (bits >> 1 & 2) | (bits << 1 & 4) | (bits << 3 & 8)


def next_node(pending: Int[Array, ""]) -> tuple[Int[Array, ""], Int[Array, ""]]:
    """The level and the quadrant of the node that comes next."""
    lowest = lax.population_count(~pending & (pending - 1))
    return lowest >> 2, lowest & 3


def visit(pending: Int[Array, ""], children: Int[Array, ""], compact: bool) -> Int[Array, ""]:
    """Takes the next node off `pending`, and puts on those of its children that are spelt out."""
    level, _ = next_node(pending)
    spelt_out = level > int(compact)
    return (pending & (pending - 1)) | jnp.where(spelt_out, children << 4 * (level - 1), 0)


def to_z_order(leaves: Shaped[Array, "height width"], depth: int) -> Shaped[Array, "rows columns leaves"]:
    """Groups a grid of leaves by tile, each tile's in the order that a depth-first walk meets them."""
    rows, columns = leaves.shape[0] >> depth, leaves.shape[1] >> depth
    halves = [2] * depth  # An explicitly sharded array can only be reshaped one axis at a time.
    split = leaves.reshape(rows, *halves, -1).reshape(rows, *halves, columns, *halves)
    interleaved = [axis for bit in range(depth + 1) for axis in (bit, depth + 1 + bit)]
    return split.transpose(interleaved).reshape(rows, columns, 4**depth)


def from_z_order(tiles: Shaped[Array, "rows columns leaves"], depth: int) -> Shaped[Array, "height width"]:
    """The inverse of `to_z_order`."""
    rows, columns, _ = tiles.shape
    split = tiles.reshape(rows, columns, *[2] * (2 * depth))
    separated = [*range(0, split.ndim, 2), *range(1, split.ndim, 2)]
    return split.transpose(separated).reshape(*split.shape[::2], -1).reshape(rows << depth, columns << depth)
