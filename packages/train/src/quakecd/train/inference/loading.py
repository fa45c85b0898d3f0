"""A trained model as a user names it, and laid out for prediction on the devices of this process."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np
from etils.epath import PathLike
from jax.sharding import AxisType, Mesh

from quakecd.data.work import Tell, tell_stderr
from quakecd.train.checkpoints.manifest import TERMS
from quakecd.train.checkpoints.model_folder import ModelAndTokenizer
from quakecd.train.models.attention import is_fused
from quakecd.train.models.hub import GENERAL, GENERAL_1, IN_WHEEL, LEVIR, locate
from quakecd.train.planning.accelerators import usable_bytes
from quakecd.train.planning.layouts import inference_mesh, unrolls_for_inference
from quakecd.train.policy.policy import Policy
from quakecd.train.policy.targets import target_index
from quakecd.train.stages.unfinished import note_on_stage

_FINDS = "It finds buildings built or removed at {} m a pixel, or with --find any, any change at about 1 m."
NOTICES = {
    LEVIR: "Using the levir model. It finds buildings built or removed, in colour imagery of 0.5 m a pixel.",
    GENERAL: f"Using the general model. {_FINDS.format('0.2 to 0.5')}",
    GENERAL_1: f"Using the general-1 model, which can take cloud for change. {_FINDS.format('about 0.5')}",
}


def open_model(
    model: PathLike | None, mesh: Mesh | Callable[[Policy], Mesh], *, cast: bool = False, tell: Tell = tell_stderr
) -> ModelAndTokenizer:
    """It tells the user what the model is for, and its terms."""
    loaded = ModelAndTokenizer.load(folder := locate(model), mesh, cast=cast)
    if own := next((name for name in NOTICES if IN_WHEEL[name] == folder), None):
        tell(f"{NOTICES[own]} {loaded.terms}")
    elif loaded.terms:
        origin = next((f" was tuned from the {name} model." for name in TERMS if TERMS[name] == loaded.terms), ":")
        targets = loaded.policy.settings.targets
        sizes = loaded.imagery_for(default := target_index(targets, None)).working_range
        subject = f"For {targets[default].name}, it" if len(targets) > 1 else "It"
        expects = f" {subject} works at about {sizes.coarsest:g} m a pixel." if sizes else ""
        tell(f"{model}{origin} {loaded.terms}{expects}")
    if note := note_on_stage(folder):
        tell(note)
    return loaded


def load_for_inference(model: PathLike | None, *, tell: Tell = tell_stderr) -> tuple[ModelAndTokenizer, Mesh]:
    """Every weight is in the precision that the model computes in, and is split only if memory demands it."""

    def fused(policy: Policy) -> bool:
        return is_fused(policy.model.compute, on_tpu=jax.default_backend() == "tpu")

    def choose_mesh(shapes: Policy) -> Mesh:
        planned = inference_mesh(shapes, jax.local_device_count(), usable_bytes(), fused=fused(shapes))
        return Mesh(np.reshape(jax.local_devices(), planned.axis_sizes), planned.axis_names, (AxisType.Auto,) * 3)

    loaded = open_model(model, choose_mesh, cast=True, tell=tell)
    policy, mesh = loaded.policy, jax.tree.leaves(loaded.policy.model)[0].sharding.mesh
    has_room = unrolls_for_inference(policy, mesh.abstract_mesh, usable_bytes(), fused=fused(policy))
    # The mesh has the weights split already, if they need to be.
    policy.model.compute = dataclasses.replace(
        policy.model.compute, sampling_weights="sharded", unroll_decoding=None if has_room else False
    )
    return loaded, mesh
