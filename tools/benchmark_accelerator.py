"""Times SFT, decoding and GRPO at Qwen3-VL-2B's shapes, with random weights and LEVIR-CD's spread of lengths.

uv run --extra cuda tools/benchmark_accelerator.py [--only PART ...] [--json FILE] [key=value ...]

It downloads nothing. Run it on every host. The keys change `qwen-2b-lora`. With no accelerator, it prints what can be
counted from the programs instead; `--small` times a toy model there.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import jax
from accelerator import counts, timings, workloads

from quakecd.train.distributed import hosts
from quakecd.train.models.families import families
from quakecd.train.planning.accelerators import SHARE_VARIABLES

PARTS = {"lora": timings.sft, "full": timings.sft, "decoding": timings.decoding, "grpo": timings.grpo}
TOP_KERNELS = 5


def time_peer(python: str, small: bool, overrides: list[str]) -> dict[str, Any]:
    """On one device, before JAX takes the memory."""
    recipe, config = workloads.load(small, overrides)
    published = (it for family in families() if (it := family.published(recipe.base or "")))
    task = {
        "config": json.loads((workloads.TOY / "config.json").read_text()) if small else next(published),
        "rank": recipe.lora.rank,
        "batch": [*workloads.lengths_of_a_batch(recipe, config), recipe.dialect.window],
    }
    command = [python, str(Path(__file__).with_name("accelerator") / "peer.py")]
    return json.loads(subprocess.check_output(command, input=json.dumps(task), text=True).splitlines()[-1])


def show(name: str, result: dict[str, Any]) -> None:
    figures = {key: value for key, value in result.items() if isinstance(value, float | int)}
    print(f"{name}: " + ", ".join(f"{key} {value:.4g}" for key, value in figures.items()), flush=True)
    for kernel, calls, seconds in result.get("kernels", [])[:TOP_KERNELS]:
        print(f"    {seconds / result['seconds']:6.1%} {calls:6} x {kernel[:100]}")
    for phase, part in result.items():
        if isinstance(part, dict):
            show(f"{name}, {phase}", part)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--only", action="append", choices=[*PARTS, "transformers"])
    parser.add_argument("--json", type=Path, help="Write every figure and kernel here.")
    parser.add_argument(
        "--torch", metavar="PYTHON", help="The peer's interpreter. By default this one, if it has torch."
    )
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_intermixed_args()
    wanted, results = options.only or [*PARTS, "transformers"], {}
    python = options.torch or (importlib.util.find_spec("torch") and sys.executable)
    # JAX then takes memory as it needs it, so the peer, which goes first, has the device to itself.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false" if python else "true")
    if not any(map(os.environ.get, SHARE_VARIABLES)):
        os.environ[SHARE_VARIABLES[0]] = "0.92"
    hosts.join()
    print(f"{jax.device_count()} x {jax.devices()[0].device_kind}, jax {jax.__version__}")

    def record(name: str, result: dict[str, Any]) -> None:
        results[name] = result
        show(name, result)
        if options.json and hosts.is_lead():
            options.json.write_text(json.dumps(results))

    if jax.default_backend() == "cpu" and not options.small:
        record("counts", counts.everything(options.overrides))
        return
    if python and "transformers" in wanted and jax.default_backend() != "tpu":
        record("transformers", time_peer(python, options.small, options.overrides))
    for name in [name for name in PARTS if name in wanted]:
        keys = [*workloads.FULL * (name == "full"), *options.overrides]
        recipe, config = workloads.load(options.small, keys, jax.device_count())
        with jax.set_mesh(recipe.mesh.build()):
            result = PARTS[name](recipe, config)
        if name == "lora" and "transformers" in results:
            result["times_as_fast_as_transformers"] = results["transformers"]["seconds"] / result["seconds"]
        record(name, result)


if __name__ == "__main__":
    main()
