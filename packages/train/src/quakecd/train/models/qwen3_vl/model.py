"""Qwen3-VL: the vision tower, the decoder and the head, and how images enter a prompt."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, UInt8

from quakecd.train.distributed.sharding import constrain
from quakecd.train.models.decoder import Cache, Decoder, Hidden, Positions, Prefix
from quakecd.train.models.layers import TokenTable
from quakecd.train.models.qwen3_vl.config import Compute, Config
from quakecd.train.models.qwen3_vl.vision import Sight, VisionTower

type Tower = Callable[[Float[Array, "batch images height width 3"], Compute], Sight]


class Qwen3VL(nnx.Module):
    def __init__(self, config: Config, compute: Compute, rngs: nnx.Rngs, tower: Tower | None = None) -> None:
        """A `tower` takes the place of Qwen's own."""
        self.config, self.compute = config, compute
        self.visual = tower or VisionTower(config.vision, rngs)
        self.language_model = Decoder(config.text, rngs)
        tied = config.tie_word_embeddings
        self.lm_head = None if tied else TokenTable(config.text.vocab_size, config.text.hidden_size, rngs)

    @property
    def token_tables(self) -> list[TokenTable]:
        """The embedding, then the head if it is not the same table."""
        return [self.language_model.embed_tokens, *([self.lm_head] if self.lm_head else [])]

    @property
    def has_adapters(self) -> bool:
        return self.language_model.embed_tokens.adapter is not None

    def see(self, images: UInt8[Array, "batch images height width 3"]) -> Sight:
        """Images are never resized: each side must be a multiple of 32."""
        return self.visual(normalise(images), self.compute)

    def embed(self, ids: Int[Array, "batch *length"]) -> Float[Array, "batch *length width"]:
        return constrain(self.language_model.embed_tokens.embed(ids).astype(self.compute.dtype), "batch")

    def prefill(
        self, ids: Int[Array, "batch length"], valid: Bool[Array, "batch length"], sight: Sight
    ) -> tuple[Float[Array, "batch length width"], Prefix, Int[Array, "batch length 3"]]:
        """Reads prompts whose image placeholders take the tokens of `sight` in order. Also gives their positions."""
        is_image = (ids == self.config.image_token_id) & valid
        ordinal = jnp.maximum(jnp.cumsum(is_image, axis=1) - 1, 0)

        def spread(tokens: Float[Array, "batch images rows columns width"], elsewhere: Array | int) -> Array:
            placed = jnp.take_along_axis(jax.lax.collapse(tokens, 1, 4), ordinal[..., None], axis=1)
            return jnp.where(is_image[..., None], placed, elsewhere)

        x = spread(sight.tokens, self.embed(ids))
        positions = prompt_positions(is_image, valid, *sight.tokens.shape[2:4])
        deepstack = tuple(spread(tokens, 0) for tokens in sight.deepstack)
        return *self.language_model.prefill(x, positions, valid, deepstack, self.compute), positions

    def extend(self, prefix: Prefix, x: Hidden, positions: Positions) -> Hidden:
        return self.language_model.extend(prefix, x, positions, self.compute)

    def step(self, prefix: Prefix, cache: Cache, x: Hidden, positions: Positions) -> tuple[Hidden, Cache]:
        return self.language_model.step(prefix, cache, x, positions, self.compute)

    def logits(self, hidden: Float[Array, "batch *length width"]) -> Float[Array, "batch *length vocab"]:
        return constrain(self.token_tables[-1].logits(hidden), "batch", *[None] * (hidden.ndim - 2), "vocab")


def normalise(images: UInt8[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Qwen3-VL's mean and deviation are both 0.5."""
    return (images.astype(jnp.float32) - 127.5) / 127.5


def prompt_positions(
    is_image: Bool[Array, "batch length"], valid: Bool[Array, "batch length"], rows: int, columns: int
) -> Int[Array, "batch length 3"]:
    """Time, row and column of each token. Text advances all three by one, an image by its longer side, padding not."""
    tile = (jnp.cumsum(is_image, axis=1) - 1) % (rows * columns)
    advance = jnp.where(is_image, jnp.where(tile == rows * columns - 1, max(rows, columns), 0), valid.astype(int))
    time = jnp.cumsum(advance, axis=1) - advance
    offsets = jnp.stack([jnp.zeros_like(tile), tile // columns, tile % columns], axis=-1)
    return time[..., None] + jnp.where(is_image[..., None], offsets, 0)
