"""Step 2, preference mining: which traces are better than which, as told by the masks that followed them."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, ClassVar, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray
from pydantic import Field

from quakecd.data.corpus.tiling import LabelledWindow
from quakecd.data.traces.claims import agreement_of
from quakecd.train.method.stage import (
    NEEDS_TRACES,
    Artifact,
    Batch,
    Count,
    Positive,
    Sampling,
    Share,
    Stage,
    StepShape,
    Subset,
)
from quakecd.train.method.workload import Work, Workload
from quakecd.train.policy.policy import Policy
from quakecd.train.policy.sampler import Samples, generate
from quakecd.train.policy.settings import PolicySettings

RANKS = ("truth", "best", "middle", "worst", "negative")
"""From most to least preferred."""
ROLLOUT_RANKS = RANKS[1:4]
"""The paper's a, c and b."""


def rank_rollouts(merits: Float[np.ndarray, "prompts group"]) -> Int[np.ndarray, "prompts 3"]:
    """Three different rollouts: the best `a`, the `c` that maximises `|c - a| |c - b|`, and the worst `b`.

    >>> rank_rollouts(np.array([[0.2, 0.9, 0.1, 0.6]])).tolist()
    [[1, 3, 2]]
    """
    order = np.argsort(-merits, axis=-1, kind="stable")
    ranked = np.take_along_axis(merits, order, -1)
    middle = 1 + ((ranked[:, :1] - ranked) * (ranked - ranked[:, -1:]))[:, 1:-1].argmax(-1, keepdims=True)
    return np.concatenate([order[:, :1], np.take_along_axis(order, middle, -1), order[:, -1:]], axis=-1)


def ordered_pairs(traces: Mapping[str, str], merits: Mapping[str, float], margin: float) -> Iterator[tuple[str, str]]:
    """The ranks of each chosen and rejected trace. Two rollouts must differ in merit by the margin."""
    for chosen, rejected in itertools.combinations(RANKS, 2):
        # An IoU is float32, so a gap of exactly the margin may fall a rounding short.
        too_close = chosen in merits and rejected in merits and merits[chosen] - merits[rejected] < margin - 1e-6
        if not too_close and traces[chosen] != traces[rejected]:
            yield chosen, rejected


def rollout_ious(samples: Samples, true_masks: Bool[Array, "prompts side side"]) -> Float[Array, "prompts group"]:
    """0 for an answer that failed or was cut off; 1 if both masks are empty."""
    true = true_masks[:, None]
    both, either = (samples.masks & true).sum((-2, -1)), (samples.masks | true).sum((-2, -1))
    return jnp.where(either > 0, both / jnp.maximum(either, 1), 1) * samples.parsed


class Rollouts(NamedTuple):
    traces: Int[ArrayLike, "prompts group budget"]
    ious: Float[ArrayLike, "prompts group"]
    answer_length: Float[ArrayLike, "prompts"]


class Candidate(NamedTuple):
    """A rollout, ready to be ranked."""

    trace: str
    iou: float
    merit: float
    """What it is ranked by."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Preference:
    tile: str
    """The id of the window that both traces are about."""
    split: str
    chosen_rank: str
    rejected_rank: str
    chosen_iou: float | None = None
    """Of the mask that followed the trace. Only rollouts have one."""
    rejected_iou: float | None = None
    chosen: str
    rejected: str

    @property
    def kind(self) -> str:
        return f"{self.chosen_rank}>{self.rejected_rank}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Preferences(Stage):
    makes: ClassVar[Artifact] = Artifact.PREFERENCES

    kind: Literal["preferences"] = "preferences"
    subset: Subset = "rl"
    rollouts: Annotated[Count, Field(ge=3)] = 10
    temperature: Positive = 1.0
    constrained: bool | None = None
    margin: Share = 0.1
    rank_by: Literal["iou", "claims"] = "iou"

    def needs(self, name: str) -> dict[Artifact, str]:
        return NEEDS_TRACES

    def check(self, policy: PolicySettings) -> None:
        if not policy.decoding.trace_budget:
            raise ValueError("it compares traces, so decoding.trace_budget must be above 0")

    @property
    def reads(self) -> Subset:
        return self.subset

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.rollouts, self.temperature, self.constrained)

    def shape(self, policy: Policy) -> StepShape:
        return StepShape(self.rollouts, policy.grammar(self.side(policy.settings)).length)

    def work(self, load: Workload, length: float) -> Work:
        return load.forward(self.rollouts, length)

    def roll_out(self, policy: Policy, batch: Batch, key: PRNGKeyArray) -> Rollouts:
        """The part that runs on the devices."""
        samples = generate(policy, batch.pairs, batch.features, batch.find, key=key, **self.sampling._asdict())
        return Rollouts(samples.traces, rollout_ious(samples, batch.masks), samples.token_mask.sum(-1).mean(-1))

    def pick(
        self, traces: Sequence[str], ious: Sequence[float], read_label: Callable[[], LabelledWindow]
    ) -> list[Candidate]:
        """One window's best, middle and worst rollout."""
        merits = ious
        if self.rank_by == "claims":
            label = read_label()
            merits = [agreement_of(trace, label, bool(label.change.any())) for trace in traces]
        [picked] = rank_rollouts(np.array([merits], np.float32))
        return [Candidate(traces[index], ious[index], merits[index]) for index in picked]

    def preferences(
        self, window: str, split: str, truth: str, picked: Sequence[Candidate], negative: str
    ) -> list[Preference]:
        """Those about one window."""
        rollouts = dict(zip(ROLLOUT_RANKS, picked, strict=True))
        texts = dict(zip(RANKS, [truth, *(rollout.trace for rollout in picked), negative], strict=True))
        ious = {rank: round(rollout.iou, 4) for rank, rollout in rollouts.items()}
        merits = {rank: rollout.merit for rank, rollout in rollouts.items()}
        return [
            Preference(
                tile=window,
                split=split,
                chosen_rank=chosen,
                rejected_rank=rejected,
                chosen_iou=ious.get(chosen),
                rejected_iou=ious.get(rejected),
                chosen=texts[chosen],
                rejected=texts[rejected],
            )
            for chosen, rejected in ordered_pairs(texts, merits, self.margin)
        ]
