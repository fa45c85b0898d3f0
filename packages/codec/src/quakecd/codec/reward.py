"""The rule-based mask reward, R_q."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from quakecd.codec.alphabet import Status
from quakecd.codec.arrays import as_sequences, totals
from quakecd.codec.decoder import decode_leaves

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Bool, Float, Int

    from quakecd.codec.codec import Codec


def mask_reward(
    codec: Codec,
    symbols: Int[ArrayLike, "*batch length"],
    true_masks: Bool[ArrayLike, "*#batch height width"],
    alpha: float = 0.3,
    beta: float = 0.7,
) -> Float[Array, "*batch"]:
    """`gate * TP / (TP + alpha FP + beta FN)`, in pixels: the Tversky index of each answer, gated by its grammar.

    The gate is 1 for a valid answer, 0.5 for a repaired one and 0 for a failed one. The index is 1 if both masks are
    empty. Batch axes broadcast, so a group of answers can share one true mask.

    >>> from quakecd.codec import Codec
    >>> codec = Codec(32, 64)
    >>> answers = codec.from_text(["<seg><FG>*2</seg>", "<seg><FG>*3</seg>", "<seg><FG>*2"])
    >>> mask_reward(codec, answers, np.ones((32, 64), bool)).tolist()
    [1.0, 0.5, 0.0]
    """
    return leaf_reward(codec, symbols, codec.leaf_counts(true_masks), alpha, beta)


def leaf_reward(
    codec: Codec,
    symbols: Int[ArrayLike, "*batch length"],
    true_counts: Int[ArrayLike, "*#batch leaf_rows leaf_columns"],
    alpha: float = 0.3,
    beta: float = 0.7,
) -> Float[Array, "*batch"]:
    """Exactly `mask_reward`, from `codec.leaf_counts(true_masks)`, which can be computed once and kept."""
    sequences, counts = as_sequences(symbols, "symbols"), as_sequences(true_counts, "true_counts")
    grid = (codec.height // codec.leaf, codec.width // codec.leaf)
    if counts.shape[-2:] != grid:
        raise ValueError(f"true_counts must have shape [..., {grid[0]}, {grid[1]}], not {list(counts.shape)}")
    for name, weight in (("alpha", alpha), ("beta", beta)):
        if not isinstance(weight, jax.core.Tracer) and not 0 <= weight < math.inf:
            raise ValueError(f"{name} must be a finite number, 0 or more, not {weight!r}")
    try:
        np.broadcast_shapes(sequences.shape[:-1], counts.shape[:-2])
    except ValueError:
        raise ValueError(
            f"the batch axes of the answers, {list(sequences.shape[:-1])}, and of the true masks, "
            f"{list(counts.shape[:-2])}, must be equal or broadcast"
        ) from None
    return _reward(codec, sequences, counts, alpha, beta)


@functools.partial(jax.jit, static_argnames="codec")
def _reward(
    codec: Codec,
    symbols: Int[Array, "*batch length"],
    counts: Int[Array, "*#batch leaf_rows leaf_columns"],
    alpha: float,
    beta: float,
) -> Float[Array, "*batch"]:
    leaves, status = decode_leaves(codec, symbols)
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        chosen, counts = jnp.broadcast_arrays(leaves.astype(jnp.int32), counts)
        hits, predicted, true = totals(chosen * counts, chosen * codec.leaf**2, counts, axes=2)
        false_alarms, misses = predicted - hits, true - hits
        tversky = jnp.where(hits > 0, hits / (hits + alpha * false_alarms + beta * misses), false_alarms + misses == 0)
        gate = jnp.where(status == Status.VALID, 1.0, jnp.where(status < Status.GRAMMAR_FAILURE, 0.5, 0.0))
        return (gate * tversky).astype(jnp.float32)
