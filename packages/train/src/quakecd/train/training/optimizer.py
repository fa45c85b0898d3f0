"""Which weights a stage trains, and how."""

from collections.abc import Collection
from typing import Any

import jax
import optax
from flax import nnx
from optax.contrib import MuonDimensionNumbers

from quakecd.train.method.stage import Part, Training
from quakecd.train.policy.policy import Policy

_WITH_TOWER = {"visual", "leaf_head", "alarm"}
_ADDED = {"adapter", "tile_feed", "scene_summary", "score_head"}
_TABLES = ("embed_tokens", "lm_head", "pos_embed", "score_head", "alarm")


def trained(parts: Collection[Part], *, adapters: bool) -> nnx.filterlib.Predicate:
    """Layers that judge tiles go with the tower, and our others with the decoder. Adapters stand in for the decoder."""

    def is_trained(path: Any, weight: Any) -> bool:
        if "trunk" in path:
            return False
        if not _WITH_TOWER.isdisjoint(path):
            return "vision" in parts
        return "decoder" in parts and (not adapters or not _ADDED.isdisjoint(path))

    return is_trained


def split(policy: Policy, parts: Collection[Part]) -> tuple[nnx.GraphDef, nnx.State, nnx.State]:
    """A policy's structure, the weights of those parts, and the rest."""
    weights, rest = nnx.state(policy, trained(parts, adapters=policy.model.has_adapters), ...)
    return nnx.graphdef(policy), weights, rest


def build_optimizer(stage: Training, steps: int) -> optax.GradientTransformation:
    """A linear warm-up and a cosine decay. Weight decay and Muon apply to matrices, not to tables, norms or biases."""
    peak, steps = stage.learning_rate, steps * stage.updates_per_step
    warmup = int(stage.warmup * steps)
    rate = optax.warmup_cosine_decay_schedule(peak / (warmup + 1), peak, warmup, steps, peak * stage.final_rate)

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
    return optax.chain(optax.clip_by_global_norm(stage.max_gradient_norm), descend)


def _matrix_axes(weights: Any) -> Any:
    def axes(path: tuple[Any, ...], weight: Any) -> MuonDimensionNumbers | None:
        *_, module, name, _ = jax.tree_util.keystr(path, simple=True, separator=".").split(".")
        if name in ("bias", "delta") or "norm" in module or module in _TABLES:
            return None
        if module == "patch_embed":
            return MuonDimensionNumbers(reduction_axis=(1, 2, 3, 4), output_axis=0)
        return MuonDimensionNumbers(reduction_axis=-1, output_axis=-2)

    return jax.tree.map_with_path(axes, weights)


def _is_axes(node: Any) -> bool:
    return node is None or isinstance(node, MuonDimensionNumbers)
