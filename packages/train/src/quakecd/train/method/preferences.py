"""Preference mining: which traces are better than which, as told by the masks that followed them."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Annotated, Literal, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray
from pydantic import Field

from quakecd.train.method import rewards
from quakecd.train.method.stage import Count, Positive, Share, Stage
from quakecd.train.method.workload import Work, Workload
from quakecd.train.policy.policy import Pairs, Policy
from quakecd.train.policy.reward_model import cut_traces
from quakecd.train.policy.sampler import sample
from quakecd.train.policy.settings import PolicySettings

RANKS = ("truth", "best", "middle", "worst", "negative")
"""From most to least preferred. The three between are rollouts: the paper's a, c and b."""


class Picks(NamedTuple):
    """Each prompt's best, middle and worst rollout."""

    traces: Int[Array, "prompts 3 budget"]
    ious: Float[Array, "prompts 3"]
    answer_length: Float[Array, "prompts"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Preferences(Stage):
    kind: Literal["preferences"] = "preferences"
    subset: Literal["sft", "rl", "all"] = "rl"
    rollouts: Annotated[Count, Field(ge=3)] = 10
    temperature: Positive = 1.0
    constrained: bool | None = None
    margin: Share = 0.1

    def check(self, policy: PolicySettings) -> None:
        if not policy.decoding.trace_budget:
            raise ValueError("it compares traces, so decoding.trace_budget must be above 0")

    def work(self, load: Workload, length: float) -> Work:
        return load.read(self.rollouts, length)

    def pick(self, policy: Policy, pairs: Pairs, masks: Bool[Array, "prompts side side"], key: PRNGKeyArray) -> Picks:
        phases = policy.phases(pairs.shape[2], policy.settings.decoding.held(self.constrained))
        ids = sample(policy, policy.read(pairs), phases, key=key, group=self.rollouts, temperature=self.temperature).ids
        ious = rollout_ious(rewards.parse(phases, ids, pairs, masks))
        chosen, traces = choose(ious), cut_traces(ids, policy.tokens, phases.decoding.trace_budget)
        lengths = (ids != policy.tokens.pad).sum(-1).mean(-1)
        return Picks(jnp.take_along_axis(traces, chosen[..., None], 1), jnp.take_along_axis(ious, chosen, 1), lengths)

    def ordered_pairs(self, traces: Mapping[str, str], ious: Mapping[str, float]) -> Iterator[tuple[str, str]]:
        """The ranks of each chosen and rejected trace. Two rollouts must differ by the margin."""
        for chosen, rejected in itertools.combinations(RANKS, 2):
            # An IoU is float32, so a gap of exactly the margin may fall a rounding short.
            too_close = chosen in ious and rejected in ious and ious[chosen] - ious[rejected] < self.margin - 1e-6
            if not too_close and traces[chosen] != traces[rejected]:
                yield chosen, rejected


def rollout_ious(rollouts: rewards.Rollout) -> Float[Array, "prompts group"]:
    """0 for an answer that failed or was cut off; 1 if both masks are empty."""
    true = rollouts.true_mask[:, None]
    both, either = (rollouts.mask & true).sum((-2, -1)), (rollouts.mask | true).sum((-2, -1))
    return jnp.where(either > 0, both / jnp.maximum(either, 1), 1) * rewards.was_parsed(rollouts)


def choose(ious: Float[Array, "prompts group"]) -> Int[Array, "prompts 3"]:
    """Three different rollouts: the best, the one farthest from both ends, and the worst."""
    order = jnp.argsort(ious, axis=-1, descending=True)
    ranked = jnp.take_along_axis(ious, order, -1)
    middle = 1 + ((ranked[:, :1] - ranked) * (ranked - ranked[:, -1:]))[:, 1:-1].argmax(-1, keepdims=True)
    return jnp.concatenate([order[:, :1], jnp.take_along_axis(order, middle, -1), order[:, -1:]], axis=-1)
