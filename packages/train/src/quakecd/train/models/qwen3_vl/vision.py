"""The vision tower: pixels to one token for each 32 px tile."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from quakecd.train.distributed.sharding import constrain
from quakecd.train.models.attention import Memory, attend
from quakecd.train.models.layers import LayerNorm, Linear, like, project, rotate, scan_layers, stack
from quakecd.train.models.qwen3_vl.config import FRAMES, MERGE, PATCH, Compute, VisionConfig


class Sight(NamedTuple):
    """What the decoder is given of each image, tile by tile."""

    tokens: Float[Array, "*images rows columns width"]
    deepstack: tuple[Float[Array, "*images rows columns width"], ...]
    """From the middle of the tower; one to be added after each of the decoder's first layers."""


class VisionTower(nnx.Module):
    def __init__(self, config: VisionConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        self.patch_embed = PatchEmbedding(config.hidden_size, rngs)
        self.pos_embed = PositionTable(config)
        self.blocks = stack(lambda rngs: Block(config, rngs), config.depth, rngs)
        self.merger = Merger(config, config.hidden_size, rngs)
        self.deepstack_merger_list = nnx.List(
            [Merger(config, config.hidden_size * MERGE**2, rngs) for _ in config.deepstack_visual_indexes]
        )

    def __call__(self, pixels: Float[Array, "*images height width 3"], compute: Compute) -> Sight:
        *images, height, width, _ = pixels.shape
        rows, columns = height // PATCH, width // PATCH
        x = self.patch_embed(to_patches(pixels.astype(compute.dtype).reshape(-1, height, width, 3)))
        x += self.pos_embed(rows, columns).astype(x.dtype)
        angles = self._angles(rows, columns)

        def run(x: Array, block: Block) -> tuple[Array, Array]:
            x = block(constrain(x, "batch"), angles, compute)
            return x, x

        x, by_depth = scan_layers(run, x, self.blocks, compute)
        taps = zip(self.deepstack_merger_list, self.config.deepstack_visual_indexes, strict=True)
        sight = Sight(self.merger(x), tuple(merger(by_depth[depth]) for merger, depth in taps))
        return jax.tree.map(lambda tokens: tokens.reshape(*images, rows // MERGE, columns // MERGE, -1), sight)

    def _angles(self, rows: int, columns: int) -> Float[Array, "1 1 patches dim/2"]:
        """2-D RoPE: half of the angles follow the patch's row, and half its column."""
        count = self.config.hidden_size // self.config.num_heads // 4
        frequencies = self.config.rope_theta ** -(np.arange(count) / count)
        places = in_block_order(np.indices((rows, columns)).transpose(1, 2, 0)[None])
        return jnp.asarray((places[..., None] * frequencies).reshape(1, 1, rows * columns, -1), jnp.float32)


def in_block_order[T: (Array, np.ndarray)](grid: T) -> T:
    """[images, rows, columns, ...] to [images, patches, ...], with the four patches of each tile side by side."""
    images, rows, columns = grid.shape[:3]
    blocks = grid.reshape(images, rows // MERGE, MERGE, columns // MERGE, MERGE, -1)
    return blocks.swapaxes(2, 3).reshape(images, rows * columns, *grid.shape[3:])


def to_patches(pixels: Float[Array, "images height width 3"]) -> Float[Array, "images patches 16 16 3"]:
    images, height, width, _ = pixels.shape
    return in_block_order(pixels.reshape(images, height // PATCH, PATCH, width // PATCH, PATCH, 3).swapaxes(2, 3))


class PatchEmbedding(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        shape = (width, 3, FRAMES, PATCH, PATCH)
        self.weight = nnx.Param(rngs.normal(shape) * math.prod(shape[1:]) ** -0.5, axes=("embed", *[None] * 4))
        self.bias = nnx.Param(jnp.zeros(width))

    def __call__(self, patches: Float[Array, "images patches 16 16 3"]) -> Float[Array, "images patches width"]:
        # Both frames are the same picture, so their weights are added instead of the pixels repeated.
        weight = self.weight[...].astype(jnp.float32).sum(2).transpose(0, 2, 3, 1)
        x = project(jax.lax.collapse(patches, 2), jax.lax.collapse(weight, 1))
        return x + like(self.bias[...], x)


class PositionTable(nnx.Module):
    """A learned square of positions, stretched over the image: bilinear, with the corners aligned."""

    def __init__(self, config: VisionConfig) -> None:
        self.weight = nnx.Param(jnp.zeros((config.num_position_embeddings, config.hidden_size)), axes=(None, "embed"))

    def __call__(self, rows: int, columns: int) -> Float[Array, "1 patches width"]:
        side = math.isqrt(self.weight.shape[0])
        down, across = (
            np.maximum(0, 1 - abs(np.linspace(0, side - 1, count)[:, None] - np.arange(side))).astype(np.float32)
            for count in (rows, columns)
        )
        table = self.weight[...].astype(jnp.float32).reshape(side, side, -1)
        return in_block_order(jnp.einsum("ri,cj,ijd->rcd", down, across, table, precision="highest")[None])


class Block(nnx.Module):
    def __init__(self, config: VisionConfig, rngs: nnx.Rngs) -> None:
        self.norm1, self.norm2 = LayerNorm(config.hidden_size), LayerNorm(config.hidden_size)
        self.attn = Attention(config, rngs)
        self.mlp = FeedForward(config, rngs)

    def __call__(
        self, x: Float[Array, "images patches width"], angles: Float[Array, "1 1 patches dim/2"], compute: Compute
    ) -> Float[Array, "images patches width"]:
        x += self.attn(self.norm1(x), angles, compute)
        return x + self.mlp(self.norm2(x))


class Attention(nnx.Module):
    def __init__(self, config: VisionConfig, rngs: nnx.Rngs) -> None:
        self.heads = config.num_heads
        self.qkv = Linear(config.hidden_size, 3 * config.hidden_size, ("embed", "heads"), rngs)
        self.proj = Linear(config.hidden_size, config.hidden_size, ("heads", "embed"), rngs)

    def __call__(
        self, x: Float[Array, "images patches width"], angles: Float[Array, "1 1 patches dim/2"], compute: Compute
    ) -> Float[Array, "images patches width"]:
        images, patches, _ = x.shape
        qkv = constrain(self.qkv(x).reshape(images, 1, patches, 3, self.heads, -1), "batch", None, None, None, "heads")
        queries, keys, values = jnp.unstack(qkv, axis=3)
        memory = Memory(rotate(keys, angles), values)
        mixed = attend(rotate(queries, angles), memory, causal=False, kernel=compute.attention)
        return self.proj(mixed.reshape(x.shape))


class FeedForward(nnx.Module):
    def __init__(self, config: VisionConfig, rngs: nnx.Rngs) -> None:
        self.linear_fc1 = Linear(config.hidden_size, config.intermediate_size, ("embed", "mlp"), rngs)
        self.linear_fc2 = Linear(config.intermediate_size, config.hidden_size, ("mlp", "embed"), rngs)

    def __call__(self, x: Float[Array, "images patches width"]) -> Float[Array, "images patches width"]:
        return self.linear_fc2(jax.nn.gelu(constrain(self.linear_fc1(x), "batch", None, "mlp"), approximate=True))


class Merger(nnx.Module):
    """Joins the four patches of a tile. The main merger normalises each patch; DeepStack's, the four together."""

    def __init__(self, config: VisionConfig, normalised: int, rngs: nnx.Rngs) -> None:
        joined = config.hidden_size * MERGE**2
        self.norm = LayerNorm(normalised)
        self.linear_fc1 = Linear(joined, joined, ("embed", "mlp"), rngs)
        self.linear_fc2 = Linear(joined, config.out_hidden_size, ("mlp", "embed"), rngs)

    def __call__(self, x: Float[Array, "images patches width"]) -> Float[Array, "images tiles out_width"]:
        images, patches, _ = x.shape
        x = self.norm(x.reshape(images, -1, self.norm.weight.shape[0])).reshape(images, patches // MERGE**2, -1)
        return self.linear_fc2(jax.nn.gelu(self.linear_fc1(x), approximate=False))
