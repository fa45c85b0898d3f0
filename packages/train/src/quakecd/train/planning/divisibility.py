"""Whether a mesh divides a model and a recipe's batches."""

import math
from collections.abc import Mapping

from quakecd.data.errors import InputError, listing
from quakecd.train.models.backbone import ModelConfig
from quakecd.train.planning.work import StepShape


def widest_splits(config: ModelConfig) -> tuple[int, int]:
    """What the FSDP axis and the tensor axis must each divide."""
    text, vision = config.text, config.vision
    by_tensor = (text.num_key_value_heads, text.intermediate_size, vision.num_heads, vision.intermediate_size)
    return math.gcd(text.hidden_size, vision.hidden_size), math.gcd(*by_tensor)


def divisors(number: int) -> list[int]:
    return [value for value in range(1, number + 1) if number % value == 0]


def mesh_faults(stages: Mapping[str, StepShape], config: ModelConfig, sizes: tuple[int, ...]) -> list[str]:
    """What a mesh of these sizes does not divide, each with the values that would work."""
    (data, fsdp, tensor), (most_fsdp, most_tensor), faults = sizes, widest_splits(config), []
    for name, size, most, what in (
        ("fsdp", fsdp, most_fsdp, "widths"),
        ("tensor", tensor, most_tensor, "heads and feed-forward widths"),
    ):
        if most % size:
            working = ", ".join(map(str, divisors(math.gcd(most, math.prod(sizes)))))
            faults.append(f"mesh.{name} is {size}, and must divide the model's {what}, as these do: {working}")
    for name, stage in stages.items():
        if stage.batch % (unit := data * fsdp * stage.microbatches):
            nearest = sorted({max(stage.batch // unit, 1) * unit, -(-stage.batch // unit) * unit})
            faults.append(
                f"stages.{name}.batch is {stage.batch}, and must be a multiple of {unit}, such as "
                f"{' or '.join(map(str, nearest))}: {stage.microbatches} microbatch(es) on each of "
                f"{data} x {fsdp} devices"
            )
    return faults


def require_divisible(stages: Mapping[str, StepShape], config: ModelConfig, sizes: tuple[int, ...]) -> None:
    if faults := mesh_faults(stages, config, sizes):
        raise InputError(f"The mesh {' x '.join(map(str, sizes))} does not fit the recipe:{listing(faults)}")
