"""Answers of uneven length, laid end to end so that no product is spent on their padding."""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, Shaped

from quakecd.train.distributed.sharding import constrain, shards


class Packing(NamedTuple):
    """Each shard of the batch packs its own answers into one row, so no token leaves its device.

    >>> packing = Packing.of(jnp.array([[1, 2]]), length=3, room=4)
    >>> (packed := packing.pack(jnp.array([[[1, 9, 9], [2, 3, 9]]]))).tolist()
    [[[1, 2, 3, 0]]]
    >>> packing.unpack(packed).tolist()
    [[[1, 0, 0], [2, 3, 0]]]
    """

    lengths: Int[Array, "batch group"]
    slots: Int[Array, "batch group length"]
    """Where each position lies in its shard's row; -1 for padding."""
    sources: Int[Array, "shards room"]
    """The inverse: which of its shard's positions fills each slot; -1 for none."""

    @classmethod
    def of(cls, lengths: Int[Array, "batch group"], length: int, room: int | None = None) -> Self:
        """`room` is the slots in a row, which must hold the shard's tokens. By default it holds the padding too."""
        is_token = jnp.arange(length)[None, None] < lengths[..., None]
        by_shard = lengths.reshape(math.gcd(len(lengths), shards("batch")), -1)
        ends = by_shard.cumsum(1)
        starts, slot = ends - by_shard, jnp.arange(room or by_shard.shape[1] * length)[None]
        slots = starts.reshape(lengths.shape)[..., None] + jnp.arange(length)[None, None]
        answer = (slot[..., None] >= ends[:, None]).sum(-1)
        sources = answer * length + slot - jnp.take_along_axis(starts, answer, axis=1, mode="clip")
        return cls(lengths, jnp.where(is_token, slots, -1), jnp.where(slot < ends[:, -1:], sources, -1))

    def pack(self, padded: Shaped[Array, "batch group length *rest"]) -> Shaped[Array, "shards 1 room *rest"]:
        """Slots that are left over hold zeros."""
        rows = padded.reshape(len(self.sources), -1, *padded.shape[3:])
        return _move(rows, self.sources, self.slots.reshape(rows.shape[:2]))[:, None]

    def unpack(self, packed: Shaped[Array, "shards 1 room *rest"]) -> Shaped[Array, "batch group length *rest"]:
        rows = _move(packed[:, 0], self.slots.reshape(len(packed), -1), self.sources)
        return rows.reshape(*self.slots.shape, *packed.shape[3:])

    def after_prompts(self, prompts: Shaped[Array, "batch *prompt"], packed: Shaped[Array, "shards *row"]) -> Array:
        """Each shard's prompts end to end, and then its packed answers."""
        return jnp.concatenate([prompts.reshape(len(packed), 1, -1, *packed.shape[3:]), packed], axis=2)

    def split(self, rows: Shaped[Array, "shards 1 tokens *rest"]) -> tuple[Array, Array]:
        """The inverse of `after_prompts`. Each prompt is a group of one."""
        prompts, packed = jnp.split(rows, [rows.shape[2] - self.sources.shape[1]], axis=2)
        return prompts.reshape(len(self.lengths), 1, -1, *rows.shape[3:]), packed


@jax.custom_vjp
def _move(
    rows: Shaped[Array, "shards old *rest"], sources: Int[Array, "shards new"], inverse: Int[Array, "shards old"]
) -> Shaped[Array, "shards new *rest"]:
    """A gather whose gradient is a gather too. Autodiff would scatter, which a TPU does one row at a time."""
    taken = jax.vmap(lambda row, at: row.at[at].get(mode="promise_in_bounds"))(rows, sources.clip(0))
    is_filled = jnp.expand_dims(sources >= 0, tuple(range(2, rows.ndim)))
    heads = (None, "heads") if rows.ndim == 4 else ()
    return constrain(jnp.where(is_filled, taken, jnp.zeros((), rows.dtype)), "batch", *heads)


_move.defvjp(
    lambda rows, sources, inverse: (_move(rows, sources, inverse), (inverse, sources)),
    lambda indices, grads: (_move(grads, *indices), None, None),
)
