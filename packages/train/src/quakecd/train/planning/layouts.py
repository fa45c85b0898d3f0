"""Choosing where weights lie when tokens are generated: as whole as memory allows, since each token reads them all."""

import math
from collections.abc import Iterator

from jax.sharding import AbstractMesh

from quakecd.train.distributed.batching import WINDOWS_PER_DEVICE
from quakecd.train.distributed.sharding import MESH_AXES
from quakecd.train.planning.divisibility import divisors, widest_splits
from quakecd.train.planning.memory import Arguments, inference_memory, memory_by_part
from quakecd.train.planning.work import StepShape
from quakecd.train.policy.policy import Policy


def gathers_for_sampling(
    shape: StepShape, arguments: Arguments, mesh: AbstractMesh, room: float, *, fused: bool
) -> bool:
    """What `compute.sampling_weights` says, or for `auto`, whether a gathered copy fits in `room`, or is free."""
    setting = arguments.frozen.model(arguments.learner.weights).model.compute.sampling_weights
    if setting != "auto":
        return setting == "gathered"
    gathered, sharded = (
        sum(memory_by_part(shape, arguments, mesh, fused=fused, gathered=choice).values()) for choice in (True, False)
    )
    return gathered <= max(room, sharded)


def inference_mesh(policy: Policy, devices: int, room: float, *, fused: bool) -> AbstractMesh:
    """A copy on each device if that fits; else split by heads, and as a last resort by FSDP too.

    If nothing fits, it is the mesh that comes nearest. `policy` may be shapes alone.
    """
    for mesh in _by_traffic(policy, devices):
        if sum(inference_memory(policy, WINDOWS_PER_DEVICE, mesh, fused=fused).values()) <= room:
            break
    return mesh


def _by_traffic(policy: Policy, devices: int) -> Iterator[AbstractMesh]:
    most_fsdp, most_tensor = widest_splits(policy.model.config)
    for tensor in divisors(math.gcd(devices, most_tensor)):
        yield AbstractMesh((devices // tensor, 1, tensor), MESH_AXES)
    for fsdp in divisors(math.gcd(devices // tensor, most_fsdp))[1:]:
        yield AbstractMesh((devices // tensor // fsdp, fsdp, tensor), MESH_AXES)
