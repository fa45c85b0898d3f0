"""The parts of a policy that a stage can train."""

from collections.abc import Collection
from typing import Literal, get_args

from flax import nnx

from quakecd.data.errors import InputError
from quakecd.train.models.lora import adapters
from quakecd.train.policy.policy import Policy

Part = Literal["vision", "tiles", "decoder"]


def trained_paths(policy: Policy, parts: Collection[str]) -> set[tuple]:
    """Where the weights of those parts are in the policy's state."""
    if unknown := set(parts) - set(get_args(Part)):
        raise InputError(f"A policy's parts are {', '.join(get_args(Part))}, and not {', '.join(sorted(unknown))}.")
    model, tiles = policy.model, _weights(*policy.conditioner.judges)
    added = _weights(policy) - _weights(model) - tiles
    by_part = {
        "tiles": tiles,
        "vision": tiles | (_weights(model.visual) - _weights(*model.visual.frozen)),
        "decoder": added | (_weights(*adapters(model)) or _weights(*model.token_tables, model.language_model)),
    }
    chosen = set[int]().union(*(by_part[part] for part in parts))
    return {path for path, node in nnx.iter_graph(policy) if id(node) in chosen}


def split_policy(policy: Policy, trains: Collection[str] = ("decoder",)) -> tuple[nnx.GraphDef, nnx.State, nnx.State]:
    """A policy's structure, the weights to train, and the frozen rest. `nnx.merge` puts the three together again.

    `"decoder"` is the language model, or its adapters if it has any. `"tiles"` is the layers that judge tiles, and
    `"vision"` is those with the tower.
    """
    paths = trained_paths(policy, trains)
    weights, frozen = nnx.state(policy, lambda path, _: path in paths, ...)
    return nnx.graphdef(policy), weights, frozen


def _weights(*modules: object) -> set[int]:
    return {id(node) for _, node in nnx.iter_graph(list(modules)) if isinstance(node, nnx.Variable)}
