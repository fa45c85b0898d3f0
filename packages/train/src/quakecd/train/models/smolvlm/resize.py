"""Pillow's Lanczos resize, to the bit, on the device. SmolVLM's processor uses it, and an export must see the same."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, UInt8

LOBES = 3
FRACTION_BITS = 22


def resize(images: UInt8[Array, "*batch height width 3"], side: int) -> UInt8[Array, "*batch {side} {side} 3"]:
    """Along rows and then along columns, in fixed point, rounding to 8 bits after each."""
    for axis in (-2, -3):
        indices, weights = _taps(images.shape[axis], side)
        total = jnp.int32(1 << (FRACTION_BITS - 1))
        for index, weight in zip(indices, weights, strict=True):
            factors = jax.lax.broadcast_to_rank(weight.reshape(-1, *[1] * (-1 - axis)), images.ndim)
            total += jnp.take(images, index, axis, mode="clip").astype(jnp.int32) * factors
        images = (total >> FRACTION_BITS).clip(0, 255).astype(jnp.uint8)
    return images


def _taps(inputs: int, outputs: int) -> tuple[Int[np.ndarray, "taps outputs"], Int[np.ndarray, "taps outputs"]]:
    """The input pixels that each output pixel mixes, and their weights."""
    stretch = max(inputs / outputs, 1)  # Shrinking widens the filter.
    centres = (np.arange(outputs) + 0.5) * inputs / outputs
    first = np.maximum((centres - LOBES * stretch + 0.5).astype(int), 0)
    indices = first + np.arange(int(np.ceil(2 * LOBES * stretch)) + 1)[:, None]
    offsets = (indices + 0.5 - centres) / stretch
    weights = np.sinc(offsets) * np.sinc(offsets / LOBES) * (abs(offsets) < LOBES) * (indices < inputs)
    return indices, np.rint(weights / weights.sum(0) * 2**FRACTION_BITS).astype(np.int32)
