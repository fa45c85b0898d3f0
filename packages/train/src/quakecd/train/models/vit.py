"""What the families' vision transformers share."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, BFloat16, Float, Shaped, UInt8


def normalise(images: UInt8[Array, "*shape"]) -> Float[Array, "*shape"]:
    """To the range -1 to 1: a mean and a deviation of 0.5."""
    return (images.astype(jnp.float32) - 127.5) / 127.5


def space_to_depth(
    x: Shaped[Array, "batch rows columns channels"], side: int
) -> Shaped[Array, "batch rows//{side} columns//{side} {side}*{side}*channels"]:
    """Each square of cells as one vector, in raster order."""
    batch, rows, columns, _ = x.shape
    return jax.lax.collapse(x.reshape(batch, rows // side, side, columns // side, side, -1).swapaxes(2, 3), 3)


def join_layers(outputs: Sequence[Float[Array, "*patches width"]]) -> BFloat16[Array, "*patches features"]:
    """Side by side, each standardised: their scales grow with depth. bfloat16 halves a cache of them."""
    standardised = [jax.nn.standardize(output.astype(jnp.float32)) for output in outputs]
    return jnp.concatenate(standardised, axis=-1).astype(jnp.bfloat16)


def block_products(patches: int, width: int, intermediate: int) -> int:
    """The multiply-adds of one transformer block, for each of an image's patches."""
    return 4 * width**2 + 2 * width * intermediate + 2 * patches * width
