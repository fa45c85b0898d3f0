"""Spending spare memory on speed: on whole weights while tokens are generated, and on products that `remat` keeps."""

import bisect
import math
from collections.abc import Iterator

import jax
from jax.sharding import AbstractMesh, Mesh

from quakecd.train.distributed.batching import WINDOWS_PER_DEVICE, windows_per_device
from quakecd.train.distributed.sharding import MESH_AXES, shards
from quakecd.train.models.attention import is_fused
from quakecd.train.planning.divisibility import divisors, widest_splits
from quakecd.train.planning.memory import Arguments, inference_memory, memory_by_part
from quakecd.train.planning.work import StepShape
from quakecd.train.policy.policy import Policy

MARGIN = 0.85
"""The share of a device that what is optional may fill, since a plan can be 15% short."""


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


def unrolls_for_sampling(
    shape: StepShape, arguments: Arguments, mesh: AbstractMesh, room: float, *, fused: bool, gathered: bool
) -> bool:
    """What `compute.unroll_decoding` says, or else whether its copy fits in `room`, or is free."""
    if (setting := arguments.frozen.model(arguments.learner.weights).model.compute.unroll_decoding) is not None:
        return setting
    unrolled, stacked = (
        sum(memory_by_part(shape, arguments, mesh, fused=fused, gathered=gathered, unrolled=choice).values())
        for choice in (True, False)
    )
    return unrolled <= max(MARGIN * room, stacked)


def products_kept(
    shape: StepShape, arguments: Arguments, mesh: AbstractMesh, room: float, *, fused: bool, gathered: bool
) -> int:
    """What `compute.keep_products` says, or else the most positions that fit in `room`."""
    policy = arguments.frozen.model(arguments.learner.weights)
    if (compute := policy.model.compute).keep_products is not None or not (compute.remat and shape.trains):
        return compute.keep_products or 0

    def total(kept: int) -> float:
        return sum(memory_by_part(shape, arguments, mesh, fused=fused, gathered=gathered, kept=kept).values())

    prompts = shape.batch // shape.microbatches // shards("batch", mesh)
    most = prompts * (arguments.batch.prompt.ids.shape[-1] + shape.answers * shape.length(policy))
    choices = range(0, most + 256, 256)
    return choices[max(bisect.bisect_right(choices, MARGIN * room, key=total) - 1, 0)]


def inference_mesh(policy: Policy, devices: int, room: float, *, fused: bool) -> AbstractMesh:
    """A copy on each device if that fits; else split by heads, and as a last resort by FSDP too.

    If nothing fits, it is the mesh that comes nearest. `policy` may be shapes alone.
    """
    for mesh in _by_traffic(policy, devices):
        if sum(inference_memory(policy, WINDOWS_PER_DEVICE, mesh, fused=fused).values()) <= room:
            break
    return mesh


def unrolls_for_inference(policy: Policy, mesh: AbstractMesh, room: float, *, fused: bool) -> bool:
    return sum(inference_memory(policy, WINDOWS_PER_DEVICE, mesh, fused=fused, unrolled=True).values()) <= MARGIN * room


def windows_at_once(policy: Policy, mesh: Mesh, room: float) -> int:
    """On each device, in so many bytes. A pass reads every weight, so more windows cost little more time."""
    if room == math.inf:
        return windows_per_device(mesh)
    compute = policy.model.compute
    options = {
        "fused": is_fused(compute, on_tpu=jax.default_backend() == "tpu"),
        "unrolled": compute.unroll_decoding is not False,
    }
    needs = {it: sum(inference_memory(policy, it, mesh.abstract_mesh, **options).values()) for it in (32, 64, 128)}
    return max((windows for windows, needed in needs.items() if needed <= room), default=WINDOWS_PER_DEVICE)


def _by_traffic(policy: Policy, devices: int) -> Iterator[AbstractMesh]:
    most_fsdp, most_tensor = widest_splits(policy.model.config)
    for tensor in divisors(math.gcd(devices, most_tensor)):
        yield AbstractMesh((devices // tensor, 1, tensor), MESH_AXES)
    for fsdp in divisors(math.gcd(devices // tensor, most_fsdp))[1:]:
        yield AbstractMesh((devices // tensor // fsdp, fsdp, tensor), MESH_AXES)
