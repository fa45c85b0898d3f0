"""One attention function, with a kernel for each kind of device."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from quakecd.train.distributed.sharding import partition
from quakecd.train.models.compute import Kernel

LANES = 128
"""The fused kernels work on lengths in multiples of this."""


class KeyValues(NamedTuple):
    """What queries attend to."""

    keys: Float[Array, "batch *group length kv_heads dim"]
    values: Float[Array, "batch *group length kv_heads dim"]
    valid: Bool[Array, "batch length"] | None = None


def attend(
    queries: Float[Array, "batch group queries heads dim"],
    own: KeyValues,
    shared: KeyValues | None = None,
    *,
    causal: bool,
    kernel: Kernel = "auto",
) -> Float[Array, "batch group queries heads dim"]:
    """Each member of a group attends to its `own` keys, and to `shared` ones that are held once for the whole group.

    With `causal`, the queries are the last of their own keys' positions, and see none after their own.
    """
    count, length = queries.shape[2], own.keys.shape[2]
    visible = np.tri(count, length, length - count, bool) if causal else np.ones((count, length), bool)
    if kernel == "auto":
        kernel = best_kernel(queries)
    if kernel == "xla" or count == 1:  # One query is bound by memory, and would only be padded.
        return _plain(queries, own, shared, visible)
    return _fused(queries, own, shared, visible, kernel)


def best_kernel(queries: Float[Array, "batch group queries heads dim"]) -> Kernel:
    if jax.default_backend() == "tpu":
        return "splash"
    device = jax.devices()[0]
    is_ampere_or_later = "cuda" in device.client.platform_version and float(device.compute_capability) >= 8
    dim = queries.shape[-1]
    return "cudnn" if is_ampere_or_later and queries.dtype == jnp.bfloat16 and dim % 8 == 0 and dim <= 128 else "xla"


def _plain(
    queries: Float[Array, "batch group queries heads dim"],
    own: KeyValues,
    shared: KeyValues | None,
    visible: Bool[np.ndarray, "queries length"],
) -> Float[Array, "batch group queries heads dim"]:
    """Every array is laid out as its product wants it: a transposition of the scores would cost more than the rest."""
    batch, group, count, _, dim = queries.shape
    grouped = queries.reshape(batch, group, count, own.keys.shape[-2], -1, dim).transpose(0, 3, 1, 4, 2, 5)
    hidden = jnp.finfo(jnp.float32).min  # Finite, so that a query that sees nothing gives no NaN.

    def times(rows: Float[Array, "batch kv_heads group repeats queries inner"], matrices: Array) -> Array:
        product = _product(jax.lax.collapse(rows, matrices.ndim - 2, 5), matrices)
        return product.reshape(*rows.shape[:-1], -1)

    def score(part: KeyValues) -> Float[Array, "batch kv_heads group repeats queries length"]:
        scores = times(grouped, jnp.moveaxis(part.keys, -2, 1).mT) * dim**-0.5
        return scores if part.valid is None else jnp.where(part.valid[:, None, None, None, None], scores, hidden)

    scores = score(own)
    parts = [(own, scores if visible.all() else jnp.where(visible[None, None, None, None], scores, hidden))]
    if shared is not None:
        parts.append((shared, score(shared)))

    # One softmax over both parts, without joining them.
    peak = jax.lax.stop_gradient(functools.reduce(jnp.maximum, [scores.max(-1, keepdims=True) for _, scores in parts]))
    total, mixed = jnp.float32(0), jnp.float32(0)
    for part, scores in parts:
        weights = jnp.exp(scores - peak)
        total += weights.sum(-1, keepdims=True)
        mixed += times(weights.astype(queries.dtype), jnp.moveaxis(part.values, -2, 1))
    return (mixed / total).transpose(0, 2, 4, 1, 3, 5).reshape(queries.shape).astype(queries.dtype)


@jax.custom_vjp
def _product(left: Float[Array, "*batch m k"], right: Float[Array, "*batch k n"]) -> Float[Array, "*batch m n"]:
    return jnp.matmul(left, right, preferred_element_type=jnp.float32)


def _product_backward(saved: tuple[Array, Array], grads: Array) -> tuple[Array, Array]:
    """The right operand's gradient needs one input transposed, so the narrower is."""
    (left, right), grads = saved, grads.astype(saved[0].dtype)
    if left.shape[-1] < grads.shape[-1]:
        return grads @ right.mT, jax.lax.optimization_barrier(left.mT @ grads)
    return grads @ right.mT, jax.lax.optimization_barrier(grads.mT @ left).mT


_product.defvjp(lambda left, right: (_product(left, right), (left, right)), _product_backward)


def _fused(
    queries: Float[Array, "batch group queries heads dim"],
    own: KeyValues,
    shared: KeyValues | None,
    visible: Bool[np.ndarray, "queries length"],
    kernel: Kernel,
) -> Float[Array, "batch group queries heads dim"]:
    """Lays a group end to end after its shared keys, as one sequence with a block mask."""
    batch, group, count = queries.shape[:3]

    def validity(part: KeyValues) -> Bool[Array, "batch length"]:
        return jnp.ones((batch, part.keys.shape[-3]), bool) if part.valid is None else part.valid

    keys, values = (jax.lax.collapse(array, 1, 3) for array in own[:2])
    valid = jnp.tile(validity(own), (1, group))
    visible = np.kron(np.eye(group, dtype=bool), visible)
    if shared is not None:
        keys, values = jnp.concatenate([shared.keys, keys], 1), jnp.concatenate([shared.values, values], 1)
        valid = jnp.concatenate([validity(shared), valid], 1)
        visible = np.pad(visible, [(0, 0), (shared.keys.shape[1], 0)], constant_values=True)

    def pad(array: Array) -> Array:
        return jnp.pad(array, [(0, -size % LANES if axis == 1 else 0) for axis, size in enumerate(array.shape)])

    visible = np.pad(visible, [(0, -size % LANES) for size in visible.shape], mode="edge")
    run = functools.partial(_splash if kernel == "splash" else _cudnn, visible=visible)
    if not jax.sharding.get_abstract_mesh().empty:  # The compiler cannot partition a kernel by itself.
        spec = partition(keys.shape, ("batch", None, "heads", None))
        in_specs = (spec, spec, spec, partition(valid.shape, ("batch", None)))
        run = jax.shard_map(run, in_specs=in_specs, out_specs=spec, check_vma=False)
    mixed = run(*map(pad, (jax.lax.collapse(queries, 1, 3), keys, values, valid)))
    return mixed[:, : group * count].reshape(queries.shape)


def _splash(
    queries: Float[Array, "batch queries heads dim"],
    keys: Float[Array, "batch length kv_heads dim"],
    values: Float[Array, "batch length kv_heads dim"],
    valid: Bool[Array, "batch length"],
    visible: Bool[np.ndarray, "queries length"],
) -> Float[Array, "batch queries heads dim"]:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash  # Slow to import.

    batch, count, heads, dim = queries.shape
    mask = splash.MultiHeadMask([splash.NumpyMask(visible)] * heads)
    segments = splash.SegmentIds(q=jnp.ones((batch, count), jnp.int32), kv=valid.astype(jnp.int32))

    def run(*arguments: Array, interpret: bool) -> Array:
        return jax.vmap(splash.make_splash_mha_single_device(mask, interpret=interpret))(*arguments)

    heads_first = (array.swapaxes(1, 2) for array in (queries * dim**-0.5, keys, values))
    compiled, interpreted = functools.partial(run, interpret=False), functools.partial(run, interpret=True)
    return jax.lax.platform_dependent(*heads_first, segments, tpu=compiled, default=interpreted).swapaxes(1, 2)


def _cudnn(
    queries: Float[Array, "batch queries heads dim"],
    keys: Float[Array, "batch length kv_heads dim"],
    values: Float[Array, "batch length kv_heads dim"],
    valid: Bool[Array, "batch length"],
    visible: Bool[np.ndarray, "queries length"],
) -> Float[Array, "batch queries heads dim"]:
    mask = visible[None, None] & valid[:, None, None]
    mask |= ~mask.any(-1, keepdims=True)  # A query on padding must see something, or it would give NaN.
    return jax.nn.dot_product_attention(queries, keys, values, mask=mask, implementation="cudnn")
