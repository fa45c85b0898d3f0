"""A trained model laid out for prediction, on the devices of this process."""

import dataclasses
from pathlib import Path

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

from quakecd.train.checkpoints.model_folder import ModelAndTokenizer
from quakecd.train.models.attention import is_fused
from quakecd.train.models.layers import SHALLOW
from quakecd.train.planning.accelerators import usable_bytes
from quakecd.train.planning.layouts import inference_mesh
from quakecd.train.policy.policy import Policy


def load_for_inference(model: str | Path | None) -> tuple[ModelAndTokenizer, Mesh]:
    """Every weight is in the precision that the model computes in, and is split only if memory demands it."""

    def choose_mesh(shapes: Policy) -> Mesh:
        fused = is_fused(shapes.model.compute, on_tpu=jax.default_backend() == "tpu")
        planned = inference_mesh(shapes, jax.local_device_count(), usable_bytes(), fused=fused)
        return Mesh(np.reshape(jax.local_devices(), planned.axis_sizes), planned.axis_names, (AxisType.Auto,) * 3)

    loaded = ModelAndTokenizer.open(model, choose_mesh, cast=True, plain_tokenizer=True)
    backbone = loaded.policy.model
    is_shallow = backbone.config.text.num_hidden_layers <= SHALLOW
    # The mesh has the weights split already, if they need to be.
    backbone.compute = dataclasses.replace(backbone.compute, sampling_weights="sharded", unroll_decoding=is_shallow)
    return loaded, jax.tree.leaves(backbone)[0].sharding.mesh
