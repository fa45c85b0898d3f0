"""What must be known of a policy, beyond its weights, to use it."""

import dataclasses

from quakecd.codec import Automaton, Codec
from quakecd.train.models.towers.convolutional import ConvConfig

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


@dataclasses.dataclass(frozen=True, kw_only=True)
class Decoding:
    constrained: bool = True
    """Hold the answer to the grammar."""
    trace_budget: int = 0
    """The most tokens between <think> and </think>. At 0 the answer has no trace."""
    mask_budget: int = 512
    """The most tokens from <seg> through </seg>."""

    def __post_init__(self) -> None:
        if self.trace_budget < 0:
            raise ValueError("trace_budget must be 0 or more")

    def held(self, constrained: bool | None) -> "Decoding":
        """With a stage's own choice of `constrained`, if it makes one."""
        return self if constrained is None else dataclasses.replace(self, constrained=constrained)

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
    """In place of Qwen's."""
    decoding: Decoding = Decoding()
    resolution: float | None = None
    """Metres a pixel in the training imagery, if known."""

    def __post_init__(self) -> None:
        self.decoding.require_room(self.dialect.codec())

    def with_trace_budget(self, budget: int) -> "PolicySettings":
        return dataclasses.replace(self, decoding=dataclasses.replace(self.decoding, trace_budget=budget))
