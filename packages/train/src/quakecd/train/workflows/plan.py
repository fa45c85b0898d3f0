"""Whether a recipe fits an accelerator, by arithmetic on shapes. Nothing is compiled, and no weight is read."""

import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator
from os import PathLike
from typing import Any

import jax
from jax.sharding import AbstractMesh

from quakecd.data.errors import InputError
from quakecd.train.distributed.sharding import MESH_AXES
from quakecd.train.method.stage import Stage
from quakecd.train.method.workload import Workload
from quakecd.train.models.backbone import ModelConfig
from quakecd.train.models.families import published_config
from quakecd.train.planning.accelerators import ACCELERATORS, Accelerator
from quakecd.train.planning.divisibility import mesh_faults, require_divisible
from quakecd.train.planning.memory import Arguments, memory_by_part
from quakecd.train.workflows import initial_models
from quakecd.train.workflows.recipe import Recipe
from quakecd.train.workflows.stand_ins import random_arguments

USABLE = 0.9
"""The share of a device's memory that a plan may count on."""
MOST_DEVICES = 16384


def plan(source: str | PathLike[str], accelerator: str, overrides: Iterable[str] = ()) -> dict[str, Any]:
    """`accelerator` is a kind and a number of devices, as in `v5e-64`."""
    kind, devices = _parse(accelerator)
    recipe, config = _resolve(Recipe.load(source, overrides))
    require_divisible(recipe.active_stages, config, sizes := recipe.mesh.sizes(devices))
    shapes = {
        name: jax.eval_shape(lambda name=name: random_arguments(recipe, config, name)) for name in recipe.active_stages
    }
    fused = recipe.compute.attention != "xla" and (kind.is_tpu or recipe.compute.dtype == "bfloat16")
    planner = _Planner(recipe, config, shapes, fused, USABLE * kind.memory)

    stages = {}
    for name, stage in recipe.active_stages.items():
        memory, (learner, frozen, batch) = planner.memory(name, stage, sizes), shapes[name]
        model = frozen.model(learner.weights)
        load = Workload.of(model, batch.pairs.shape[2], cached=recipe.cache_features)
        flops = stage.batch * stage.work(load, stage.shape(model).length).flops
        total = sum(memory.values())
        stages[name] = {"bytes": memory | {"total": total}, "fits": total <= planner.room, "flops_per_step": flops}
    fits = all(stage["fits"] for stage in stages.values())
    return {
        "accelerator": accelerator,
        "mesh": dict(zip(MESH_AXES, sizes, strict=True)),
        "usable_bytes": planner.room,
        "stages": stages,
        "fits": fits,
        "would_fit": None if fits else next(planner.fitting(devices), None),
    }


@dataclasses.dataclass(frozen=True)
class _Planner:
    recipe: Recipe
    config: ModelConfig
    shapes: dict[str, Arguments]
    fused: bool
    room: float

    def memory(self, name: str, stage: Stage, sizes: tuple[int, ...]) -> dict[str, float]:
        return memory_by_part(stage, self.shapes[name], AbstractMesh(sizes, MESH_AXES), fused=self.fused)

    def fitting(self, devices: int) -> Iterator[list[str]]:
        """Overrides that fit, from the mesh that communicates least. Batches stay as they are."""
        for tensor, fsdp in itertools.product(_divisors(devices), repeat=2):
            if devices % (tensor * fsdp):
                continue
            sizes = devices // tensor // fsdp, fsdp, tensor
            stages = {name: self._least_split(name, stage, sizes) for name, stage in self.recipe.active_stages.items()}
            if all(stages.values()):
                yield [f"mesh.{axis}={size}" for axis, size in zip(MESH_AXES, sizes, strict=True)] + [
                    f"stages.{name}.microbatches={stage.passes}"
                    for name, stage in stages.items()
                    if stage and stage != self.recipe.stages[name]
                ]

    def _least_split(self, name: str, stage: Stage, sizes: tuple[int, ...]) -> Stage | None:
        """The stage in the fewest microbatches that fit."""
        for tried in map(stage.in_passes, _divisors(stage.batch)):
            if mesh_faults({name: tried}, self.config, sizes):
                continue
            if sum(self.memory(name, tried, sizes).values()) <= self.room:
                return tried
        return None


def _resolve(recipe: Recipe) -> tuple[Recipe, ModelConfig]:
    if recipe.base and (config := published_config(recipe.base)):
        recipe.check()
        recipe.check_model(config)
    else:
        recipe, _, config = initial_models.resolve(recipe, weights=False)
    return recipe, config


def _parse(name: str) -> tuple[Accelerator, int]:
    match = re.fullmatch(r"(\w+)(?:-([1-9]\d{0,5}))?", name.strip().lower())
    if not match or match[1] not in ACCELERATORS or int(match[2] or 1) > MOST_DEVICES:
        raise InputError(
            f"{name!r} is not an accelerator. Give a kind and up to {MOST_DEVICES} devices, as in v5e-64 or h100-8. "
            f"The kinds are {', '.join(ACCELERATORS)}."
        )
    kind, count = ACCELERATORS[match[1]], int(match[2] or ACCELERATORS[match[1]].counted_as)
    if count % kind.counted_as:
        raise InputError(f"Google names a {match[1]} slice by its cores, two a chip, so {count} must be even.")
    return kind, count // kind.counted_as


def _divisors(number: int) -> list[int]:
    return [value for value in range(1, number + 1) if number % value == 0]
