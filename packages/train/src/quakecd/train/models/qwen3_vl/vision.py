"""Qwen3-VL's vision tower: pixels to one token for each 32 px tile. Images are never resized."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from quakecd.train.distributed.sharding import constrain
from quakecd.train.models.attention import KeyValues, attend
from quakecd.train.models.backbone import ImageFeatures, Images
from quakecd.train.models.compute import Compute
from quakecd.train.models.layers import LayerNorm, Linear, like, project, rotate, scan_layers, stack
from quakecd.train.models.vit import block_products, join_layers, normalise

PATCH = 16
MERGE = 2
FRAMES = 2
"""A still image is a clip of two equal frames."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class VisionConfig:
    depth: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    out_hidden_size: int
    num_position_embeddings: int
    deepstack_visual_indexes: tuple[int, ...]
    rope_theta: float = 10_000.0

    resizes = False

    def patches_per_side(self, side: int) -> int:
        return side // PATCH

    def tokens_per_side(self, side: int) -> int:
        return side // (PATCH * MERGE)

    def flops(self, side: int) -> float:
        patches, joined = self.patches_per_side(side) ** 2, self.hidden_size * MERGE**2
        blocks = self.depth * block_products(patches, self.hidden_size, self.intermediate_size)
        mergers = (1 + len(self.deepstack_visual_indexes)) * joined * (joined + self.out_hidden_size) / MERGE**2
        return 2 * patches * (3 * PATCH**2 * self.hidden_size + blocks + mergers)


class VisionTower(nnx.Module):
    frozen = ()

    def __init__(self, config: VisionConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        self.patch_embed = PatchEmbedding(config.hidden_size, rngs)
        self.pos_embed = PositionTable(config)
        self.blocks = stack(lambda rngs: Block(config, rngs), config.depth, rngs)
        self.merger = Merger(config, config.hidden_size, rngs)
        self.deepstack_merger_list = nnx.List(
            [Merger(config, config.hidden_size * MERGE**2, rngs) for _ in config.deepstack_visual_indexes]
        )

    def __call__(self, images: Images, compute: Compute, layers: tuple[int, ...] = ()) -> ImageFeatures:
        *leading, height, width, _ = images.shape
        rows, columns = height // PATCH, width // PATCH
        x = self.patch_embed(to_patches(jax.lax.collapse(normalise(images).astype(compute.dtype), 0, 2)))
        x += self.pos_embed(rows, columns).astype(x.dtype)
        angles = self._angles(rows, columns)

        def run(x: Array, block: Block) -> tuple[Array, Array]:
            x = block(constrain(x, "batch"), angles, compute)
            return x, x

        x, by_depth = scan_layers(run, x, self.blocks, compute)
        taps = zip(self.deepstack_merger_list, self.config.deepstack_visual_indexes, strict=True)
        merged = self.merger(x), tuple(merger(by_depth[depth]) for merger, depth in taps)
        tokens, deepstack = jax.tree.map(lambda x: x.reshape(*leading, rows // MERGE, columns // MERGE, -1), merged)
        if not layers:
            return ImageFeatures(tokens, deepstack)
        patches = join_layers([by_depth[layer - 1] for layer in layers])
        in_blocks = patches.reshape(*tokens.shape[:-1], MERGE, MERGE, -1)
        return ImageFeatures(tokens, deepstack, in_blocks.swapaxes(3, 4).reshape(*leading, rows, columns, -1))

    def _angles(self, rows: int, columns: int) -> Float[Array, "1 1 patches angles"]:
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
        weight = rngs.normal(shape) * math.prod(shape[1:]) ** -0.5
        self.weight = nnx.Param(weight, axes=("embed", *[None] * 4), input_rank=4)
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
        self, x: Float[Array, "images patches width"], angles: Float[Array, "1 1 patches angles"], compute: Compute
    ) -> Float[Array, "images patches width"]:
        x += self.attn(self.norm1(x), angles, compute)
        return x + self.mlp(self.norm2(x))


class Attention(nnx.Module):
    def __init__(self, config: VisionConfig, rngs: nnx.Rngs) -> None:
        self.heads = config.num_heads
        self.qkv = Linear(config.hidden_size, 3 * config.hidden_size, ("embed", "heads"), rngs)
        self.proj = Linear(config.hidden_size, config.hidden_size, ("heads", "embed"), rngs)

    def __call__(
        self, x: Float[Array, "images patches width"], angles: Float[Array, "1 1 patches angles"], compute: Compute
    ) -> Float[Array, "images patches width"]:
        images, patches, _ = x.shape
        qkv = constrain(self.qkv(x).reshape(images, 1, patches, 3, self.heads, -1), "batch", None, None, None, "heads")
        queries, keys, values = jnp.unstack(qkv, axis=3)
        own = KeyValues(rotate(keys, angles), values)
        mixed = attend(rotate(queries, angles), own, causal=False, kernel=compute.attention)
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
