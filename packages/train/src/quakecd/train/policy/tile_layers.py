"""Our small layers on the features of each tile. `TileOptions` says what each is for."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from quakecd.codec.alphabet import TILE
from quakecd.train.models.backbone import ImageFeatures, Images, VisionConfig
from quakecd.train.models.layers import Linear, Probe, RMSNorm
from quakecd.train.models.towers.pair_encoder import PairEncoder, cell_products
from quakecd.train.models.vit import normalise
from quakecd.train.policy.settings import PolicySettings

CELLS = 3
"""Along each side of a summary."""
FEATURES = 12
ENCODER_WIDTH, ENCODER_DEPTH, PATCH_CHANNELS = 96, 3, 8
EMBEDDING_SCALE = 0.125
"""About the deviation of a pretrained decoder's embeddings, which a larger feed would drown."""

TileFeatures = Float[Array, "batch 2 rows columns channels"]


class TileEncoder(PairEncoder):
    """Compares the dates patch by patch, in the middle of the tower. Its last layers have lost where edges lie."""

    def __init__(self, config: VisionConfig, settings: PolicySettings, rngs: nnx.Rngs) -> None:
        features, window = len(settings.tiles.layers) * config.hidden_size, settings.dialect.window
        super().__init__(features, ENCODER_WIDTH, ENCODER_DEPTH, PATCH_CHANNELS, rngs)
        self.patches_per_tile = config.patches_per_side(window) // (window // TILE)
        self.products = cell_products(features, ENCODER_WIDTH, ENCODER_DEPTH)
        self.width = PATCH_CHANNELS * self.patches_per_tile**2

    def __call__(self, features: ImageFeatures, pairs: Images) -> TileFeatures:
        assert features.patches is not None
        colours = jax.image.resize(normalise(pairs), (*features.patches.shape[:-1], 3), "linear")
        patches, colours = (array.astype(features.tokens.dtype) for array in (features.patches, colours))
        return EMBEDDING_SCALE * self.encode(patches, colours, self.patches_per_tile)


class LeafHead(nnx.Module):
    """Teaches the layers below it to find change. Predictions never come from it."""

    def __init__(self, inputs: int, width: int, leaves_per_side: int, rngs: nnx.Rngs) -> None:
        self.hidden = Linear(inputs, width, ("embed", "mlp"), rngs)
        self.output = Linear(width, leaves_per_side**2, ("mlp", None), rngs)
        self.side = leaves_per_side

    def __call__(self, tiles: TileFeatures) -> Float[Array, "batch leaf_rows leaf_columns"]:
        logits = self.output(jax.nn.gelu(self.hidden(both_dates(tiles)))).astype(jnp.float32)
        batch, rows, columns, _ = logits.shape
        by_tile = logits.reshape(batch, rows, columns, self.side, self.side)
        return by_tile.swapaxes(2, 3).reshape(batch, rows * self.side, -1)


class SceneSummary(nnx.Module):
    """One vector for the pair: how much each ninth of it seems to have changed, and a few means over all tiles."""

    def __init__(self, inputs: int, width: int, rngs: nnx.Rngs) -> None:
        self.norm = RMSNorm(inputs, 1e-6)
        self.alarm = Probe(inputs, rngs)
        self.features = Linear(inputs, FEATURES, ("embed", None), rngs)
        self.output = Linear(2 * (CELLS**2 + 1) + FEATURES, width, (None, "embed"), rngs, bias=False)
        self.output.weight[...] *= 2 * width**-0.5  # To the size of a token's embedding.

    def alarms(self, tiles: TileFeatures) -> Float[Array, "batch rows columns"]:
        """Logits that each tile holds change. They have their own loss: a trace has too few words to teach them."""
        return self.alarm(self.norm(both_dates(tiles)))[..., 0].astype(jnp.float32)

    def __call__(self, tiles: TileFeatures) -> Float[Array, "batch width"]:
        alarms = jax.nn.sigmoid(jax.lax.stop_gradient(self.alarms(tiles)))
        side = alarms.shape[1]
        in_cell = np.eye(CELLS, dtype=bool)[(2 * np.arange(side) + 1) * CELLS // (2 * side)]
        regions = np.pad(np.kron(in_cell, in_cell), [(0, 0), (0, 1)], constant_values=True)  # And the whole pair.
        by_region = jax.lax.collapse(alarms, 1)[..., None] * regions[None]
        means = jnp.tanh(self.features(self.norm(both_dates(tiles)))).mean((1, 2))
        found = jnp.concatenate([2 * by_region.max(1) - 1, jnp.log1p(by_region.sum(1))], axis=-1)
        return self.output(jnp.concatenate([found.astype(means.dtype), means], axis=-1))


def both_dates(tiles: TileFeatures) -> Float[Array, "batch rows columns 2*channels"]:
    return jnp.concatenate(jnp.unstack(tiles, axis=1), axis=-1)
