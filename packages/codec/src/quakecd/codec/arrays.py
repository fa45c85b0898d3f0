"""Checks and batching that the codec's operations share."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Bool, Int

CHUNK = 64


def over_batch(function: Callable[..., Any], axes: int) -> Callable[..., Any]:
    """Maps over leading axes one by one: unlike a reshape, this keeps any sharding that they have."""
    for _ in range(axes):
        function = jax.vmap(function)
    return function


def by_platform(argument: Any, each: Array, *, together: Callable[[Any], Any], in_chunks: Callable[[Any], Any]) -> Any:
    """One CPU is faster with a large batch in chunks that stay in its cache. `each` has the batch's shape."""
    if each.size > 2 * CHUNK and jax.typeof(each).sharding.mesh.size <= 1:
        return jax.lax.platform_dependent(argument, cpu=in_chunks, default=together)
    return together(argument)


def totals(*arrays: Int[Array, "*shape"], axes: int) -> tuple[Int[Array, "..."], ...]:
    """The sum of each array over its last axes, all in one pass."""
    last = range(arrays[0].ndim - axes, arrays[0].ndim)
    zeros = tuple(np.zeros((), array.dtype) for array in arrays)
    return jax.lax.reduce(arrays, zeros, lambda left, right: tuple(map(jnp.add, left, right)), last)


def as_masks(masks: ArrayLike, height: int, width: int) -> Bool[Array | np.ndarray, "*batch height width"]:
    array = masks if isinstance(masks, jax.Array) else np.asarray(masks)
    if array.shape[-2:] != (height, width) or array.dtype != bool:
        raise ValueError(f"masks must be bool[..., {height}, {width}], not {array.dtype}{list(array.shape)}")
    return array


def as_sequences(sequences: ArrayLike, name: str) -> Int[Array, "*batch length"]:
    """Integer sequences as int32."""
    array = sequences if isinstance(sequences, jax.Array) else np.asarray(sequences)
    if array.ndim == 0 or (array.size and not jnp.issubdtype(array.dtype, jnp.integer)):
        raise ValueError(f"{name} must be integers of shape [..., length], not {array.dtype}{list(array.shape)}")
    if array.dtype.itemsize > 4:
        array = array.clip(max=2**31 - 1).astype(int).clip(min=-1)  # A cast alone could wrap onto a real symbol.
    return jnp.asarray(array, jnp.int32)
