"""A few convolutions over both dates' frozen features, so that each date's tokens already tell what changed.

A single image stands for both dates.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from quakecd.train.models.layers import LayerNorm, Linear
from quakecd.train.models.vit import space_to_depth

Cells = Float[Array, "batch rows columns width"]


class PairEncoder(nnx.Module):
    def __init__(self, features: int, width: int, depth: int, outputs: int, rngs: nnx.Rngs) -> None:
        """It reads `features` channels of each cell on each date, and gives `outputs`."""
        self.trunk_norm = LayerNorm(features)
        self.each_date = Linear(features, width, ("embed", "mlp"), rngs)
        self.both_dates = Linear(3 * width, width, ("mlp", "embed"), rngs)
        self.mixers = nnx.List([Mixer(width, rngs) for _ in range(depth)])
        self.norm = LayerNorm(width)
        self.output = Linear(width + 6, 2 * outputs, ("embed", None), rngs)

    def encode(
        self,
        features: Float[Array, "batch images rows columns features"],
        colours: Float[Array, "batch images rows columns 3"],
        cells: int,
    ) -> Float[Array, "batch images rows//{cells} columns//{cells} channels"]:
        """One vector for each date and each square of `cells` x `cells`."""
        dates = jax.nn.gelu(self.each_date(self.trunk_norm(features)))
        before, after = dates[:, 0], dates[:, -1]
        x = self.both_dates(jnp.concatenate([before, after, abs(after - before)], axis=-1))
        for mixer in self.mixers:
            x += mixer(x)
        # A trace speaks of light and colour, which the layers above learn to ignore.
        x = self.output(jnp.concatenate([self.norm(x), colours[:, 0], colours[:, -1]], axis=-1))
        return jnp.stack([space_to_depth(half, cells) for half in jnp.split(x, 2, axis=-1)[: dates.shape[1]]], axis=1)


class Mixer(nnx.Module):
    """A 3 x 3 convolution. Its weight is kept as a matrix, for Muon and for sharding."""

    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.norm = LayerNorm(width)
        self.linear = Linear(9 * width, width, ("mlp", "embed"), rngs, bias=False)

    def __call__(self, x: Cells) -> Cells:
        kernel = self.linear.weight[...].astype(x.dtype).reshape(x.shape[-1], 3, 3, -1)
        layout = ("NHWC", "OHWI", "NHWC")
        return jax.lax.conv_general_dilated(jax.nn.gelu(self.norm(x)), kernel, (1, 1), "SAME", dimension_numbers=layout)


def cell_products(features: int, width: int, depth: int) -> int:
    """The encoder's multiply-adds for each cell of a pair."""
    return 2 * features * width + (3 + 9 * depth) * width**2
