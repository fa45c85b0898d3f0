"""A small policy's weights in one safetensors file, in float16: the form of the models in the wheel."""

import jax
import numpy as np
import safetensors
import safetensors.numpy
from etils.epath import Path, PathLike
from jax.sharding import Mesh

from quakecd.data.errors import InputError
from quakecd.train.checkpoints.saving import by_name
from quakecd.train.distributed.sharding import weight_shardings
from quakecd.train.policy.policy import Policy

FILE = "policy.safetensors"


def pack(policy: Policy, folder: PathLike) -> None:
    weights = {name: np.asarray(weight, np.float16, order="C") for name, weight in by_name(policy).items()}
    (Path(folder) / FILE).write_bytes(safetensors.numpy.save(weights))


def unpack(folder: Path, shapes: Policy, mesh: Mesh) -> Policy:
    try:
        saved = safetensors.numpy.load((folder / FILE).read_bytes())
        weights = [saved[name].astype(like.dtype).reshape(like.shape) for name, like in by_name(shapes).items()]
    except (KeyError, ValueError, safetensors.SafetensorError) as error:
        raise InputError(f"{folder / FILE} is damaged ({error!r}). Restore it, or install quakecd again.") from error
    return jax.device_put(jax.tree.unflatten(jax.tree.structure(shapes), weights), weight_shardings(shapes, mesh))
