"""One attention function, with a kernel for each kind of device."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from quakecd.train.distributed.sharding import on_cpu, partition
from quakecd.train.models.compute import Compute, Kernel

LANES = 128
"""The TPU's kernel works on lengths in multiples of this."""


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
    if kernel == "auto":
        kernel = best_kernel(queries)
    if kernel != "xla" and count > 1:  # One query is bound by memory, and would only be padded.
        return _fused(queries, own, shared, causal, kernel)
    visible = np.tri(count, length, length - count, bool)[None, None] if causal else None
    return _plain(queries, [(own, visible), *([] if shared is None else [(shared, None)])])


def attend_with_cache(
    queries: Float[Array, "batch group queries heads dim"],
    new: KeyValues,
    earlier: KeyValues,
    filled: Int[Array, "batch group"],
    shared: KeyValues,
) -> Float[Array, "batch group queries heads dim"]:
    """A few new tokens see each other, so many `earlier` ones, and a prefix. Memory bounds this, not a kernel."""
    is_filled = jnp.arange(earlier.keys.shape[2])[None, None, None] < filled[..., None, None]
    seen: list[tuple[KeyValues, Any]] = [
        (new, np.tri(queries.shape[2], dtype=bool)[None, None]),
        (earlier, is_filled),
        (shared, None),
    ]
    return _plain(queries, seen, keys_first=on_cpu())  # A CPU would repack a second operand, as in `project`.


def is_fused(compute: Compute, *, on_tpu: bool) -> bool:
    """Whether an accelerator would attend with no array of scores."""
    return compute.attention != "xla" and (on_tpu or compute.dtype == "bfloat16")


def best_kernel(queries: Float[Array, "batch group queries heads dim"]) -> Kernel:
    if jax.default_backend() == "tpu":
        return "splash"
    device = jax.devices()[0]
    is_ampere_or_later = "cuda" in device.client.platform_version and float(device.compute_capability) >= 8
    dim = queries.shape[-1]
    return "cudnn" if is_ampere_or_later and queries.dtype == jnp.bfloat16 and dim % 8 == 0 and dim <= 128 else "xla"


def _plain(
    queries: Float[Array, "batch group queries heads dim"],
    seen: list[tuple[KeyValues, Bool[ArrayLike, "#batch #group #queries _length"] | None]],
    *,
    keys_first: bool = False,
) -> Float[Array, "batch group queries heads dim"]:
    """Every array is laid out as its product wants it: a transposition of the scores would cost more than the rest."""
    batch, group, count, _, dim = queries.shape
    grouped = queries.reshape(batch, group, count, seen[0][0].keys.shape[-2], -1, dim).transpose(0, 3, 1, 4, 2, 5)
    hidden = jnp.finfo(jnp.float32).min  # Finite, so that a query that sees nothing gives no NaN.

    def times(
        rows: Float[Array, "batch kv_heads group repeats queries inner"], matrices: Array, right_first: bool = False
    ) -> Array:
        left = jax.lax.collapse(rows, matrices.ndim - 2, 5)
        product = (
            jax.lax.optimization_barrier(_product(matrices.mT, left.mT)).mT if right_first else _product(left, matrices)
        )
        return product.reshape(*rows.shape[:-1], -1)

    def score(part: KeyValues, visible: ArrayLike | None) -> Float[Array, "batch kv_heads group repeats queries _"]:
        scores = times(grouped, jnp.moveaxis(part.keys, -2, 1).mT, right_first=keys_first) * dim**-0.5
        scores = scores if part.valid is None else jnp.where(part.valid[:, None, None, None, None], scores, hidden)
        return scores if visible is None else jnp.where(jnp.expand_dims(visible, (1, 3)), scores, hidden)

    parts = [(part, score(part, visible)) for part, visible in seen]
    # One softmax over all the parts, without joining them.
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
    causal: bool,
    kernel: Kernel,
) -> Float[Array, "batch group queries heads dim"]:
    """Each member of a group is one causal sequence, after its own copy of the shared keys.

    The copy is of one layer, and lives for one call. In return the kernels need no mask, and skip what is hidden.
    """
    (batch, group), (keys, values, valid) = queries.shape[:2], own
    if shared is not None:
        keys, values = (
            jnp.concatenate([jnp.repeat(first[:, None], group, axis=1), rest], axis=2)
            for first, rest in ((shared.keys, keys), (shared.values, values))
        )
        if shared.valid is not None or valid is not None:
            everything = (jnp.ones((batch, part.keys.shape[-3]), bool) for part in (shared, own))
            given = zip((shared.valid, valid), everything, strict=True)
            valid = jnp.concatenate([default if mask is None else mask for mask, default in given], axis=1)

    if valid is None and not causal and keys.shape[2] % (LANES if kernel == "splash" else 2):
        valid = jnp.ones((batch, keys.shape[2]), bool)  # The kernel pads the keys, and no causal mask hides that.

    def run(queries: Array, keys: Array, values: Array, valid: Array | None) -> Array:
        q, k, v = (jax.lax.collapse(array, 0, 2) for array in (queries, keys, values))
        each_valid = None if valid is None else valid.repeat(group, axis=0)
        return (_splash if kernel == "splash" else _cudnn)(q, k, v, each_valid, causal).reshape(queries.shape)

    if jax.sharding.get_abstract_mesh().empty:
        return run(queries, keys, values, valid)
    spec = partition(keys.shape, ("batch", None, None, "heads", None))  # The compiler cannot partition a kernel.
    in_specs = (spec, spec, spec, None if valid is None else partition(valid.shape, ("batch", None)))
    return jax.shard_map(run, in_specs=in_specs, out_specs=spec, check_vma=False)(queries, keys, values, valid)


def _splash(
    queries: Float[Array, "batch queries heads dim"],
    keys: Float[Array, "batch length kv_heads dim"],
    values: Float[Array, "batch length kv_heads dim"],
    valid: Bool[Array, "batch length"] | None,
    causal: bool,
) -> Float[Array, "batch queries heads dim"]:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash  # Slow to import.

    (_, count, heads, dim), length = queries.shape, keys.shape[1]
    queries, keys, values = (_padded(array, LANES) for array in (queries * dim**-0.5, keys, values))
    shape, segments = (queries.shape[1], keys.shape[1]), None
    mask = splash.CausalMask(shape, offset=length - count) if causal else splash.FullMask(shape)
    if valid is not None:
        segments = splash.SegmentIds(q=jnp.ones(queries.shape[:2], jnp.int32), kv=_padded(valid, LANES).astype(int))

    def run(*arguments: Array, interpret: bool) -> Array:
        kernel = splash.make_splash_mha_single_device(splash.MultiHeadMask([mask] * heads), interpret=interpret)
        return jax.vmap(kernel)(*arguments)

    heads_first = (array.swapaxes(1, 2) for array in (queries, keys, values))
    compiled, interpreted = functools.partial(run, interpret=False), functools.partial(run, interpret=True)
    mixed = jax.lax.platform_dependent(*heads_first, segments, tpu=compiled, default=interpreted)
    return mixed.swapaxes(1, 2)[:, :count]


def _cudnn(
    queries: Float[Array, "batch queries heads dim"],
    keys: Float[Array, "batch length kv_heads dim"],
    values: Float[Array, "batch length kv_heads dim"],
    valid: Bool[Array, "batch length"] | None,
    causal: bool,
) -> Float[Array, "batch queries heads dim"]:
    # cuDNN's causal mask begins at the first key, so zeros stand in for the earlier keys' queries.
    count, mask = queries.shape[1], None
    lead = keys.shape[1] - count if causal else 0
    queries = jnp.pad(queries, [(0, 0), (lead, 0), (0, 0), (0, 0)])
    queries, keys, values = (_padded(array, 2) for array in (queries, keys, values))  # Training needs even lengths.
    if valid is not None:
        valid = _padded(valid, 2)
        # A query on padding must see something, or it would give NaN.
        blind = (valid.cumsum(1) == 0)[:, None, :, None] if causal else jnp.zeros((1, 1, queries.shape[1], 1), bool)
        mask = valid[:, None, None] | blind
    mixed = jax.nn.dot_product_attention(queries, keys, values, mask=mask, is_causal=causal, implementation="cudnn")
    return mixed[:, lead : lead + count]


def _padded(array: Array, multiple: int) -> Array:
    """With zeros at the end of its second axis."""
    return jnp.pad(array, [(0, -size % multiple if axis == 1 else 0) for axis, size in enumerate(array.shape)])
