"""What every stage of a recipe tells the code that runs and plans it. `docs/recipes.md` explains each key."""

import abc
import dataclasses
import enum
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int, Int8, PRNGKeyArray, UInt8
from pydantic import Field

from quakecd.codec.alphabet import TILE
from quakecd.train.method.update import Frozen, Learner, Metrics
from quakecd.train.method.workload import Work, Workload
from quakecd.train.models.backbone import ImageFeatures
from quakecd.train.policy.parts import Part
from quakecd.train.policy.policy import Policy
from quakecd.train.policy.settings import PolicySettings

type Share = Annotated[float, Field(ge=0, le=1)]
type Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
type Weight = Annotated[float, Field(ge=0, allow_inf_nan=False)]
type Count = Annotated[int, Field(ge=1, strict=True)]
type Subset = Literal["sft", "rl", "all"]
type Step = Callable[[Learner, Frozen, Any, PRNGKeyArray], tuple[Learner, Metrics]]


class Artifact(enum.Enum):
    """What a stage can need or make."""

    PRETRAINED_BASE = enum.auto()
    POLICY = enum.auto()
    TRACING_POLICY = enum.auto()
    """A policy that writes a trace before its mask."""
    PREFERENCES = enum.auto()
    REWARD_MODEL = enum.auto()


NEEDS_TRACES = {
    Artifact.TRACING_POLICY: "a policy that writes traces. Put an SFT stage with target='trace_and_mask' before it"
}


class Batch(NamedTuple):
    pairs: UInt8[Array, "*batch 2 side side 3"]
    masks: Bool[Array, "*batch side side"]
    traces: Int[Array, "*batch slots"]
    """Token ids, then NO_TOKEN. There is one slot more than the trace's budget, or none in a stage without traces."""
    own_trace: Bool[Array, "*batch"]
    """Whether the trace is about this pair, and so is to be learned."""
    features: ImageFeatures | None = None
    """Of the pairs, if the tower is frozen and they are cached."""
    find: Int[Array, "*batch"] | None = None
    """The number of the target that each mask is of. None is the first."""
    kinds: Int8[Array, "*batch side side"] | None = None
    """As in `LabelledWindow`, for a policy that learns them."""
    known: Bool[Array, "*batch side side"] | None = None
    """Where `masks` is a label, if that is not everywhere."""
    guesses: Float[Array, "*batch leaves leaves"] | None = None
    """The share of each leaf that is unknown, and that the starting model's head takes for change."""

    @property
    def known_kinds(self) -> Int8[Array, "batch side side"]:
        return jnp.zeros_like(self.masks, jnp.int8) if self.kinds is None else self.kinds


class Tracing(NamedTuple):
    """How a stage that teaches traces wants them."""

    dropout: float
    swap: float
    expects_teacher: bool


class Sampling(NamedTuple):
    """How a stage samples answers."""

    group: int
    temperature: float
    constrained: bool | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class NamedReward:
    """A reward in plain Python, as a recipe names it. Only `train` ever imports it."""

    function: Annotated[str, Field(pattern=r"^[\w.]+:[\w.]+$")]
    weight: Annotated[float, Field(allow_inf_nan=False)] = 1.0


class StepShape(NamedTuple):
    """What a step does with each prompt, at the most. Plans are made from it."""

    answers: int
    length: int
    uses_head: bool = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stage(abc.ABC):
    makes: ClassVar[Artifact]
    takes_reward_terms: ClassVar[bool] = False
    takes_reviews: ClassVar[bool] = False
    """Whether it can learn from windows that are labelled only in places."""

    steps: Annotated[int, Field(ge=0, strict=True)] | None = None
    batch: Count

    def needs(self, name: str) -> dict[Artifact, str]:
        """What must be there before it runs, each with words for the user if it is not. `name` is its own."""
        return {}

    @abc.abstractmethod
    def check(self, policy: PolicySettings) -> None:
        """Raises ValueError if the stage cannot run with such a policy."""

    @abc.abstractmethod
    def shape(self, policy: Policy) -> StepShape: ...

    @abc.abstractmethod
    def work(self, load: Workload, length: float) -> Work:
        """What one example of a step costs, if answers have this mean length."""

    @property
    def reads(self) -> Subset | None:
        """The training windows that it draws its prompts from."""
        return None

    @property
    def trained_parts(self) -> tuple[Part, ...]:
        """Of the model that it makes."""
        return ()

    @property
    def tracing(self) -> Tracing | None:
        """None if its batches need no traces."""
        return None

    @property
    def sampling(self) -> Sampling | None:
        """None if its step generates nothing."""
        return None

    @property
    def named_rewards(self) -> Mapping[str, NamedReward]:
        """The terms of its reward that the hosts compute."""
        return {}

    @property
    def passes(self) -> int:
        """The number of parts that a batch is taken in."""
        return 1

    def in_passes(self, count: int) -> Self:
        """The same stage with its batch in so many parts, if it can be split."""
        return self

    def side(self, policy: PolicySettings) -> int:
        """Of the images in its batches."""
        return policy.dialect.window

    def writes_trace(self, before: bool) -> bool:
        """Whether the policy opens its answer with a trace in and after this stage."""
        return before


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

    def longest_step(self, optimizer: optax.GradientTransformation) -> Step:
        """The step as one traceable function, at its longest answers, for compilers to be asked about."""
        return self.step(optimizer)

    @property
    def trained_parts(self) -> tuple[Part, ...]:
        return self.trains

    @property
    def passes(self) -> int:
        return self.microbatches

    def in_passes(self, count: int) -> Self:
        return dataclasses.replace(self, microbatches=count)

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
    """A stage that trains the policy on the corpus's windows."""

    makes: ClassVar[Artifact] = Artifact.POLICY
    trains_answers: ClassVar[bool] = True
    """If not, only the leaf head's predictions can be validated."""

    subset: Subset = "sft"
    crop: Annotated[int, Field(gt=0, multiple_of=TILE)] | None = None
    focus: Share = 0.0
    order: Literal["shuffled", "shortest_first", "shortest_change_first"] = "shuffled"

    def check(self, policy: PolicySettings) -> None:
        if self.crop and self.crop > policy.dialect.window:
            raise ValueError(f"crop must be at most dialect.window, {policy.dialect.window}")

    def shape(self, policy: Policy) -> StepShape:
        return StepShape(self.sampling.group if self.sampling else 1, policy.grammar(self.side(policy.settings)).length)

    @property
    def reads(self) -> Subset:
        return self.subset

    def side(self, policy: PolicySettings) -> int:
        return self.crop or policy.dialect.window
