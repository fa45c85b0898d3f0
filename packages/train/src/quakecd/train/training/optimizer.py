"""A stage's optimiser."""

from typing import Any

import jax
import optax
from flax import nnx
from optax.contrib import MuonDimensionNumbers

from quakecd.train.training.settings import Training


def build_optimizer(stage: Training, updates: int) -> optax.GradientTransformation:
    """A linear warm-up and a cosine decay. Weight decay and Muon apply to matrices, not to tables, norms or biases."""
    peak, warmup = stage.learning_rate, int(stage.warmup * updates)
    rate = optax.warmup_cosine_decay_schedule(peak / (warmup + 1), peak, warmup, updates, peak * stage.final_rate)

    def matrices(weights: Any) -> Any:
        return jax.tree.map(lambda axes: axes is not None, _matrix_axes(weights), is_leaf=_is_axes)

    descend = optax.adamw(rate, b2=0.95, weight_decay=stage.weight_decay, mask=matrices)
    if stage.optimizer == "muon":
        descend = optax.contrib.muon(
            rate,
            weight_decay=stage.weight_decay,
            adam_b2=0.95,
            consistent_rms=0.2,  # Updates of the size of Adam's, so that one rate serves both.
            muon_weight_dimension_numbers=_matrix_axes,
        )
    tower = [optax.masked(optax.scale(stage.vision_rate), _in_tower)] if stage.vision_rate != 1 else []
    return optax.chain(optax.clip_by_global_norm(stage.max_gradient_norm), descend, *tower)


def _in_tower(weights: Any) -> Any:
    return jax.tree.map_with_path(lambda path, _: "visual" in jax.tree_util.keystr(path), weights)


def _matrix_axes(weights: Any) -> Any:
    """For each weight that has an `input_rank`, the axes of its inputs and its outputs. None for the others."""

    def axes(weight: nnx.Variable) -> Any:
        rank = getattr(weight, "input_rank", 0)
        numbers = MuonDimensionNumbers(reduction_axis=tuple(range(-rank, 0)), output_axis=-rank - 1)
        return jax.tree.map(lambda _: numbers if rank else None, weight)

    return jax.tree.map(axes, weights, is_leaf=lambda node: isinstance(node, nnx.Variable))


def _is_axes(node: Any) -> bool:
    return node is None or isinstance(node, MuonDimensionNumbers)
