"""Training the reward model on preferences, with the pairwise loss of Bradley and Terry."""

import dataclasses
from typing import ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from quakecd.train.method.preferences import RANKS
from quakecd.train.method.stage import Part, Share, Step, Training
from quakecd.train.method.update import Frozen, Learner, Metrics, gradient_of, update
from quakecd.train.method.workload import Work, Workload
from quakecd.train.policy.policy import Pairs
from quakecd.train.policy.reward_model import RewardModel
from quakecd.train.policy.settings import PolicySettings
from quakecd.train.policy.tokens import NO_TOKEN


class Comparisons(NamedTuple):
    """All the preferences about one pair of images share its vision pass and its prompt."""

    pairs: Pairs
    traces: Int[Array, "batch ranks slots"]
    prefers: Bool[Array, "batch chosen rejected"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reward(Training):
    chooses_by: ClassVar[str] = "accuracy"

    kind: Literal["reward"] = "reward"
    trains: tuple[Part, ...] = ("decoder",)
    start: Literal["base", "policy"] = "base"
    fresh_pairs: Share = 0.0

    def check(self, policy: PolicySettings) -> None:
        if not policy.decoding.trace_budget:
            raise ValueError("it scores traces, so decoding.trace_budget must be above 0")
        if "decoder" not in self.trains:
            raise ValueError("trains must hold 'decoder', which the scalar head goes with")

    def work(self, load: Workload, length: float) -> Work:
        return load.read(len(RANKS), length, self.trains, head=False)

    def loss(
        self, model: RewardModel, examples: tuple[Comparisons, Float[Array, "batch chosen rejected"]]
    ) -> tuple[Array, Metrics]:
        batch, weights = examples
        scores = model.score(batch.pairs, batch.traces)
        margins = scores[:, :, None] - scores[:, None, :]
        return -(jax.nn.log_sigmoid(margins) * weights).sum(), {"accuracy": ((margins > 0) * weights).sum()}

    def step(self, optimizer: optax.GradientTransformation) -> Step:
        @jax.jit(donate_argnames="learner")
        def step(learner: Learner, frozen: Frozen, batch: Comparisons, key: PRNGKeyArray) -> tuple[Learner, Metrics]:
            examples = batch, batch.prefers / jnp.maximum(batch.prefers.sum(), 1)
            gradient = gradient_of(self.loss, learner.weights, frozen)
            learner, metrics = update(gradient, learner, examples, optimizer, self.microbatches)
            return learner, metrics | {"answer_length": (batch.traces != NO_TOKEN).sum(-1).mean()}

        return step
