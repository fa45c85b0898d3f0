"""Whether a mesh divides a model and a recipe's batches."""

import math
from collections.abc import Mapping

from quakecd.data.errors import InputError, listing
from quakecd.train.method.stage import Stage
from quakecd.train.models.backbone import ModelConfig


def mesh_faults(stages: Mapping[str, Stage], config: ModelConfig, sizes: tuple[int, ...]) -> list[str]:
    """What a mesh of these sizes does not divide, each with the values that would work."""
    (data, fsdp, tensor), text, vision = sizes, config.text, config.vision
    split_by_tensor = (text.num_key_value_heads, text.intermediate_size, vision.num_heads, vision.intermediate_size)
    faults = []
    for name, size, widths, what in (
        ("fsdp", fsdp, (text.hidden_size, vision.hidden_size), "widths"),
        ("tensor", tensor, split_by_tensor, "heads and feed-forward widths"),
    ):
        if (most := math.gcd(*widths)) % size:
            common = math.gcd(most, math.prod(sizes))
            working = ", ".join(str(value) for value in range(1, common + 1) if common % value == 0)
            faults.append(f"mesh.{name} is {size}, and must divide the model's {what}, as these do: {working}")
    for name, stage in stages.items():
        if stage.batch % (unit := data * fsdp * stage.passes):
            nearest = sorted({max(stage.batch // unit, 1) * unit, -(-stage.batch // unit) * unit})
            faults.append(
                f"stages.{name}.batch is {stage.batch}, and must be a multiple of {unit}, such as "
                f"{' or '.join(map(str, nearest))}: {stage.passes} microbatch(es) on each of {data} x {fsdp} devices"
            )
    return faults


def require_divisible(stages: Mapping[str, Stage], config: ModelConfig, sizes: tuple[int, ...]) -> None:
    if faults := mesh_faults(stages, config, sizes):
        raise InputError(f"The mesh {' x '.join(map(str, sizes))} does not fit the recipe:{listing(faults)}")
