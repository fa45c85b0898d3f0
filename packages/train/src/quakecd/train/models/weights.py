"""Safetensors in and out, one tensor at a time."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy
from flax import nnx
from jax.sharding import Mesh

from quakecd.data.errors import InputError, WriteError, listing
from quakecd.train.distributed.folders import on_disk, read_json, write_json
from quakecd.train.distributed.sharding import weight_shardings
from quakecd.train.models.backbone import Backbone, ModelConfig
from quakecd.train.models.compute import Compute
from quakecd.train.models.hub import read_config

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
SHARD_BYTES = 2**31
_STACKS = ("blocks", "layers")
"""The attributes under which models hold stacked layers."""


@dataclasses.dataclass(frozen=True)
class Tensors:
    """What a checkpoint holds for one of our weights: a tensor, or one for each layer of a stack."""

    names: tuple[str, ...]
    shape: tuple[int, ...]
    stacked: bool

    @classmethod
    def of(cls, model: Backbone, path: tuple[Any, ...], weight: nnx.Variable) -> "Tensors":
        name = model.tensor_name(".".join(f"{part}.{{}}" if part in _STACKS else str(part) for part in path))
        if "{}" in name:
            return cls(tuple(map(name.format, range(weight.shape[0]))), weight.shape[1:], stacked=True)
        return cls((name,), weight.shape, stacked=False)


def abstract_model(config: ModelConfig, compute: Compute) -> Backbone:
    """The model with shapes in place of weights."""
    return jax.eval_shape(lambda: config.build(compute, nnx.Rngs(0)))


def named_weights(model: Backbone) -> list[tuple[Tensors, nnx.Variable]]:
    return [(Tensors.of(model, path, weight), weight) for path, weight in nnx.to_flat_state(nnx.state(model))]


def load_model(checkpoint: PathLike[str], compute: Compute, mesh: Mesh) -> Backbone:
    """Each device's part of each weight is read straight from its file, and keeps the dtype that it has there."""
    model = abstract_model(read_config(checkpoint), compute)
    with on_disk(checkpoint, (".json", ".safetensors")) as folder:
        weights, files = named_weights(model), _tensor_files(folder)
        _check({name: tensors.shape for tensors, _ in weights for name in tensors.names}, files, folder)
        # A weight is held twice while it is placed, so the largest go first, when there is most room.
        for tensors, weight in sorted(weights, key=lambda pair: -math.prod(pair[1].shape)):
            sharding = weight_shardings(weight, mesh).get_value()
            read = functools.partial(_read_part, tensors, files)
            weight.set_value(jax.make_array_from_callback(weight.shape, sharding, read).block_until_ready())
    return model


def save_model(model: Backbone, folder: Path, dtype: str, shard_bytes: int = SHARD_BYTES) -> None:
    """Writes safetensors shards and their index, holding one shard on the host at a time."""
    shards: list[dict[str, Callable[[], jax.Array]]] = [{}]
    total = filled = 0
    for tensors, weight in named_weights(model):
        size = math.prod(tensors.shape) * jnp.dtype(dtype).itemsize
        for layer, name in enumerate(tensors.names):
            if filled and filled + size > shard_bytes:
                shards.append({})
                filled = 0
            shards[-1][name] = functools.partial(weight.__getitem__, layer if tensors.stacked else ...)
            total, filled = total + size, filled + size

    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = SINGLE if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        arrays = {name: np.ascontiguousarray(fetch().astype(dtype)) for name, fetch in shard.items()}
        try:
            safetensors.numpy.save_file(arrays, folder / file, metadata={"format": "pt"})
        except safetensors.SafetensorError as error:  # It gives the system's error only as text.
            raise WriteError(str(error).rpartition(": ")[2]) from error
        with contextlib.suppress(PermissionError):  # Some mounts have no modes.
            (folder / file).chmod(folder.stat().st_mode & 0o666)  # safetensors lets only its owner read it.
        weight_map |= dict.fromkeys(shard, file)
    if len(shards) > 1:
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})


@contextlib.contextmanager
def _open(file: Path) -> Iterator[Any]:
    """A file is mapped only while one tensor is read, or its pages would pile up beside the model."""
    try:
        with safetensors.safe_open(file, "numpy") as opened:
            yield opened
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"{file} is missing, cut off or damaged ({error}). Download it again.") from error


def _tensor_files(folder: Path) -> dict[str, Path]:
    names = set(read_json(folder / INDEX).get("weight_map", {}).values()) if (folder / INDEX).exists() else {SINGLE}
    files: dict[str, Path] = {}
    for name in sorted(names):
        with _open(folder / name) as opened:
            files |= dict.fromkeys(opened.keys(), folder / name)
    return files


def _check(shapes: dict[str, tuple[int, ...]], files: dict[str, Path], folder: Path) -> None:
    faults = [f"{name} is missing" for name in sorted(shapes.keys() - files.keys())]
    faults += [f"{name} is extra" for name in sorted(files.keys() - shapes.keys())]
    for name in sorted(shapes.keys() & files.keys()):
        with _open(files[name]) as opened:
            shape, dtype = tuple(opened.get_slice(name).get_shape()), opened.get_slice(name).get_dtype()
        if shape != shapes[name]:
            faults.append(f"{name} has shape {shape}, not {shapes[name]}")
        elif dtype not in ("F32", "BF16", "F16"):
            faults.append(f"{name} is quantised, as {dtype}")
    if faults:
        raise InputError(f"The tensors in {folder} do not fit its config.json. Download it again.{listing(faults)}")


def _read_part(tensors: Tensors, files: dict[str, Path], index: Any) -> np.ndarray:
    def read(name: str, index: tuple[slice, ...]) -> np.ndarray:
        with _open(files[name]) as opened:
            return opened.get_slice(name)[index]

    if not tensors.stacked:
        return read(tensors.names[0], index)
    first = read(tensors.names[0], index[1:])
    layers = np.empty((len(tensors.names), *first.shape), first.dtype)
    layers[0] = first
    for layer, name in enumerate(tensors.names[1:], 1):
        layers[layer] = read(name, index[1:])
    return layers
