"""The keys and values that decoding attends to, in the layout that suits the device. An index is not a position."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from quakecd.train.distributed.sharding import constrain, on_tpu
from quakecd.train.models.attention import Heads, KeyValues, attend_to_filled, attend_with_cache

Buffer = Float[Array, "parts batch kv_heads group capacity dim"]
Filled = Int[Array, "batch group"]
type Take = Callable[[Any], Any]
type Cache = SharedCache | FusedCache


class Prefix(NamedTuple):
    """A prompt's keys and values."""

    keys: Float[Array, "layers batch length kv_heads dim"]
    values: Float[Array, "layers batch length kv_heads dim"]
    valid: Bool[Array, "batch length"] | None


class SharedCache(NamedTuple):
    """For plain attention. A group shares its prompt, and new tokens are written after the last layer.

    The parts are the first layer's keys, its values, the second layer's keys, and so on. One buffer holds them all, so
    a pass writes once. Only a TPU reads a part in place, so elsewhere an unrolled decoder has a buffer for each.
    """

    own: list[Buffer]
    shared: list[Float[Array, "parts batch kv_heads length dim"]]
    valid: Bool[Array, "batch length"] | None
    filled: Filled

    @classmethod
    def after(cls, prefix: Prefix, group: int, capacity: int, *, unrolled: bool = False) -> Self:
        parts = jax.lax.collapse(jnp.stack(prefix[:2], axis=1), 0, 2).swapaxes(2, 3)
        # Without the barrier, XLA would move the transposition back into the loop.
        shared = jax.lax.optimization_barrier(jnp.split(parts, len(parts) if unrolled and not on_tpu() else 1))
        empty = [jnp.zeros((*it.shape[:3], group, 0, it.shape[-1]), it.dtype) for it in shared]
        return cls(empty, shared, prefix.valid, jnp.zeros((parts.shape[1], group), jnp.int32)).grown(capacity)

    def grown(self, capacity: int) -> Self:
        widths = [*[(0, 0)] * 4, (0, capacity - self.own[0].shape[-2]), (0, 0)]
        return self._replace(own=[constrain(jnp.pad(it, widths), None, "batch", "heads") for it in self.own])

    def layer(self, depth: int | Int[Array, ""]) -> Self:
        """The cache of that layer alone."""

        def parts(buffers: list[Array]) -> list[Array]:
            if len(buffers) > 1:
                return buffers[2 * depth : 2 * depth + 2]
            return [jax.lax.dynamic_index_in_dim(buffers[0], 2 * depth + part) for part in range(2)]

        return self._replace(own=parts(self.own), shared=parts(self.shared))

    def attend(self, queries: Heads, new: KeyValues) -> tuple[Heads, list[Array]]:
        """For one layer. Also gives its parts for `extended`."""
        own, shared = ([jnp.moveaxis(part[0], 1, -2) for part in parts] for parts in (self.own, self.shared))
        mixed = attend_with_cache(
            queries, new, KeyValues(*own[:2]), self.filled, KeyValues(shared[0], shared[1], self.valid)
        )
        return mixed, [jnp.moveaxis(part, -2, 1)[None] for part in new[:2]]

    def extended(self, parts: list[Array], tokens: int) -> Self:
        """With so many more `tokens` after each answer's `filled`."""
        # A TPU makes a scatter's updates one by one. Other devices would transpose the buffer for any but leading axes.
        write = functools.partial(_write, filled=self.filled, mapped=(1, 3) if on_tpu() else (0, 1, 2, 3))
        own = [*map(write, self.own, parts if len(self.own) > 1 else [jnp.concatenate(parts)])]
        return self._replace(own=own, filled=self.filled + tokens)

    def taken(self, answers: Take, prompts: Take) -> Self:
        """Of the few answers that these pick, from arrays that begin with the axes batch and group, or batch."""
        own = [jnp.moveaxis(answers(jnp.moveaxis(it, (1, 3), (0, 1))), (0, 1), (1, 3)) for it in self.own]
        shared = [prompts(it.swapaxes(0, 1)).swapaxes(0, 1) for it in self.shared]
        own, shared = jax.tree.map(lambda it: constrain(it, None, "batch", "heads"), (own, shared))
        return type(self)(own, shared, prompts(self.valid), answers(self.filled))


class FusedCache(NamedTuple):
    """For cuDNN, which reads only what is filled. Each answer follows a copy of its prompt; a layer writes first."""

    parts: list[Float[Array, "batch group capacity kv_heads dim"]]
    valid: Bool[Array, "batch length"]
    filled: Filled

    @classmethod
    def after(cls, prefix: Prefix, group: int, capacity: int) -> Self:
        _, batch, length, *_ = prefix.keys.shape
        widths = [(0, 0), (0, 0), (0, capacity + -(length + capacity) % 16), (0, 0), (0, 0)]  # Aligned rows.
        parts = [jnp.pad(it[:, None].repeat(group, 1), widths) for pair in zip(*prefix[:2], strict=True) for it in pair]
        valid = jnp.ones((batch, length), bool) if prefix.valid is None else prefix.valid
        parts = [constrain(it, "batch", None, None, "heads") for it in parts]
        return cls(parts, valid, jnp.zeros((batch, group), jnp.int32))

    def grown(self, capacity: int) -> Self:
        """It is made at its full size."""
        return self

    def layer(self, depth: int | Int[Array, ""]) -> Self:
        return self._replace(parts=self.parts[2 * depth : 2 * depth + 2])

    def attend(self, queries: Heads, new: KeyValues) -> tuple[Heads, list[Array]]:
        start, write = self.valid.shape[1] + self.filled, functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=0)
        written = jax.lax.optimization_barrier(new.keys), new.values  # Or each half of the keys is a kernel.
        parts = [jax.vmap(jax.vmap(write))(*arrays, start) for arrays in zip(self.parts, written, strict=True)]
        valid = jnp.pad(self.valid, [(0, 0), (0, parts[0].shape[2] - self.valid.shape[1])], constant_values=True)
        return attend_to_filled(queries, KeyValues(parts[0], parts[1], valid), start), parts

    def extended(self, parts: list[Array], tokens: int) -> Self:
        return self._replace(parts=parts, filled=self.filled + tokens)

    def taken(self, answers: Take, prompts: Take) -> Self:
        parts = [constrain(it, "batch", None, None, "heads") for it in answers(self.parts)]
        return type(self)(parts, prompts(self.valid), answers(self.filled))


def _write(
    whole: Buffer, new: Float[Array, "parts batch kv_heads group tokens dim"], filled: Filled, mapped: tuple[int, ...]
) -> Buffer:
    """One update for each index along the `mapped` axes."""
    starts = jax.lax.broadcast_in_dim(filled, [whole.shape[it] for it in mapped], (mapped.index(1), mapped.index(3)))
    dimensions = jax.lax.ScatterDimensionNumbers(
        update_window_dims=tuple(axis for axis in range(whole.ndim) if axis not in mapped),
        inserted_window_dims=(),
        scatter_dims_to_operand_dims=(4,),
        operand_batching_dims=mapped,
        scatter_indices_batching_dims=tuple(range(len(mapped))),
    )
    return jax.lax.scatter(
        whole, starts[..., None], new, dimensions, indices_are_sorted=True, unique_indices=True, mode="clip"
    )
