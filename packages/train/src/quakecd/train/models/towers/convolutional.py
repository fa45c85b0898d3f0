"""Vision towers for small models: pretrained layers, frozen, under layers that compare the dates."""

import dataclasses
from collections.abc import Callable, Sequence
from os import PathLike
from typing import Any, Literal

import jax
import jax.numpy as jnp
import safetensors
import safetensors.numpy
from flax import nnx
from jaxtyping import Array, Float

from quakecd.data.errors import InputError
from quakecd.train.distributed.sharding import constrain
from quakecd.train.models.backbone import ImageFeatures, Images, Tower
from quakecd.train.models.compute import Compute
from quakecd.train.models.towers import dinov2, resnet
from quakecd.train.models.towers.pair_encoder import PairEncoder, cell_products
from quakecd.train.models.towers.pyramid import Pyramid, pyramid_products, standardised
from quakecd.train.models.vit import normalise, space_to_depth

CELLS = 4
"""Along each side of a token, which so covers 32 px."""
TOKEN_SIDE = CELLS * resnet.STRIDE
FEATURES = 4 * resnet.FINE + resnet.COARSE


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvConfig:
    resnet: str = "timm/resnet18.a1_in1k"
    """A name on the Hub, or a folder. It is read once, when a model is made."""
    width: int = 96
    depth: int = 3
    stages: Literal[2, 3] = 2
    """Of the ResNet. Two go under a `PairEncoder`, and three under a `Pyramid`."""
    dino: str = "facebook/dinov2-small"
    dino_layers: tuple[int, ...] = ()
    """Those whose outputs join the ResNet's third stage, counted from 1. With none, there is no DINOv2."""
    dino_patches: int = 2
    """Along each side of a tile. With 2, it sees a window of 256 px at 224."""

    def __post_init__(self) -> None:
        if self.width < 1 or self.depth < 0:
            raise ValueError("width must be 1 or more, and depth 0 or more")
        if self.dino_layers and self.stages != 3:
            raise ValueError("dino_layers join the ResNet's third stage, so they need stages=3")
        if not all(1 <= layer <= dinov2.DEPTH for layer in self.dino_layers) or not 1 <= self.dino_patches <= 4:
            raise ValueError(f"dino_layers must be from 1 to {dinov2.DEPTH}, and dino_patches from 1 to 4")

    @property
    def coarse_features(self) -> int:
        return resnet.DEEP + len(self.dino_layers) * dinov2.WIDTH

    def flops(self, side: int, images: int, *, trained: bool) -> float:
        """For the images of one prompt."""
        trunk, own = resnet.PRODUCTS, float(cell_products(FEATURES, self.width, self.depth))
        if self.stages == 3:
            trunk += resnet.DEEP_PRODUCTS
            own = pyramid_products(FEATURES, self.coarse_features, self.width, self.depth)
        if self.dino_layers:
            patches = (side // TOKEN_SIDE * self.dino_patches) ** 2
            trunk += dinov2.products(patches, self.dino_layers) * self.dino_patches**2 // CELLS**2
        return 2 * (side // resnet.STRIDE) ** 2 * (images * trunk + own * (3 if trained else 1))

    def build(self, out_width: int, rngs: nnx.Rngs) -> Tower:
        return (ConvTower if self.stages == 2 else PyramidTower)(self, out_width, rngs)

    def load_pretrained(self, frozen: Sequence[Any], locate: Callable[[str], PathLike[str]]) -> None:
        """Into a tower's `frozen` parts. `locate` finds a model's file of weights."""
        formats = {"resnet": "a ResNet-18 in timm's format", "dino": "DINOv2-small in transformers' format"}
        for part, (key, wanted) in zip(frozen, formats.items(), strict=False):
            file = locate(getattr(self, key))
            try:
                part.load(safetensors.numpy.load_file(file))
            except (OSError, KeyError, ValueError, safetensors.SafetensorError) as error:
                raise InputError(f"{file} is not {wanted} ({error!r}). Check tower.{key}.") from error


class ConvTower(PairEncoder):
    def __init__(self, config: ConvConfig, out_width: int, rngs: nnx.Rngs) -> None:
        self.trunk = resnet.Trunk(rngs)
        super().__init__(FEATURES, config.width, config.depth, out_width // CELLS**2, rngs)

    @property
    def frozen(self) -> list[nnx.Module]:
        return [self.trunk]

    def __call__(self, images: Images, compute: Compute, layers: tuple[int, ...] = ()) -> ImageFeatures:
        pixels = _pixels(images, compute)
        [features] = _trunk_features(self.trunk, pixels, len(images))
        block = (1, resnet.STRIDE, resnet.STRIDE, 1)
        colours = jax.lax.reduce_window(pixels, 0.0, jax.lax.add, block, block, "VALID") / resnet.STRIDE**2
        return ImageFeatures(self.encode(features, _by_prompt(colours, len(images)), CELLS))


class PyramidTower(Pyramid):
    def __init__(self, config: ConvConfig, out_width: int, rngs: nnx.Rngs) -> None:
        self.trunk = resnet.Trunk(rngs, config.stages)
        super().__init__(FEATURES, config.coarse_features, config.width, config.depth, out_width // CELLS**2, rngs)
        self.dino = dinov2.Dino(config.dino_layers, rngs) if config.dino_layers else None
        self.config = config

    @property
    def frozen(self) -> list[nnx.Module]:
        return [self.trunk, self.dino] if self.dino else [self.trunk]

    def __call__(self, images: Images, compute: Compute, layers: tuple[int, ...] = ()) -> ImageFeatures:
        fine, coarse = _trunk_features(self.trunk, pixels := _pixels(images, compute), len(images))
        if self.dino:
            side = pixels.shape[1] // TOKEN_SIDE * self.config.dino_patches * dinov2.PATCH
            outputs = self.dino(_resized(pixels, side), compute)
            # Each has its own scale, which grows with depth.
            parts = [coarse, *(_by_prompt(_resized(it, coarse.shape[2]), len(images)) for it in outputs)]
            coarse = jnp.concatenate([*map(standardised, parts)], axis=-1)
        return ImageFeatures(self.encode(fine, coarse, CELLS))


def _pixels(images: Images, compute: Compute) -> Float[Array, "batch*images height width 3"]:
    return constrain(jax.lax.collapse(normalise(images).astype(compute.dtype), 0, 2), "batch")


def _trunk_features(trunk: resnet.Trunk, pixels: resnet.Maps, batch: int) -> list[Float[Array, "{batch} _ _ _ _"]]:
    """The first two stages' maps as one, at a stride of 8; then the third's, if there is one."""
    # In bfloat16, a CPU fuses a large batch's convolutions with the norm that follows them, and gives NaN.
    fine, coarse, *deep = jax.lax.optimization_barrier(trunk(pixels))
    return [_by_prompt(maps, batch) for maps in (jnp.concatenate([space_to_depth(fine, 2), coarse], axis=-1), *deep)]


def _resized(maps: resnet.Maps, side: int) -> resnet.Maps:
    return jax.image.resize(maps, (len(maps), side, side, maps.shape[-1]), "linear")


def _by_prompt(maps: resnet.Maps, batch: int) -> Float[Array, "{batch} _ _ _ _"]:
    return maps.reshape(batch, -1, *maps.shape[1:])
