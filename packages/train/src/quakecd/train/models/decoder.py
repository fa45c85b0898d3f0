"""A decoder in Llama's style. It takes embeddings and positions, for a group of sequences that may share a prefix."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from quakecd.train.distributed.sharding import constrain
from quakecd.train.models.attention import KeyValues, attend, attend_with_cache
from quakecd.train.models.compute import Compute
from quakecd.train.models.layers import Linear, RMSNorm, TokenTable, rotate, scan_layers, stack

Hidden = Float[Array, "batch group length width"]
Positions = Int[Array, "batch group length axes"]
type Mix = Callable[[Array, KeyValues], tuple[Array, Any]]
"""Attends with a layer's new queries, keys and values. Returns the result, and whatever the caller wants kept."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    vocab_size: int
    num_hidden_layers: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rope_theta: float
    rope_axes: tuple[int, ...]
    """For each rotary frequency, the axis of a position that it follows: 0 is time, 1 the row and 2 the column."""
    qk_norm: bool
    """Whether each head's queries and keys are normalised."""
    rms_norm_eps: float = 1e-6

    @property
    def has_spatial_positions(self) -> bool:
        return any(self.rope_axes)

    def flops(self, tokens: float, after: float = 0) -> float:
        """For `tokens` that follow `after` others. Attention counts only what the causal mask leaves."""
        queries, keys = self.num_attention_heads * self.head_dim, self.num_key_value_heads * self.head_dim
        weights = self.hidden_size * (2 * queries + 2 * keys + 3 * self.intermediate_size)
        return 2 * tokens * self.num_hidden_layers * (weights + 2 * queries * (after + tokens / 2))

    def head_flops(self, tokens: float) -> float:
        return 2 * tokens * self.hidden_size * self.vocab_size


class Prefix(NamedTuple):
    """A prompt's keys and values. Gradients flow through them."""

    keys: Float[Array, "layers batch length kv_heads dim"]
    values: Float[Array, "layers batch length kv_heads dim"]
    valid: Bool[Array, "batch length"] | None


class Cache(NamedTuple):
    """A prefix and the tokens generated after it, laid out once as attention reads them.

    One buffer holds all layers, or for an unstacked decoder each layer has its own. An index here is not a position.
    """

    keys: list[Float[Array, "layers batch kv_heads group capacity dim"]]
    values: list[Float[Array, "layers batch kv_heads group capacity dim"]]
    prefix_keys: list[Float[Array, "layers batch kv_heads length dim"]]
    prefix_values: list[Float[Array, "layers batch kv_heads length dim"]]
    prefix_valid: Bool[Array, "batch length"] | None
    filled: Int[Array, "batch group"]

    @classmethod
    def after(cls, prefix: Prefix, group: int, capacity: int, *, unstacked: bool = False) -> "Cache":
        layers, batch, _, heads, dim = prefix.keys.shape
        buffers = layers if unstacked else 1
        empty = [jnp.zeros((layers // buffers, batch, heads, group, 0, dim), prefix.keys.dtype)] * buffers
        # Without the barrier, XLA would move the transposition back into the loop.
        keys, values = jax.lax.optimization_barrier([jnp.split(it.swapaxes(2, 3), buffers) for it in prefix[:2]])
        return cls(empty, empty, keys, values, prefix.valid, jnp.zeros((batch, group), jnp.int32)).grown(capacity)

    @property
    def capacity(self) -> int:
        return self.keys[0].shape[-2]

    def grown(self, capacity: int) -> "Cache":
        widths = [*[(0, 0)] * 4, (0, capacity - self.capacity), (0, 0)]
        keys, values = jax.tree.map(lambda it: constrain(jnp.pad(it, widths), None, "batch", "heads"), self[:2])
        return self._replace(keys=keys, values=values)

    def extended(self, keys: list[Array], values: list[Array]) -> "Cache":
        """With more tokens after each answer's `filled`. They are laid out as the buffers are."""

        def write(whole: Array, new: Array) -> Array:
            # All the leading axes are mapped in order, or a CPU would transpose the buffer and not update it in place.
            update = functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=0)
            starts = jnp.broadcast_to(self.filled[None, :, None], whole.shape[:4])
            return jax.vmap(jax.vmap(jax.vmap(jax.vmap(update))))(whole, new, starts)

        filled, (keys, values) = self.filled + keys[0].shape[-2], jax.tree.map(write, self[:2], (keys, values))
        return self._replace(keys=keys, values=values, filled=filled)


class Decoder(nnx.Module):
    def __init__(self, config: DecoderConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        self.embed_tokens = TokenTable(config.vocab_size, config.hidden_size, rngs)
        self.layers = stack(lambda rngs: Layer(config, rngs), config.num_hidden_layers, rngs)
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.unstacked: list[Layer] | None = nnx.data(None)

    def prefill(
        self,
        x: Float[Array, "batch length width"],
        positions: Int[Array, "batch length axes"],
        valid: Bool[Array, "batch length"] | None,
        deepstack: tuple[Float[Array, "batch length width"], ...],
        compute: Compute,
    ) -> tuple[Float[Array, "batch length width"], Prefix]:
        """Prompts may be padded anywhere, as `valid` says. `deepstack[i]` is added to the output of layer `i`."""
        angles = self.angles(positions[:, None])

        def mix(queries: Array, new: KeyValues) -> tuple[Array, KeyValues]:
            return attend(queries, new._replace(valid=valid), causal=True, kernel=compute.attention), new

        def run(x: Hidden, inputs: tuple[Layer, Array]) -> tuple[Hidden, KeyValues]:
            layer, depth = inputs
            x, new = layer(x, angles, mix)
            for index, extra in enumerate(deepstack):
                x += jnp.where(depth == index, extra[:, None], 0)
            return x, new

        x, kept = scan_layers(run, x[:, None], (self.layers, jnp.arange(self.config.num_hidden_layers)), compute)
        return self.norm(x[:, 0]), Prefix(kept.keys[:, :, 0], kept.values[:, :, 0], valid)

    def extend(self, prefix: Prefix, x: Hidden, positions: Positions, compute: Compute) -> Hidden:
        """Answers are padded at the end. The prefix is not copied for each."""
        angles = self.angles(positions)

        def run(x: Hidden, inputs: tuple[Layer, Array, Array]) -> tuple[Hidden, None]:
            layer, keys, values = inputs

            def mix(queries: Array, new: KeyValues) -> tuple[Array, None]:
                shared = KeyValues(keys, values, prefix.valid)
                return attend(queries, new, shared, causal=True, kernel=compute.attention), None

            return layer(x, angles, mix)

        return self.norm(scan_layers(run, x, (self.layers, prefix.keys, prefix.values), compute)[0])

    def decode_step(self, cache: Cache, x: Hidden, positions: Positions, compute: Compute) -> tuple[Hidden, Cache]:
        """A few more tokens of each answer. To take some back, lower the cache's `filled`."""
        angles = self.angles(positions)

        def run(x: Hidden, inputs: tuple[Layer, Sequence[Array]]) -> tuple[Hidden, list[Array]]:
            layer, cached = inputs
            keys, values, prefix_keys, prefix_values = (jnp.moveaxis(array, 1, -2) for array in cached)
            earlier, shared = KeyValues(keys, values), KeyValues(prefix_keys, prefix_values, cache.prefix_valid)
            x, new = layer(x, angles, lambda q, new: (attend_with_cache(q, new, earlier, cache.filled, shared), new))
            return x, [jnp.moveaxis(array, -2, 1) for array in new[:2]]

        keys, values = list[Array](), list[Array]()
        for index, buffers in enumerate(zip(*cache[:4], strict=True)):
            if self.unstacked:
                x, new = run(x, (self.unstacked[index], [buffer[0] for buffer in buffers]))
                new = [array[None] for array in new]
            else:
                x, new = scan_layers(run, x, (self.layers, buffers), compute)
            keys, values = [*keys, new[0]], [*values, new[1]]
        return self.norm(x), cache.extended(keys, values)

    def unstack(self) -> None:
        """Copies each layer's weights into buffers of their own, which `decode_step` then uses."""
        layers = [jax.tree.map(itemgetter(depth), self.layers) for depth in range(self.config.num_hidden_layers)]
        self.unstacked = jax.lax.optimization_barrier(layers)  # Or XLA would move the slicing back into the loop.

    def angles(self, positions: Positions) -> Float[Array, "batch group length angles"]:
        axis, index = np.array(self.config.rope_axes), np.arange(self.config.head_dim // 2)
        frequencies = (self.config.rope_theta ** -(index / len(index))).astype(np.float32)
        return positions[..., axis].astype(jnp.float32) * frequencies[None, None, None]


class Layer(nnx.Module):
    def __init__(self, config: DecoderConfig, rngs: nnx.Rngs) -> None:
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config, rngs)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = FeedForward(config, rngs)

    def __call__(self, x: Hidden, angles: Float[Array, "batch group length angles"], mix: Mix) -> tuple[Hidden, Any]:
        mixed, kept = self.self_attn(self.input_layernorm(x), angles, mix)
        x = constrain(x + mixed, "batch")
        return constrain(x + self.mlp(self.post_attention_layernorm(x)), "batch"), kept


class Attention(nnx.Module):
    def __init__(self, config: DecoderConfig, rngs: nnx.Rngs) -> None:
        width, self.dim = config.hidden_size, config.head_dim
        self.q_proj = Linear(width, config.num_attention_heads * self.dim, ("embed", "heads"), rngs, bias=False)
        self.k_proj = Linear(width, config.num_key_value_heads * self.dim, ("embed", "heads"), rngs, bias=False)
        self.v_proj = Linear(width, config.num_key_value_heads * self.dim, ("embed", "heads"), rngs, bias=False)
        self.o_proj = Linear(config.num_attention_heads * self.dim, width, ("heads", "embed"), rngs, bias=False)
        self.q_norm = RMSNorm(self.dim, config.rms_norm_eps) if config.qk_norm else None
        self.k_norm = RMSNorm(self.dim, config.rms_norm_eps) if config.qk_norm else None

    def __call__(self, x: Hidden, angles: Float[Array, "batch group length angles"], mix: Mix) -> tuple[Hidden, Any]:
        queries, keys, values = (
            constrain(linear(x).reshape(*x.shape[:3], -1, self.dim), "batch", None, None, "heads")
            for linear in (self.q_proj, self.k_proj, self.v_proj)
        )
        if self.q_norm and self.k_norm:
            queries, keys = self.q_norm(queries), self.k_norm(keys)
        mixed, kept = mix(rotate(queries, angles), KeyValues(rotate(keys, angles), values))
        return self.o_proj(jax.lax.collapse(mixed, 3)), kept


class FeedForward(nnx.Module):
    def __init__(self, config: DecoderConfig, rngs: nnx.Rngs) -> None:
        self.gate_proj = Linear(config.hidden_size, config.intermediate_size, ("embed", "mlp"), rngs, bias=False)
        self.up_proj = Linear(config.hidden_size, config.intermediate_size, ("embed", "mlp"), rngs, bias=False)
        self.down_proj = Linear(config.intermediate_size, config.hidden_size, ("mlp", "embed"), rngs, bias=False)

    def __call__(self, x: Hidden) -> Hidden:
        return self.down_proj(constrain(jax.nn.silu(self.gate_proj(x)) * self.up_proj(x), "batch", None, None, "mlp"))
