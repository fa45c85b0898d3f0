"""The rule-based mask reward, R_q."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from quakecd.codec.alphabet import Status
from quakecd.codec.arrays import as_masks, as_sequences, totals
from quakecd.codec.codec import Codec, count_pixels
from quakecd.codec.decoder import decode_leaves

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Bool, Float, Int, Integer


def mask_reward(
    codec: Codec,
    symbols: Int[ArrayLike, "*batch length"],
    true_masks: Bool[ArrayLike, "*#batch height width"],
    alpha: float = 0.3,
    beta: float = 0.7,
    *,
    known: Bool[ArrayLike, "*#batch height width"] | None = None,
    gate: bool = True,
) -> Float[Array, "*batch"]:
    """`gate * TP / (TP + alpha FP + beta FN)`, in pixels: the Tversky index of each answer, gated by its grammar.

    The gate is 1 for a valid answer, 0.5 for a repaired one and 0 for a failed one. The index is 1 if both masks are
    empty. Batch axes broadcast, so a group of answers can share one true mask.

    Only pixels that are `known` count. With `gate=False` the gate is always 1, and a failed answer is an empty mask.

    >>> from quakecd.codec import Codec
    >>> codec = Codec(32, 64)
    >>> answers = codec.from_text(["<seg><FG>*2</seg>", "<seg><FG>*3</seg>", "<seg><FG>*2"])
    >>> mask_reward(codec, answers, np.ones((32, 64), bool)).tolist()
    [1.0, 0.5, 0.0]
    """
    sequences, masks = as_sequences(symbols, "symbols"), as_masks(true_masks, codec.height, codec.width)
    _check(sequences, masks, alpha, beta)
    if known is None:
        return _reward(codec, sequences, masks, alpha, beta, gated=gate)
    masks, known = jnp.broadcast_arrays(masks, as_masks(known, codec.height, codec.width))
    return _reward(codec, sequences, masks & known, alpha, beta, count_pixels(codec, known, jnp.uint16), gate)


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
    _check(sequences, counts, alpha, beta)
    return _reward(codec, sequences, counts, alpha, beta)


def _check(sequences: Array, truths: Array | np.ndarray, alpha: float, beta: float) -> None:
    for name, weight in (("alpha", alpha), ("beta", beta)):
        if not isinstance(weight, jax.core.Tracer) and not 0 <= weight < math.inf:
            raise ValueError(f"{name} must be a finite number, 0 or more, not {weight!r}")
    try:
        np.broadcast_shapes(sequences.shape[:-1], truths.shape[:-2])
    except ValueError:
        raise ValueError(
            f"the batch axes of the answers, {list(sequences.shape[:-1])}, and of the true masks, "
            f"{list(truths.shape[:-2])}, must be equal or broadcast"
        ) from None


@functools.partial(jax.jit, static_argnames=("codec", "gated"))
def _reward(
    codec: Codec,
    symbols: Int[Array, "*batch length"],
    truths: Bool[Array, "*#batch height width"] | Int[Array, "*#batch leaf_rows leaf_columns"],
    alpha: float,
    beta: float,
    known_counts: Integer[Array, "*#batch leaf_rows leaf_columns"] | None = None,
    gated: bool = True,
) -> Float[Array, "*batch"]:
    # Kept apart from the sums below, the counting runs beside the parser.
    counts = jax.lax.optimization_barrier(count_pixels(codec, truths, jnp.uint16)) if truths.dtype == bool else truths
    leaves, status = decode_leaves(codec, symbols)
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        chosen, counts = jnp.broadcast_arrays(leaves.astype(jnp.int32), counts.astype(jnp.int32))
        areas = codec.leaf**2 if known_counts is None else known_counts.astype(jnp.int32)
        hits, predicted, true = totals(chosen * counts, chosen * areas, counts, axes=2)
        false_alarms, misses = predicted - hits, true - hits
        tversky = jnp.where(hits > 0, hits / (hits + alpha * false_alarms + beta * misses), false_alarms + misses == 0)
        gate = jnp.where(status == Status.VALID, 1.0, jnp.where(status < Status.GRAMMAR_FAILURE, 0.5, 0.0))
        return (gate * tversky if gated else tversky).astype(jnp.float32)
