"""Whether a recipe fits an accelerator, by arithmetic on shapes. Nothing is compiled, and no weight is read."""

import dataclasses
import itertools
import math
import re
from collections.abc import Iterable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh

from quakecd.data.corpus.sources import find_scenes
from quakecd.data.corpus.storage import Corpus
from quakecd.data.errors import InputError
from quakecd.train.distributed.batching import WINDOWS_PER_DEVICE
from quakecd.train.distributed.sharding import MESH_AXES, require_whole_slices
from quakecd.train.models.attention import is_fused
from quakecd.train.models.backbone import ModelConfig
from quakecd.train.models.families import published_config
from quakecd.train.planning.accelerators import ACCELERATORS, Accelerator, least_usable_bytes
from quakecd.train.planning.divisibility import divisors, mesh_faults, require_divisible
from quakecd.train.planning.layouts import (
    gathers_for_sampling,
    inference_mesh,
    products_kept,
    unrolls_for_inference,
    unrolls_for_sampling,
)
from quakecd.train.planning.memory import Arguments, inference_memory, memory_by_part
from quakecd.train.planning.step_time import step_time
from quakecd.train.planning.work import StepShape, Workload
from quakecd.train.policy.targets import PROMPTED, Target
from quakecd.train.workflows import initial_models
from quakecd.train.workflows.recipe import Recipe
from quakecd.train.workflows.stand_ins import random_arguments, random_policy

MOST_DEVICES = 16384


def plan(
    source: str | PathLike[str],
    accelerator: str,
    overrides: Iterable[str] = (),
    data: str | None = None,
    slices: int = 1,
) -> dict[str, Any]:
    """`accelerator` is a chip and a number of devices, as in `v5e-64`. `data` is what it would train on."""
    chip, devices = _parse(accelerator)
    recipe, config = _resolve(Recipe.load(source, overrides))
    recipe = _for_data(recipe, data) if data else recipe
    require_divisible(recipe.shapes, config, sizes := recipe.mesh.sizes(devices))
    require_whole_slices(sizes[0], slices)
    planner = _Planner(recipe, config, {name: _arguments(recipe, config, name) for name in recipe.shapes}, chip)
    stages = {name: planner.stage(name, shape, sizes) for name, shape in recipe.shapes.items()}
    fits = all(stage["fits"] for stage in stages.values())
    regathers = recipe.compute.sampling_weights == "auto" and any(map(_regathers, stages.values()))
    gathering = next(planner.fitting(devices, slices, gathered=True), None) if regathers or not fits else None
    return {
        "accelerator": accelerator,
        "mesh": dict(zip(MESH_AXES, sizes, strict=True)),
        "usable_bytes": chip.usable,
        "stages": stages,
        "inference": planner.inference(devices),
        "fits": fits,
        "would_fit": None if fits else gathering or next(planner.fitting(devices, slices, gathered=False), None),
        "would_gather": gathering if regathers else None,
    }


def with_layout(recipe: Recipe, config: ModelConfig, name: str, mesh: Mesh) -> Recipe:
    """With what `compute` leaves open settled for one stage, by the memory of the devices that are here."""
    if (room := least_usable_bytes()) == math.inf:  # A CPU. Rollouts repay the time to compile unrolled layers.
        unrolls = recipe.compute.unroll_decoding
        unrolls = True if unrolls is None and recipe.shapes[name].samples else unrolls
        return recipe.replace(compute=dataclasses.replace(recipe.compute, unroll_decoding=unrolls))
    fused = is_fused(recipe.compute, on_tpu=jax.default_backend() == "tpu")
    step = recipe.shapes[name], _arguments(recipe, config, name), mesh.abstract_mesh, room
    gathers = gathers_for_sampling(*step, fused=fused)
    compute = dataclasses.replace(
        recipe.compute,
        sampling_weights="gathered" if gathers else "sharded",
        unroll_decoding=unrolls_for_sampling(*step, fused=fused, gathered=gathers),
        keep_products=products_kept(*step, fused=fused, gathered=gathers),
    )
    return recipe.replace(compute=compute)


@dataclasses.dataclass(frozen=True)
class _Planner:
    recipe: Recipe
    config: ModelConfig
    arguments: dict[str, Arguments]
    chip: Accelerator

    @property
    def fused(self) -> bool:
        return is_fused(self.recipe.compute, on_tpu=self.chip.is_tpu)

    def stage(self, name: str, shape: StepShape, sizes: tuple[int, ...]) -> dict[str, Any]:
        arguments, mesh = self.arguments[name], AbstractMesh(sizes, MESH_AXES)
        gathered = gathers_for_sampling(shape, arguments, mesh, self.chip.usable, fused=self.fused)
        unrolled = unrolls_for_sampling(shape, arguments, mesh, self.chip.usable, fused=self.fused, gathered=gathered)
        layout = {"fused": self.fused, "gathered": gathered, "unrolled": unrolled}
        # Products that are kept by default only fill what is spare.
        memory = memory_by_part(shape, arguments, mesh, **layout, kept=self.recipe.compute.keep_products or 0)
        model, total = arguments.frozen.model(arguments.learner.weights), sum(memory.values())
        load = Workload.of(model, arguments.batch.prompt.side, cached=self.recipe.cache_features)
        return {
            "bytes": memory | {"total": total},
            "fits": total <= self.chip.usable,
            "flops_per_step": shape.batch * load.step(shape, shape.length(model)).flops,
            "sampling_weights": "gathered" if gathered or mesh.shape["fsdp"] == 1 else "sharded",
            "unroll_decoding": unrolled,
            "keep_products": products_kept(
                shape, arguments, mesh, self.chip.usable, fused=self.fused, gathered=gathered
            ),
            **step_time(shape, arguments, load, mesh, self.chip, gathered=gathered),
        }

    def inference(self, devices: int) -> dict[str, Any]:
        """Of `evaluate`, `predict` and `explain` with the run's model. Each host holds its own copy."""
        policy = jax.eval_shape(lambda: random_policy(self.recipe, self.config))
        mesh = inference_mesh(policy, min(devices, self.chip.per_host), self.chip.usable, fused=self.fused)
        unrolled = unrolls_for_inference(policy, mesh, self.chip.usable, fused=self.fused)
        memory = inference_memory(policy, WINDOWS_PER_DEVICE, mesh, fused=self.fused, unrolled=unrolled)
        total = sum(memory.values())
        layout = {"mesh": dict(mesh.shape), "unroll_decoding": unrolled}
        return layout | {"bytes": memory | {"total": total}, "fits": total <= self.chip.usable}

    def fitting(self, devices: int, slices: int, *, gathered: bool) -> Iterator[list[str]]:
        """Overrides that fit, from the mesh that communicates least. Batches stay as they are.

        With `gathered`, only those under which no stage gathers weights for every token that it samples.
        """
        for tensor, fsdp in itertools.product(divisors(devices), repeat=2):
            if devices % (slices * tensor * fsdp):
                continue
            sizes, stages = (devices // tensor // fsdp, fsdp, tensor), self.recipe.shapes
            passes = {name: self._least_passes(name, stage, sizes, gathered) for name, stage in stages.items()}
            if all(passes.values()):
                yield [f"mesh.{axis}={size}" for axis, size in zip(MESH_AXES, sizes, strict=True)] + [
                    f"stages.{name}.microbatches={count}"
                    for name, count in passes.items()
                    if count != stages[name].microbatches
                ]

    def _least_passes(self, name: str, shape: StepShape, sizes: tuple[int, ...], gathered: bool) -> int | None:
        """The fewest microbatches in which the stage fits."""
        mesh, setting = AbstractMesh(sizes, MESH_AXES), self.recipe.compute.sampling_weights
        gathered = setting == "gathered" or (gathered and shape.samples)
        for count in divisors(shape.batch) if shape.trains else [1]:
            tried = dataclasses.replace(shape, microbatches=count)
            if not mesh_faults({name: tried}, self.config, sizes):
                memory = memory_by_part(tried, self.arguments[name], mesh, fused=self.fused, gathered=gathered)
                if sum(memory.values()) <= self.chip.usable:
                    return count
        return None


def _regathers(planned: dict[str, Any]) -> bool:
    """Whether a stage's rollouts gather weights for every token."""
    return planned["sampling_weights"] == "sharded" and "sampling" in planned["seconds"]


def _arguments(recipe: Recipe, config: ModelConfig, name: str) -> Arguments:
    return jax.eval_shape(lambda: random_arguments(recipe, config, name))


def _resolve(recipe: Recipe) -> tuple[Recipe, ModelConfig]:
    if recipe.base and (config := published_config(recipe.base)):
        recipe.check()
        recipe.check_model(config)
    else:
        recipe, _, config = initial_models.resolve(recipe, weights=False)
    return recipe, config


def _for_data(recipe: Recipe, data: str) -> Recipe:
    """No image is opened."""
    if Corpus.is_at(data):
        corpus = Corpus(data)
        images, prompts = corpus.images, {entry.prompt for entry in corpus.entries}
    else:
        scenes = find_scenes([Path(data)]).scenes
        images, prompts = max((scene.images for scene in scenes), default=2), {scene.prompt for scene in scenes}
    longest = max(filter(None, prompts), key=len, default=None)
    named = [target for target in recipe.targets if target.name != PROMPTED or not longest]
    return recipe.replace(
        images=images, targets=(*named, *([Target(name=PROMPTED, examples=(longest,))] if longest else ()))
    )


def _parse(name: str) -> tuple[Accelerator, int]:
    match = re.fullmatch(r"(\w+)(?:-([1-9]\d{0,5}))?", name.strip().lower())
    if not match or match[1] not in ACCELERATORS or int(match[2] or 1) > MOST_DEVICES:
        raise InputError(
            f"{name!r} is not an accelerator. Give a chip and up to {MOST_DEVICES} devices, as in v5e-64 or h100-8. "
            f"The kinds are {', '.join(ACCELERATORS)}."
        )
    chip, count = ACCELERATORS[match[1]], int(match[2] or ACCELERATORS[match[1]].counted_as)
    if count % chip.counted_as:
        raise InputError(f"Google names a {match[1]} slice by its cores, two a chip, so {count} must be even.")
    return chip, count // chip.counted_as
