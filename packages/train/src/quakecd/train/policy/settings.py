"""What must be known of a policy, beyond its weights, to use it."""

import dataclasses
from typing import Literal

from quakecd.codec import Automaton, Codec
from quakecd.data.corpus.metadata import checked_prompt
from quakecd.data.errors import InputError
from quakecd.train.models.backbone import ModelConfig
from quakecd.train.models.towers.convolutional import ConvConfig
from quakecd.train.policy.conditioners import TileOptions
from quakecd.train.policy.targets import PROMPTED, Query, Target, target_index, what_it_takes

INSTRUCTION = "These two images show one place, before and after. Find what changed, and give the change mask."
INSTRUCTIONS = {1: "This image shows one place. Give the mask of what is asked for.", 2: INSTRUCTION}
"""The default, by the number of images."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dialect:
    """The options of `Codec`, and the side of the square windows that scenes are cut into."""

    window: int = 256
    leaf: int = 8
    compact: bool = False
    runs: bool = True
    min_cover: float = 0.0
    language: Literal["quadtree", "flat"] = "quadtree"

    def __post_init__(self) -> None:
        self.codec()

    def codec(self, side: int | None = None) -> Codec:
        side = side or self.window
        return Codec(side, side, self.leaf, self.compact, self.runs, self.min_cover, self.language)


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
    turn_windows: bool = False
    """In prediction, turn and flip the windows that overlap the first grid. It suits a model trained on turns."""
    close_ups: bool = False
    """In prediction, enlarged windows redraw the edges of what was found. It suits a model trained with zoom."""

    def __post_init__(self) -> None:
        if self.trace_budget < 0:
            raise ValueError("trace_budget must be 0 or more")

    def require_room(self, codec: Codec) -> None:
        shortest = Automaton(codec).shortest
        if self.mask_budget < shortest:
            raise ValueError(f"decoding.mask_budget must be at least {shortest}, the length of an empty mask")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PolicySettings:
    images: Literal[1, 2] = 2
    """In each prompt."""
    instruction: str = INSTRUCTION
    instruction_tokens: bool = False
    """Whether added tokens that the instruction spells, such as `<think>`, are those tokens and not text."""
    dialect: Dialect = Dialect()
    tiles: TileOptions = TileOptions()  # noqa: RUF009
    tower: ConvConfig | None = None
    """In place of the backbone's own."""
    decoding: Decoding = Decoding()
    writes_trace: bool = False
    """Whether an answer opens with a trace. SFT teaches that, and later stages keep it."""
    wording: Literal["full", "brief"] = "full"
    """Of the template's traces."""
    resolution: float | None = None
    """Metres a pixel in the training imagery, if known."""
    targets: tuple[Target, ...] = ()
    """What it was taught to find; none, if its labels had no name."""

    def __post_init__(self) -> None:
        self.decoding.require_room(self.dialect.codec())

    @property
    def instructions(self) -> tuple[str, ...]:
        """The text of each target's prompt."""
        return tuple(target.prompt(self.instruction, self.images) for target in self.targets) or (self.instruction,)

    @property
    def prompted(self) -> int | None:
        """The index of the target that takes any prompt, if it was taught so."""
        return next((index for index, target in enumerate(self.targets) if target.name == PROMPTED), None)

    def query(self, find: str | None = None, prompt: str | None = None, model: object = None) -> Query:
        """For a target's name, for a prompt, or for neither. `model` is the policy's name, for a refusal."""
        name = model or "The model"
        if prompt is None:
            index = target_index(self.targets, find, model)
            if index == self.prompted and len(self.targets[index].examples) > 1:
                raise InputError(f"{name} was taught several prompts, so it needs one. {what_it_takes(self.targets)}.")
            return Query(index, self.instructions[index])
        if find is not None:
            raise InputError("--find names a prompt, so give it or --prompt, and not both.")
        if (text := checked_prompt(prompt)) in self.instructions:
            return Query(self.instructions.index(text), text)
        if self.prompted is None:
            raise InputError(
                f"{name} was not taught to follow prompts, and would ignore or misread this one. "
                f"{what_it_takes(self.targets)}. To teach it, train on a manifest with a prompt column."
            )
        return Query(self.prompted, text)

    def with_trace(self, wanted: bool) -> "PolicySettings":
        """Writing a trace if one is wanted and the budget has room for it."""
        return dataclasses.replace(self, writes_trace=wanted and self.decoding.trace_budget > 0)

    def check(self, config: ModelConfig) -> None:
        """Raises ValueError if such a model cannot have these settings."""
        self.tiles.check(config, self.dialect.window, own_tower=self.tower is None)
