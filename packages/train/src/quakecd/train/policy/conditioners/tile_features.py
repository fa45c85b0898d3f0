"""The features of each tile, which the feed and the draft both read."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from quakecd.codec.alphabet import TILE
from quakecd.train.models.backbone import VisionConfig
from quakecd.train.models.layers import Linear, TokenTable
from quakecd.train.models.towers.pair_encoder import PairEncoder, cell_products
from quakecd.train.models.vit import normalise
from quakecd.train.policy.conditioners.base import Conditioner, Layout, TileFeatures
from quakecd.train.policy.conditioners.options import TileOptions
from quakecd.train.policy.prompt import Prompt

ENCODER_WIDTH, ENCODER_DEPTH, PATCH_CHANNELS = 96, 3, 8
EMBEDDING_SCALE = 0.125
"""About the deviation of a pretrained decoder's embeddings, which a larger feed would drown."""
WORD_WIDTH, FILM_WIDTH = 64, 512


class TileConditioner(Conditioner):
    """A conditioner that reads tiles: from the visual tokens or from inside the tower, and in the prompt's light."""

    def __init__(self, options: TileOptions, layout: Layout, rngs: nnx.Rngs) -> None:
        super().__init__(options)
        self.layout, vision = layout, layout.config.vision
        self.tile_encoder = TileEncoder(vision, options.layers, layout.codec.height, rngs) if options.layers else None
        self.channels = self.tile_encoder.width if self.tile_encoder else layout.width
        vocabulary = layout.config.text.vocab_size
        self.prompt_film = PromptFilm(self.channels, vocabulary, rngs) if layout.takes_prompts else None

    @property
    def judges(self) -> list[nnx.Module | None]:
        return [self.tile_encoder, self.prompt_film]

    def read(self, prompt: Prompt) -> TileFeatures:
        tiles = self.tile_encoder(prompt) if self.tile_encoder else super().read(prompt)
        return self.prompt_film(tiles, prompt) if self.prompt_film else tiles

    def flops(self, side: int) -> float:
        patches = self.layout.config.vision.patches_per_side(side) ** 2
        return 2.0 * patches * self.tile_encoder.products if self.tile_encoder else 0.0


class TileEncoder(PairEncoder):
    """Compares the dates patch by patch, in the middle of the tower. Its last layers have lost where edges lie."""

    def __init__(self, config: VisionConfig, layers: tuple[int, ...], window: int, rngs: nnx.Rngs) -> None:
        features = len(layers) * config.hidden_size
        super().__init__(features, ENCODER_WIDTH, ENCODER_DEPTH, PATCH_CHANNELS, rngs)
        self.patches_per_tile = config.patches_per_side(window) // (window // TILE)
        self.products = cell_products(features, ENCODER_WIDTH, ENCODER_DEPTH)
        self.width = PATCH_CHANNELS * self.patches_per_tile**2

    def __call__(self, prompt: Prompt) -> TileFeatures:
        features = prompt.features
        assert features is not None
        assert features.patches is not None
        colours = jax.image.resize(normalise(jnp.asarray(prompt.images)), (*features.patches.shape[:-1], 3), "linear")
        patches, colours = (array.astype(features.tokens.dtype) for array in (features.patches, colours))
        return EMBEDDING_SCALE * self.encode(patches, colours, self.patches_per_tile)


class PromptFilm(nnx.Module):
    """A residual MLP on each tile, modulated by the prompt (FiLM; Perez et al. 2018). It starts as the identity.

    It reads the prompt as a bag of tokens, from a table of its own, which training the decoder does not move.
    """

    def __init__(self, channels: int, vocabulary: int, rngs: nnx.Rngs) -> None:
        self.words = TokenTable(vocabulary, WORD_WIDTH, rngs)
        self.modulation = Linear(WORD_WIDTH, 2 * FILM_WIDTH, (None, None), rngs)
        self.hidden = Linear(channels, FILM_WIDTH, ("embed", "mlp"), rngs)
        self.output = Linear(FILM_WIDTH, channels, ("mlp", "embed"), rngs, bias=False)
        self.output.weight[...] *= 0

    def __call__(self, tiles: TileFeatures, prompt: Prompt) -> TileFeatures:
        words = self.words.embed(jnp.asarray(prompt.ids)).astype(jnp.float32)
        valid = None if prompt.valid is None else jnp.expand_dims(prompt.valid, -1)
        pooled = jax.nn.standardize(words.max(1, where=valid, initial=-jnp.inf)).astype(tiles.dtype)
        scale, shift = jnp.split(self.modulation(pooled)[:, None, None, None], 2, axis=-1)
        return tiles + self.output(jax.nn.gelu(self.hidden(tiles) * (1 + scale) + shift))


def both_dates(tiles: TileFeatures) -> Float[Array, "batch rows columns 2*channels"]:
    """Side by side. A single image stands for both."""
    return jnp.concatenate([tiles[:, 0], tiles[:, -1]], axis=-1)
