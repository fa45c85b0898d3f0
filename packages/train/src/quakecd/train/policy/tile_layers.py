"""Our small layers on the two visual tokens of each tile. `TileOptions` says what each is for."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from quakecd.train.models.layers import Linear, RMSNorm
from quakecd.train.models.qwen3_vl.vision import Sight

CELLS = 3
"""Along each side of a summary."""
FEATURES = 12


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
    """One vector for the pair: how much each ninth of it seems to have changed, and a few means over all tiles."""

    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.norm = RMSNorm(2 * width, 1e-6)
        self.alarm = Linear(2 * width, 1, ("embed", None), rngs)
        self.features = Linear(2 * width, FEATURES, ("embed", None), rngs)
        self.output = Linear(2 * (CELLS**2 + 1) + FEATURES, width, (None, "embed"), rngs, bias=False)
        self.output.weight[...] *= 2 * width**-0.5  # As loud as a token's embedding.

    def alarms(self, sight: Sight) -> Float[Array, "batch rows columns"]:
        """Logits that each tile holds change. They have their own loss: a trace has too few words to teach them."""
        return self.alarm(self.norm(both_dates(sight)))[..., 0].astype(jnp.float32)

    def __call__(self, sight: Sight) -> Float[Array, "batch width"]:
        alarms = jax.nn.sigmoid(jax.lax.stop_gradient(self.alarms(sight)))
        side = alarms.shape[1]
        in_cell = np.eye(CELLS, dtype=bool)[(2 * np.arange(side) + 1) * CELLS // (2 * side)]
        regions = np.pad(np.kron(in_cell, in_cell), [(0, 0), (0, 1)], constant_values=True)  # And the whole pair.
        by_region = jax.lax.collapse(alarms, 1)[..., None] * regions[None]
        means = jnp.tanh(self.features(self.norm(both_dates(sight)))).mean((1, 2))
        found = jnp.concatenate([2 * by_region.max(1) - 1, jnp.log1p(by_region.sum(1))], axis=-1)
        return self.output(jnp.concatenate([found.astype(means.dtype), means], axis=-1))


def both_dates(sight: Sight) -> Float[Array, "batch rows columns 2*width"]:
    return jnp.concatenate(jnp.unstack(sight.tokens, axis=1), axis=-1)
