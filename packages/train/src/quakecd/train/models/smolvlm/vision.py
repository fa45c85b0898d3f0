"""SmolVLM's vision tower: SigLIP at one fixed size, then a pixel shuffle and a projection to the decoder's width."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from quakecd.train.distributed.sharding import constrain
from quakecd.train.models.attention import KeyValues, attend
from quakecd.train.models.backbone import ImageFeatures, Images
from quakecd.train.models.compute import Compute
from quakecd.train.models.layers import LayerNorm, Linear, like, project, scan_layers, stack
from quakecd.train.models.smolvlm.resize import resize
from quakecd.train.models.vit import block_products, join_layers, normalise, space_to_depth

Patches = Float[Array, "images patches width"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class VisionConfig:
    depth: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    image_size: int
    patch_size: int
    scale_factor: int
    """The patches along each side of a token."""
    out_hidden_size: int

    resizes = True

    def patches_per_side(self, side: int) -> int:
        return self.image_size // self.patch_size

    def tokens_per_side(self, side: int) -> int:
        return self.patches_per_side(side) // self.scale_factor

    def flops(self, side: int) -> float:
        patches = self.patches_per_side(side) ** 2
        blocks = self.depth * block_products(patches, self.hidden_size, self.intermediate_size)
        return 2 * patches * (self.hidden_size * (3 * self.patch_size**2 + self.out_hidden_size) + blocks)


class VisionTower(nnx.Module):
    frozen = ()

    def __init__(self, config: VisionConfig, rngs: nnx.Rngs) -> None:
        self.config, width = config, config.hidden_size
        patches = config.patches_per_side(config.image_size) ** 2
        self.patch_embedding = PatchEmbedding(config, rngs)
        self.position_embedding = nnx.Param(jnp.zeros((patches, width)), axes=(None, "embed"))
        self.layers = stack(lambda rngs: Layer(config, rngs), config.depth, rngs)
        self.post_layernorm = LayerNorm(width)
        joined = width * config.scale_factor**2
        self.connector = Linear(joined, config.out_hidden_size, ("mlp", "embed"), rngs, bias=False)

    def __call__(self, images: Images, compute: Compute, layers: tuple[int, ...] = ()) -> ImageFeatures:
        pixels = resize(constrain(jax.lax.collapse(images, 0, 2), "batch"), self.config.image_size)
        grid = self.patch_embedding(normalise(pixels).astype(compute.dtype))
        x = jax.lax.collapse(grid, 1, 3) + self.position_embedding[...].astype(grid.dtype)[None]

        def run(
            carry: tuple[Array, list[Array]], inputs: tuple[Layer, Array]
        ) -> tuple[tuple[Array, list[Array]], None]:
            (x, kept), (layer, number) = carry, inputs
            x = layer(constrain(x, "batch"), compute)
            return (x, [jnp.where(number == wanted, x, old) for wanted, old in zip(layers, kept, strict=True)]), None

        numbered = self.layers, 1 + jnp.arange(self.config.depth)
        (x, kept), _ = scan_layers(run, (x, [x] * len(layers)), numbered, compute)
        tokens = self.connector(space_to_depth(self.post_layernorm(x).reshape(grid.shape), self.config.scale_factor))
        patches = join_layers(kept).reshape(*grid.shape[:3], -1) if layers else None
        return jax.tree.map(lambda x: x.reshape(*images.shape[:2], *x.shape[1:]), ImageFeatures(tokens, (), patches))


class PatchEmbedding(nnx.Module):
    def __init__(self, config: VisionConfig, rngs: nnx.Rngs) -> None:
        weight = rngs.normal((config.hidden_size, 3, config.patch_size, config.patch_size)) / config.patch_size / 3**0.5
        self.weight = nnx.Param(weight, axes=("embed", None, None, None), input_rank=3)
        self.bias = nnx.Param(jnp.zeros(config.hidden_size))

    def __call__(self, pixels: Float[Array, "images side side 3"]) -> Float[Array, "images rows columns width"]:
        size = self.weight.shape[-1]
        covered = pixels.shape[1] // size * size  # Patches of 14 leave the last 6 of 384 pixels unseen.
        weight = jax.lax.collapse(jnp.moveaxis(self.weight[...], 1, -1), 1)
        x = project(space_to_depth(pixels[:, :covered, :covered], size), weight)
        return x + like(self.bias[...], x)


class Layer(nnx.Module):
    def __init__(self, config: VisionConfig, rngs: nnx.Rngs) -> None:
        self.layer_norm1, self.layer_norm2 = LayerNorm(config.hidden_size), LayerNorm(config.hidden_size)
        self.self_attn = Attention(config, rngs)
        self.mlp = FeedForward(config, rngs)

    def __call__(self, x: Patches, compute: Compute) -> Patches:
        x += self.self_attn(self.layer_norm1(x), compute)
        return x + self.mlp(self.layer_norm2(x))


class Attention(nnx.Module):
    def __init__(self, config: VisionConfig, rngs: nnx.Rngs) -> None:
        self.heads, width = config.num_heads, config.hidden_size
        self.q_proj, self.k_proj, self.v_proj = (Linear(width, width, ("embed", "heads"), rngs) for _ in range(3))
        self.out_proj = Linear(width, width, ("heads", "embed"), rngs)

    def __call__(self, x: Patches, compute: Compute) -> Patches:
        queries, keys, values = (
            constrain(linear(x).reshape(len(x), 1, x.shape[1], self.heads, -1), "batch", None, None, "heads")
            for linear in (self.q_proj, self.k_proj, self.v_proj)
        )
        mixed = attend(queries, KeyValues(keys, values), causal=False, kernel=compute.attention)
        return self.out_proj(mixed.reshape(x.shape))


class FeedForward(nnx.Module):
    def __init__(self, config: VisionConfig, rngs: nnx.Rngs) -> None:
        self.fc1 = Linear(config.hidden_size, config.intermediate_size, ("embed", "mlp"), rngs)
        self.fc2 = Linear(config.intermediate_size, config.hidden_size, ("mlp", "embed"), rngs)

    def __call__(self, x: Patches) -> Patches:
        return self.fc2(jax.nn.gelu(constrain(self.fc1(x), "batch", None, "mlp"), approximate=True))
