"""The language model. It takes embeddings and positions, for a group of sequences that may share a prefix."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from quakecd.train.distributed.sharding import constrain
from quakecd.train.models.attention import Memory, attend
from quakecd.train.models.layers import Linear, RMSNorm, TokenTable, rotate, scan_layers, stack
from quakecd.train.models.qwen3_vl.config import Compute, TextConfig

type Hidden = Float[Array, "batch group length width"]
type Positions = Int[Array, "batch group length 3"]
type Mix = Callable[[Array, Memory], tuple[Array, Any]]
"""Attends with a layer's new queries, keys and values. Returns the result, and whatever the caller wants kept."""


class Prefix(NamedTuple):
    """A prompt as later tokens see it. It is differentiable."""

    keys: Float[Array, "layers batch length kv_heads dim"]
    values: Float[Array, "layers batch length kv_heads dim"]
    valid: Bool[Array, "batch length"]


class Cache(NamedTuple):
    """The tokens generated after a prefix, laid out as attention multiplies them. An index here is not a position."""

    keys: Float[Array, "layers batch kv_heads group dim capacity"]
    values: Float[Array, "layers batch kv_heads group capacity dim"]
    filled: Int[Array, ""]

    @classmethod
    def after(cls, prefix: Prefix, group: int, capacity: int) -> "Cache":
        layers, batch, _, heads, dim = prefix.keys.shape
        empty = jnp.zeros((layers, batch, heads, group, 0, dim), prefix.keys.dtype)
        return cls(empty.mT, empty, jnp.int32(0)).grown(capacity)

    @property
    def capacity(self) -> int:
        return self.keys.shape[-1]

    def grown(self, capacity: int) -> "Cache":
        widths = [*[(0, 0)] * 4, (0, capacity - self.capacity), (0, 0)]
        arrays = jnp.pad(self.keys.mT, widths).mT, jnp.pad(self.values, widths)
        keys, values = (constrain(array, None, "batch", "heads") for array in arrays)
        return Cache(keys, values, self.filled)

    def written(self, layer: Int[Array, ""], new: Memory) -> "Cache":
        """It is carried whole, so that XLA updates it in place."""
        keys, values = (jnp.moveaxis(array, 3, 1)[None] for array in new[:2])
        return self._replace(
            keys=jax.lax.dynamic_update_slice(self.keys, keys.mT, (layer, 0, 0, 0, 0, self.filled)),
            values=jax.lax.dynamic_update_slice(self.values, values, (layer, 0, 0, 0, self.filled, 0)),
        )

    def memory(self, layer: Int[Array, ""]) -> Memory:
        """Through the token being written."""
        valid = jnp.broadcast_to(jnp.arange(self.capacity) <= self.filled, (self.keys.shape[1], self.capacity))
        return Memory(jnp.moveaxis(self.keys[layer].mT, 1, 3), jnp.moveaxis(self.values[layer], 1, 3), valid)


class Decoder(nnx.Module):
    def __init__(self, config: TextConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        self.embed_tokens = TokenTable(config.vocab_size, config.hidden_size, rngs)
        self.layers = stack(lambda rngs: Layer(config, rngs), config.num_hidden_layers, rngs)
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)

    def prefill(
        self,
        x: Float[Array, "batch length width"],
        positions: Int[Array, "batch length 3"],
        valid: Bool[Array, "batch length"],
        deepstack: tuple[Float[Array, "batch length width"], ...],
        compute: Compute,
    ) -> tuple[Float[Array, "batch length width"], Prefix]:
        """Reads prompts, padded anywhere. `deepstack[i]` is added to the output of layer `i`."""
        angles = self.angles(positions[:, None])

        def mix(queries: Array, new: Memory) -> tuple[Array, Memory]:
            return attend(queries, new._replace(valid=valid), causal=True, kernel=compute.attention), new

        def run(x: Hidden, inputs: tuple[Layer, Array]) -> tuple[Hidden, Memory]:
            layer, depth = inputs
            x, new = layer(x, angles, mix)
            for index, extra in enumerate(deepstack):
                x += jnp.where(depth == index, extra[:, None], 0)
            return x, new

        x, memory = scan_layers(run, x[:, None], (self.layers, jnp.arange(self.config.num_hidden_layers)), compute)
        return self.norm(x[:, 0]), Prefix(memory.keys[:, :, 0], memory.values[:, :, 0], valid)

    def extend(self, prefix: Prefix, x: Hidden, positions: Positions, compute: Compute) -> Hidden:
        """Reads whole answers, padded at the end, with no copy of the prefix for each."""
        angles = self.angles(positions)

        def run(x: Hidden, inputs: tuple[Layer, Array, Array]) -> tuple[Hidden, None]:
            layer, keys, values = inputs

            def mix(queries: Array, new: Memory) -> tuple[Array, None]:
                shared = Memory(keys, values, prefix.valid)
                return attend(queries, new, shared, causal=True, kernel=compute.attention), None

            return layer(x, angles, mix)

        return self.norm(scan_layers(run, x, (self.layers, prefix.keys, prefix.values), compute)[0])

    def step(
        self, prefix: Prefix, cache: Cache, x: Hidden, positions: Positions, compute: Compute
    ) -> tuple[Hidden, Cache]:
        """Reads one more token of each answer."""
        angles = self.angles(positions)

        def run(carry: tuple[Hidden, Cache], inputs: tuple[Layer, Array, Array, Array]) -> tuple[Any, None]:
            (x, cache), (layer, depth, keys, values) = carry, inputs

            def mix(queries: Array, new: Memory) -> tuple[Array, Cache]:
                updated = cache.written(depth, new)
                return attend(queries, updated.memory(depth), Memory(keys, values, prefix.valid), causal=False), updated

            return layer(x, angles, mix), None

        inputs = (self.layers, jnp.arange(self.config.num_hidden_layers), prefix.keys, prefix.values)
        (x, cache), _ = scan_layers(run, (x, cache), inputs, compute)
        return self.norm(x), cache._replace(filled=cache.filled + 1)

    def angles(self, positions: Positions) -> Float[Array, "batch group length dim/2"]:
        """Interleaved M-RoPE: the frequencies follow time, row and column in turn; those left over follow time."""
        index = np.arange(self.config.head_dim // 2)
        axis = np.where(index < 3 * np.array(self.config.mrope_section)[index % 3], index % 3, 0)
        frequencies = (self.config.rope_theta ** -(index / len(index))).astype(np.float32)
        return positions[..., axis].astype(jnp.float32) * frequencies[None, None, None]


class Layer(nnx.Module):
    def __init__(self, config: TextConfig, rngs: nnx.Rngs) -> None:
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config, rngs)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = FeedForward(config, rngs)

    def __call__(self, x: Hidden, angles: Float[Array, "batch group length dim/2"], mix: Mix) -> tuple[Hidden, Any]:
        mixed, kept = self.self_attn(self.input_layernorm(x), angles, mix)
        x = constrain(x + mixed, "batch")
        return constrain(x + self.mlp(self.post_attention_layernorm(x)), "batch"), kept


class Attention(nnx.Module):
    def __init__(self, config: TextConfig, rngs: nnx.Rngs) -> None:
        width, self.dim = config.hidden_size, config.head_dim
        self.q_proj = Linear(width, config.num_attention_heads * self.dim, ("embed", "heads"), rngs, bias=False)
        self.k_proj = Linear(width, config.num_key_value_heads * self.dim, ("embed", "heads"), rngs, bias=False)
        self.v_proj = Linear(width, config.num_key_value_heads * self.dim, ("embed", "heads"), rngs, bias=False)
        self.o_proj = Linear(config.num_attention_heads * self.dim, width, ("heads", "embed"), rngs, bias=False)
        self.q_norm, self.k_norm = RMSNorm(self.dim, config.rms_norm_eps), RMSNorm(self.dim, config.rms_norm_eps)

    def __call__(self, x: Hidden, angles: Float[Array, "batch group length dim/2"], mix: Mix) -> tuple[Hidden, Any]:
        queries, keys, values = (
            constrain(linear(x).reshape(*x.shape[:3], -1, self.dim), "batch", None, None, "heads")
            for linear in (self.q_proj, self.k_proj, self.v_proj)
        )
        mixed, kept = mix(rotate(self.q_norm(queries), angles), Memory(rotate(self.k_norm(keys), angles), values))
        return self.o_proj(jax.lax.collapse(mixed, 3)), kept


class FeedForward(nnx.Module):
    def __init__(self, config: TextConfig, rngs: nnx.Rngs) -> None:
        self.gate_proj = Linear(config.hidden_size, config.intermediate_size, ("embed", "mlp"), rngs, bias=False)
        self.up_proj = Linear(config.hidden_size, config.intermediate_size, ("embed", "mlp"), rngs, bias=False)
        self.down_proj = Linear(config.intermediate_size, config.hidden_size, ("mlp", "embed"), rngs, bias=False)

    def __call__(self, x: Hidden) -> Hidden:
        return self.down_proj(constrain(jax.nn.silu(self.gate_proj(x)) * self.up_proj(x), "batch", None, None, "mlp"))
