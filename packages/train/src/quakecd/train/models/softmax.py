"""The softmax's denominator. Over a large vocabulary it is the largest array of a step, so it is made in pieces."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from quakecd.train.distributed.sharding import constrain, on_cpu, shards

NEVER = -1e30
"""The logit of what is ruled out. It is finite, so that it times 0 is 0."""
BLOCK_ROWS, BLOCK_TOKENS = 1024, 256
"""About so many logits stay in a CPU's cache."""

Blocks = Float[Array, "blocks rows width"]
Chunks = Float[Array, "chunks tokens width"]
Totals = Float[Array, "chunks tokens"]


def log_partition(
    table: Float[Array, "rows width"],
    hidden: Float[Array, "batch *length width"],
    among: Bool[np.ndarray, "rows"],
    needed: Bool[Array, "batch *length"],
    *,
    temperature: float,
    chunk: int,
) -> Float[Array, "batch *length"]:
    """`logsumexp(logits[among] / temperature)` where it is `needed`, and NEVER elsewhere.

    Each device packs the tokens that need it together, and takes at most `chunk` at a time, so padding costs nothing.
    """
    blocks = block_count(len(table)) if on_cpu() and shards("vocab") == 1 else 1
    devices = math.gcd(len(hidden), shards("batch"))
    idle = ~needed.reshape(devices, -1)
    order, count = jnp.argsort(idle, axis=1), idle.shape[1]
    size = math.ceil(count / math.ceil(count / min(chunk, BLOCK_TOKENS if blocks > 1 else chunk)))
    packed = jnp.take_along_axis(hidden.reshape(devices, count, -1), order[..., None], axis=1)
    packed = jnp.pad(packed, [(0, 0), (0, -count % size), (0, 0)]).reshape(devices, -1, size, hidden.shape[-1])
    totals = _totals(
        table.reshape(blocks, -1, table.shape[1]),
        constrain(jax.lax.collapse(packed.swapaxes(0, 1), 1, 3), None, "batch"),
        jnp.asarray(among).reshape(blocks, -1),
        -(-(~idle).sum(1).max() // size),
        temperature,
    )
    by_device = totals.reshape(-1, devices, size).swapaxes(0, 1).reshape(devices, -1)
    unpacked = jnp.take_along_axis(by_device, jnp.argsort(order, axis=1), axis=1)
    return jnp.where(needed, unpacked.reshape(needed.shape), NEVER)


def mean_logit(
    table: Float[Array, "rows width"],
    hidden: Float[Array, "batch *length width"],
    among: Bool[np.ndarray, "rows"],
    *,
    temperature: float,
    chunk: int,
) -> Float[Array, "batch *length"]:
    """The expected logit under the softmax over `among`. About `chunk` tokens on a device have logits at once."""

    @jax.checkpoint
    def at_one_place(x: Float[Array, "batch width"]) -> Float[Array, "batch"]:
        logits = _logits(table.astype(x.dtype), x, jnp.asarray(among), temperature)
        return (jax.nn.softmax(logits) * logits).sum(-1)

    places = hidden.reshape(len(hidden), -1, hidden.shape[-1]).swapaxes(0, 1)
    size = min(max(1, chunk * shards("batch") // len(hidden)), len(places))
    return jax.lax.map(at_one_place, places, batch_size=size).T.reshape(hidden.shape[:-1])


def block_count(rows: int) -> int:
    """The most equal blocks of at least BLOCK_ROWS rows."""
    return max(count for count in range(1, max(1, rows // BLOCK_ROWS) + 1) if rows % count == 0)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def _totals(
    table: Blocks, x: Chunks, among: Bool[Array, "blocks rows"], busy: Int[Array, ""], temperature: float
) -> Totals:
    """Of the first `busy` chunks."""

    def add_block(totals: Totals, block: tuple[Array, Array]) -> tuple[Totals, None]:
        rows, counted = block[0].astype(x.dtype), block[1]

        def add_chunk(index: Array, totals: Totals) -> Totals:
            part = jax.nn.logsumexp(_logits(rows, x[index], counted, temperature), axis=-1)
            return totals.at[index].set(jnp.logaddexp(totals[index], part))

        return jax.lax.fori_loop(0, busy, add_chunk, totals), None

    return jax.lax.scan(add_block, jnp.full(x.shape[:-1], NEVER, jnp.float32), (table, among))[0]


def _forward(*arguments: Any) -> tuple[Totals, Any]:
    totals = _totals(*arguments)
    return totals, (*arguments[:-1], totals)


def _backward(temperature: float, saved: Any, grads: Totals) -> tuple[Blocks, Chunks, None, None]:
    """The gradient of a logit is its probability. Logits are made again, piece by piece."""
    table, x, among, busy, totals = saved

    def over_block(x_grads: Chunks, block: tuple[Array, Array]) -> tuple[Chunks, Array]:
        rows, counted = block[0].astype(x.dtype), block[1]

        def over_chunk(index: Array, sums: tuple[Chunks, Array]) -> tuple[Chunks, Array]:
            probs = jnp.exp(_logits(rows, x[index], counted, temperature) - totals[index][..., None])
            logit_grads = (probs * (grads[index] / temperature)[..., None]).astype(x.dtype)
            logit_grads = jax.lax.optimization_barrier(logit_grads)  # Or XLA computes them twice.
            chunk_grads = jnp.dot(logit_grads, rows, preferred_element_type=jnp.float32)
            row_grads = jnp.dot(x[index].T, logit_grads, preferred_element_type=jnp.float32)
            return sums[0].at[index].set(sums[0][index] + chunk_grads), sums[1] + constrain(row_grads, "embed", "vocab")

        x_grads, row_grads = jax.lax.fori_loop(0, busy, over_chunk, (x_grads, jnp.zeros(rows.T.shape)))
        return x_grads, row_grads.T.astype(table.dtype)

    x_grads, table_grads = jax.lax.scan(over_block, jnp.zeros_like(x, jnp.float32), (table, among))
    return table_grads, x_grads.astype(x.dtype), None, None


_totals.defvjp(_forward, _backward)


def _logits(
    rows: Float[Array, "rows width"], x: Float[Array, "tokens width"], counted: Array, temperature: float
) -> Float[Array, "tokens rows"]:
    logits = constrain(jnp.dot(x, rows.T, preferred_element_type=jnp.float32), "batch", "vocab")
    return jnp.where(counted[None], jax.lax.optimization_barrier(logits) / temperature, NEVER)
