"""What every stage of a recipe has, and what it gives the loop."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Annotated, ClassVar, Literal, NamedTuple

import optax
from flax import nnx
from jaxtyping import Array, Bool, Int, PRNGKeyArray, UInt8
from pydantic import Field

from quakecd.codec.alphabet import TILE
from quakecd.train.policy.settings import PolicySettings
from quakecd.train.runtime.update import Frozen, Learner, Metrics

NO_TOKEN = -1

type Share = Annotated[float, Field(ge=0, le=1)]
type Positive = Annotated[float, Field(gt=0)]
type Weight = Annotated[float, Field(ge=0)]
type Count = Annotated[int, Field(ge=1, strict=True)]
type Part = Literal["vision", "decoder"]


class Batch(NamedTuple):
    pairs: UInt8[Array, "batch 2 side side 3"]
    masks: Bool[Array, "batch side side"]
    traces: Int[Array, "batch slots"]
    """Token ids, then NO_TOKEN. There is one slot more than the trace's budget, or none in a stage without traces."""
    own_trace: Bool[Array, "batch"]
    """Whether the trace is about this pair, and so is to be learned."""


class Tracing(NamedTuple):
    """How a stage that teaches traces wants them."""

    dropout: float
    swap: float
    expects_teacher: bool


type Step = Callable[[Learner, Frozen, Batch, PRNGKeyArray], tuple[Learner, Metrics]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stage(abc.ABC):
    """`docs/recipes.md` explains each key."""

    validates_head: ClassVar[bool] = False
    """Whether validation scores the leaf head, in place of generated masks."""

    subset: Literal["sft", "rl", "all"] = "sft"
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

    def tracing(self) -> Tracing | None:
        """None if the stage's batches need no traces."""
        return None

    def writes_trace(self, before: bool) -> bool:
        """Whether the policy opens its answer with a trace in and after this stage."""
        return before

    def reference(self, weights: nnx.State) -> nnx.State | None:
        """What the step needs kept of the trained weights as they were at the start."""
        return None

    def step_count(self, tiles: int) -> int:
        return max(1, round(self.epochs * tiles / self.batch)) if self.steps is None else self.steps
