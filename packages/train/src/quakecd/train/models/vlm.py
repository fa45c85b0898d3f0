"""The part of a `Backbone` that families share: a tower's tokens placed in the prompt of a decoder with a head."""

import abc

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from quakecd.train.distributed.sharding import constrain
from quakecd.train.models.backbone import ImageFeatures, Images, ModelConfig, Tower
from quakecd.train.models.cache import Cache, Prefix
from quakecd.train.models.compute import Compute
from quakecd.train.models.decoder import Decoder, Embedded, Hidden, Positions
from quakecd.train.models.layers import TokenTable
from quakecd.train.models.packing import Packing


class VisionLanguageModel(nnx.Module):
    """`Backbone` documents each method."""

    def __init__(self, config: ModelConfig, compute: Compute, tower: Tower, rngs: nnx.Rngs) -> None:
        self.config, self.compute = config, compute
        self.visual = tower
        self.language_model = Decoder(config.text, rngs)
        tied = config.tie_word_embeddings
        self.lm_head = None if tied else TokenTable(config.text.vocab_size, config.text.hidden_size, rngs)

    @abc.abstractmethod
    def prompt_positions(
        self, is_image: Bool[Array, "batch length"], valid: Bool[Array, "batch length"], rows: int, columns: int
    ) -> Int[Array, "batch length axes"]: ...

    @abc.abstractmethod
    def tensor_name(self, path: str) -> str: ...

    @property
    def token_tables(self) -> list[TokenTable]:
        return [self.language_model.embed_tokens, *([self.lm_head] if self.lm_head else [])]

    def encode_images(self, images: Images, layers: tuple[int, ...] = ()) -> ImageFeatures:
        return self.visual(images, self.compute, layers)

    def embed(self, ids: Int[Array, "batch *length"]) -> Float[Array, "batch *length width"]:
        return constrain(self.language_model.embed_tokens.embed(ids).astype(self.compute.dtype), "batch")

    def embed_prompts(
        self, ids: Int[Array, "batch length"], valid: Bool[Array, "batch length"] | None, features: ImageFeatures
    ) -> Embedded:
        token_mask = jnp.ones_like(ids, bool) if valid is None else valid
        is_image = (ids == self.config.image_token_id) & token_mask
        ordinal = jnp.maximum(jnp.cumsum(is_image, axis=1) - 1, 0)

        def in_prompt(tokens: Float[Array, "batch images rows columns width"], elsewhere: Array | int) -> Array:
            placed = jnp.take_along_axis(jax.lax.collapse(tokens, 1, 4), ordinal[..., None], axis=1)
            return jnp.where(is_image[..., None], placed, elsewhere)

        x = in_prompt(features.tokens, self.embed(ids))
        positions = self.prompt_positions(is_image, token_mask, *features.tokens.shape[2:4])
        return Embedded(x, positions, valid, tuple(in_prompt(tokens, 0) for tokens in features.deepstack))

    def prefill(self, prompts: Embedded) -> tuple[Float[Array, "batch length width"], Prefix]:
        return self.language_model.prefill(prompts, self.compute)

    def read(
        self, prompts: Embedded, x: Hidden, positions: Positions, packing: Packing
    ) -> Float[Array, "shards 1 room width"]:
        return self.language_model.read(prompts, x, positions, packing, self.compute)

    def decode_step(self, cache: Cache, x: Hidden, positions: Positions) -> tuple[Hidden, Cache]:
        return self.language_model.decode_step(cache, x, positions, self.compute)

    def logits(self, hidden: Float[Array, "batch *length width"]) -> Float[Array, "batch *length vocab"]:
        return constrain(self.token_tables[-1].logits(hidden), "batch", *[None] * (hidden.ndim - 2), "vocab")
