"""SmolVLM's vision tower: SigLIP at one fixed size, then a pixel shuffle and a projection to the decoder's width."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from quakecd.train.distributed.sharding import constrain
from quakecd.train.models.backbone import ImageFeatures, Images
from quakecd.train.models.compute import Compute
from quakecd.train.models.layers import LayerNorm, Linear, scan_layers, stack
from quakecd.train.models.smolvlm.resize import resize
from quakecd.train.models.vit import Layer, PatchEmbedding, block_products, join_layers, normalise, space_to_depth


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
        self.patch_embedding = PatchEmbedding(config.patch_size, width, rngs)
        self.position_embedding = nnx.Param(jnp.zeros((patches, width)), axes=(None, "embed"))
        self.layers = stack(
            lambda rngs: Layer(width, config.num_heads, config.intermediate_size, rngs), config.depth, rngs
        )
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
