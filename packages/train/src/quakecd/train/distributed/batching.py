"""Examples on the mesh. Each host reads only the rows that its own devices hold."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from quakecd.train.distributed.sharding import batch_sharding, shards

WINDOWS_PER_DEVICE = 16


class Examples(Protocol):
    """Trees of arrays, which may be read only when asked for."""

    def __len__(self) -> int: ...

    def __getitem__(self, number: int, /) -> Any: ...


@dataclasses.dataclass(frozen=True)
class Lazy[Item]:
    """`Examples` that are each made from an item when they are asked for."""

    items: Sequence[Item]
    make: Callable[[Item], Any]

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, number: int) -> Any:
        return self.make(self.items[number])


def windows_per_device(mesh: Mesh) -> int:
    """CPU devices share their host's cores, so a larger batch would only add padding."""
    is_cpu = mesh.devices.flat[0].platform == "cpu"
    return max(WINDOWS_PER_DEVICE // mesh.size, 1) if is_cpu else WINDOWS_PER_DEVICE


def stacked(examples: Examples, numbers: Sequence[int]) -> Any:
    return jax.tree.map(lambda *rows: np.stack(rows), *(examples[number] for number in numbers))


def local_rows(size: int, mesh: Mesh) -> list[slice]:
    """The parts of a global batch that this host's devices hold."""
    return list({index[0] for index in batch_sharding(mesh).addressable_devices_indices_map((size,)).values() if index})


def placed(parts: Sequence[Any], rows: Sequence[slice], size: int, mesh: Mesh) -> Any:
    """A global batch, from a stack of examples for each of the `local_rows`."""

    def place(*arrays: np.ndarray) -> jax.Array:
        by_rows, shape = dict(zip(rows, arrays, strict=True)), (size, *arrays[0].shape[1:])
        return jax.make_array_from_callback(shape, batch_sharding(mesh), lambda index: by_rows[index[0]])  # type: ignore[index]

    return jax.tree.map(place, *parts)


def global_batch(examples: Examples, numbers: Sequence[int], mesh: Mesh) -> Any:
    rows = local_rows(len(numbers), mesh)
    return placed([stacked(examples, numbers[part]) for part in rows], rows, len(numbers), mesh)


def gathered(results: Any, mesh: Mesh) -> Any:
    """Whole, on every host."""
    return jax.device_get(jax.device_put(results, NamedSharding(mesh, PartitionSpec())))


def in_batches(function: Callable[[Any], Any], examples: Examples, mesh: Mesh, per_device: int | None = None) -> Any:
    """A compiled function's result for each example. The last batch is filled up, and what filled it is dropped."""
    count, devices = len(examples), shards("batch", mesh)
    # One window does not pay for a whole batch.
    size = devices * (1 if count <= devices else per_device or windows_per_device(mesh))
    with jax.set_mesh(mesh):
        results = [
            function(global_batch(examples, [min(start + row, count - 1) for row in range(size)], mesh))
            for start in range(0, count, size)
        ]
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *gathered(results, mesh))
