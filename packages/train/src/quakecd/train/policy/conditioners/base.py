"""The interface of a conditioner, and the paper's own, which has no weights."""

import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Int8, Key

from quakecd.codec import Codec
from quakecd.codec.alphabet import TILE
from quakecd.train.models.backbone import ModelConfig
from quakecd.train.models.decoder import Hidden, Positions
from quakecd.train.policy.conditioners.options import TileOptions
from quakecd.train.policy.prompt import Prompt
from quakecd.train.policy.targets import PROMPTED, Target

TileFeatures = Float[Array, "batch images rows columns channels"]
Keys = Key[Array, "batch"]
LeafLogits = Float[Array, "batch leaves leaves"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layout:
    """What the shapes of a conditioner's weights depend on."""

    config: ModelConfig
    codec: Codec
    targets: tuple[Target, ...]

    @property
    def width(self) -> int:
        return self.config.text.hidden_size

    @property
    def leaves_per_tile(self) -> int:
        """Along one side."""
        return TILE // self.codec.leaf

    @property
    def takes_prompts(self) -> bool:
        return any(target.name == PROMPTED for target in self.targets)


class Labels(NamedTuple):
    """The truth about a window, or a batch of them."""

    masks: Bool[ArrayLike, "*batch side side"]
    known: Bool[ArrayLike, "*batch side side"] | None = None
    """Where `masks` is a label, if that is not everywhere."""
    change_types: Int8[ArrayLike, "*batch side side"] | None = None
    """BUILT or REMOVED where that is known, and elsewhere 0."""
    pseudo_labels: Float[ArrayLike, "*batch leaves leaves"] | None = None
    """The share of each leaf that is unknown, and that the starting model's head takes for change."""
    hidden: Bool[ArrayLike, "*batch side side"] | None = None
    """Where thick cloud hides the ground, if that is known."""

    @property
    def known_pixels(self) -> Bool[Array, "*batch side side"]:
        return jnp.ones_like(self.masks, bool) if self.known is None else jnp.asarray(self.known)


class Conditioning(NamedTuple):
    """What is added to the decoder's inputs as it answers each prompt."""

    by_tile: Float[Array, "batch tiles width"] | None = None
    """For the tokens that describe each tile."""
    summary: Float[Array, "batch width"] | None = None
    """For the tokens outside the mask."""
    places: Int[Array, "batch tiles 2"] | None = None
    """The row and column positions of the tokens that describe each tile."""
    built: LeafLogits | None = None
    """No input, but passed on with the answer: each leaf's logit that change there is built and not removed."""
    hidden: LeafLogits | None = None
    """Passed on too: each leaf's logit that cloud hides it."""

    def apply(
        self, x: Hidden, positions: Positions, tile: Int[Array, "batch group length"]
    ) -> tuple[Hidden, Positions]:
        """To the embeddings and positions of tokens that each describe a `tile`, or -1 for none."""
        if self.by_tile is not None:
            x += jnp.einsum("bglt,btd->bgld", jax.nn.one_hot(tile, self.by_tile.shape[1], dtype=x.dtype), self.by_tile)
        if self.summary is not None:
            x += jnp.where(tile[..., None] < 0, self.summary[:, None, None], 0)
        if self.places is not None:
            places = jnp.take_along_axis(self.places[:, None], tile.clip(0)[..., None], axis=2)
            positions = positions.at[..., 1:].set(jnp.where(tile[..., None] >= 0, places, positions[..., 1:]))
        return x, positions


class Conditioner(nnx.Module):
    """It adds nothing, but for `tiles.positions`, which any conditioner may have."""

    shows_labels: ClassVar[bool] = False
    """Whether SFT shows the decoder the labels, so that its tokens only learn to spell them."""

    def __init__(self, options: TileOptions) -> None:
        self.options = options

    @property
    def judges(self) -> list[nnx.Module | None]:
        """The layers that judge tiles, and that a leaf loss trains. The others go with the decoder."""
        return []

    def read(self, prompt: Prompt) -> TileFeatures:
        """The features of each tile, from a prompt that has the tower's."""
        assert prompt.features is not None
        return prompt.features.tokens

    def condition(
        self, tiles: TileFeatures, prompt: Prompt, labels: Labels | None = None, keys: Keys | None = None
    ) -> Conditioning:
        """SFT also gives the `labels`, and a random key for each example."""
        return Conditioning()

    def places(self, positions: Int[Array, "batch tiles axes"]) -> Int[Array, "batch tiles 2"] | None:
        """`Conditioning.places`, from the positions of the last image's visual tokens."""
        return positions[..., 1:] if self.options.positions else None

    def leaf_logits(self, tiles: TileFeatures, prompt: Prompt) -> LeafLogits:
        """The head's own mask."""
        raise NotImplementedError

    def leaf_losses(self, tiles: TileFeatures, prompt: Prompt, labels: Labels, weights: Array) -> Float[Array, "batch"]:
        """The head's loss. `weights` are each example's `Target.change_weight`."""
        raise NotImplementedError

    def flops(self, side: int) -> float:
        """Of one prompt, beside which the heads and feeds are nothing."""
        return 0.0

    def inherit(self, other: "Conditioner") -> None:
        """Takes the trained layers of another, where it has layers of the same name."""
        for name, layer in nnx.iter_children(other):
            if getattr(self, str(name), None) is not None:
                setattr(self, str(name), layer)


def cover(masks: Bool[ArrayLike, "batch side side"], cells: int) -> Float[Array, "batch {cells} {cells}"]:
    """The share of each of `cells` x `cells` squares that is set."""
    batch, side, _ = jnp.shape(masks)
    return jnp.reshape(masks, (batch, cells, -1, cells, side // cells)).mean((2, 4))


def by_leaf(logits: Float[Array, "batch rows columns {side}**2"], side: int) -> LeafLogits:
    """From each tile's `side` x `side` leaves."""
    batch, rows, columns, _ = logits.shape
    return logits.reshape(batch, rows, columns, side, side).swapaxes(2, 3).reshape(batch, rows * side, -1)


def leaf_cross_entropy(
    logits: LeafLogits, changed: LeafLogits, labels: Labels, weights: Float[Array, "batch"]
) -> Float[Array, "batch"]:
    """The mean over leaves, where `changed` is each one's label. Unknown ground has its pseudo-labels, or no loss."""
    known: Array | float = 1.0
    if labels.pseudo_labels is not None:
        changed = jnp.minimum(changed + labels.pseudo_labels, 1)
    elif labels.known is not None:
        known = cover(labels.known, logits.shape[1])
        changed = jnp.minimum(changed, known)
    likelihood = weights[:, None, None] * changed * jax.nn.log_sigmoid(logits)
    return -(likelihood + (known - changed) * jax.nn.log_sigmoid(-logits)).mean((1, 2))
