"""A policy's weights in a run folder, by orbax. A checkpoint is atomic, and is tied to no mesh."""

import shutil
from pathlib import Path
from typing import Any

import jax
from flax import nnx
from jax.sharding import Mesh

from quakecd.data.errors import InputError
from quakecd.train.policy.policy import Policy
from quakecd.train.sharding import weight_shardings

FOLDER = "checkpoints"


def save(run: Path, policy: Policy, stage: int, step: int) -> None:
    """Saves `checkpoints/STAGE/STEP`, then drops that stage's earlier checkpoint. A failure raises."""
    from orbax.checkpoint import v1 as orbax  # Slow to import.

    folder = (run / FOLDER / str(stage)).resolve()
    earlier = _numbered(folder)
    orbax.save(folder / str(step), {name: weight[...] for name, weight in _by_name(policy).items()})
    for checkpoint in earlier:
        shutil.rmtree(checkpoint)


def restore(run: Path, shapes: Policy, mesh: Mesh) -> Policy:
    """Fills `shapes` from the run's latest checkpoint, in the dtypes that were saved."""
    from orbax.checkpoint import v1 as orbax

    found = [checkpoint for stage in _numbered(run.resolve() / FOLDER) for checkpoint in _numbered(stage)]
    if not found:
        raise InputError(f"{run} has no checkpoint yet. Wait for its first validation, or train again.")
    weights = _by_name(shapes)
    try:
        saved = orbax.metadata(found[-1]).metadata
        wanted = {
            name: jax.ShapeDtypeStruct(
                weight.shape, saved[name].dtype, sharding=weight_shardings(weight, mesh).get_value()
            )
            for name, weight in weights.items()
        }
        restored = orbax.load(found[-1], wanted)
    except Exception as error:  # Orbax raises the bare class for an unreadable array.
        raise InputError(f"{found[-1]} is damaged, or is not this model's ({error}). Restore the folder.") from error
    for name, weight in weights.items():
        weight.set_value(restored[name])
    return shapes


def _by_name(policy: Policy) -> dict[str, Any]:
    return {".".join(map(str, path)): weight for path, weight in nnx.to_flat_state(nnx.state(policy))}


def _numbered(folder: Path) -> list[Path]:
    """An unfinished save has another name."""
    return sorted((path for path in folder.glob("*") if path.name.isdigit()), key=lambda path: int(path.name))
