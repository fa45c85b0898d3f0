"""Picking the unfinished answers out of a batch. Each shard picks among its own, so no cache leaves its device."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from quakecd.train.distributed.sharding import shards


@dataclasses.dataclass(frozen=True)
class Picked:
    """Some answers. Taken out, each is a group of one, with its own copy of its prompt."""

    prompts: Int[Array, "shards picked"]
    """Counted within the shard."""
    members: Int[Array, "shards picked"]

    def take(self, answers: Any) -> Any:
        """From arrays that begin with the axes batch and group."""
        return jax.tree.map(lambda array: self._take(array, by_member=True)[:, None], answers)

    def take_prompts(self, prompts: Any) -> Any:
        return jax.tree.map(lambda array: self._take(array, by_member=False), prompts)

    def put(self, answers: Any, taken: Any) -> Any:
        """The inverse of `take`."""

        def put(whole: Array, part: Array) -> Array:
            in_shard = jax.vmap(lambda whole, part, *at: whole.at[at].set(part))
            return in_shard(self._split(whole), self._split(part[:, 0]), self.prompts, self.members).reshape(
                whole.shape
            )

        return jax.tree.map(put, answers, taken)

    def _take(self, array: Array, *, by_member: bool) -> Array:
        at = (self.prompts, self.members) if by_member else (self.prompts,)
        return jax.lax.collapse(jax.vmap(lambda array, at: array[at])(self._split(array), at), 0, 2)

    def _split(self, array: Array) -> Array:
        return array.reshape(len(self.prompts), -1, *array.shape[1:])


@dataclasses.dataclass(frozen=True)
class Rows:
    """How a batch of answers lies on the mesh."""

    shards: int
    each: int
    group: int

    @classmethod
    def of(cls, batch: int, group: int) -> Self:
        count = shards("batch")
        count = 1 if batch % count else count
        return cls(count, batch // count * group, group)

    def first(self, wanted: Bool[Array, "batch group"], count: int) -> Picked:
        """So many in each shard: the wanted ones, and then others."""
        rows = jnp.argsort(~wanted.reshape(self.shards, -1), axis=1, stable=True)[:, :count]
        return Picked(rows // self.group, rows % self.group)
