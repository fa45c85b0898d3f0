"""The softmax's denominator. Over Qwen's 151,936 rows it is the largest array of a step, so it is made in pieces."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from quakecd.train.model.layers import project
from quakecd.train.sharding import constrain, shards

NEVER = -1e30
"""The logit of what is ruled out. It is finite, so that it times 0 is 0."""
BLOCK_ROWS = 1024
"""So many rows' logits stay in a CPU's cache."""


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
    Logits are recomputed in the backward pass.
    """
    devices = math.gcd(len(hidden), shards("batch"))
    order = jnp.argsort(~needed.reshape(devices, -1), axis=1)
    count = order.shape[1]
    chunks = -(-count // chunk)

    def pack(array: Array) -> Array:
        by_device = array.reshape(devices, count, -1)
        packed = jnp.take_along_axis(by_device, order[..., None], axis=1)
        padded = jnp.pad(packed, [(0, 0), (0, -count % chunks), (0, 0)])
        return constrain(padded.reshape(devices, chunks, -1, packed.shape[-1]).swapaxes(0, 1), None, "batch")

    tokens = pack(hidden), pack(needed).any((1, 2, 3))

    def over_block(block: tuple[Array, Array]) -> Float[Array, "chunks devices size"]:
        rows, counted = block

        def total(x: Array) -> Array:
            logits = constrain(project(x, rows, jnp.float32), "batch", None, "vocab")
            return jax.nn.logsumexp(jnp.where(counted[None, None], logits / temperature, NEVER), axis=-1)

        def unless_idle(part: tuple[Array, Array]) -> Array:
            x, is_needed = part
            return jax.lax.cond(is_needed, total, lambda x: jnp.zeros(x.shape[:2]), x)

        return jax.lax.map(jax.checkpoint(unless_idle, prevent_cse=False), tokens)

    blocks = block_count(len(table)) if jax.default_backend() == "cpu" and shards("vocab") == 1 else 1
    by_block = jax.lax.map(over_block, (table.reshape(blocks, -1, table.shape[1]), among.reshape(blocks, -1)))
    packed = jax.nn.logsumexp(by_block, axis=0).swapaxes(0, 1).reshape(devices, -1)
    unpacked = jnp.take_along_axis(packed, jnp.argsort(order, axis=1), axis=1)
    return jnp.where(needed, unpacked.reshape(needed.shape), NEVER)


def block_count(rows: int) -> int:
    """The most equal blocks of at least BLOCK_ROWS rows."""
    return max(count for count in range(1, max(1, rows // BLOCK_ROWS) + 1) if rows % count == 0)
