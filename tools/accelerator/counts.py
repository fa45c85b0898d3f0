"""What can be counted of the benchmark's programs with no accelerator."""

import contextlib
import dataclasses
import functools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import jax
import jax.extend
import numpy as np
from accelerator import workloads
from accelerator.gpu_compiler import described_devices, is_installed, kernel_bytes
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from quakecd.train.distributed.hosts import GPU_FLAGS
from quakecd.train.distributed.sharding import MESH_AXES
from quakecd.train.models import layers
from quakecd.train.planning.work import Workload
from quakecd.train.policy.sampler import generate_after
from quakecd.train.stages.grpo import Grpo, GrpoStep
from quakecd.train.training.dealing import Prepared, fit
from quakecd.train.training.optimizer import build_optimizer
from quakecd.train.training.settings import Training
from quakecd.train.workflows.stand_ins import random_arguments, random_policy, random_prompt

SPREAD, RUNAWAYS = 0.25, 0.01
"""Assumed of rollouts: the deviation of their log length within a group, and the share that run to the budget."""


def everything(overrides: Sequence[str] = ()) -> dict[str, float]:
    return {
        **{f"useful_share_sft_{batch}": useful_share("traces", batch) for batch in (16, 128)},
        "useful_share_sft_128_on_8_devices": useful_share("traces", 128, bins=8),
        "useful_share_sft_128_on_64_devices": useful_share("traces", 128, bins=64),
        "useful_share_grpo_4_in_2_microbatches": useful_share("grpo", 4, bins=2),
        **{f"useful_share_grpo_64_on_{bins}_devices": useful_share("grpo", 64, bins) for bins in (8, 16, 32, 64)},
        "flops_over_useful": flops_over_useful(overrides),
        "tpu_cache_updates_an_answer": tpu_cache_updates(overrides) / workloads.ANSWERS,
        **(gpu_decoding_pass(overrides) if is_installed() else {}),
    }


def useful_share(name: str, batch: int, bins: int = 1, steps: int = 500) -> float:
    """Of the decoder's positions, over batches drawn from LEVIR-CD's lengths. `bins` are devices times microbatches."""
    keys = [f"stages.{name}.batch={batch}", f"stages.{name}.microbatches={bins}", "compute.attention=cudnn"]
    recipe, config = workloads.load(False, keys)
    policy, rng = jax.eval_shape(lambda: random_policy(recipe, config)), np.random.default_rng(0)
    stage, shape, prompt = recipe.stages[name], recipe.shapes[name], Workload.of(policy).prompt - 1
    assert isinstance(stage, Training)
    is_sampled, budget, useful, run = isinstance(stage, Grpo), shape.length(policy), 0, 0
    divisible = isinstance(stage, Grpo) and GrpoStep(stage).divides_groups(policy)
    for _ in range(steps):
        lengths = rng.choice(workloads.LENGTHS.sum(1) + workloads.TAGS, (batch, 1)).repeat(shape.answers, 1)
        if is_sampled:
            lengths = (lengths * rng.lognormal(0, SPREAD, lengths.shape)).round().astype(int).clip(max=budget)
            lengths[rng.random(lengths.shape) < RUNAWAYS] = budget
        fitted = fit(stage, Prepared(None, lengths, {}, prompt, budget, divisible, fused=is_sampled))
        useful, run = useful + batch * prompt + lengths.sum(), run + bins * fitted.positions
    return useful / run


def flops_over_useful(overrides: Sequence[str] = ()) -> float:
    """XLA's count for the benchmark's full SFT step, with no `remat` and with plain attention, which skips nothing."""
    keys = ["compute.remat=false", "compute.attention=xla", "compute.logit_chunk=1000000"]
    recipe, config = workloads.load(False, [*workloads.FULL, *keys, *overrides])
    stage, job, answers = (
        recipe.stages["traces"],
        recipe.jobs["traces"],
        workloads.lengths_of_a_batch(recipe, config)[1],
    )
    learner, frozen, batch = jax.eval_shape(lambda: random_arguments(recipe, config, "traces"))
    step = job.step(build_optimizer(stage, 1000))
    # XLA counts a loop's body once, so the layers are written out, and the head takes one chunk.
    with _on("NVIDIA H100"), mock.patch.object(layers, "SHALLOW", math.inf):
        prepared = jax.eval_shape(step.prepare, learner, frozen, batch, jax.eval_shape(jax.random.key, 0))
        ladder, rung, *_ = fit(stage, dataclasses.replace(prepared, lengths=np.array(answers)[:, None]))
        traced = step.update.trace(learner, frozen, prepared.examples, None, None, ladder.room(rung))
        counted = traced.lower(lowering_platforms=("cpu",)).cost_analysis()["flops"]
    load = Workload.of(frozen.model(learner.weights))
    return counted / sum(load.step(job.shape, length).flops for length in answers)


def tpu_cache_updates(overrides: Sequence[str] = ()) -> int:
    """The most that a pass makes, as lowered for a TPU: a scatter makes one for each of its indices."""
    recipe, config = workloads.load(False, ["compute.attention=splash", *overrides])
    policy = jax.eval_shape(lambda: random_policy(recipe, config))
    prompts, side = recipe.stages["grpo"].batch, recipe.dialect.window
    decode = functools.partial(generate_after, grammar=policy.grammar(side), group=workloads.GROUP)
    with _on("TPU v5"):
        context = jax.eval_shape(lambda policy: policy.context(random_prompt(policy, prompts, side)), policy)
        program = jax.jit(decode).trace(policy, context).lower(lowering_platforms=("tpu",)).as_text()
    scatters = re.findall(rf"\}}\) : \(tensor<([\dx]+)x{config.text.head_dim}xbf16>, tensor<([\dx]+)x\d+xi32>", program)
    by_cache: dict[str, int] = {}
    for cache, indices in scatters:  # Each loop has a cache of its own size.
        by_cache[cache] = by_cache.get(cache, 0) + math.prod(map(int, indices.split("x")))
    return max(by_cache.values())


def gpu_decoding_pass(overrides: Sequence[str] = ()) -> dict[str, float]:
    """One pass at the end of the longest answers, as XLA compiles it for an H100. It needs the `cuda` extra.

    cuDNN cannot be compiled with no GPU, so another custom call takes its arguments, and counts as one kernel.
    """
    recipe, config = workloads.load(False, ["compute.attention=cudnn", *overrides])
    recipe, prompts, text = workloads.for_decoding(recipe), recipe.stages["grpo"].batch, config.text
    mesh = Mesh(np.reshape(described_devices("h100", 1), (1, 1, 1)), MESH_AXES, (AxisType.Auto,) * 3)
    policy = jax.eval_shape(lambda: random_policy(recipe, config))
    grammar = policy.grammar(recipe.dialect.window, constrained=False)

    def attention(*arrays: jax.Array, mask: jax.Array | None = None, **_: Any) -> jax.Array:
        call = jax.ffi.ffi_call("cu_lu_pivots_to_permutation", jax.ShapeDtypeStruct(arrays[0].shape, arrays[0].dtype))
        return call(*arrays, *([] if mask is None else [mask]))

    def generate(policy: Any) -> Any:
        context = policy.context(random_prompt(policy, prompts, recipe.dialect.window))
        return generate_after(policy, context, grammar, key=jax.random.key(0), group=workloads.GROUP)

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), mock.patch("jax.nn.dot_product_attention", attention):
        [loop] = [it for it in jax.make_jaxpr(generate)(policy).eqns if it.primitive.name == "while"]
        body, everywhere = loop.params["body_jaxpr"], NamedSharding(mesh, PartitionSpec())
        arguments = [jax.ShapeDtypeStruct(it.shape, it.dtype, sharding=everywhere) for it in body.in_avals]
        carried = range(loop.params["body_nconsts"], len(arguments))
        traced = jax.jit(jax.extend.core.jaxpr_as_fun(body), donate_argnums=carried).trace(*arguments)
        flags = {GPU_FLAGS.removeprefix("--").removesuffix("=false"): False}
        compiled = traced.lower(lowering_platforms=("cuda",)).compile(flags)
    kernels, cached = (
        kernel_bytes(compiled.as_text()),
        prompts * (Workload.of(policy).prompt + workloads.GROUP * grammar.length),
    )
    return {
        "kernels_a_layer": len(kernels) / text.num_hidden_layers,
        "bytes_over_least": sum(kernels) / (2 * workloads.numbers_in_a_pass(text, cached)),
    }


@contextlib.contextmanager
def _on(kind: str) -> Iterator[None]:
    device: Any = AbstractDevice(kind, None, "tpu" if kind.startswith("TPU") else "gpu")
    with jax.sharding.use_abstract_mesh(
        AbstractMesh((1, 1, 1), MESH_AXES, (AxisType.Auto,) * 3, abstract_device=device)
    ):
        yield
