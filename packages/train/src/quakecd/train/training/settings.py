"""The keys that stages share, as plain settings. `docs/recipes.md` explains each."""

import dataclasses
from typing import Annotated, Literal, Self

from pydantic import Field

from quakecd.codec.alphabet import TILE
from quakecd.train.policy.parts import Part
from quakecd.train.training.augment import AugmentKeys
from quakecd.train.training.bounds import Count, Positive, Share, Weight

type Subset = Literal["sft", "rl", "all"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stage:
    steps: Annotated[int, Field(ge=0, strict=True)] | None = None
    batch: Count


@dataclasses.dataclass(frozen=True, kw_only=True)
class Training(Stage):
    """Of a stage that changes weights."""

    epochs: Positive = 1.0
    microbatches: Count = 1
    trains: Annotated[tuple[Part, ...], Field(min_length=1)] = ("vision", "decoder")
    optimizer: Literal["adamw", "muon"] = "adamw"
    learning_rate: Positive
    vision_rate: Positive = 1.0
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0.03
    final_rate: Share = 0.0
    weight_decay: Weight = 0.0
    max_gradient_norm: Positive = 1.0
    validate_every: Count | None = None
    profile: tuple[Count, Count] | None = None

    def step_count(self, examples: int) -> int:
        return max(1, round(self.epochs * examples / self.batch)) if self.steps is None else self.steps

    def over(self, examples: int) -> Self:
        """With its `steps` known."""
        return dataclasses.replace(self, steps=self.step_count(examples))


@dataclasses.dataclass(frozen=True, kw_only=True)
class PolicyTraining(Training):
    """Of a stage that trains the policy on the corpus's windows."""

    subset: Subset = "sft"
    crop: Annotated[int, Field(gt=0, multiple_of=TILE)] | None = None
    focus: Share = 0.0
    augment: AugmentKeys | None = dataclasses.field(default=None, hash=False)
    order: Literal["shuffled", "shortest_first", "shortest_change_first"] = "shuffled"
