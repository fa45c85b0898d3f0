"""Vision towers for small models: the start of a pretrained ResNet-18, frozen, under layers that compare the dates."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from quakecd.train.distributed.sharding import constrain
from quakecd.train.models.backbone import ImageFeatures, Images, Tower
from quakecd.train.models.compute import Compute
from quakecd.train.models.towers import resnet
from quakecd.train.models.towers.pair_encoder import PairEncoder, cell_products
from quakecd.train.models.towers.pyramid import Pyramid, pyramid_products
from quakecd.train.models.vit import normalise, space_to_depth

CELLS = 4
"""Along each side of a token, which so covers 32 px."""
FEATURES = 4 * resnet.FINE + resnet.COARSE


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvConfig:
    resnet: str = "timm/resnet18.a1_in1k"
    """A name on the Hub, or a folder. It is read once, when a model is made."""
    width: int = 96
    depth: int = 3
    stages: Literal[2, 3] = 2
    """Of the ResNet. Two go under a `PairEncoder`, and three under a `Pyramid`."""

    def __post_init__(self) -> None:
        if self.width < 1 or self.depth < 0:
            raise ValueError("width must be 1 or more, and depth 0 or more")

    def flops(self, side: int, images: int, *, trained: bool) -> float:
        """For the images of one prompt."""
        trunk, own = resnet.PRODUCTS, float(cell_products(FEATURES, self.width, self.depth))
        if self.stages == 3:
            trunk, own = trunk + resnet.DEEP_PRODUCTS, pyramid_products(FEATURES, resnet.DEEP, self.width, self.depth)
        return 2 * (side // resnet.STRIDE) ** 2 * (images * trunk + own * (3 if trained else 1))

    def build(self, out_width: int, rngs: nnx.Rngs) -> Tower:
        return (ConvTower if self.stages == 2 else PyramidTower)(self, out_width, rngs)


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
        super().__init__(FEATURES, resnet.DEEP, config.width, config.depth, out_width // CELLS**2, rngs)

    @property
    def frozen(self) -> list[nnx.Module]:
        return [self.trunk]

    def __call__(self, images: Images, compute: Compute, layers: tuple[int, ...] = ()) -> ImageFeatures:
        fine, coarse = _trunk_features(self.trunk, _pixels(images, compute), len(images))
        return ImageFeatures(self.encode(fine, coarse, CELLS))


def _pixels(images: Images, compute: Compute) -> Float[Array, "batch*images height width 3"]:
    return constrain(jax.lax.collapse(normalise(images).astype(compute.dtype), 0, 2), "batch")


def _trunk_features(trunk: resnet.Trunk, pixels: resnet.Maps, batch: int) -> list[Float[Array, "{batch} _ _ _ _"]]:
    """The first two stages' maps as one, at a stride of 8; then the third's, if there is one."""
    fine, coarse, *deep = trunk(pixels)
    return [_by_prompt(maps, batch) for maps in (jnp.concatenate([space_to_depth(fine, 2), coarse], axis=-1), *deep)]


def _by_prompt(maps: resnet.Maps, batch: int) -> Float[Array, "{batch} _ _ _ _"]:
    return maps.reshape(batch, -1, *maps.shape[1:])
