"""What every stage of a recipe has, and what it gives the loop."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Annotated, Literal, NamedTuple

import optax
from flax import nnx
from jaxtyping import Array, Bool, PRNGKeyArray, UInt8
from pydantic import Field

from quakecd.codec.alphabet import TILE
from quakecd.train.policy.settings import Decoding, PolicySettings
from quakecd.train.runtime.update import Frozen, Learner, Metrics

type Share = Annotated[float, Field(ge=0, le=1)]
type Positive = Annotated[float, Field(gt=0)]
type Weight = Annotated[float, Field(ge=0)]
type Count = Annotated[int, Field(ge=1, strict=True)]
type Part = Literal["vision", "decoder"]


class Batch(NamedTuple):
    pairs: UInt8[Array, "batch 2 side side 3"]
    masks: Bool[Array, "batch side side"]


type Step = Callable[[Learner, Frozen, Batch, PRNGKeyArray], tuple[Learner, Metrics]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stage(abc.ABC):
    """`docs/recipes.md` explains each key."""

    steps: Annotated[int, Field(ge=0, strict=True)] | None = None
    epochs: Positive = 1.0
    batch: Count
    microbatches: Count = 1
    crop: Annotated[int, Field(gt=0, multiple_of=TILE)] | None = None
    focus: Share = 0.0
    order: Literal["shuffled", "shortest_first"] = "shuffled"
    trains: Annotated[tuple[Part, ...], Field(min_length=1)] = ("vision", "decoder")
    optimizer: Literal["adamw", "muon"] = "adamw"
    learning_rate: Positive
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0.03
    final_rate: Share = 0.0
    weight_decay: Weight = 0.0
    max_gradient_norm: Positive = 1.0
    validate_every: Count | None = None

    @abc.abstractmethod
    def step(self, optimizer: optax.GradientTransformation) -> Step:
        """The function that the loop calls with each batch."""

    def check(self, policy: PolicySettings) -> None:
        """Raises ValueError if the stage cannot train such a policy."""
        if self.crop and self.crop > policy.dialect.window:
            raise ValueError(f"crop must be at most dialect.window, {policy.dialect.window}")

    def decoding(self, policy: PolicySettings) -> Decoding | None:
        """How the policy answers in validation; None if this stage does not teach it to."""
        return policy.decoding

    def reference(self, weights: nnx.State) -> nnx.State | None:
        """What the step needs kept of the trained weights as they were at the start."""
        return None

    def step_count(self, tiles: int) -> int:
        return max(1, round(self.epochs * tiles / self.batch)) if self.steps is None else self.steps
