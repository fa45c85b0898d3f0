"""Small layers. Weights keep Hugging Face's names and layout, and are cast to the dtype of their input.

A weight carries its logical `axes`, for sharding. One that maps vectors to vectors also carries `input_rank`, the
number of its last axes that are summed over. Weight decay and Muon apply to those alone.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from quakecd.train.distributed.sharding import on_cpu, shards
from quakecd.train.models.compute import Compute

FEW_TOKENS, SHALLOW = 64, 4
PRODUCT = "product"
"""The name under which `remat` may keep a linear layer's output."""


class LowRank(nnx.Module):
    """An update `scale * up @ down` to a weight. It starts at zero."""

    def __init__(self, weight: nnx.Param, rank: int, alpha: float, rngs: nnx.Rngs) -> None:
        *layers, outputs, inputs = weight.shape
        down = rngs.normal((*layers, rank, inputs)) * inputs**-0.5
        self.down = nnx.LoRAParam(down, axes=(None, weight.axes[1]), input_rank=1)
        self.up = nnx.LoRAParam(jnp.zeros((*layers, outputs, rank)), axes=(weight.axes[0], None), input_rank=1)
        self.scale = alpha / rank


class Linear(nnx.Module):
    def __init__(
        self, inputs: int, outputs: int, axes: tuple[str | None, str | None], rngs: nnx.Rngs, *, bias: bool = True
    ) -> None:
        """`axes` names the input and the output."""
        self.weight = nnx.Param(rngs.normal((outputs, inputs)) * inputs**-0.5, axes=axes[::-1], input_rank=1)
        self.bias = nnx.Param(jnp.zeros(outputs), axes=axes[1:]) if bias else None
        self.adapter: LowRank | None = nnx.data(None)

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        y = project(x, self.weight[...])
        if self.adapter is not None:
            narrow = checkpoint_name(project(x, self.adapter.down[...]), PRODUCT)
            y += project(narrow * self.adapter.scale, self.adapter.up[...])
        return checkpoint_name(y if self.bias is None else y + like(self.bias[...], y), PRODUCT)


class Joined(nnx.Module):
    """Linear layers that share an input, as one product. They have no bias and no adapter."""

    def __init__(self, *linears: Linear) -> None:
        # Interleaved, so that each device along the tensor axis keeps the rows that it had.
        self.parts = math.gcd(shards("heads"), *(it.weight.shape[-2] for it in linears))
        split = [it.weight[...].reshape(*it.weight.shape[:-2], self.parts, -1, it.weight.shape[-1]) for it in linears]
        self.ends = tuple(itertools.accumulate(it.shape[-2] for it in split[:-1]))
        self.weight = nnx.Param(jax.lax.collapse(jnp.concatenate(split, axis=-2), -3, -1))

    def __call__(self, x: Float[Array, "*batch inputs"]) -> list[Float[Array, "*batch _outputs"]]:
        # Without the barrier, a GPU adds up the product's partial sums once for each of its uses.
        outputs = jax.lax.optimization_barrier(project(x, self.weight[...])).reshape(*x.shape[:-1], self.parts, -1)
        return [jax.lax.collapse(it, -2) for it in jnp.split(outputs, self.ends, axis=-1)]


class Probe(Linear):
    """A linear map to one number. Its weight is a vector, so it is neither decayed nor orthogonalised."""

    def __init__(self, inputs: int, rngs: nnx.Rngs, *, bias: bool = True) -> None:
        super().__init__(inputs, 1, ("embed", None), rngs, bias=bias)
        self.weight = nnx.Param(self.weight[...], axes=self.weight.axes)


class RowUpdate(nnx.Module):
    """An update to a few rows of a table. It starts at zero."""

    def __init__(self, weight: nnx.Param, ids: tuple[int, ...]) -> None:
        self.delta = nnx.LoRAParam(jnp.zeros((len(ids), weight.shape[1])), axes=(None, "embed"))
        self.ids = ids


class TokenTable(nnx.Module):
    """A row for each token: the embedding, the head, or both."""

    def __init__(self, tokens: int, width: int, rngs: nnx.Rngs) -> None:
        self.weight = nnx.Param(rngs.normal((tokens, width)) * width**-0.5, axes=("vocab", "embed"))
        self.adapter: RowUpdate | None = nnx.data(None)

    def embed(self, ids: Int[Array, "*batch"]) -> Float[Array, "*batch width"]:
        rows = self.weight[...][ids]
        if self.adapter is None:
            return rows
        chosen = jnp.stack([ids == row for row in self.adapter.ids], -1)
        return rows + jnp.dot(chosen.astype(jnp.float32), self.adapter.delta[...], precision="highest")

    def logits(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch tokens"]:
        logits = project(x, self.weight[...], jnp.float32)
        if self.adapter is None:
            return logits
        return logits.at[..., jnp.array(self.adapter.ids)].add(project(x, self.adapter.delta[...], jnp.float32))


class RMSNorm(nnx.Module):
    def __init__(self, width: int, epsilon: float) -> None:
        self.weight = nnx.Param(jnp.ones(width))
        self.epsilon = epsilon

    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        exact = x.astype(jnp.float32)
        exact *= jax.lax.rsqrt(jnp.square(exact).mean(-1, keepdims=True) + self.epsilon)
        return (exact * like(self.weight[...], exact)).astype(x.dtype)


class LayerNorm(nnx.Module):
    def __init__(self, width: int) -> None:
        self.weight = nnx.Param(jnp.ones(width))
        self.bias = nnx.Param(jnp.zeros(width))

    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        exact = x.astype(jnp.float32)
        exact -= exact.mean(-1, keepdims=True)
        exact *= jax.lax.rsqrt(jnp.square(exact).mean(-1, keepdims=True) + 1e-6)
        return (exact * like(self.weight[...], exact) + like(self.bias[...], exact)).astype(x.dtype)


def project(
    x: Float[Array, "*batch inputs"], weight: Float[Array, "outputs inputs"], dtype: Any = None
) -> Float[Array, "*batch outputs"]:
    if math.prod(x.shape[:-1]) <= FEW_TOKENS and on_cpu():
        # A CPU repacks the second operand for every product. For a few tokens, that is most of the work.
        dimensions = ((1,), (x.ndim - 1,)), ((), ())
        product = jax.lax.dot_general(weight.astype(x.dtype), x, dimensions, preferred_element_type=dtype)
        return jnp.moveaxis(jax.lax.optimization_barrier(product), 0, -1)
    return jnp.einsum("...i,oi->...o", x, weight.astype(x.dtype), preferred_element_type=dtype)


def like(vector: Float[Array, "width"], x: Float[Array, "*batch width"]) -> Float[Array, "*#batch width"]:
    return jax.lax.broadcast_to_rank(vector.astype(x.dtype), x.ndim)


def rotate(
    x: Float[Array, "*batch heads dim"], angles: Float[Array, "*#batch angles"]
) -> Float[Array, "*batch heads dim"]:
    """Rotary position embedding: channel `i` and channel `i + dim / 2` turn together, by angle `i`."""
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    cos, sin = jnp.cos(angles)[..., None, :], jnp.sin(angles)[..., None, :]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


def stack[Layer](create: Callable[[nnx.Rngs], Layer], depth: int, rngs: nnx.Rngs) -> Layer:
    """`depth` layers as one, each weight with a leading axis."""
    return jax.vmap(lambda key: create(nnx.Rngs(key)))(jax.random.split(rngs(), depth))


def scan_layers(body: Callable[[Any, Any], tuple[Any, Any]], carry: Any, layers: Any, compute: Compute) -> Any:
    """Runs stacked layers in turn. A deep model compiles one layer once; a very shallow one is faster written out."""
    depth = len(jax.tree.leaves(layers)[0])
    if not compute.remat:
        return jax.lax.scan(body, carry, layers, unroll=depth <= SHALLOW)
    kept = jax.checkpoint_policies.save_only_these_names(PRODUCT) if compute.keep_products else None
    return jax.lax.scan(jax.checkpoint(body, prevent_cse=False, policy=kept), carry, layers)
