"""The first layers of DINOv2-small (Oquab et al. 2023), with their layer scales folded in. It is never trained."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from quakecd.train.distributed.sharding import constrain
from quakecd.train.models.compute import Compute
from quakecd.train.models.layers import scan_layers, stack
from quakecd.train.models.towers.resnet import standardised_as_imagenet
from quakecd.train.models.vit import Layer, PatchEmbedding, block_products

DEPTH, WIDTH, HEADS, PATCH, POSITIONS = 12, 384, 6, 14, 37
"""The last is along each side."""
_PARTS = {
    ("self_attn", "q_proj"): ("attention.attention.query", None),
    ("self_attn", "k_proj"): ("attention.attention.key", None),
    ("self_attn", "v_proj"): ("attention.attention.value", None),
    ("self_attn", "out_proj"): ("attention.output.dense", "layer_scale1"),
    ("mlp", "fc1"): ("mlp.fc1", None),
    ("mlp", "fc2"): ("mlp.fc2", "layer_scale2"),
    ("layer_norm1",): ("norm1", None),
    ("layer_norm2",): ("norm2", None),
}
"""Each part of a layer: its name in a checkpoint, and that of the scale after it."""


class Dino(nnx.Module):
    def __init__(self, layers: Sequence[int], rngs: nnx.Rngs) -> None:
        """It gives the outputs of these `layers`, counted from 1, and holds none after the last."""
        self.outputs = tuple(layers)
        self.patch_embedding = PatchEmbedding(PATCH, WIDTH, rngs)
        self.positions = nnx.Param(jnp.zeros((POSITIONS, POSITIONS, WIDTH)))
        self.class_token = nnx.Param(jnp.zeros(WIDTH))
        self.layers = stack(lambda rngs: Layer(WIDTH, HEADS, 4 * WIDTH, rngs, exact_gelu=True), max(layers), rngs)

    def __call__(
        self, pixels: Float[Array, "images side side 3"], compute: Compute
    ) -> list[Float[Array, "images rows columns width"]]:
        """Of pixels from -1 to 1."""
        grid = self.patch_embedding(standardised_as_imagenet(pixels))
        along = bicubic(POSITIONS, grid.shape[1])
        grid += jnp.einsum("ri,cj,ijw->rcw", along, along, self.positions[...]).astype(grid.dtype)[None]
        first = jnp.broadcast_to(self.class_token[...].astype(grid.dtype), (len(grid), 1, WIDTH))

        def run(x: Array, layer: Layer) -> tuple[Array, Array]:
            return (x := layer(constrain(x, "batch"), compute)), x

        _, by_layer = scan_layers(run, jnp.concatenate([first, jax.lax.collapse(grid, 1, 3)], 1), self.layers, compute)
        return [by_layer[layer - 1, :, 1:].reshape(grid.shape) for layer in self.outputs]

    def load(self, tensors: Mapping[str, np.ndarray]) -> None:
        """Sets its weights from a checkpoint with transformers' names."""
        positions = tensors["embeddings.position_embeddings"][0]
        values: dict[tuple[Any, ...], np.ndarray] = {
            ("positions",): positions[1:].reshape(self.positions.shape),
            ("class_token",): tensors["embeddings.cls_token"][0, 0] + positions[0],
        }
        for kind in ("weight", "bias"):
            values["patch_embedding", kind] = tensors[f"embeddings.patch_embeddings.projection.{kind}"]
            for path, (name, scale) in _PARTS.items():
                values["layers", *path, kind] = np.stack(
                    [
                        (tensors[f"{layer}.{name}.{kind}"].T * (tensors[f"{layer}.{scale}.lambda1"] if scale else 1)).T
                        for layer in map("encoder.layer.{}".format, range(max(self.outputs)))
                    ]
                )
        for place, weight in nnx.to_flat_state(nnx.state(self)):
            weight.set_value(jnp.asarray(values[place].reshape(weight.shape)))


def products(patches: int, layers: Sequence[int]) -> int:
    """The multiply-adds for each of an image's patches."""
    return 3 * PATCH**2 * WIDTH + max(layers) * block_products(patches, WIDTH, 4 * WIDTH)


def bicubic(inputs: int, outputs: int) -> Float[np.ndarray, "{outputs} {inputs}"]:
    """PyTorch's, along one axis. Its kernel is sharper than that of `jax.image.resize`, and it repeats the edge."""
    places = (np.arange(outputs) + 0.5) * inputs / outputs - 0.5
    taps = np.floor(places).astype(int)[:, None] + np.arange(-1, 3)[None]
    gap = abs(taps - places[:, None])
    weights = np.where(gap <= 1, (1.25 * gap - 2.25) * gap**2 + 1, -0.75 * (((gap - 5) * gap + 8) * gap - 4))
    return np.einsum("ot,oti->oi", weights, np.eye(inputs)[taps.clip(0, inputs - 1)]).astype(np.float32)
