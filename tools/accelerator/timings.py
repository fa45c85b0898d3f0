"""Each part of the benchmark, timed on the devices that are here."""

import collections
import concurrent.futures
import dataclasses
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from accelerator.workloads import GROUP, for_decoding, numbers_in_a_pass, uneven

from quakecd.train.distributed.sharding import batch_sharding, create_sharded
from quakecd.train.method.sft import encode_targets
from quakecd.train.models.backbone import ModelConfig
from quakecd.train.planning.accelerators import peak_flops, present
from quakecd.train.planning.work import Workload
from quakecd.train.policy.sampler import generate_after
from quakecd.train.stages.grpo import GrpoStep
from quakecd.train.training.optimizer import build_optimizer
from quakecd.train.training.packed_step import PackedStep
from quakecd.train.workflows.plan import with_layout
from quakecd.train.workflows.recipe import Recipe
from quakecd.train.workflows.stand_ins import random_arguments, random_policy, random_prompt

type Result = dict[str, Any]


def sft(recipe: Recipe, config: ModelConfig) -> Result:
    learner, frozen, batch = _arguments(recipe, config, "traces")
    stage, job, load = recipe.stages["traces"], recipe.jobs["traces"], Workload.of(frozen.model(learner.weights))
    batch = jax.device_put(uneven(batch, stage.batch, recipe), batch_sharding(recipe.mesh.build()))
    step, key = job.step(build_optimizer(stage, 1000)), jax.random.key(0)

    def run() -> Any:
        nonlocal learner
        learner, metrics = step(learner, frozen, batch, key)
        return metrics

    result, metrics = _measure(run, repeats=8, step=step)
    flops = stage.batch * load.step(job.shape, float(metrics["answer_length"])).flops
    return result | _learning(flops, result["seconds"], metrics) | {"answer_length": float(metrics["answer_length"])}


def decoding(recipe: Recipe, config: ModelConfig) -> Result:
    """With no grammar, so every pass takes the whole head. Random weights never end, so the budgets set the length."""
    recipe = for_decoding(recipe)
    prompts, mesh, side = recipe.stages["grpo"].batch, recipe.mesh.build(), recipe.dialect.window
    policy = create_sharded(lambda: random_policy(recipe, config), mesh)
    prompt = jax.device_put(random_prompt(policy, prompts, side), batch_sharding(mesh))
    context, grammar = jax.jit(type(policy).context)(policy, prompt), policy.grammar(side, constrained=False)
    decode = jax.jit(lambda policy, at: generate_after(policy, at, grammar, key=jax.random.key(0), group=GROUP))
    result, samples = _measure(lambda: decode(policy, context), repeats=2)
    passes, text = int(samples.token_mask.sum(-1).max()), config.text
    # On average, half of each answer is in the cache.
    cached = prompts * (prompt.ids.shape[-1] + GROUP * passes / 2)
    numbers = numbers_in_a_pass(text, cached, copies=mesh.size // mesh.shape["tensor"])
    rate, kind = numbers * jnp.dtype(recipe.compute.dtype).itemsize * passes / result["seconds"], present()
    return result | {
        "passes": passes,
        "ms_a_pass": 1e3 * result["seconds"] / passes,
        "bandwidth_share": kind and rate / kind.bandwidth / mesh.size,
    }


def grpo(recipe: Recipe, config: ModelConfig) -> Result:
    """Random weights ramble, so sampling is timed on what they write, and the rest on answers of real lengths."""
    learner, frozen, batch = _arguments(recipe, config, "grpo")
    stage, policy, key = recipe.stages["grpo"], frozen.model(learner.weights), jax.random.key(0)
    parts, load, sharding = GrpoStep(stage), Workload.of(policy), batch_sharding(recipe.mesh.build())
    roll_out, assess, step = jax.jit(parts.roll_out), jax.jit(parts.assess), parts.build(build_optimizer(stage, 1000))
    batch, grammar = jax.device_put(batch, sharding), policy.grammar(recipe.dialect.window)
    sampling, (batch, samples) = _measure(lambda: roll_out(learner, frozen, batch, key), repeats=1, profiled=False)
    sampling["longest_answer"] = int(samples.token_mask.sum(-1).max())

    real = uneven(batch, stage.batch * stage.group, recipe)
    ids = jax.jit(encode_targets, static_argnums=0)(grammar, real.labels.masks, real.traces, real.own_trace).ids
    ids = jax.device_put(np.reshape(ids, samples.ids.shape), sharding)
    samples = jax.jit(samples.decode, static_argnums=0)(grammar, ids, samples.log_probs, samples.entropy)
    rewards, prepared = _measure(lambda: assess(learner, frozen, batch, samples, {}), repeats=4)

    def learn() -> Any:
        nonlocal learner
        learner, metrics = step.learn(learner, frozen, prepared)
        return metrics

    update, metrics = _measure(learn, repeats=4, step=step)
    shape = dataclasses.replace(recipe.shapes["grpo"], samples=False, scores_traces=False)
    # The update is handed the tower's features.
    flops = stage.batch * dataclasses.replace(load, cached=True).step(shape, float(metrics["answer_length"])).flops
    phases = {"sampling": sampling, "rewards": rewards, "update": update | _learning(flops, update["seconds"], metrics)}
    return {"seconds": sum(phase["seconds"] for phase in phases.values()), **phases}


def _arguments(recipe: Recipe, config: ModelConfig, name: str) -> Any:
    recipe = with_layout(recipe, config, name, mesh := recipe.mesh.build())
    return create_sharded(lambda: random_arguments(recipe, config, name), mesh)


def _learning(flops: float, seconds: float, metrics: Any) -> Result:
    if not all(np.isfinite(value) for value in jax.device_get(metrics).values()):
        raise FloatingPointError(f"A step's metrics are not finite: {metrics}")
    peak = peak_flops()
    return {"mfu": peak and flops / seconds / peak, "packed_share": float(metrics["packed_share"])}


def _measure(
    run: Callable[[], Any], repeats: int, step: PackedStep | None = None, profiled: bool = True
) -> tuple[Result, Any]:
    """The first call compiles. The timed ones follow each other with no pause, as in training."""
    began = time.perf_counter()
    jax.block_until_ready(run())
    first, memory = time.perf_counter() - began, {}
    if step:
        concurrent.futures.wait(step.programs.values())
        used = next(iter(step.programs.values())).result().memory_analysis()
        memory = {"gib": (used.argument_size_in_bytes + used.temp_size_in_bytes) / 2**30}
    result, last = _time(run, repeats, profiled)
    return result | memory | {"compile_seconds": first - result["seconds"]}, last


def _time(run: Callable[[], Any], repeats: int, profiled: bool) -> tuple[Result, Any]:
    jax.block_until_ready(run())
    began = time.perf_counter()
    last = jax.block_until_ready([run() for _ in range(repeats)])[-1]
    return {"seconds": (time.perf_counter() - began) / repeats, "kernels": _kernels(run) if profiled else []}, last


def _kernels(run: Callable[[], Any]) -> list[tuple[str, int, float]]:
    """The name, calls and seconds of each on the first device, longest first."""
    durations, options = collections.defaultdict(list), jax.profiler.ProfileOptions()
    options.python_tracer_level = options.host_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            jax.block_until_ready(run())
        trace = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    for plane in [plane for plane in trace.planes if plane.name.startswith("/device:")][:1]:
        for event in (it for line in plane.lines if line.name.startswith(("Stream", "XLA Ops")) for it in line.events):
            durations[event.name].append(event.duration_ns / 1e9)
    return sorted(((name, len(it), sum(it)) for name, it in durations.items()), key=lambda it: -it[2])
