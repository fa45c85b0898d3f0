"""XLA's GPU compiler, on a machine with no GPU."""

import importlib.util
import mmap
from pathlib import Path
from typing import Any

from jax._src import xla_bridge

from quakecd.train.planning.accelerators import GPUS_PER_HOST

TARGETS = {"a100": b"NVIDIA A100-SXM4-80GB", "h100": b"NVIDIA H100 80GB HBM3", "h200": b"NVIDIA H200 141GB HBM3e"}


def described_devices(kind: str, count: int) -> list[Any]:
    """Devices that can only be compiled for. XLA's plug-in holds the descriptions of its own test machines."""
    (folder,) = importlib.util.find_spec("jax_plugins.xla_cuda13").submodule_search_locations
    with (
        Path(folder, "xla_cuda_plugin.so").open("rb") as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data,
    ):
        named = data.find(b'device_description_str: "' + TARGETS[kind] + b'"')
        target = data[data.rfind(b"gpu_device_info {", 0, named) : data.find(b"\0", named)].decode()
    per_host = min(count, GPUS_PER_HOST)
    # jax.experimental.topologies would refuse a platform that has no device here.
    xla_bridge._discover_and_register_pjrt_plugins()
    topology = xla_bridge._topology_factories["cuda"](
        "", target_config=target, topology=f"1x{count // per_host}x{per_host}"
    )
    return topology._make_compile_only_devices()
