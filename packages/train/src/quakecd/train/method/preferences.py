"""Step 2, preference mining: which traces are better than which, as told by the masks that followed them."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from quakecd.train.policy.conditioners import Labels
from quakecd.train.policy.sampler import Samples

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


def rollout_ious(samples: Samples, labels: Labels) -> Float[Array, "prompts group"]:
    """On known ground. 0 for an answer that failed or was cut off; 1 if both masks are empty."""
    true = jnp.asarray(labels.masks)[:, None]
    masks = samples.masks if labels.known is None else samples.masks & jnp.asarray(labels.known)[:, None]
    both, either = (masks & true).sum((-2, -1)), (masks | true).sum((-2, -1))
    return jnp.where(either > 0, both / jnp.maximum(either, 1), 1) * samples.parsed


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
    def ranks(self) -> str:
        return f"{self.chosen_rank}>{self.rejected_rank}"


def preferences_about(
    window: str, split: str, truth: str, picked: Sequence[Candidate], negative: str, margin: float
) -> list[Preference]:
    """Among a window's true trace, its best, middle and worst rollout, and a hard negative."""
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
        for chosen, rejected in ordered_pairs(texts, merits, margin)
    ]
