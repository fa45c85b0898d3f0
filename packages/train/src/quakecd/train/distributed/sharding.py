"""The mesh, and the one table from logical axes to it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from quakecd.data.errors import InputError

type Axes = Sequence[str | None]

MESH_AXES = ("data", "fsdp", "tensor")
RULES: dict[str | None, tuple[str, ...]] = {
    "batch": ("data", "fsdp"),
    "embed": ("fsdp",),  # Of weights. Activations keep this axis whole.
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
    None: (),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class MeshShape:
    """How many devices lie along each axis. One axis may be -1, and takes all that are left."""

    data: int = -1
    fsdp: int = 1
    tensor: int = 1

    def sizes(self, devices: int) -> tuple[int, ...]:
        asked = dataclasses.astuple(self)
        fixed = math.prod(size for size in asked if size != -1)
        sizes = tuple(devices // max(fixed, 1) if size == -1 else size for size in asked)
        if min(sizes) < 1 or math.prod(sizes) != devices:
            raise InputError(
                f"mesh.data x mesh.fsdp x mesh.tensor is {' x '.join(map(str, asked))}, and must come to the "
                f"{devices} device(s) here. Set one of them to -1 to take what is left."
            )
        return sizes

    def build(self) -> Mesh:
        """Over the devices of every host that has joined."""
        return Mesh(arrange(jax.devices(), self.sizes(jax.device_count())), MESH_AXES, (AxisType.Auto,) * 3)


def require_whole_slices(data: int, slices: int) -> None:
    if data % slices:
        raise InputError(
            f"mesh.data is {data}, and must be a multiple of the {slices} TPU slices. Add mesh.data={slices}."
        )


def arrange(devices: Sequence[Any], sizes: tuple[int, ...]) -> np.ndarray:
    """Only the data axis crosses TPU slices: it alone can bear the slow network between them."""
    slices = len({getattr(device, "slice_index", 0) for device in devices if device.platform == "tpu"})
    if slices < 2:
        return mesh_utils.create_device_mesh(sizes, devices, allow_split_physical_axes=True)
    require_whole_slices(sizes[0], slices)
    within = (sizes[0] // slices, *sizes[1:])
    return mesh_utils.create_hybrid_device_mesh(within, (slices, 1, 1), devices, allow_split_physical_axes=True)


def shards(axis: str | None, mesh: Mesh | AbstractMesh | None = None) -> int:
    """Into how many parts a logical axis is split, on the current mesh by default."""
    sizes = (mesh or jax.sharding.get_abstract_mesh()).shape
    return math.prod(sizes.get(name, 1) for name in RULES[axis])


def device_kind() -> str:
    """By the current mesh, which may describe devices that are not here. With no mesh, by JAX's default device."""
    return (jax.sharding.get_abstract_mesh().abstract_device or jax.devices()[0]).device_kind


def on_cpu() -> bool:
    return device_kind() == "cpu"


def on_tpu() -> bool:
    return device_kind().startswith("TPU")


def partition(shape: Sequence[int], axes: Axes, mesh: Mesh | AbstractMesh | None = None) -> PartitionSpec:
    """The table applied to an array. An axis that its devices do not divide stays whole."""
    split = [shards(axis, mesh) > 1 and size % shards(axis, mesh) == 0 for size, axis in zip(shape, axes, strict=True)]
    return PartitionSpec(*(RULES[axis] if divides else None for axis, divides in zip(axes, split, strict=True)))


def constrain(array: Array, *axes: str | None) -> Array:
    """Pins an activation's layout on the current mesh, if there is one. Axes left unnamed at the end stay whole."""
    if jax.sharding.get_abstract_mesh().empty:
        return array
    return jax.lax.with_sharding_constraint(array, partition(array.shape, axes + (None,) * (array.ndim - len(axes))))


def weight_shardings(tree: Any, mesh: Mesh | AbstractMesh) -> Any:
    """A sharding for each array of a model or an optimiser state, from the `axes` that its variable carries."""

    def place(node: Any) -> Any:
        def sharding(array: Array) -> NamedSharding:
            named = getattr(node, "axes", ())
            axes = (None,) * (array.ndim - len(named)) + named  # Stacked layers lead.
            return NamedSharding(mesh, partition(array.shape, axes, mesh))

        return jax.tree.map(sharding, node)

    return jax.tree.map(place, tree, is_leaf=lambda node: isinstance(node, nnx.Variable))


def constrain_weights[Tree](tree: Tree) -> Tree:
    """Pins weights, their gradients or an optimiser state to their places on the current mesh, if there is one."""
    mesh = jax.sharding.get_abstract_mesh()
    return tree if mesh.empty else jax.lax.with_sharding_constraint(tree, weight_shardings(tree, mesh))


def gather_weight(weight: nnx.Variable) -> nnx.Variable:
    """Whole along the FSDP axis of the current mesh, if there is one. Any split along the tensor axis stays."""
    axes = tuple(None if axis == "embed" else axis for axis in weight.axes)
    return jax.tree.map(lambda array: constrain(array, *[None] * (array.ndim - len(axes)), *axes), weight)


def batch_sharding(mesh: Mesh | AbstractMesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(RULES["batch"]))


def create_sharded(create: Any, mesh: Mesh, *arguments: Any, donate: bool = False) -> Any:
    """Runs `create(*arguments)` so that each weight that it returns is born in its place on the mesh."""
    with jax.set_mesh(mesh):
        shardings = weight_shardings(jax.eval_shape(create, *arguments), mesh)
        donated = tuple(range(len(arguments))) if donate else ()
        return jax.jit(create, out_shardings=shardings, donate_argnums=donated)(*arguments)
