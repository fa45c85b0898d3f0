"""A vision tower for small models: the start of a pretrained ResNet-18, frozen, under a `PairEncoder`."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

from quakecd.train.distributed.sharding import constrain
from quakecd.train.models.backbone import ImageFeatures, Images
from quakecd.train.models.compute import Compute
from quakecd.train.models.towers import resnet
from quakecd.train.models.towers.pair_encoder import PairEncoder, cell_products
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

    def __post_init__(self) -> None:
        if self.width < 1 or self.depth < 0:
            raise ValueError("width must be 1 or more, and depth 0 or more")

    def flops(self, side: int, *, trained: bool) -> float:
        """For one pair."""
        own = cell_products(FEATURES, self.width, self.depth)
        return 2 * (side // resnet.STRIDE) ** 2 * (2 * resnet.PRODUCTS + own * (3 if trained else 1))


class ConvTower(PairEncoder):
    def __init__(self, config: ConvConfig, out_width: int, rngs: nnx.Rngs) -> None:
        self.trunk = resnet.Trunk(rngs)
        super().__init__(FEATURES, config.width, config.depth, out_width // CELLS**2, rngs)

    @property
    def frozen(self) -> list[nnx.Module]:
        return [self.trunk]

    def __call__(self, images: Images, compute: Compute, layers: tuple[int, ...] = ()) -> ImageFeatures:
        pixels = constrain(jax.lax.collapse(normalise(images).astype(compute.dtype), 0, 2), "batch")
        fine, coarse = self.trunk(pixels)
        features = jnp.concatenate([space_to_depth(fine, 2), coarse], axis=-1)
        block = (1, resnet.STRIDE, resnet.STRIDE, 1)
        colours = jax.lax.reduce_window(pixels, 0.0, jax.lax.add, block, block, "VALID") / resnet.STRIDE**2
        features, colours = (x.reshape(-1, 2, *x.shape[1:]) for x in (features, colours))
        return ImageFeatures(self.encode(features, colours, CELLS))
