"""One attention function, with a kernel for each kind of device."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from quakecd.train.distributed.sharding import on_cpu, partition
from quakecd.train.models.compute import Compute, Kernel

LANES = 128
"""The TPU's kernel works on lengths in multiples of this."""
BLOCK_OVERHEAD = 256**2
"""An estimate of what a step of that kernel's grid costs by itself. No TPU has measured it."""

Heads = Float[Array, "batch group queries heads dim"]


class KeyValues(NamedTuple):
    """What queries attend to."""

    keys: Float[Array, "batch *group length kv_heads dim"]
    values: Float[Array, "batch *group length kv_heads dim"]
    valid: Bool[Array, "batch length"] | None = None


def attend(queries: Heads, own: KeyValues, *, causal: bool, kernel: Kernel = "auto") -> Heads:
    """Each sequence attends to itself."""
    if (kernel := best_kernel(queries, kernel)) != "xla":
        return _fused(queries, own, causal, kernel)
    return _plain(queries, [(own, np.tri(queries.shape[2], dtype=bool)[None, None] if causal else None)])


def attend_after(queries: Heads, own: KeyValues, shared: KeyValues) -> Heads:
    """Each member of a group attends causally to its `own` keys, and to `shared` ones that are held once for all."""
    return _plain(queries, [(own, np.tri(queries.shape[2], dtype=bool)[None, None]), (shared, None)])


def attend_after_prompts(
    prompts: Sequence[Float[Array, "batch 1 prompt _heads dim"]],
    answers: Sequence[Float[Array, "batch group length _heads dim"]],
    valid: Bool[Array, "batch prompt"] | None,
    lengths: Int[Array, "batch group"],
    kernel: Kernel = "auto",
) -> tuple[Float[Array, "batch 1 prompt heads dim"], Float[Array, "batch group length heads dim"]]:
    """From the queries, keys and values of each. What lies past an answer's length is undefined.

    A fused kernel takes each answer as one causal sequence after a copy of its prompt, so it needs no mask. The copy
    is of one layer, and lives for one call.
    """
    if (kernel := best_kernel(answers[0], kernel)) == "xla":
        first = attend(prompts[0], KeyValues(prompts[1], prompts[2], valid), causal=True, kernel=kernel)
        shared = KeyValues(prompts[1][:, 0], prompts[2][:, 0], valid)
        return first, attend_after(answers[0], KeyValues(*answers[1:3]), shared)
    (_, group, length, *_), start = answers[0].shape, prompts[0].shape[2]
    queries, keys, values = (
        jnp.concatenate([first.repeat(group, axis=1), rest], axis=2)
        for first, rest in zip(prompts, answers, strict=True)
    )
    valid = None if valid is None else jnp.pad(valid, [(0, 0), (0, length)], constant_values=True)
    mixed = _fused(queries, KeyValues(keys, values, valid), True, kernel, start + lengths)
    return mixed[:, :1, :start], mixed[:, :, start:]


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


def attend_to_filled(queries: Heads, cached: KeyValues, start: Int[Array, "batch group"]) -> Heads:
    """A few tokens, which lie in the cache from `start`, see what is before them. cuDNN reads no further."""

    def run(queries: Array, keys: Array, values: Array, valid: Array, start: Array) -> Array:
        batch, group, count, heads, dim = queries.shape
        (keys, values, start), repeats = (
            (jax.lax.collapse(it, 0, 2) for it in (keys, values, start)),
            heads // keys.shape[3],
        )
        # The heads that share a key become more queries, so that it is read once.
        folded = queries.reshape(batch * group, count, -1, repeats, dim).swapaxes(2, 3)
        own_place = start[:, None] + jnp.arange(count).repeat(repeats)[None]
        mask = (jnp.arange(keys.shape[1])[None, None] <= own_place[..., None]) & valid.repeat(group, 0)[:, None]
        mixed = jax.nn.dot_product_attention(
            jax.lax.collapse(folded, 1, 3),
            keys,
            values,
            mask=mask[:, None],
            key_value_seq_lengths=jnp.minimum(start + count, keys.shape[1]),
            implementation="cudnn",
        )
        return mixed.reshape(folded.shape).swapaxes(2, 3).reshape(queries.shape)

    return _on_each_device(run, queries, cached, start)


def is_fused(compute: Compute, *, on_tpu: bool) -> bool:
    """Whether an accelerator would attend with no array of scores."""
    return compute.attention != "xla" and (on_tpu or compute.dtype == "bfloat16")


def best_kernel(heads: Float[Array, "*batch dim"], wanted: Kernel = "auto") -> Kernel:
    if wanted != "auto":
        return wanted
    if jax.default_backend() == "tpu":
        return "splash"
    device = jax.devices()[0]
    is_ampere_or_later = "cuda" in device.client.platform_version and float(device.compute_capability) >= 8
    dim = heads.shape[-1]
    return "cudnn" if is_ampere_or_later and heads.dtype == jnp.bfloat16 and dim % 8 == 0 and dim <= 128 else "xla"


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
    queries: Heads, own: KeyValues, causal: bool, kernel: Kernel, lengths: Int[Array, "batch group"] | None = None
) -> Heads:
    """A kernel may skip what lies past the `lengths` of causal sequences."""
    (batch, group), (keys, values, valid) = queries.shape[:2], own
    if valid is None and not causal and keys.shape[2] % (LANES if kernel == "splash" else 2):
        valid = jnp.ones((batch, keys.shape[2]), bool)  # The kernel pads the keys, and no causal mask hides that.

    def run(queries: Array, keys: Array, values: Array, valid: Array | None, lengths: Array | None) -> Array:
        q, k, v = (jax.lax.collapse(array, 0, 2) for array in (queries, keys, values))
        valid = None if valid is None else valid.repeat(group, axis=0)
        if kernel == "splash":
            return _splash(q, k, v, valid, causal).reshape(queries.shape)
        return _cudnn(q, k, v, valid, causal, None if lengths is None else lengths.ravel()).reshape(queries.shape)

    return _on_each_device(run, queries, KeyValues(keys, values, valid), lengths)


def _on_each_device(
    run: Callable[..., Array], queries: Heads, seen: KeyValues, lengths: Int[Array, "batch group"] | None
) -> Heads:
    """The compiler cannot partition a kernel."""
    if jax.sharding.get_abstract_mesh().empty:
        return run(queries, *seen, lengths)
    spec = partition(seen.keys.shape, ("batch", None, None, "heads", None))
    by_row = jax.tree.map(lambda array: partition(array.shape, ("batch", None)), (seen.valid, lengths))
    sharded = jax.shard_map(run, in_specs=(spec, spec, spec, *by_row), out_specs=spec, check_vma=False)
    return sharded(queries, *seen, lengths)


def _splash(
    queries: Float[Array, "batch length heads dim"],
    keys: Float[Array, "batch length kv_heads dim"],
    values: Float[Array, "batch length kv_heads dim"],
    valid: Bool[Array, "batch length"] | None,
    causal: bool,
) -> Float[Array, "batch length heads dim"]:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash  # Slow to import.

    _, length, heads, dim = queries.shape
    block = splash_block(length, causal)
    queries, keys, values = (_padded(array, block) for array in (queries * dim**-0.5, keys, values))
    mask = (splash.CausalMask if causal else splash.FullMask)((keys.shape[1],) * 2)
    sizes = splash.BlockSizes(block, block, block_q_dkv=block, block_kv_dkv=block, use_fused_bwd_kernel=True)
    segments = None
    if valid is not None:
        segments = splash.SegmentIds(q=jnp.ones(queries.shape[:2], jnp.int32), kv=_padded(valid, block).astype(int))

    def run(*arguments: Array, interpret: bool) -> Array:
        masks = splash.MultiHeadMask([mask] * heads)
        return jax.vmap(splash.make_splash_mha_single_device(masks, block_sizes=sizes, interpret=interpret))(*arguments)

    heads_first = (array.swapaxes(1, 2) for array in (queries, keys, values))
    compiled, interpreted = functools.partial(run, interpret=False), functools.partial(run, interpret=True)
    mixed = jax.lax.platform_dependent(*heads_first, segments, tpu=compiled, default=interpreted)
    return mixed.swapaxes(1, 2)[:, :length]


def splash_block(length: int, causal: bool) -> int:
    """The side that costs least, if each block also costs as much as BLOCK_OVERHEAD scores.

    >>> splash_block(256, causal=False), splash_block(1024, causal=False), splash_block(760, causal=True)
    (256, 512, 384)
    """

    def cost(side: int) -> int:
        count = -(-length // side)
        return (count * (count + 1) // 2 if causal else count**2) * (side**2 + BLOCK_OVERHEAD)

    return min(range(LANES, 4 * LANES + 1, LANES), key=cost)


def _cudnn(
    queries: Float[Array, "batch length heads dim"],
    keys: Float[Array, "batch length kv_heads dim"],
    values: Float[Array, "batch length kv_heads dim"],
    valid: Bool[Array, "batch length"] | None,
    causal: bool,
    lengths: Int[Array, "batch"] | None,
) -> Float[Array, "batch length heads dim"]:
    length, mask = queries.shape[1], None
    queries, keys, values = (_padded(array, 2) for array in (queries, keys, values))  # Training needs even lengths.
    if valid is not None:
        valid = _padded(valid, 2)
        # A query on padding must see something, or it would give NaN.
        blind = (valid.cumsum(1) == 0)[:, None, :, None] if causal else jnp.zeros((1, 1, queries.shape[1], 1), bool)
        mask = valid[:, None, None] | blind
    mixed = jax.nn.dot_product_attention(
        queries,
        keys,
        values,
        mask=mask,
        is_causal=causal,
        query_seq_lengths=lengths,
        key_value_seq_lengths=lengths,
        implementation="cudnn",
    )
    return mixed[:, :length]


def _padded(array: Array, multiple: int) -> Array:
    """With zeros at the end of its second axis."""
    return jnp.pad(array, [(0, -size % multiple if axis == 1 else 0) for axis, size in enumerate(array.shape)])
