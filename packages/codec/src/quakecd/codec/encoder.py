"""Leaves to symbols. Every symbol that could be written has a fixed slot; the empty slots are then squeezed out."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax.numpy as jnp
from jax import lax

from quakecd.codec import tree
from quakecd.codec.alphabet import BAR, BG, CLOSE, FG, NEWLINE, OPEN, PAD, STAR, ZERO

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Int

    from quakecd.codec.codec import Codec


def encode_leaves(codec: Codec, leaves: Bool[Array, "height width"]) -> Int[Array, "max_length"]:
    """The canonical spelling of one mask."""
    tiles = tree.to_z_order(leaves, codec.depth)
    column = jnp.arange(codec.columns)[None]
    repeats = (column > 0) & (tiles == jnp.roll(tiles, 1, axis=1)).all(-1) & codec.runs

    lead = jnp.where(column > 0, BAR, jnp.full((codec.rows, 1), NEWLINE).at[0].set(OPEN))
    slots = jnp.concatenate([lead[..., None], _trees(codec, tiles), _counts(codec, repeats)], axis=-1)
    slots = jnp.pad(jnp.where(repeats[..., None], PAD, slots).ravel(), (0, 1), constant_values=CLOSE)

    place = jnp.where(slots != PAD, jnp.cumsum(slots != PAD) - 1, codec.max_length)
    return jnp.zeros(codec.max_length, jnp.int32).at[place].set(slots, mode="drop")


def _trees(codec: Codec, tiles: Bool[Array, "rows columns leaves"]) -> Int[Array, "rows columns nodes"]:
    """Each tile's nodes in depth-first order, built from the leaves up."""
    grid = tiles.shape[:2]
    some = full = tiles
    spelt = jnp.where(tiles, FG, PAD)[..., None]
    for level in range(1, codec.depth + 1):
        bits = jnp.dot(some.reshape(*grid, -1, 4).astype(jnp.int32), jnp.array([8, 4, 2, 1]))
        some, full = bits > 0, full.reshape(*grid, -1, 4).all(-1)
        node = jnp.where(full, FG, jnp.where(some, FG + bits, PAD))[..., None]
        children = jnp.where(full[..., None], PAD, spelt.reshape(*full.shape, -1))
        spelt = node if codec.compact and level == 1 else jnp.concatenate([node, children], axis=-1)
    return spelt[:, :, 0].at[..., 0].max(BG)


def _counts(codec: Codec, repeats: Bool[Array, "rows columns"]) -> Int[Array, "rows columns slots"]:
    """The star and the digits of the run that starts at each tile."""
    columns = repeats.shape[1]
    column = jnp.arange(columns)[None]
    ends_run = ~jnp.roll(repeats, -1, axis=1)
    count = (lax.cummin(jnp.where(ends_run, column, columns), axis=1, reverse=True) - column + 1)[..., None]
    powers = 10 ** jnp.arange(len(str(columns)))[None, None, ::-1]
    digits = jnp.where(count >= powers, ZERO + count // powers % 10, PAD)
    return jnp.where(count >= codec.least_count, jnp.concatenate([jnp.full_like(count, STAR), digits], axis=-1), PAD)
