"""The stem and two or three stages of ResNet-18 (He et al. 2016), with batch norm folded in. It is never trained."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from quakecd.train.models.layers import like

STRIDE, FINE, COARSE, DEEP = 8, 64, 128, 256
PRODUCTS = 16 * 49 * 3 * FINE + 4 * 36 * FINE**2 + 10 * FINE * COARSE + 27 * COARSE**2
"""Multiply-adds for each cell of the coarse map."""
DEEP_PRODUCTS = (10 * COARSE * DEEP + 27 * DEEP**2) // 4
"""What the third stage adds."""
MEAN, DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
"""ImageNet's."""

Maps = Float[Array, "images _rows _columns _channels"]
type Tensors = Mapping[str, np.ndarray]


class Trunk(nnx.Module):
    def __init__(self, rngs: nnx.Rngs, stages: int = 2) -> None:
        self.stem = Convolution(3, FINE, 7, 2, rngs)
        self.layer1 = nnx.List([Block(FINE, FINE, rngs), Block(FINE, FINE, rngs)])
        self.layer2 = nnx.List([Block(FINE, COARSE, rngs), Block(COARSE, COARSE, rngs)])
        self.layer3 = nnx.List([Block(COARSE, DEEP, rngs), Block(DEEP, DEEP, rngs)] if stages > 2 else [])

    def __call__(self, pixels: Float[Array, "images height width 3"]) -> list[Maps]:
        """Of pixels from -1 to 1: each stage's maps, at a stride of 4, 8 and 16."""
        maps = [_max_pool(jax.nn.relu(self.stem(standardised_as_imagenet(pixels))))]
        for first, second in filter(None, (self.layer1, self.layer2, self.layer3)):
            maps.append(second(first(maps[-1])))
        return maps[1:]

    def load(self, tensors: Tensors) -> None:
        """Sets its weights from a checkpoint with timm's and torchvision's names."""
        self.stem.load(tensors, "conv1", "bn1")
        for layer, blocks in (("layer1", self.layer1), ("layer2", self.layer2), ("layer3", self.layer3)):
            for index, block in enumerate(blocks):
                name = f"{layer}.{index}"
                block.conv1.load(tensors, f"{name}.conv1", f"{name}.bn1")
                block.conv2.load(tensors, f"{name}.conv2", f"{name}.bn2")
                if block.downsample is not None:
                    block.downsample.load(tensors, f"{name}.downsample.0", f"{name}.downsample.1")


class Block(nnx.Module):
    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs) -> None:
        stride = outputs // inputs
        self.conv1 = Convolution(inputs, outputs, 3, stride, rngs)
        self.conv2 = Convolution(outputs, outputs, 3, 1, rngs)
        self.downsample = Convolution(inputs, outputs, 1, stride, rngs) if stride > 1 else None

    def __call__(self, x: Maps) -> Maps:
        shortcut = x if self.downsample is None else self.downsample(x)
        return jax.nn.relu(shortcut + self.conv2(jax.nn.relu(self.conv1(x))))


class Convolution(nnx.Module):
    def __init__(self, inputs: int, outputs: int, size: int, stride: int, rngs: nnx.Rngs) -> None:
        self.weight = nnx.Param(rngs.normal((size, size, inputs, outputs)) * inputs**-0.5 / size)
        self.bias = nnx.Param(jnp.zeros(outputs))
        self.stride = stride

    def __call__(self, x: Maps) -> Maps:
        weight, padding = self.weight[...].astype(x.dtype), [(self.weight.shape[0] // 2,) * 2] * 2
        layout = ("NHWC", "HWIO", "NHWC")
        y = jax.lax.conv_general_dilated(x, weight, (self.stride,) * 2, padding, dimension_numbers=layout)
        return y + like(self.bias[...], y)

    def load(self, tensors: Tensors, convolution: str, norm: str) -> None:
        scale = tensors[f"{norm}.weight"] / np.sqrt(tensors[f"{norm}.running_var"] + 1e-5)
        weight = tensors[f"{convolution}.weight"].transpose(2, 3, 1, 0)
        if weight.shape != self.weight.shape:
            raise ValueError(f"{convolution}.weight has shape {weight.shape}, not {self.weight.shape}")
        self.weight.set_value(jnp.asarray(weight * scale))
        self.bias.set_value(jnp.asarray(tensors[f"{norm}.bias"] - tensors[f"{norm}.running_mean"] * scale))


def _max_pool(x: Maps) -> Maps:
    """3 x 3 at a stride of 2, of maps with no negative value. On a CPU, `nnx.max_pool` takes twice as long."""
    (height, width), x = x.shape[1:3], jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    shifted = (x[:, row : row + height : 2, column : column + width : 2] for row, column in np.ndindex(3, 3))
    return functools.reduce(jnp.maximum, shifted)


def standardised_as_imagenet(pixels: Float[Array, "*image 3"]) -> Float[Array, "*image 3"]:
    """Of pixels from -1 to 1."""
    return (pixels - like(jnp.asarray(2 * MEAN - 1), pixels)) / like(jnp.asarray(2 * DEVIATION), pixels)
