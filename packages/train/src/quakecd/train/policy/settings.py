"""What must be known of a policy, beyond its weights, to use it."""

import dataclasses

from quakecd.codec import Automaton, Codec
from quakecd.codec.alphabet import TILE
from quakecd.train.models.backbone import ModelConfig
from quakecd.train.models.towers.convolutional import ConvConfig
from quakecd.train.policy.targets import Target

INSTRUCTION = "These two images show one place, before and after. Find what changed, and give the change mask."


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dialect:
    """The options of `Codec`, and the side of the square windows that scenes are cut into."""

    window: int = 256
    leaf: int = 8
    compact: bool = False
    runs: bool = True
    min_cover: float = 0.0

    def __post_init__(self) -> None:
        self.codec()

    def codec(self, side: int | None = None) -> Codec:
        side = side or self.window
        return Codec(side, side, self.leaf, self.compact, self.runs, self.min_cover)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TileOptions:
    """Our extensions that tie an answer's tokens to the tiles. A small model needs them all; the paper has none."""

    positions: bool = False
    """A mask token's M-RoPE row and column are those of the tile being written."""
    feed: bool = False
    """A linear map of that tile's two visual tokens is added to the mask token's embedding."""
    summary: bool = False
    """A coarse summary of all tiles is added to the embedding of each token outside the mask, so a trace can see."""
    head: bool = False
    """A head, used only in training, predicts a tile's leaves from its two visual tokens."""
    layers: tuple[int, ...] = ()
    """The other options read these layers of the tower, counted from 1, through a small encoder, not the tokens."""
    draft: bool = False
    """A head for each target drafts the mask, and the decoder is shown that. It replaces feed, summary and head."""

    def __post_init__(self) -> None:
        if self.draft and (self.feed or self.summary or self.head):
            raise ValueError("draft takes the place of feed, summary and head, so turn those off")

    @property
    def has_head(self) -> bool:
        return self.head or self.draft

    @property
    def reads_tiles(self) -> bool:
        return self.feed or self.summary or self.has_head


@dataclasses.dataclass(frozen=True, kw_only=True)
class Decoding:
    constrained: bool = True
    """Allow only tokens that the grammar does."""
    trace_budget: int = 0
    """The most tokens between <think> and </think>."""
    mask_budget: int = 512
    """The most tokens from <seg> through </seg>."""
    refine_edges: bool = False
    """In prediction, draw a mask's edges between the centres of leaves, by the tokens' probabilities."""

    def __post_init__(self) -> None:
        if self.trace_budget < 0:
            raise ValueError("trace_budget must be 0 or more")

    def require_room(self, codec: Codec) -> None:
        shortest = Automaton(codec).shortest
        if self.mask_budget < shortest:
            raise ValueError(f"decoding.mask_budget must be at least {shortest}, the length of an empty mask")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PolicySettings:
    instruction: str = INSTRUCTION
    dialect: Dialect = Dialect()
    tiles: TileOptions = TileOptions()
    tower: ConvConfig | None = None
    """In place of the backbone's own."""
    decoding: Decoding = Decoding()
    writes_trace: bool = False
    """Whether an answer opens with a trace. SFT teaches that, and later stages keep it."""
    resolution: float | None = None
    """Metres a pixel in the training imagery, if known."""
    targets: tuple[Target, ...] = ()
    """What it was taught to find; none, if its labels had no name."""

    def __post_init__(self) -> None:
        self.decoding.require_room(self.dialect.codec())

    @property
    def instructions(self) -> tuple[str, ...]:
        """One for each target."""
        return tuple(target.prompt(self.instruction) for target in self.targets) or (self.instruction,)

    def with_trace(self, wanted: bool) -> "PolicySettings":
        """Writing a trace if one is wanted and the budget has room for it."""
        return dataclasses.replace(self, writes_trace=wanted and self.decoding.trace_budget > 0)

    def check(self, config: ModelConfig) -> None:
        """Raises ValueError if such a model cannot have these tile options."""
        tiles, window = self.tiles, self.dialect.window
        if tiles.positions and not config.text.has_spatial_positions:
            raise ValueError(f"tiles.positions needs positions with a row and a column, which {config.family} lacks")
        if tiles.reads_tiles and (tokens := config.vision.tokens_per_side(window)) != window // TILE:
            raise ValueError(
                f"The tile options need one visual token for each tile of {TILE} px, and this model makes {tokens} x "
                f"{tokens} of any window. Set dialect.window={tokens * TILE}, or turn them off"
            )
        if tiles.layers and (self.tower or not tiles.reads_tiles):
            raise ValueError("tiles.layers needs the model's own tower, and tiles.feed, tiles.summary or tiles.head")
        if not all(1 <= layer <= config.vision.depth for layer in tiles.layers):
            raise ValueError(f"tiles.layers must be from 1 to {config.vision.depth}, the depth of this model's tower")
