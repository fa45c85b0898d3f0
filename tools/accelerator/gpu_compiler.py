"""XLA's GPU compiler, on a machine with no GPU."""

import importlib.util
import math
import mmap
import re
from pathlib import Path
from typing import Any

from jax._src import xla_bridge

from quakecd.train.planning.accelerators import GPUS_PER_HOST

TARGETS = {"a100": b"NVIDIA A100-SXM4-80GB", "h100": b"NVIDIA H100 80GB HBM3", "h200": b"NVIDIA H200 141GB HBM3e"}


def is_installed() -> bool:
    return importlib.util.find_spec("jax_cuda13_plugin") is not None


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


def kernel_bytes(program: str) -> list[int]:
    """For each kernel in a compiled program's text, the bytes of its operands and results.

    A gather reads few of its table's rows, and a scatter changes few in place, so neither is charged for the table.
    """
    bodies = dict(re.findall(r"^(?:ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", program, re.M | re.S))
    fused, sizes, kernels = set(re.findall(r"calls=%([\w.-]+)", program)), {}, []
    for line in (line for name, body in bodies.items() if name not in fused for line in body.splitlines()):
        if not (found := re.match(r"\s*(?:ROOT )?%([\w.-]+) = (.*?) ([\w-]+)\((.*?)\)(?:,|$)", line)):
            continue
        name, result, operation, operands = found.groups()
        shapes = re.findall(r"(pred|[a-z]+\d+)\[([\d,]*)\]", result)
        sizes[name] = sum(_bytes(*shape) for shape in shapes if shape[0] != "s8")  # That is cuBLAS's workspace.
        if operation in ("fusion", "custom-call", "copy"):
            read = [sizes[operand] for operand in re.findall(r"%([\w.-]+)", operands)]
            inside = "".join(bodies[called] for called in re.findall(r"calls=%([\w.-]+)", line))
            table = max(read, default=0) * (2 if " scatter(" in inside else " gather(" in inside)
            kernels.append(sum(read) + sizes[name] - table)
    return kernels


def _bytes(dtype: str, shape: str) -> int:
    bits = 8 if dtype == "pred" else int(re.sub(r"\D", "", dtype))
    return math.prod(map(int, filter(None, shape.split(",")))) * bits // 8
