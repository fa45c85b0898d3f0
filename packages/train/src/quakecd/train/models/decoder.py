"""A decoder in Llama's style. It takes embeddings and positions, for a group of sequences that may share a prefix."""

import dataclasses
import math
from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from quakecd.train.distributed.sharding import constrain, shards
from quakecd.train.models.attention import KeyValues, attend, attend_after_prompts
from quakecd.train.models.cache import Cache, Prefix
from quakecd.train.models.compute import Compute
from quakecd.train.models.layers import Joined, Linear, RMSNorm, TokenTable, rotate, scan_layers, stack
from quakecd.train.models.packing import Packing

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


class Embedded(NamedTuple):
    """Prompts, as the decoder takes them."""

    x: Float[Array, "batch length width"]
    positions: Int[Array, "batch length axes"]
    valid: Bool[Array, "batch length"] | None
    """False for padding, which may lie anywhere."""
    deepstack: tuple[Float[Array, "batch length width"], ...]
    """`deepstack[i]` is added to the output of layer `i`."""


class Decoder(nnx.Module):
    def __init__(self, config: DecoderConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        self.embed_tokens = TokenTable(config.vocab_size, config.hidden_size, rngs)
        self.layers = stack(lambda rngs: Layer(config, rngs), config.num_hidden_layers, rngs)
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.unstacked: list[Layer] | None = nnx.data(None)

    def prefill(self, prompts: Embedded, compute: Compute) -> tuple[Float[Array, "batch length width"], Prefix]:
        def mix(queries: Array, new: KeyValues) -> tuple[Array, KeyValues]:
            return attend(queries, new._replace(valid=prompts.valid), causal=True, kernel=compute.attention), new

        extras = [extra[:, None] for extra in prompts.deepstack]
        x, kept = self._run(prompts.x[:, None], prompts.positions[:, None], extras, mix, compute)
        return self.norm(x[:, 0]), Prefix(kept.keys[:, :, 0], kept.values[:, :, 0], prompts.valid)

    def read(
        self, prompts: Embedded, x: Hidden, positions: Positions, packing: Packing, compute: Compute
    ) -> Float[Array, "shards 1 room width"]:
        """Prompts and their groups of answers, in one pass. Only attention sees the answers' padding."""

        def mix(queries: Array, new: KeyValues) -> tuple[Array, None]:
            first, rest = zip(*map(packing.split, (queries, new.keys, new.values)), strict=True)
            answers = [*map(packing.unpack, rest)]
            mixed = attend_after_prompts(first, answers, prompts.valid, packing.lengths, compute.attention)
            return packing.after_prompts(mixed[0], packing.pack(mixed[1])), None

        x, positions = packing.pack(x), packing.after_prompts(prompts.positions, packing.pack(positions))
        extras = [packing.after_prompts(extra, jnp.zeros_like(x)) for extra in prompts.deepstack]
        x, _ = self._run(packing.after_prompts(prompts.x, x), positions, extras, mix, compute)
        return self.norm(packing.split(x)[1])

    def _run(self, x: Hidden, positions: Positions, extras: list[Array], mix: Mix, compute: Compute) -> Any:
        angles = self.angles(positions)
        if math.prod(x.shape[:3]) / shards("batch") > (compute.keep_products or 0):
            compute = dataclasses.replace(compute, keep_products=0)

        def run(x: Hidden, inputs: tuple[Layer, Array]) -> tuple[Hidden, Any]:
            layer, depth = inputs
            x, kept = layer(x, angles, mix)
            for index, extra in enumerate(extras):
                x += jnp.where(depth == index, extra, 0)
            return x, kept

        return scan_layers(run, x, (self.layers, jnp.arange(self.config.num_hidden_layers)), compute)

    def decode_step(self, cache: Cache, x: Hidden, positions: Positions, compute: Compute) -> tuple[Hidden, Cache]:
        """A few more tokens of each answer. To take some back, lower the cache's `filled`."""
        angles = self.angles(positions)

        @jax.jit  # Unrolled layers are traced once.
        def run(x: Hidden, layer: Layer, cache: Cache) -> tuple[Hidden, list[Array]]:
            return layer(x, angles, cache.attend)

        if self.unstacked:
            parts: list[Array] = []
            for depth, layer in enumerate(self.unstacked):
                x, new = run(x, layer, cache.layer(depth))
                parts += new
        else:
            numbered = self.layers, jnp.arange(self.config.num_hidden_layers)
            x, new = scan_layers(lambda x, it: run(x, it[0], cache.layer(it[1])), x, numbered, compute)
            parts = [jax.lax.collapse(jnp.concatenate(new, axis=1), 0, 2)]
        return self.norm(x), cache.extended(parts, x.shape[2])

    def unstack(self) -> None:
        """Copies each layer's weights into buffers of their own, for `decode_step`. Merge adapters first."""
        stacked = jax.tree.map(lambda array: array, self.layers)
        stacked.self_attn.join()
        stacked.mlp.join()
        layers = [jax.tree.map(itemgetter(depth), stacked) for depth in range(self.config.num_hidden_layers)]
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
        self.joined: Joined | None = nnx.data(None)

    def join(self) -> None:
        self.joined = Joined(self.q_proj, self.k_proj, self.v_proj)
        del self.q_proj, self.k_proj, self.v_proj

    def __call__(self, x: Hidden, angles: Float[Array, "batch group length angles"], mix: Mix) -> tuple[Hidden, Any]:
        queries, keys, values = (
            constrain(it.reshape(*x.shape[:3], -1, self.dim), "batch", None, None, "heads")
            for it in (self.joined(x) if self.joined else (self.q_proj(x), self.k_proj(x), self.v_proj(x)))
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
        self.joined: Joined | None = nnx.data(None)

    def join(self) -> None:
        self.joined = Joined(self.gate_proj, self.up_proj)
        del self.gate_proj, self.up_proj

    def __call__(self, x: Hidden) -> Hidden:
        gate, up = self.joined(x) if self.joined else (self.gate_proj(x), self.up_proj(x))
        return self.down_proj(constrain(jax.nn.silu(gate) * up, "batch", None, None, "mlp"))
