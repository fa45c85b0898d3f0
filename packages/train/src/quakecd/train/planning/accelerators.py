"""What the makers of accelerators state of them."""

import dataclasses

import jax


@dataclasses.dataclass(frozen=True)
class Accelerator:
    device_kind: str
    """How the name that JAX reports begins."""
    memory: float
    """In bytes."""
    flops: float
    """The peak a second, for dense bfloat16."""
    counted_as: int = 1
    """What one device adds to the number in a slice's name. Some TPUs are sold by the core, two a chip."""

    @property
    def is_tpu(self) -> bool:
        return self.device_kind.startswith("TPU")


GIB = 2**30
ACCELERATORS = {
    "v4": Accelerator("TPU v4", 32 * GIB, 275e12, counted_as=2),
    "v5e": Accelerator("TPU v5 lite", 16 * GIB, 197e12),
    "v5p": Accelerator("TPU v5", 95 * GIB, 459e12, counted_as=2),
    "v6e": Accelerator("TPU v6 lite", 32 * GIB, 918e12),
    "a100": Accelerator("NVIDIA A100", 80 * GIB, 312e12),
    "h100": Accelerator("NVIDIA H100", 80 * GIB, 989e12),
    "h200": Accelerator("NVIDIA H200", 141e9, 989e12),
    "l4": Accelerator("NVIDIA L4", 24e9, 121e12),
    "rtx4090": Accelerator("NVIDIA GeForce RTX 4090", 24 * GIB, 165e12),
}


def peak_flops() -> float | None:
    """Of all this program's devices together; None for a kind that the table lacks, such as a CPU."""
    words = jax.devices()[0].device_kind.replace("-", " ") + " "
    matches = [known for known in ACCELERATORS.values() if words.startswith(known.device_kind + " ")]
    return max(matches, key=lambda known: len(known.device_kind)).flops * jax.device_count() if matches else None
