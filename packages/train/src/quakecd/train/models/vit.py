"""What the vision transformers share."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, BFloat16, Float, Shaped, UInt8

from quakecd.train.distributed.sharding import constrain
from quakecd.train.models.attention import KeyValues, attend
from quakecd.train.models.compute import Compute
from quakecd.train.models.layers import LayerNorm, Linear, like, project

Patches = Float[Array, "images patches width"]


class PatchEmbedding(nnx.Module):
    def __init__(self, size: int, width: int, rngs: nnx.Rngs) -> None:
        weight = rngs.normal((width, 3, size, size)) / size / 3**0.5
        self.weight = nnx.Param(weight, axes=("embed", None, None, None), input_rank=3)
        self.bias = nnx.Param(jnp.zeros(width))

    def __call__(self, pixels: Float[Array, "images side side 3"]) -> Float[Array, "images rows columns width"]:
        size = self.weight.shape[-1]
        covered = pixels.shape[1] // size * size  # Patches of 14 leave the last 6 of 384 pixels unseen.
        weight = jax.lax.collapse(jnp.moveaxis(self.weight[...], 1, -1), 1)
        x = project(space_to_depth(pixels[:, :covered, :covered], size), weight)
        return x + like(self.bias[...], x)


class Layer(nnx.Module):
    """A pre-norm transformer block, with its weights named as in a CLIP checkpoint."""

    def __init__(self, width: int, heads: int, intermediate: int, rngs: nnx.Rngs, *, exact_gelu: bool = False) -> None:
        self.layer_norm1, self.layer_norm2 = LayerNorm(width), LayerNorm(width)
        self.self_attn = Attention(width, heads, rngs)
        self.mlp = FeedForward(width, intermediate, exact_gelu, rngs)

    def __call__(self, x: Patches, compute: Compute) -> Patches:
        x += self.self_attn(self.layer_norm1(x), compute)
        return x + self.mlp(self.layer_norm2(x))


class Attention(nnx.Module):
    def __init__(self, width: int, heads: int, rngs: nnx.Rngs) -> None:
        self.heads = heads
        self.q_proj, self.k_proj, self.v_proj = (Linear(width, width, ("embed", "heads"), rngs) for _ in range(3))
        self.out_proj = Linear(width, width, ("heads", "embed"), rngs)

    def __call__(self, x: Patches, compute: Compute) -> Patches:
        queries, keys, values = (
            constrain(linear(x).reshape(len(x), 1, x.shape[1], self.heads, -1), "batch", None, None, "heads")
            for linear in (self.q_proj, self.k_proj, self.v_proj)
        )
        mixed = attend(queries, KeyValues(keys, values), causal=False, kernel=compute.attention)
        return self.out_proj(mixed.reshape(x.shape))


class FeedForward(nnx.Module):
    def __init__(self, width: int, intermediate: int, exact_gelu: bool, rngs: nnx.Rngs) -> None:
        self.fc1 = Linear(width, intermediate, ("embed", "mlp"), rngs)
        self.fc2 = Linear(intermediate, width, ("mlp", "embed"), rngs)
        self.exact_gelu = exact_gelu

    def __call__(self, x: Patches) -> Patches:
        x = constrain(self.fc1(x), "batch", None, "mlp")
        return self.fc2(_exact_gelu(x) if self.exact_gelu else jax.nn.gelu(x))


def _exact_gelu(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """As PyTorch writes it. JAX's own goes through erfc, which is far slower on a CPU."""
    exact = x.astype(jnp.float32)
    return (exact / 2 * (1 + jax.lax.erf(exact * 0.5**0.5))).astype(x.dtype)


def normalise(images: UInt8[Array, "*shape"]) -> Float[Array, "*shape"]:
    """To the range -1 to 1: a mean and a deviation of 0.5."""
    return (images.astype(jnp.float32) - 127.5) / 127.5


def space_to_depth(
    x: Shaped[Array, "batch rows columns channels"], side: int
) -> Shaped[Array, "batch rows//{side} columns//{side} {side}*{side}*channels"]:
    """Each square of cells as one vector, in raster order."""
    batch, rows, columns, _ = x.shape
    return jax.lax.collapse(x.reshape(batch, rows // side, side, columns // side, side, -1).swapaxes(2, 3), 3)


def join_layers(outputs: Sequence[Float[Array, "*patches width"]]) -> BFloat16[Array, "*patches features"]:
    """Side by side, each standardised: their scales grow with depth. bfloat16 halves a cache of them."""
    standardised = [jax.nn.standardize(output.astype(jnp.float32)) for output in outputs]
    return jnp.concatenate(standardised, axis=-1).astype(jnp.bfloat16)


def block_products(patches: int, width: int, intermediate: int) -> int:
    """The multiply-adds of one transformer block, for each of an image's patches."""
    return 4 * width**2 + 2 * width * intermediate + 2 * patches * width
