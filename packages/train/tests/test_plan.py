import dataclasses
import json

import jax
import numpy as np
import pytest
from jax._src import compiler
from typer.testing import CliRunner

import toys
from quakecd.cli.main import app
from quakecd.data.errors import InputError
from quakecd.train.distributed.sharding import MeshShape, arrange
from quakecd.train.models.families import published_config, scratch_config
from quakecd.train.planning import accelerators, layouts
from quakecd.train.workflows.plan import _parse, plan, with_layout
from quakecd.train.workflows.recipe import Recipe
from quakecd.train.workflows.stand_ins import random_policy

ONLY_GRPO = [f"stages.{name}.steps=0" for name in ("masks", "traces", "preferences", "reward")]
PARAMETERS = json.loads((toys.FIXTURES / "transformers.json").read_text())["parameters"]


def test_grpos_three_models_are_counted_together_and_nothing_is_compiled(monkeypatch):
    monkeypatch.setattr(compiler, "compile_or_get_cached", None)
    result = CliRunner().invoke(
        app, ["plan", "paper", "--accelerator", "v5p-128", *ONLY_GRPO, "--json"], catch_exceptions=False
    )
    planned = json.loads(result.stdout)
    sizes, head = planned["stages"]["grpo"]["bytes"], 151_936 * 4096
    assert (planned["mesh"], planned["fits"]) == ({"data": 1, "fsdp": 64, "tensor": 1}, True)
    frozen_tower = 576e6  # It stays in bfloat16.
    assert sizes["weights"] == pytest.approx((4 * PARAMETERS["8B"] - 2 * frozen_tower) / 64, rel=0.02)
    assert sizes["reward_model"] == pytest.approx(2 * (PARAMETERS["8B"] - head) / 64, rel=0.02)
    assert sizes["optimiser"] == pytest.approx(2 * sizes["reference"])
    assert sizes["total"] * 2 == pytest.approx(sum(sizes.values()))


def test_with_lora_the_reference_is_no_second_copy():
    sizes = plan("qwen-2b-lora", "l4", ONLY_GRPO)["stages"]["grpo"]["bytes"]
    assert 0 < sizes["reference"] < sizes["weights"] / 20


@pytest.mark.slow
def test_what_does_not_fit_gets_a_mesh_that_does_or_none():
    keys = [*ONLY_GRPO, "mesh.data=-1", "mesh.fsdp=1"]
    planned = plan("paper", "h100-8", keys)
    assert not planned["fits"]
    assert plan("paper", "h100-8", [*keys, *planned["would_fit"]])["fits"]
    assert plan("paper", "l4-1", ONLY_GRPO)["would_fit"] is None


@pytest.mark.parametrize(
    ("accelerator", "keys", "message"),
    [
        ("v7-8", [], "The kinds are v4, v5e"),
        ("v5p-7", [], "must be even"),
        ("v5e-256", [], "mesh.fsdp is 256, .* 64, 128\n"),
        ("v5e-64", ["mesh.tensor=16"], "mesh.tensor is 16, .* 1, 2, 4, 8"),
        ("v5e-64", ["stages.grpo.batch=96"], "such as 64 or 128"),
    ],
)
def test_a_refusal_gives_the_values_that_would_work(accelerator, keys, message):
    with pytest.raises(InputError, match=message):
        plan("paper", accelerator, keys)


@pytest.mark.parametrize(("name", "devices", "gibibytes"), [("tpu7x-16", 16, 0.9 * 96), ("b200-8", 8, 135e9 / 2**30)])
def test_the_newest_accelerators_are_counted_as_jax_counts_them(name, devices, gibibytes):
    chip, count = _parse(name)
    assert (count, chip.per_host, chip.usable / 2**30) == pytest.approx((devices, 8, gibibytes))


@pytest.mark.parametrize("variable", ["XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"])
def test_a_gpu_counts_for_what_jax_takes_of_it(monkeypatch, variable):
    monkeypatch.delenv(variable, raising=False)
    assert accelerators.ACCELERATORS["h100"].usable == 60 * 2**30
    monkeypatch.setenv(variable, ".95")
    assert accelerators.ACCELERATORS["h100"].usable == 76 * 2**30


def test_weights_are_gathered_for_sampling_where_they_fit_and_the_time_shows_why():
    keys = [*ONLY_GRPO, "stages.grpo.microbatches=2"]
    once, each_token = (
        plan("paper", "h100-8", [*keys, *more])["stages"]["grpo"] for more in ([], ["compute.sampling_weights=sharded"])
    )
    assert (once["fits"], once["sampling_weights"], once["bound_by"]["resource"] != "collectives") == (
        True,
        "gathered",
        True,
    )
    assert each_token["bound_by"] == {"phase": "sampling", "resource": "collectives"}
    token = 2 * (PARAMETERS["8B"] - 576e6 - 151_936 * 4096) * 7 / 8  # Neither the tower nor the embedding moves.
    assert each_token["seconds"]["sampling"]["collectives"] == pytest.approx(930 * token / 450e9, rel=0.01)


@pytest.mark.slow
def test_a_plan_for_slices_suggests_only_meshes_that_they_can_hold():
    planned = plan("paper", "v6e-32", [*ONLY_GRPO, "mesh.data=2"], slices=2)
    assert (planned["would_fit"] or planned["would_gather"])[0] == "mesh.data=2"
    with pytest.raises(InputError, match=r"Add mesh\.data=2"):
        plan("paper", "v6e-32", ONLY_GRPO, slices=2)


@pytest.mark.slow
def test_small_chips_split_the_model_by_heads_for_sampling_and_for_inference():
    planned = plan("paper", "v5e-64", ONLY_GRPO)
    assert (planned["fits"], planned["stages"]["grpo"]["sampling_weights"]) == (True, "sharded")
    better = plan("paper", "v5e-64", [*ONLY_GRPO, *planned["would_gather"]])
    assert (better["fits"], better["stages"]["grpo"]["sampling_weights"], better["would_gather"]) == (
        True,
        "gathered",
        None,
    )
    inference = planned["inference"]
    assert (inference["fits"], inference["mesh"]) == (True, {"data": 2, "fsdp": 1, "tensor": 2})
    assert inference["bytes"]["weights"] == pytest.approx(PARAMETERS["8B"], rel=0.01)


def test_a_run_settles_the_layout_by_the_memory_of_its_own_devices(monkeypatch):
    recipe, chosen = Recipe.load("paper", ["stages.preferences.batch=4"]), []
    for room in (40e9, 20e9):
        monkeypatch.setattr("quakecd.train.planning.accelerators.usable_bytes", lambda room=room: room)
        settled = with_layout(recipe, published_config(recipe.base), "preferences", recipe.mesh.build())
        chosen.append(settled.compute.sampling_weights)
    assert chosen == ["gathered", "sharded"]


@pytest.mark.slow
def test_flops_agree_with_the_compilers_count():
    recipe = Recipe.load("nano", ["scratch.text_width=512", "scratch.vision_width=512"])
    config = scratch_config(recipe.scratch, toys.tokenizer().get_vocab())
    model = toys.random_model(config)
    text, vision = model.config.text, model.config.vision
    ids, images = np.ones((1, 32), np.int32), np.zeros((1, 1, 128, 128, 3), np.uint8)
    forward = jax.jit(
        lambda model, images: model.logits(
            model.prefill(model.embed_prompts(ids, ids > 0, model.encode_images(images)))[0]
        )
    )
    counted = forward.lower(model, images).cost_analysis()["flops"]
    assert vision.flops(128) + text.flops(32) + text.head_flops(32) == pytest.approx(counted, rel=0.05)


@dataclasses.dataclass(frozen=True)
class Chip:
    id: int
    slice_index: int = 0
    device_kind: str = "TPU v5 lite"
    platform: str = "tpu"
    core_on_chip: int = 0
    process_index: int = 0

    @property
    def coords(self):
        return self.id % 2, self.id // 2 % 2, 0


def test_only_the_data_axis_crosses_slices():
    chips = [Chip(number, number // 4) for number in range(8)]
    assert [{chip.slice_index for chip in part.flat} for part in arrange(chips, (2, 2, 2))] == [{0}, {1}]
    with pytest.raises(InputError, match="multiple of the 2 TPU slices"):
        arrange(chips, (1, 8, 1))


@pytest.mark.parametrize(
    ("kind", "peak"),
    [
        ("TPU v5 lite", 197e12),
        ("TPU v5", 459e12),
        ("NVIDIA A100-SXM4-80GB", 312e12),
        ("TPU v5e", 197e12),
        ("TPU v5p", 459e12),
        ("TPU v6e", 918e12),
        ("NVIDIA H100 80GB HBM3", 989e12),
        ("NVIDIA H100 PCIe", 756e12),
        ("NVIDIA L40S", None),
        ("cpu", None),
    ],
)
def test_a_peak_is_known_only_for_the_very_kind(kind, peak, monkeypatch):
    monkeypatch.setattr(jax, "devices", lambda: [Chip(0, device_kind=kind)])
    assert accelerators.peak_flops() == (peak and 4 * peak)


@pytest.mark.parametrize(("gibibytes", "windows"), [(8, 16), (128, 128), (np.inf, 4)])
def test_a_larger_device_predicts_more_windows_at_once(gibibytes, windows):
    recipe = Recipe.load("qwen-2b-lora")
    policy = jax.eval_shape(lambda: random_policy(recipe, published_config(recipe.base)))
    assert layouts.windows_at_once(policy, MeshShape().build(), gibibytes * 2**30) == windows
