"""Checks this machine's accelerators, with no data and no downloads. Run it on every host.

uv run tools/check_accelerator.py [--small] [key=value ...]

It checks parity with transformers, fused attention against plain, and the codec's vectors. Then it times SFT and GRPO
steps of `qwen-2b-lora` with random weights; the keys change that recipe. `--small` puts a toy in its place, for a CPU.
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
from quakecd.train.method.workload import Workload
from quakecd.train.models.attention import KeyValues, attend, best_kernel
from quakecd.train.models.compute import Compute
from quakecd.train.models.families import published_config
from quakecd.train.models.hub import read_config
from quakecd.train.models.weights import load_model
from quakecd.train.planning.accelerators import peak_flops
from quakecd.train.planning.divisibility import require_divisible
from quakecd.train.training.optimizer import build_optimizer
from quakecd.train.workflows.recipe import Recipe
from quakecd.train.workflows.stand_ins import random_arguments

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


def attention_errors() -> dict[str, float]:
    """Relative errors in bfloat16, of the result and its gradients, against float32: for each kernel."""
    rng = np.random.default_rng(0)
    shapes = [(2, 2, 70, 4, 128), (2, 2, 70, 2, 128), (2, 2, 70, 2, 128), (2, 150, 2, 128), (2, 150, 2, 128)]
    arrays, valid = (
        [jnp.asarray(rng.normal(size=shape), jnp.bfloat16) for shape in shapes],
        np.arange(150) >= [[0], [37]],
    )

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


def time_steps(recipe: Recipe, config: Config, name: str) -> bool:
    stage, mesh = recipe.stages[name], recipe.mesh.build()
    learner, frozen, batch = create_sharded(lambda: random_arguments(recipe, config, name), mesh)
    batch, load = jax.device_put(batch, batch_sharding(mesh)), Workload.of(frozen.model(learner.weights))
    step, seconds, flops = stage.step(build_optimizer(stage, 100)), [], []
    with jax.set_mesh(mesh):
        for number in range(1 + TIMED_STEPS):
            began = time.perf_counter()
            learner, metrics = jax.block_until_ready(step(learner, frozen, batch, jax.random.key(number)))
            seconds.append(time.perf_counter() - began)
            flops.append(stage.batch * stage.work(load, float(metrics["answer_length"])).flops)
    rate, peak = sum(flops[1:]) / sum(seconds[1:]), peak_flops()
    memory = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    return report(
        f"{stage.kind} step",
        all(np.isfinite(value) for value in jax.device_get(metrics).values()),
        f"{np.median(seconds[1:]):.3f} s for {stage.batch} pairs, and {seconds[0]:.0f} s the first time; "
        f"{rate / 1e12:.3g} TFLOP/s, MFU {f'{rate / peak:.1%}' if peak else 'unknown'}; "
        f"peak memory so far {f'{memory / 2**30:.1f} GiB' if memory else 'unknown'}",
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
    require_divisible(recipe.active_stages, config, recipe.mesh.sizes(devices))
    print(f"{devices} x {jax.devices()[0].device_kind}, jax {jax.__version__}")

    passed = [report("parity", (error := parity_error()) < 1e-4, f"logits within {error:.1e} of transformers'")]
    errors = attention_errors()
    passed.append(report("attention", max(errors.values()) <= 2 * errors["xla"] < 0.02, f"relative errors {errors}"))
    passed.append(report("codec", not (wrong := wrong_vectors()), f"{len(wrong)} vectors wrong {wrong or ''}"))
    passed += [time_steps(recipe, config, name) for name in ("traces", "grpo")]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
