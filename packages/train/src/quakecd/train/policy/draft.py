"""A first guess at the mask, from the tile features alone, and how it is shown to the decoder.

A trace is written before its mask, so it can only be true of that mask if the decoder knows what it will draw.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, Real, UInt8

from quakecd.data.traces import brief
from quakecd.data.traces.template import NOTICEABLE
from quakecd.train.models.layers import Linear
from quakecd.train.models.vit import space_to_depth
from quakecd.train.policy.tile_layers import TileFeatures

MEASUREMENTS = 1 + 9 + len(brief.STEPS) + 1 + 2 + 2


class Draft(NamedTuple):
    change: Float[Array, "batch rows columns"]
    """For each leaf, the logit that it changed."""
    built: Float[Array, "batch rows columns"]
    """The logit that a change there is something built, not removed."""


class DraftHead(nnx.Module):
    """A linear head for each target. Change is read from the dates' sum and its kind from their difference."""

    def __init__(self, channels: int, leaves_per_side: int, targets: int, rngs: nnx.Rngs) -> None:
        shape = targets, 2, leaves_per_side**2, channels
        self.weight = nnx.Param(0.1 * rngs.normal(shape) * channels**-0.5)
        self.bias = nnx.Param(jnp.full(targets, -2.0))
        self.side = leaves_per_side

    def __call__(self, tiles: TileFeatures, find: Int[Array, "batch"]) -> Draft:
        before, after = jnp.unstack(tiles.astype(jnp.float32), axis=1)
        read = jnp.stack([(before + after) / 2, after - before])
        logits = jnp.einsum("kbrcd,bkld->kbrcl", read, self.weight[...].astype(jnp.float32)[find])
        _, batch, rows, columns, _ = logits.shape
        by_tile = logits.reshape(2, batch, rows, columns, self.side, self.side)
        change, built = by_tile.swapaxes(3, 4).reshape(2, batch, rows * self.side, -1)
        return Draft(change + self.bias[...][find][:, None, None], built)

    def grow(self, targets: int) -> None:
        """A new target starts as a copy of the last."""
        rows = np.minimum(np.arange(targets), self.bias.shape[0] - 1)
        self.weight, self.bias = nnx.Param(self.weight[...][rows]), nnx.Param(self.bias[...][rows])


class DraftFeed(nnx.Module):
    def __init__(self, leaves_per_side: int, width: int, rngs: nnx.Rngs) -> None:
        self.leaves = Linear(2 * leaves_per_side**2, width, (None, "embed"), rngs, bias=False)
        self.whole = Linear(MEASUREMENTS, width, (None, "embed"), rngs, bias=False)
        for linear in (self.leaves, self.whole):
            linear.weight[...] *= 2 * width**-0.5  # To the size of a token's embedding.
        self.side = leaves_per_side

    def by_tile(self, draft: Draft) -> Float[Array, "batch tiles width"]:
        """For the tokens that describe each tile. One curve keeps how sure the draft is, and one which way it leans."""
        curves = jnp.stack([jnp.tanh(draft.change / 4), jax.nn.sigmoid(2 * draft.change)], axis=-1)
        return jax.lax.collapse(self.leaves(space_to_depth(curves, self.side)), 1, 3)

    def summary(
        self,
        leaves: Bool[Array, "batch rows columns"],
        kinds: Real[Array, "batch rows columns"],
        pairs: UInt8[Array, "batch 2 side side 3"],
    ) -> Float[Array, "batch width"]:
        """For the tokens of the trace."""
        return self.whole(measurements(leaves, kinds, pairs))


def measurements(
    leaves: Bool[Array, "batch rows columns"],
    kinds: Real[Array, "batch rows columns"],
    pairs: UInt8[Array, "batch 2 side side 3"],
) -> Float[Array, "batch measurements"]:
    """Whether, where, how much and what kind, each as soft steps where a brief trace changes its words."""
    batch, side, _ = leaves.shape
    leaf, changed = pairs.shape[2] // side, leaves.astype(jnp.float32)
    count = jnp.maximum(changed.sum((1, 2)), 1)[:, None]
    thirds = np.eye(3, dtype=np.float32)[3 * np.arange(side * leaf) // (side * leaf)].reshape(side, leaf, 3).mean(1)
    ninths = jnp.einsum("brc,ri,cj->bij", changed, thirds, thirds).reshape(batch, 9)
    grey = pairs.astype(jnp.float32).reshape(batch, 2, side, leaf, side, -1).mean((3, 5))
    built, removed, shift = (
        (changed * values).sum((1, 2))[:, None] / count for values in (kinds > 0, kinds < 0, grey[:, 1] - grey[:, 0])
    )
    has_kinds = built + removed > 0
    parts = [
        jnp.full((batch, 1), 2.0),
        3 * (ninths / jnp.maximum(ninths.max(-1, keepdims=True), 1e-6)) ** 8,
        _steps(jnp.log(100 * count / side**2), np.log(brief.STEPS), 0.1),
        2.0 * has_kinds,
        has_kinds * _steps(built, np.array([1 - brief.MOSTLY, brief.MOSTLY]), 0.05),
        ~has_kinds * _steps(shift, np.array([-NOTICEABLE, NOTICEABLE]), 2),
    ]
    return jnp.concatenate(parts, axis=-1) * leaves.any((1, 2))[:, None]


def _steps(values: Float[Array, "batch 1"], edges: np.ndarray, width: float) -> Float[Array, "batch edges"]:
    return jnp.tanh((values - edges[None]) / width)
