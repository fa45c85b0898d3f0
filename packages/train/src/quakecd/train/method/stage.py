"""What the stages of a recipe have in common, and what they give the loop. `docs/recipes.md` explains each key."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import optax
from jaxtyping import Array, Bool, Int, PRNGKeyArray, UInt8
from pydantic import Field

from quakecd.codec.alphabet import TILE
from quakecd.train.method.update import Frozen, Learner, Metrics
from quakecd.train.method.workload import Work, Workload
from quakecd.train.policy.settings import PolicySettings

type Share = Annotated[float, Field(ge=0, le=1)]
type Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
type Weight = Annotated[float, Field(ge=0, allow_inf_nan=False)]
type Count = Annotated[int, Field(ge=1, strict=True)]
type Part = Literal["vision", "decoder"]
type Step = Callable[[Learner, Frozen, Any, PRNGKeyArray], tuple[Learner, Metrics]]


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


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stage(abc.ABC):
    steps: Annotated[int, Field(ge=0, strict=True)] | None = None
    batch: Count

    @abc.abstractmethod
    def work(self, load: Workload, length: float) -> Work:
        """What one example of a step costs, if answers have this mean length."""

    @abc.abstractmethod
    def check(self, policy: PolicySettings) -> None:
        """Raises ValueError if the stage cannot run with such a policy."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Training(Stage):
    """A stage that changes weights."""

    chooses_by: ClassVar[str] = "f1"
    """The validation score that picks the best checkpoint."""

    epochs: Positive = 1.0
    microbatches: Count = 1
    trains: Annotated[tuple[Part, ...], Field(min_length=1)] = ("vision", "decoder")
    optimizer: Literal["adamw", "muon"] = "adamw"
    learning_rate: Positive
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0.03
    final_rate: Share = 0.0
    weight_decay: Weight = 0.0
    max_gradient_norm: Positive = 1.0
    validate_every: Count | None = None
    profile: tuple[Count, Count] | None = None

    @abc.abstractmethod
    def step(self, optimizer: optax.GradientTransformation) -> Step:
        """The function that the loop calls with each batch."""

    @property
    def updates_per_step(self) -> int:
        return 1

    @property
    def keeps_reference(self) -> bool:
        """Whether the step needs the trained weights as they were at the start."""
        return False

    def step_count(self, examples: int) -> int:
        return max(1, round(self.epochs * examples / self.batch)) if self.steps is None else self.steps


@dataclasses.dataclass(frozen=True, kw_only=True)
class PolicyTraining(Training):
    """A stage that trains the policy on the corpus's tiles."""

    subset: Literal["sft", "rl", "all"] = "sft"
    crop: Annotated[int, Field(gt=0, multiple_of=TILE)] | None = None
    focus: Share = 0.0
    order: Literal["shuffled", "shortest_first"] = "shuffled"

    def check(self, policy: PolicySettings) -> None:
        if self.crop and self.crop > policy.dialect.window:
            raise ValueError(f"crop must be at most dialect.window, {policy.dialect.window}")

    def tracing(self) -> Tracing | None:
        """None if the stage's batches need no traces."""
        return None

    def writes_trace(self, before: bool) -> bool:
        """Whether the policy opens its answer with a trace in and after this stage."""
        return before
