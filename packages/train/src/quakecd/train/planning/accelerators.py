"""What the makers of accelerators state of them."""

import dataclasses
import os

import jax

from quakecd.data.errors import InputError
from quakecd.train.distributed import hosts

GIB = 2**30
TPU_SHARE = 0.9
GPU_SHARE = 0.75
"""What JAX takes of a GPU's memory, unless one of `SHARE_VARIABLES` says otherwise."""
SHARE_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
GPUS_PER_HOST, TPUS_PER_HOST = 8, 4
NETWORK = 50e9
"""Bytes a second to each GPU from other hosts: one link of 400 Gb/s."""


@dataclasses.dataclass(frozen=True)
class Accelerator:
    device_kinds: tuple[str, ...]
    """How the names that JAX reports for it begin."""
    memory: float
    """In bytes."""
    flops: float
    """The peak a second, for dense bfloat16."""
    bandwidth: float
    """Bytes a second, of its memory."""
    link: float
    """Bytes a second that it can receive from its neighbours."""
    counted_as: int = 1
    """What one device adds to the number in a slice's name. Some TPUs are sold by the core, two a chip."""
    per_chip: int = 1
    """How many of JAX's devices a chip is. The other figures are of one device."""

    @property
    def is_tpu(self) -> bool:
        return self.device_kinds[0].startswith("TPU")

    @property
    def per_host(self) -> int:
        return TPUS_PER_HOST * self.per_chip if self.is_tpu else GPUS_PER_HOST

    @property
    def usable(self) -> float:
        """The bytes that a program can count on."""
        of_gpu = next(filter(None, map(os.environ.get, SHARE_VARIABLES)), GPU_SHARE)
        try:
            return (TPU_SHARE if self.is_tpu else float(of_gpu)) * self.memory
        except ValueError as error:
            raise InputError(f"{' or '.join(SHARE_VARIABLES)} is {of_gpu!r}. Give a share, such as 0.9.") from error

    def link_among(self, devices: int) -> float:
        """The rate of a collective over so many. Each host's GPUs share the work of its network links."""
        return self.link if self.is_tpu or devices <= GPUS_PER_HOST else min(self.link, GPUS_PER_HOST * NETWORK)


ACCELERATORS = {
    "v4": Accelerator(("TPU v4",), 32 * GIB, 275e12, 1200e9, 270e9, counted_as=2),
    "v5e": Accelerator(("TPU v5 lite", "TPU v5e"), 16 * GIB, 197e12, 819e9, 180e9),
    "v5p": Accelerator(("TPU v5", "TPU v5p"), 95 * GIB, 459e12, 2765e9, 540e9, counted_as=2),
    "v6e": Accelerator(("TPU v6 lite", "TPU v6e"), 32 * GIB, 918e12, 1640e9, 360e9),
    "tpu7x": Accelerator(("TPU7x",), 96 * GIB, 2307e12 / 2, 7380e9 / 2, 540e9 / 2, per_chip=2),
    "a100": Accelerator(("NVIDIA A100",), 80 * GIB, 312e12, 2039e9, 300e9),
    "h100": Accelerator(("NVIDIA H100",), 80 * GIB, 989e12, 3350e9, 450e9),
    "h100pcie": Accelerator(("NVIDIA H100 PCIe",), 80 * GIB, 756e12, 2000e9, 64e9),
    "h100nvl": Accelerator(("NVIDIA H100 NVL",), 94e9, 835e12, 3900e9, 64e9),
    "h200": Accelerator(("NVIDIA H200",), 141e9, 989e12, 4800e9, 450e9),
    "b200": Accelerator(("NVIDIA B200",), 180e9, 2250e12, 7700e9, 900e9),
    "l4": Accelerator(("NVIDIA L4",), 24e9, 121e12, 300e9, 32e9),
    "rtx4090": Accelerator(("NVIDIA GeForce RTX 4090",), 24 * GIB, 165e12, 1008e9, 32e9),
}


def present() -> Accelerator | None:
    """The kind that this program runs on; None for one that the table lacks, such as a CPU."""
    words = jax.devices()[0].device_kind.replace("-", " ") + " "
    matches = {
        name: kind for kind in ACCELERATORS.values() for name in kind.device_kinds if words.startswith(name + " ")
    }
    return matches[max(matches, key=len)] if matches else None


def peak_flops() -> float | None:
    """Of all this program's devices together."""
    return kind.flops * jax.device_count() if (kind := present()) else None


def usable_bytes() -> float:
    """On each of this program's devices. Infinite where the device does not say, as a CPU does not."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", float("inf"))


def least_usable_bytes() -> float:
    """Over all hosts, which must each call this. Programs that they run together are chosen by it."""
    return min(hosts.team().each(usable_bytes))
