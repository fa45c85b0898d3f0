"""Our small layers on the two visual tokens of each tile. `TileOptions` says what each is for."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from quakecd.train.model.layers import Linear, RMSNorm
from quakecd.train.model.vision import Sight

CELLS, FEATURES = 3, 32
"""A summary has so many cells along each side, and so many features in each."""


class LeafHead(nnx.Module):
    """Teaches a small vision tower to see change. Predictions never come from it."""

    def __init__(self, width: int, leaves_per_side: int, rngs: nnx.Rngs) -> None:
        self.hidden = Linear(2 * width, width, ("embed", "mlp"), rngs)
        self.output = Linear(width, leaves_per_side**2, ("mlp", None), rngs)
        self.side = leaves_per_side

    def __call__(self, sight: Sight) -> Float[Array, "batch leaf_rows leaf_columns"]:
        logits = self.output(jax.nn.gelu(self.hidden(both_dates(sight)))).astype(jnp.float32)
        batch, rows, columns, _ = logits.shape
        by_tile = logits.reshape(batch, rows, columns, self.side, self.side)
        return by_tile.swapaxes(2, 3).reshape(batch, rows * self.side, -1)


class SceneSummary(nnx.Module):
    """What each ninth of the pair holds, at most and on average, as one vector. It starts at zero."""

    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.norm = RMSNorm(2 * width, 1e-6)
        self.features = Linear(2 * width, FEATURES, ("embed", None), rngs)
        self.output = Linear(2 * CELLS**2 * FEATURES, width, (None, "embed"), rngs, bias=False)
        self.output.weight[...] *= 0

    def __call__(self, sight: Sight) -> Float[Array, "batch width"]:
        features = jax.nn.relu(self.features(self.norm(both_dates(sight))))
        side = features.shape[1]
        in_cell = np.eye(CELLS, dtype=bool)[(2 * np.arange(side) + 1) * CELLS // (2 * side)]
        by_cell = jax.lax.collapse(features, 1, 3)[:, :, None] * np.kron(in_cell, in_cell)[None, :, :, None]
        pooled = jnp.concatenate([by_cell.max(1), by_cell.mean(1) * CELLS**2], axis=-1)
        return self.output(jax.lax.collapse(pooled, 1))


def both_dates(sight: Sight) -> Float[Array, "batch rows columns 2*width"]:
    return jnp.concatenate(jnp.unstack(sight.tokens, axis=1), axis=-1)
