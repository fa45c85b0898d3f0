"""A convolutional vision tower for small models: the start of a pretrained ResNet-18, frozen, then layers of our own.

Unlike Qwen's tower it sees both dates at once, so each date's tokens already tell what changed.
"""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from quakecd.train.distributed.sharding import constrain
from quakecd.train.models.layers import LayerNorm, Linear
from quakecd.train.models.qwen3_vl.config import MERGE, PATCH, Compute
from quakecd.train.models.qwen3_vl.vision import Sight
from quakecd.train.models.towers import resnet

CELLS = PATCH * MERGE // resnet.STRIDE
"""Along each side of a tile."""
FEATURES = 4 * resnet.FINE + resnet.COARSE

type Cells = Float[Array, "batch rows columns width"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvConfig:
    resnet: str = "timm/resnet18.a1_in1k"
    """A name on the Hub, or a folder. It is read once, when a model is made."""
    width: int = 96
    depth: int = 3

    def __post_init__(self) -> None:
        if self.width < 1 or self.depth < 0:
            raise ValueError("width must be 1 or more, and depth 0 or more")

    def flops(self, side: int, *, trained: bool) -> float:
        """For one pair."""
        own = 2 * FEATURES * self.width + (3 + 9 * self.depth) * self.width**2
        return 2 * (side // resnet.STRIDE) ** 2 * (2 * resnet.PRODUCTS + own * (3 if trained else 1))


class ConvTower(nnx.Module):
    def __init__(self, config: ConvConfig, out_width: int, rngs: nnx.Rngs) -> None:
        self.trunk = resnet.Trunk(rngs)
        self.trunk_norm = LayerNorm(FEATURES)
        self.each_date = Linear(FEATURES, config.width, ("embed", "mlp"), rngs)
        self.both_dates = Linear(3 * config.width, config.width, ("mlp", "embed"), rngs)
        self.mixers = nnx.List([Mixer(config.width, rngs) for _ in range(config.depth)])
        self.norm = LayerNorm(config.width)
        self.output = Linear(config.width + 6, 2 * out_width // CELLS**2, ("embed", None), rngs)

    def __call__(self, pixels: Float[Array, "batch 2 height width 3"], compute: Compute) -> Sight:
        images = constrain(jax.lax.collapse(pixels.astype(compute.dtype), 0, 2), "batch")
        fine, coarse = self.trunk(images)
        features = jax.nn.gelu(self.each_date(self.trunk_norm(jnp.concatenate([gather(fine, 2), coarse], axis=-1))))
        before, after = dates(features)
        x = self.both_dates(jnp.concatenate([before, after, abs(after - before)], axis=-1))
        for mixer in self.mixers:
            x += mixer(x)
        # A trace speaks of light and colour, which the layers above learn to ignore.
        block = (1, resnet.STRIDE, resnet.STRIDE, 1)
        colours = jax.lax.reduce_window(images, 0.0, jax.lax.add, block, block, "VALID") / resnet.STRIDE**2
        x = self.output(jnp.concatenate([self.norm(x), *dates(colours)], axis=-1))
        return Sight(jnp.stack([gather(half, CELLS) for half in jnp.split(x, 2, axis=-1)], axis=1), ())


class Mixer(nnx.Module):
    """A 3 x 3 convolution. Its weight is kept as a matrix, for Muon and for sharding."""

    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.norm = LayerNorm(width)
        self.linear = Linear(9 * width, width, ("mlp", "embed"), rngs, bias=False)

    def __call__(self, x: Cells) -> Cells:
        kernel = self.linear.weight[...].astype(x.dtype).reshape(x.shape[-1], 3, 3, -1)
        layout = ("NHWC", "OHWI", "NHWC")
        return jax.lax.conv_general_dilated(jax.nn.gelu(self.norm(x)), kernel, (1, 1), "SAME", dimension_numbers=layout)


def gather(x: Cells, side: int) -> Float[Array, "batch rows/side columns/side side*side*width"]:
    """Each square of cells as one vector."""
    batch, rows, columns, _ = x.shape
    return jax.lax.collapse(x.reshape(batch, rows // side, side, columns // side, side, -1).swapaxes(2, 3), 3)


def dates(x: Float[Array, "2*batch rows columns width"]) -> tuple[Cells, ...]:
    return jnp.unstack(x.reshape(-1, 2, *x.shape[1:]), axis=1)
