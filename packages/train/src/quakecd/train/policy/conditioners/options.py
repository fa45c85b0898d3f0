"""The `[tiles]` table of a recipe, which chooses a conditioner, and what the rest of quakecd may ask of it."""

import dataclasses
from typing import Literal

from quakecd.codec.alphabet import TILE
from quakecd.train.models.backbone import ModelConfig


@dataclasses.dataclass(frozen=True, kw_only=True)
class TileOptions:
    """Our extensions that tie an answer's tokens to the tiles. The paper has none."""

    positions: bool = False
    """A mask token's M-RoPE row and column are those of the tile being written."""
    feed: bool = False
    """A linear map of that tile's visual tokens is added to the mask token's embedding."""
    summary: bool = False
    """A coarse summary of all tiles is added to the embedding of each token outside the mask, so a trace can see."""
    head: bool = False
    """A head, used only in training, predicts a tile's leaves from its visual tokens."""
    locate: bool = False
    """That head also predicts each visual token's row and column, so that a decoder can find a tile by its content."""
    layers: tuple[int, ...] = ()
    """The other options read these layers of the tower, counted from 1, through a small encoder, not the tokens."""
    draft: bool = False
    """A head for each target drafts the mask, and the decoder is shown that. It replaces feed, summary and head."""
    hidden: bool = False
    """The draft also says where thick cloud hides the ground. There is no answer there."""
    hysteresis: dict[str, tuple[float, float]] = dataclasses.field(default_factory=dict, hash=False)
    """By target. The draft holds the regions over the first probability that somewhere pass the second."""

    def __post_init__(self) -> None:
        if self.hidden and not self.draft:
            raise ValueError("hidden is a part of the draft, so it needs draft=true")
        if self.hysteresis and not self.draft:
            raise ValueError("hysteresis is a part of the draft, so it needs draft=true")
        if not all(0 < low <= high < 1 for low, high in self.hysteresis.values()):
            raise ValueError("hysteresis needs two probabilities between 0 and 1 for each target, the lower first")
        if self.draft and (self.feed or self.summary or self.head):
            raise ValueError("draft takes the place of feed, summary and head, so turn those off")
        if self.locate and not self.head:
            raise ValueError("locate is a part of the head, so it needs head=true")

    @property
    def has_head(self) -> bool:
        return self.head or self.draft

    @property
    def finds_hidden_ground(self) -> bool:
        return self.hidden

    @property
    def named_targets(self) -> tuple[str, ...]:
        return tuple(self.hysteresis)

    @property
    def reads_tiles(self) -> bool:
        return self.feed or self.summary or self.has_head

    @property
    def tower_layers(self) -> tuple[int, ...]:
        """Those whose patches the tower must return."""
        return self.layers

    @property
    def default_wording(self) -> Literal["full", "brief"]:
        """A draft's summary holds only what a brief trace says."""
        return "brief" if self.draft else "full"

    @property
    def used_in_decoding(self) -> list[str]:
        """The keys that change the decoder's inputs, which no other program can then reproduce."""
        return [f"tiles.{name}" for name in ("positions", "feed", "summary", "draft") if getattr(self, name)]

    def for_traces(self) -> "TileOptions":
        """Those of a model that reads traces and no mask."""
        return TileOptions(summary=True, layers=self.layers) if self.summary else TileOptions()

    def require_head(self, subject: str) -> None:
        if not self.has_head:
            raise ValueError(f"{subject} needs tiles.head=true or tiles.draft=true")

    def check(self, config: ModelConfig, window: int, *, own_tower: bool) -> None:
        """Raises ValueError if such a model cannot have these options."""
        if self.positions and not config.text.has_spatial_positions:
            raise ValueError(f"tiles.positions needs positions with a row and a column, which {config.family} lacks")
        if self.reads_tiles and (tokens := config.vision.tokens_per_side(window)) != window // TILE:
            raise ValueError(
                f"The tile options need one visual token for each tile of {TILE} px, and this model makes {tokens} x "
                f"{tokens} of any window. Set dialect.window={tokens * TILE}, or turn them off"
            )
        if self.layers and not (own_tower and self.reads_tiles):
            raise ValueError("tiles.layers needs the model's own tower, and tiles.feed, tiles.summary or tiles.head")
        if not all(1 <= layer <= config.vision.depth for layer in self.layers):
            raise ValueError(f"tiles.layers must be from 1 to {config.vision.depth}, the depth of this model's tower")
