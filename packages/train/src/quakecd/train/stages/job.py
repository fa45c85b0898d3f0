"""What a stage's `build` returns, and what the run offers it in turn."""

import dataclasses
import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import optax
from etils.epath import Path

from quakecd.codec.alphabet import TILE
from quakecd.data.corpus.storage import Entry
from quakecd.train.checkpoints.model_folder import ModelAndTokenizer
from quakecd.train.method.batch import Batch
from quakecd.train.method.reward_model import RewardModel
from quakecd.train.method.rewards import RewardTerm
from quakecd.train.method.update import Step
from quakecd.train.planning.work import StepShape
from quakecd.train.policy.conditioners import Labels
from quakecd.train.policy.parts import Part
from quakecd.train.policy.policy import Policy
from quakecd.train.policy.prompt import Prompt
from quakecd.train.policy.settings import PolicySettings
from quakecd.train.policy.tokens import NO_TOKEN
from quakecd.train.training.augment import Augment
from quakecd.train.training.data import Prompter, TrainingData
from quakecd.train.training.loop import StageSite
from quakecd.train.training.python_rewards import NamedReward, PythonReward
from quakecd.train.training.settings import Subset

type Work = Callable[[], dict[str, Any] | None]
"""A stage with its inputs loaded. It gives its result, or None if it was told to stop."""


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
OPTIONAL_ARRAYS = ("reference_log_probs", "entropy")
"""What a caller's loss is given if it names them."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Objective:
    """What the caller of `train` adds to reinforcement learning, or replaces in it."""

    rewards: tuple[RewardTerm | PythonReward, ...] = ()
    loss: Callable[..., Any] | None = None
    advantages: Callable[..., Any] | None = None

    def __bool__(self) -> bool:
        return bool(self.rewards or self.loss or self.advantages)


class Run(Protocol):
    """The run, as one of its stages sees it."""

    @property
    def site(self) -> StageSite: ...
    @property
    def data(self) -> TrainingData: ...
    @property
    def augment(self) -> Augment: ...
    @property
    def objective(self) -> Objective: ...
    @property
    def tunes(self) -> bool:
        """Whether the stage's policy is one that was trained before this run."""

    def policy(self) -> ModelAndTokenizer:
        """As the last stage left it, or else as the run starts from it."""

    def new_reward_model(self, *, from_policy: bool, trains: Iterable[Part]) -> ModelAndTokenizer: ...

    def reward_model(self, policy: Policy, prompter: Prompter) -> RewardModel:
        """The trained one, which must read that policy's prompts."""

    def prompter(self, model: ModelAndTokenizer) -> Prompter: ...

    def output(self, marker: str) -> Path:
        """The folder of the earlier stage that made this file."""


def random_batch(policy: Policy, prompt: Prompt) -> Batch:
    """With a trace as long as its budget, and a quarter of the tiles changed."""
    batch, tiles, budget = len(jnp.asarray(prompt.ids)), prompt.side // TILE, policy.grammar(prompt.side).trace_budget
    masks = jax.random.bernoulli(jax.random.key(0), 0.25, (batch, tiles, tiles)).repeat(TILE, 1).repeat(TILE, 2)
    traces = jnp.full((batch, budget + 1), policy.tokens.template.tail[-1]).at[:, -1].set(NO_TOKEN)
    return Batch(prompt, Labels(masks), traces, jnp.ones(batch, bool))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    """All that the checks before a run, the runner and the planner know of a stage."""

    shape: StepShape
    check: Callable[[PolicySettings], None]
    """Raises ValueError if the stage cannot run with such a policy."""
    prepare: Callable[[Run], Work]
    step: Callable[[optax.GradientTransformation], Step] | None = None
    """None if it trains nothing."""
    model: type[Policy] = Policy
    random_batch: Callable[[Any, Prompt], Any] = random_batch
    """What its step takes, for plans and benchmarks."""
    makes: Artifact = Artifact.POLICY
    needs: Mapping[Artifact, str] = dataclasses.field(default_factory=dict)
    """Each with words for the user if it is missing, in which `{name}` is the stage's."""
    reads: Subset | None = None
    """The training windows that it draws its prompts from."""
    writes_trace: bool | None = None
    """Whether the policy opens its answer with a trace in and after this stage. None leaves that as it was."""
    changed_examples: Callable[[Sequence[Entry]], float] = lambda windows: 0
    """How many masks that are not empty it teaches the decoder to spell, given the windows that it reads."""
    expects_teacher: bool = False
    takes_reviews: bool = False
    takes_objective: bool = False
    named_rewards: Mapping[str, NamedReward] = dataclasses.field(default_factory=dict)
    """Those that the recipe names, and the hosts compute."""
    named_targets: tuple[str, ...] = ()
    """Those that its settings name."""
