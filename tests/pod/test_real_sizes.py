import math

import jax
import pytest
from compiled import gathered_for_each_token, lower, peak_bytes, planned_for_step, weights_among
from jax.sharding import AbstractMesh, AxisType

from quakecd.train.distributed.sharding import MESH_AXES
from quakecd.train.models.families import published_config
from quakecd.train.workflows.plan import plan
from quakecd.train.workflows.recipe import Recipe

pytestmark = pytest.mark.slow

COMPILED_FOR_GPUS = {
    "qwen-2b-lora h100-1": {"masks": 12.9, "grpo": 14.8, "inference": 8.9},
    "paper h100-8 stages.grpo.microbatches=2 compute.unroll_decoding=false": {"traces": 31.2, "grpo": 55.2},
    # The planner was fitted to those above, and never to these.
    "qwen-2b-lora h100-1 compute.keep_products=100000": {"masks": 21.5},
    "paper h100-8 base=Qwen/Qwen3-VL-4B-Instruct mesh.tensor=2": {"traces": 24.2},
    "paper h100-16 mesh.data=2": {"masks": 24.1},
    "qwen-2b-lora h100-2 mesh.data=1 mesh.fsdp=2 lora.rank=0 compute.remat=false stages.masks.microbatches=4": {
        "masks": 40.9
    },
}
"""The arguments of tools/compile_for_gpu.py, and the peak of each program in GiB. Run it again when a step changes."""


@pytest.mark.parametrize("name", ["traces", "grpo"])
@pytest.mark.parametrize(("platform", "kernel", "sizes"), [("tpu", "splash", (1, 64, 1)), ("cuda", "xla", (1, 16, 4))])
def test_the_8b_steps_lower_on_64_devices_with_every_large_weight_sharded(name, platform, kernel, sizes):
    """cuDNN's kernel needs a GPU even to lower."""
    recipe, mesh = (
        Recipe.load("paper", [f"compute.attention={kernel}"]),
        AbstractMesh(sizes, MESH_AXES, (AxisType.Auto,) * 3),
    )
    lowered, (learner, frozen, _) = lower(recipe, published_config(recipe.base), name, mesh, platform)
    program = lowered.as_text()
    assert "callback" not in program
    assert ("tpu_custom_call" in program) == (platform == "tpu")
    weights = jax.tree.leaves((learner, frozen))
    assert sum(weight.size for weight in weights) > 3 * 8e9
    for weight in weights:
        if weight.size > 5e6:
            assert math.prod(weight.sharding.shard_shape(weight.shape)) == weight.size // 64, weight


@pytest.mark.release
@pytest.mark.parametrize(
    ("source", "name", "keys"),
    [
        ("paper", "traces", ["stages.traces.batch=8"]),
        ("qwen-2b-lora", "traces", ["compute.remat=false"]),
        ("qwen-2b-lora", "grpo", ["stages.grpo.microbatches=1"]),
    ],
    ids=["8B, full, FSDP", "2B, LoRA, no rematerialisation", "2B, LoRA, GRPO"],
)
def test_a_plan_is_within_20_percent_of_the_compiler(source, name, keys):
    others = [f"stages.{other}.steps=0" for other in Recipe.load(source).stages if other != name]
    recipe = Recipe.load(source, keys := [*keys, *others, "compute.dtype=float32", "compute.attention=xla"])
    program = lower(recipe, published_config(recipe.base), name, recipe.mesh.build(), "cpu")[0].compile()
    planned = planned_for_step(recipe.shapes[name], plan(source, "h100-4", keys)["stages"][name]["bytes"])
    assert planned == pytest.approx(peak_bytes(program), rel=0.2)


@pytest.mark.parametrize(
    ("layout", "mesh"),
    [("gathered", "mesh.tensor=1"), ("gathered", "mesh.tensor=2"), ("sharded", "mesh.tensor=1")],
    ids=["whole", "by heads", "gathered for each token"],
)
def test_the_8b_decode_loop_gathers_no_weights_unless_told_to(layout, mesh):
    budgets = ["decoding.trace_budget=8", "decoding.mask_budget=64"]  # One size of cache is quicker to compile.
    recipe = Recipe.load("paper", [f"compute.sampling_weights={layout}", mesh, *budgets])
    config, devices = published_config(recipe.base), recipe.mesh.build()
    gathered = gathered_for_each_token(lower(recipe, config, "preferences", devices, "cpu")[0].compile())
    assert bool(weights_among(gathered, config, devices.shape["tensor"])) == (layout == "sharded"), gathered


@pytest.mark.parametrize(("arguments", "gibibytes"), COMPILED_FOR_GPUS.items())
def test_a_plan_is_within_15_percent_of_what_the_gpu_compiler_gave(arguments, gibibytes):
    source, accelerator, *keys = arguments.split()
    planned, stages = plan(source, accelerator, ["compute.attention=xla", *keys]), Recipe.load(source, keys).shapes
    ours = {name: planned_for_step(stages[name], part["bytes"]) for name, part in planned["stages"].items()}
    ours["inference"] = planned["inference"]["bytes"]["total"]
    assert {name: ours[name] / 2**30 for name in gibibytes} == pytest.approx(gibibytes, rel=0.15)
