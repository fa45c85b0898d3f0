"""Global batches in order, read ahead by grain. Examples depend on their number alone, so workers change nothing."""

import contextlib
import itertools
import multiprocessing
import os
import signal
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any

import jax
from jax.sharding import Mesh

from quakecd.train.distributed.batching import Examples, local_rows, placed, stacked
from quakecd.train.training.interruption import SIGNALS

LEAST_EXAMPLES = 5000
"""One thread reads fewer in about the time that workers take to start."""


def default_workers(examples: int, mesh: Mesh) -> int:
    """None on a CPU, whose cores the steps need."""
    if mesh.devices.flat[0].platform == "cpu" or examples // jax.process_count() < LEAST_EXAMPLES:
        return 0
    return min(4 * len(mesh.local_devices), (os.cpu_count() or 1) // 2)


@contextlib.contextmanager
def read_ahead(
    examples: Examples, size: int, start: int, mesh: Mesh, workers: int | None = 0
) -> Iterator[Iterator[Any]]:
    """Each global batch after the first `start`. With no `workers`, a thread reads them."""
    import grain  # Only training needs it: steps can be built, planned and timed without.

    workers = default_workers(len(examples) - start * size, mesh) if workers is None else workers
    rows, firsts = local_rows(size, mesh), grain.MapDataset.range(start * size, len(examples), size)
    parts = firsts.map(lambda first: [stacked(examples, range(first, first + size)[part]) for part in rows])
    dataset = parts.to_iter_dataset(grain.ReadOptions(num_threads=0))
    if workers:
        # Through pipes: containers often have too little shared memory, and running out of it is a crash.
        piped = grain.experimental.DatasetOptions(min_shm_size=sys.maxsize)
        options = grain.MultiprocessingOptions(num_workers=workers, per_worker_buffer_size=1)
        dataset = grain.experimental.WithOptionsIterDataset(dataset, piped).mp_prefetch(options, _start_worker)
    on_devices = dataset.map(lambda parts: placed(parts, rows, size, mesh))
    with contextlib.closing(
        iter(grain.experimental.ThreadPrefetchIterDataset(on_devices, prefetch_buffer_size=2))
    ) as batches:
        with _hiding_main():
            first = list(itertools.islice(batches, workers))
        yield itertools.chain(first, batches)


@contextlib.contextmanager
def _hiding_main() -> Iterator[None]:
    """A process that is spawned would run the user's script again."""
    main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _start_worker(index: int, count: int) -> None:
    """It outlasts a signal to the whole job, which must save first, but not its parent."""
    jax.config.update("jax_platforms", "cpu")
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)

    def follow_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(0)

    threading.Thread(target=follow_parent, daemon=True).start()
