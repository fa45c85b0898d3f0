"""The feed: each mask token is shown its tile's features, and each other token a summary of all tiles."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from quakecd.codec.alphabet import TILE
from quakecd.train.models.layers import Linear, Probe, RMSNorm
from quakecd.train.policy.conditioners.base import (
    Conditioning,
    Keys,
    Labels,
    Layout,
    LeafLogits,
    TileFeatures,
    by_leaf,
    leaf_cross_entropy,
)
from quakecd.train.policy.conditioners.options import TileOptions
from quakecd.train.policy.conditioners.tile_features import TileConditioner, both_dates
from quakecd.train.policy.prompt import Prompt

CELLS = 3
"""Along each side of a summary."""
FEATURES = 12
ALARM_WEIGHT, LOCATION_WEIGHT = 0.2, 0.05


class FeedConditioner(TileConditioner):
    """Its head, its feed and its summary can each be left out."""

    def __init__(self, options: TileOptions, layout: Layout, rngs: nnx.Rngs) -> None:
        super().__init__(options, layout, rngs)
        inputs, width = 2 * self.channels, layout.width
        self.leaf_head = LeafHead(inputs, width, layout.leaves_per_tile, rngs) if options.head else None
        self.tile_feed = Linear(inputs, width, ("embed", "mlp"), rngs, bias=False) if options.feed else None
        self.scene_summary = SceneSummary(inputs, width, rngs) if options.summary else None
        self.locator = Locator(self.channels, layout.codec.height // TILE, rngs) if options.locate else None

    @property
    def judges(self) -> list[nnx.Module | None]:
        return [*super().judges, self.leaf_head, self.locator, self.scene_summary and self.scene_summary.alarm]

    def condition(
        self, tiles: TileFeatures, prompt: Prompt, labels: Labels | None = None, keys: Keys | None = None
    ) -> Conditioning:
        by_tile = jax.lax.collapse(self.tile_feed(both_dates(tiles)), 1, 3) if self.tile_feed else None
        return Conditioning(by_tile, self.scene_summary(tiles) if self.scene_summary else None)

    def leaf_logits(self, tiles: TileFeatures, prompt: Prompt) -> LeafLogits:
        assert self.leaf_head is not None
        return self.leaf_head(tiles)

    def leaf_losses(self, tiles: TileFeatures, prompt: Prompt, labels: Labels, weights: Array) -> Float[Array, "batch"]:
        """Against the leaves that the answer must spell; and any summary's, tile by tile."""
        codec = dataclasses.replace(self.layout.codec, height=prompt.side, width=prompt.side)
        leaves = codec.leaves(labels.masks).astype(jnp.float32)
        losses = leaf_cross_entropy(self.leaf_logits(tiles, prompt), leaves, labels, weights)
        if self.locator is not None:
            losses += LOCATION_WEIGHT * self.locator.losses(tiles)
        if self.scene_summary is None:
            return losses

        def by_tile(leaves: Array) -> Array:
            side = self.layout.leaves_per_tile
            return leaves.reshape(len(leaves), -1, side, leaves.shape[-1] // side, side).max((2, 4))

        labels = labels._replace(pseudo_labels=jax.tree.map(by_tile, labels.pseudo_labels))
        alarms = self.scene_summary.alarms(tiles)
        return losses + ALARM_WEIGHT * leaf_cross_entropy(alarms, by_tile(leaves), labels, jnp.ones_like(weights))


class LeafHead(nnx.Module):
    """Teaches the layers below it to find change. Predictions never come from it."""

    def __init__(self, inputs: int, width: int, leaves_per_side: int, rngs: nnx.Rngs) -> None:
        self.hidden = Linear(inputs, width, ("embed", "mlp"), rngs)
        self.output = Linear(width, leaves_per_side**2, ("mlp", None), rngs)
        self.side = leaves_per_side

    def __call__(self, tiles: TileFeatures) -> LeafLogits:
        return by_leaf(self.output(jax.nn.gelu(self.hidden(both_dates(tiles)))).astype(jnp.float32), self.side)


class Locator(nnx.Module):
    """Teaches the tower to write each tile's row and column into its token. A pretrained tower does so already."""

    def __init__(self, inputs: int, tiles_per_side: int, rngs: nnx.Rngs) -> None:
        self.output = Linear(inputs, 2 * tiles_per_side, ("embed", None), rngs)

    def losses(self, tiles: TileFeatures) -> Float[Array, "batch"]:
        logits = self.output(tiles).astype(jnp.float32).reshape(*tiles.shape[:-1], 2, -1)
        places = jnp.broadcast_to(np.indices(tiles.shape[2:4]).transpose(1, 2, 0), logits.shape[:-1])
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), places[..., None], -1).mean((1, 2, 3, 4, 5))


class SceneSummary(nnx.Module):
    """One vector for the window: how much each ninth of it seems to have changed, and a few means over all tiles."""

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
        regions = np.pad(np.kron(in_cell, in_cell), [(0, 0), (0, 1)], constant_values=True)  # And the whole window.
        by_region = jax.lax.collapse(alarms, 1)[..., None] * regions[None]
        means = jnp.tanh(self.features(self.norm(both_dates(tiles)))).mean((1, 2))
        found = jnp.concatenate([2 * by_region.max(1) - 1, jnp.log1p(by_region.sum(1))], axis=-1)
        return self.output(jnp.concatenate([found.astype(means.dtype), means], axis=-1))
