"""Compiles a recipe's programs with XLA's real GPU compiler, for GPUs that need not be here, and holds `plan` to it.

uv run --isolated --extra cuda tools/compile_for_gpu.py RECIPE ACCELERATOR [--only NAME ...] [key=value ...]

ACCELERATOR is as for `plan`, of the kinds a100, h100 or h200. A NAME is a stage's, or `inference`. It prints a table
row for each program, and fails if the plan is off by more than 15%, or misses a gather in the decode loop.
"""

import argparse
import dataclasses
import sys
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
from accelerator.gpu_compiler import described_devices
from jax.sharding import AxisType, Mesh

from quakecd.train import Recipe
from quakecd.train.distributed.sharding import MESH_AXES
from quakecd.train.models.families import published_config
from quakecd.train.workflows.plan import plan

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "pod"))
import compiled

TOLERANCE = 0.15


def check(recipe: Recipe, planned: dict[str, Any], name: str, devices: list[Any]) -> bool:
    part = planned["inference"] if name == "inference" else planned["stages"][name]
    sizes, config = tuple(part.get("mesh", planned["mesh"]).values()), published_config(recipe.base)
    mesh = Mesh(np.reshape(devices[: np.prod(sizes)], sizes), MESH_AXES, (AxisType.Auto,) * 3)
    layout, began = part.get("sampling_weights", "sharded"), time.monotonic()
    compute = dataclasses.replace(recipe.compute, sampling_weights=layout, unroll_decoding=part["unroll_decoding"])
    recipe = recipe.replace(compute=compute)
    if name == "inference":
        program = compiled.lower_inference(recipe, config, mesh, "cuda")[0].compile()
    else:
        program = compiled.lower(recipe, config, name, mesh, "cuda")[0].compile()
    samples = name == "inference" or recipe.shapes[name].samples
    gathers = compiled.weights_among(compiled.gathered_for_each_token(program), config, sizes[2]) if samples else []
    ours = part["bytes"]["total"] if samples else compiled.planned_for_step(recipe.shapes[name], part["bytes"])
    theirs = compiled.peak_bytes(program)
    cells = [
        name,
        f"{ours / 2**30:.1f}",
        f"{theirs / 2**30:.1f}",
        f"{ours / theirs - 1:+.0%}",
        len(gathers) if samples else "",
    ]
    print("|", " | ".join(map(str, [*cells, f"{time.monotonic() - began:.0f}"])), "|", flush=True)
    return abs(ours / theirs - 1) <= TOLERANCE and not (gathers and layout == "gathered")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe")
    parser.add_argument("accelerator")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--only", action="append", metavar="NAME")
    options = parser.parse_intermixed_args()
    jax.config.update("jax_platforms", "cpu")
    overrides = ["compute.attention=xla", *options.overrides]  # cuDNN's kernels cannot be compiled with no GPU.
    recipe, planned = Recipe.load(options.recipe, overrides), plan(options.recipe, options.accelerator, overrides)
    devices = described_devices(options.accelerator.partition("-")[0], int(np.prod([*planned["mesh"].values()])))
    print(
        "| program | planned, GiB | compiled, GiB | error | weights gathered a token | seconds |\n" + "|---" * 6 + "|"
    )
    results = [check(recipe, planned, name, devices) for name in options.only or [*recipe.jobs, "inference"]]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
