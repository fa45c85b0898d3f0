"""A compiled function over any number of examples."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import UInt8

from quakecd.train.policy.policy import Pairs
from quakecd.train.sharding import batch_sharding, shards

WINDOWS_PER_DEVICE = 16


def in_batches(function: Callable[[Pairs], Any], pairs: UInt8[np.ndarray, "windows 2 side side 3"], mesh: Mesh) -> Any:
    """Runs a compiled function over any number of windows, in batches of a fixed size."""
    devices = shards("batch", mesh)
    size = devices * (1 if len(pairs) <= devices else WINDOWS_PER_DEVICE)  # One window does not pay for a whole batch.
    results = []
    with jax.set_mesh(mesh):
        for start in range(0, len(pairs), size):
            batch = pairs.take(range(start, start + size), axis=0, mode="clip")
            results.append(function(jax.device_put(batch, batch_sharding(mesh))))
    return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(pairs)], *jax.device_get(results))
