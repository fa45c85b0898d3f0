"""Many processes as one program. With a single process, nothing here costs anything."""

import itertools
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import serialization
from jax._src import distributed
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import ArrayLike, Bool

from quakecd.data.errors import InputError
from quakecd.data.work import ALONE, Team
from quakecd.train.distributed.launchers import COORDINATOR, PROCESS_ID, PROCESSES

NVIDIA_DEVICE = Path("/dev/nvidiactl")
GPU_FLAGS = "--xla_gpu_enable_triton_gemm=false"
"""cuBLAS adds the residual itself, needs no kernel to add up partial products, and takes less tuning."""
LONGEST_WAIT_MS = 14 * 24 * 3600 * 1000
"""A process that dies ends the others long before, by its missing heartbeat."""

_exchanges = itertools.count()


def join() -> None:
    """Connects to the other processes, if the environment names a coordinator. It must precede any computation."""
    if NVIDIA_DEVICE.exists():
        os.environ["XLA_FLAGS"] = f"{GPU_FLAGS} {os.environ.get('XLA_FLAGS', '')}"  # The user's come last, and win.
    coordinator = os.environ.get(COORDINATOR)
    if not coordinator or jax.distributed.is_initialized():
        return
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    if coordinator in ("auto", "slurm"):
        jax.distributed.initialize(cluster_detection_method=None if coordinator == "auto" else coordinator)
    else:
        jax.distributed.initialize(coordinator, *_count_and_index(), cluster_detection_method="deactivate")
    if jax.default_backend() == "cpu":  # There, processes deadlock in a program that came from the cache.
        jax.config.update("jax_enable_compilation_cache", False)


def _count_and_index() -> tuple[int, int]:
    count, index = (os.environ.get(name, "") for name in (PROCESSES, PROCESS_ID))
    if not (count.isdecimal() and index.isdecimal() and int(index) < int(count)):
        raise InputError(f"With {COORDINATOR} set, {PROCESSES} must be a count, and {PROCESS_ID} a number below it.")
    return int(count), int(index)


def describe_devices() -> str:
    """What the work will run on, with a warning if a GPU is left idle."""
    devices, count = jax.devices(), jax.process_count()
    line = f"Devices: {len(devices)} x {devices[0].device_kind}" + (f", in {count} processes." if count > 1 else ".")
    if devices[0].platform == "cpu" and NVIDIA_DEVICE.exists():
        line += (
            "\nwarning: this machine has an NVIDIA GPU, and JAX is not using it. Install quakecd's `cuda` extra, which "
            "needs driver 580 or later, and check JAX_PLATFORMS and CUDA_VISIBLE_DEVICES."
        )
    return line


def is_lead() -> bool:
    """Whether this is the one process that writes logs and small files."""
    return jax.process_index() == 0


def on_lead(action: Callable[[], Any]) -> Any:
    """Runs `action` in the lead alone. Every process waits for it, and gets its JSON result or its error."""
    if jax.process_count() == 1:
        return action()
    outcome = {}
    try:
        outcome["result"] = action() if is_lead() else None
    except (InputError, OSError) as error:
        outcome["error"] = str(error)
    message = np.frombuffer(json.dumps(outcome).encode(), np.uint8)
    with jax.set_mesh(None):
        size = int(multihost_utils.broadcast_one_to_all(len(message)))
        message = multihost_utils.broadcast_one_to_all(np.resize(message, size))
    outcome = json.loads(message.astype(np.uint8).tobytes())
    if "error" in outcome:
        raise InputError(outcome["error"])
    return outcome["result"]


def team() -> Team:
    """For work that each process does on its own devices, at its own pace."""
    return Team(jax.process_index(), jax.process_count(), _on_each) if jax.process_count() > 1 else ALONE


def _on_each(action: Callable[[], Any]) -> list[Any]:
    """Through the coordinator's store, since a collective would time out while a slow process finishes."""
    store: Any = distributed.global_state.client
    key = f"quakecd/{next(_exchanges)}"
    try:
        outcome = {"result": action()}
    except (InputError, OSError) as error:
        outcome = {"error": str(error)}
    store.key_value_set_bytes(f"{key}/{jax.process_index()}", serialization.msgpack_serialize(outcome))
    outcomes = [
        serialization.msgpack_restore(store.blocking_key_value_get_bytes(f"{key}/{index}", LONGEST_WAIT_MS))
        for index in range(jax.process_count())
    ]
    if errors := [outcome["error"] for outcome in outcomes if "error" in outcome]:
        raise InputError(errors[0])
    return [outcome["result"] for outcome in outcomes]


def on_any(flags: Sequence[bool], mesh: Mesh) -> Bool[ArrayLike, "flags"]:
    """Which flags some process has raised. The answer is not waited for until it is read."""
    local = np.array([flags])
    if jax.process_count() == 1:
        return local[0]
    by_device = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    return jax.make_array_from_callback((mesh.size, len(flags)), by_device, lambda _: local).any(0)
