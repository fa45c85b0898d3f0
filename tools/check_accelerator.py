"""Checks this machine's accelerators, with no data and no downloads. Run it on every host.

uv run tools/check_accelerator.py [--small] [key=value ...]

It checks parity with transformers, fused attention against plain, and the codec's vectors. Then it times SFT,
decoding and GRPO with `qwen-2b-lora` and random weights; the keys change that recipe. `--small` is a toy, for a CPU.
"""

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from quakecd.codec import Codec, Status
from quakecd.train.distributed import hosts
from quakecd.train.distributed.sharding import MeshShape, batch_sharding, create_sharded
from quakecd.train.models.attention import KeyValues, attend, best_kernel
from quakecd.train.models.backbone import ModelConfig
from quakecd.train.models.compute import Compute
from quakecd.train.models.families import published_config
from quakecd.train.models.hub import read_config
from quakecd.train.models.weights import load_model
from quakecd.train.planning.accelerators import peak_flops, present
from quakecd.train.planning.divisibility import require_divisible
from quakecd.train.planning.work import Workload
from quakecd.train.policy.sampler import generate_after
from quakecd.train.training.optimizer import build_optimizer
from quakecd.train.workflows.recipe import Recipe
from quakecd.train.workflows.stand_ins import random_arguments, random_policy, random_prompt

PACKAGES = Path(__file__).parents[1] / "packages"
FIXTURE = PACKAGES / "train" / "tests" / "fixtures" / "untied"
SMALL = ["dialect.window=64", "decoding.trace_budget=8", "lora.rank=2", "stages.grpo.group=2"]
TIMED_STEPS = 3


def parity_error() -> float:
    reference, mesh = np.load(FIXTURE / "reference.npz"), MeshShape().build()
    ids, images = reference["ids"], reference["images"]
    with jax.set_mesh(mesh), jax.default_matmul_precision("highest"):
        run = jax.jit(lambda model: model.logits(model.prefill(ids, ids != 0, model.encode_images(images))[0]))
        logits = run(load_model(FIXTURE, Compute(attention="xla"), mesh))
    return float(np.abs(np.asarray(logits) - reference["logits"])[ids != 0].max())


def attention_errors(padded: bool) -> dict[str, float]:
    """Relative errors in bfloat16, of the result and its gradients, against float32: for each kernel."""
    rng = np.random.default_rng(0)
    shapes = [(2, 2, 70, 4, 128), (2, 2, 70, 2, 128), (2, 2, 70, 2, 128), (2, 151, 2, 128), (2, 151, 2, 128)]
    arrays = [jnp.asarray(rng.normal(size=shape), jnp.bfloat16) for shape in shapes]
    valid = np.arange(151) >= [[0], [37]] if padded else None

    @jax.jit(static_argnames="kernel")
    def results(arrays: list[jax.Array], kernel: Any) -> jax.Array:
        mixed, backward = jax.vjp(
            lambda q, k, v, *shared: attend(q, KeyValues(k, v), KeyValues(*shared, valid), causal=True, kernel=kernel),
            *arrays,
        )
        return jnp.concatenate([array.ravel().astype(jnp.float32) for array in (mixed, *backward(arrays[0]))])

    with jax.default_matmul_precision("highest"):
        exact = results([array.astype(jnp.float32) for array in arrays], "xla")
    fused = "splash" if jax.default_backend() == "cpu" else best_kernel(arrays[0])  # Interpreted, on a CPU.
    return {
        kernel: float(jnp.linalg.norm(results(arrays, kernel) - exact) / jnp.linalg.norm(exact))
        for kernel in ("xla", fused)
    }


def wrong_vectors() -> list[str]:
    wrong = []
    for vector in map(json.loads, (PACKAGES / "codec" / "tests" / "vectors.jsonl").read_text().splitlines()):
        codec = Codec(*(vector[key] for key in ("height", "width", "leaf", "compact")))
        symbols = codec.from_text(vector["text"])
        mask, status = codec.decode(np.pad(symbols, (0, -len(symbols) % 2048)))
        leaves = ["".join(".#"[bit] for bit in row) for row in np.asarray(mask)[:: codec.leaf, :: codec.leaf].tolist()]
        spelled = codec.to_text(codec.encode(mask))
        if (Status(int(status)).name, leaves, spelled) != (vector["status"], vector["leaves"], vector["canonical"]):
            wrong.append(vector["name"])
    return wrong


def time_steps(recipe: Recipe, config: ModelConfig, name: str) -> bool:
    stage, job, mesh = recipe.stages[name], recipe.jobs[name], recipe.mesh.build()
    learner, frozen, batch = create_sharded(lambda: random_arguments(recipe, config, name), mesh)
    batch, load = jax.device_put(batch, batch_sharding(mesh)), Workload.of(frozen.model(learner.weights))
    step, seconds, flops = job.step(build_optimizer(stage, 100)), [], []
    with jax.set_mesh(mesh):
        for number in range(1 + TIMED_STEPS):
            began = time.perf_counter()
            learner, metrics = jax.block_until_ready(step(learner, frozen, batch, jax.random.key(number)))
            seconds.append(time.perf_counter() - began)
            flops.append(stage.batch * load.step(job.shape, float(metrics["answer_length"])).flops)
    rate, peak = sum(flops[1:]) / sum(seconds[1:]), peak_flops()
    memory = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    return report(
        f"{stage.kind} step",
        all(np.isfinite(value) for value in jax.device_get(metrics).values()),
        f"{np.median(seconds[1:]):.3f} s for {stage.batch} pairs, and {seconds[0]:.0f} s the first time; "
        f"{rate / 1e12:.3g} TFLOP/s, MFU {f'{rate / peak:.1%}' if peak else 'unknown'}; "
        f"peak memory so far {f'{memory / 2**30:.1f} GiB' if memory else 'unknown'}",
    )


def time_decoding(recipe: Recipe, config: ModelConfig) -> bool:
    """GRPO's rollouts with no grammar, so that every token takes the whole head."""
    stage, mesh, side = recipe.stages["grpo"], recipe.mesh.build(), recipe.dialect.window
    policy = create_sharded(lambda: random_policy(recipe, config), mesh)
    prompt = jax.device_put(random_prompt(policy, stage.batch, side), batch_sharding(mesh))
    grammar, key = policy.grammar(side, constrained=False), jax.random.key(0)
    with jax.set_mesh(mesh):
        context = jax.jit(lambda policy, prompt: policy.prefill(prompt))(policy, prompt)
        decode = jax.jit(lambda policy, context: generate_after(policy, context, grammar, key=key, group=stage.group))
        for _ in range(2):  # The first call compiles.
            began, samples = time.perf_counter(), jax.block_until_ready(decode(policy, context))
            seconds = time.perf_counter() - began
    tokens, text, kind = int(samples.token_mask.sum(-1).max()), config.text, present()
    # What a token must read: the weights, the prompts' keys and values, and on average half of the answers'.
    weights = jax.tree.leaves((policy.model.language_model.layers, policy.model.token_tables[-1]))
    answers = stage.batch * stage.group * tokens * text.num_hidden_layers * text.num_key_value_heads * text.head_dim
    numbers = mesh.size / mesh.shape["tensor"] * sum(weight.size for weight in weights) + 2 * context.prefix.keys.size
    rate = (numbers + answers) * jnp.dtype(recipe.compute.dtype).itemsize * tokens / seconds
    return report(
        "decoding",
        bool(jnp.isfinite(samples.log_probs).all()),
        f"{1e3 * seconds / tokens:.2f} ms a token for {stage.batch} x {stage.group} answers of {tokens} tokens; "
        f"{rate / 1e9:.0f} GB/s, {f'{rate / kind.bandwidth / mesh.size:.1%}' if kind else 'an unknown share'} of peak",
    )


def report(name: str, passed: bool, detail: str) -> bool:
    print(f"{'ok    ' if passed else 'FAILED'} {name}: {detail}", flush=True)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    hosts.join()
    devices = jax.device_count()
    batches = [f"stages.{name}.batch={size * devices}" for name, size in (("traces", 16), ("grpo", 4))]
    unused = [f"stages.{name}.steps=0" for name in ("masks", "preferences", "reward")]
    recipe = Recipe.load("qwen-2b-lora", [*batches, *unused, *SMALL * options.small, *options.overrides])
    config = read_config(FIXTURE) if options.small else published_config(recipe.base)
    require_divisible(recipe.shapes, config, recipe.mesh.sizes(devices))
    print(f"{devices} x {jax.devices()[0].device_kind}, jax {jax.__version__}")

    passed = [report("parity", (error := parity_error()) < 1e-4, f"logits within {error:.1e} of transformers'")]
    errors = [attention_errors(padded) for padded in (False, True)]
    close = all(max(each.values()) <= 2 * each["xla"] < 0.02 for each in errors)
    passed.append(report("attention", close, f"relative errors {errors[0]}, and after padding {errors[1]}"))
    passed.append(report("codec", not (wrong := wrong_vectors()), f"{len(wrong)} vectors wrong {wrong or ''}"))
    passed += [time_steps(recipe, config, "traces"), time_decoding(recipe, config), time_steps(recipe, config, "grpo")]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
