"""A roofline: the least time that a step can take, if compute, memory and collectives overlap at their peaks."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

from quakecd.train.distributed.sharding import shards
from quakecd.train.planning.accelerators import Accelerator
from quakecd.train.planning.memory import Arguments, bytes_on_device
from quakecd.train.planning.work import StepShape, Workload


def step_time(
    shape: StepShape,
    arguments: Arguments,
    load: Workload,
    mesh: AbstractMesh,
    accelerator: Accelerator,
    *,
    gathered: bool,
) -> dict[str, Any]:
    """With every answer as long as its budgets. The bound that it names is that of the longer phase."""
    (trained, optimizer_state), frozen, _ = arguments
    policy, text = frozen.model(trained), load.config.text
    length, itemsize = shape.length(policy), jnp.dtype(policy.model.compute.dtype).itemsize
    data, fsdp, tensor = mesh.shape["data"], shards("embed", mesh), shards("heads", mesh)
    prompts, rate, link = shape.batch / (data * fsdp), accelerator.flops * mesh.size, accelerator.link_among(mesh.size)

    def after_gather(tree: Any) -> float:
        return sum(weight.size for weight in jax.tree.leaves(tree)) * itemsize / tensor

    def between_heads(tokens: float) -> float:
        """Each layer adds up its output over the tensor axis twice."""
        return 2 * text.num_hidden_layers * 2 * _share(tensor) * tokens * text.hidden_size * itemsize

    flops, phases = shape.batch * load.step(shape, length).flops, {}
    if shape.samples:
        weights = after_gather((policy.model.language_model.layers, policy.model.token_tables[-1]))
        key_values = 2 * text.num_hidden_layers * text.num_key_value_heads * text.head_dim * itemsize / tensor
        cache = prompts * (load.prompt + shape.answers * length / 2) * key_values
        gathers = weights * _share(fsdp) * (1 if gathered else length)
        sampled = shape.batch * load.forward(shape.answers, length).flops
        phases["sampling"] = {
            "arithmetic": sampled / rate,
            "memory": length * (weights + cache) / accelerator.bandwidth,
            "collectives": (gathers + length * between_heads(prompts * shape.answers)) / link,
        }
        flops -= sampled
    if shape.trains:
        sweeps, gradients = 2 + policy.model.compute.remat, bytes_on_device(trained, mesh)
        weights = shape.microbatches * sweeps * after_gather(policy)
        sums = gradients * (shape.microbatches * (fsdp - 1) + 2 * _share(data))
        tokens = prompts * (load.prompt + shape.answers * length)
        phases["learning"] = {
            "arithmetic": flops / rate,
            "memory": (weights + 3 * gradients + 2 * bytes_on_device(optimizer_state, mesh)) / accelerator.bandwidth,
            "collectives": (weights * _share(fsdp) + sums + sweeps * between_heads(tokens)) / link,
        }
    longer, seconds = max(phases.items(), key=lambda phase: max(phase[1].values()))
    return {
        "seconds_per_step": sum(max(seconds.values()) for seconds in phases.values()),
        "bound_by": {"phase": longer, "resource": max(seconds, key=seconds.__getitem__)},
        "seconds": phases,
    }


def _share(devices: int) -> float:
    """Of an array split among them, the part that one lacks."""
    return 1 - 1 / devices
