"""From the lengths of a batch's answers to its static shape, and to each device's part of it. On the host."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Array, Bool, Int

from quakecd.train.distributed.sharding import constrain, shards
from quakecd.train.method.update import Metrics, Room
from quakecd.train.policy.prompt import Prompt
from quakecd.train.training.settings import Training

LONGEST_OVER_MEAN = 2.5
"""Of a prompt and its answer, or less in a small batch. A longer one takes a higher rung."""
MOST_RUNGS, ANSWERS_A_RUNG = 6, 1000
"""For each doubling of length. Every rung is compiled, so a stage that sees few answers has fewer."""
SHORT_BUDGET, LEAST_MEAN = 128, 32
"""Tokens of an answer, below which another program would not repay its compilation."""
LEAST_GAIN = 1.03
"""In positions, for which a step leaves the usual ladder: every other one needs programs of its own."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Prepared:
    """A batch with its answers."""

    examples: Any
    lengths: Int[Array, "batch group"]
    metrics: Metrics
    prompt: int = dataclasses.field(metadata={"static": True})
    budget: int = dataclasses.field(metadata={"static": True})
    divisible: bool = dataclasses.field(default=False, metadata={"static": True})
    """Whether a group's answers may go to several devices. Then `examples.only(kept)` leaves out the others."""
    fused: bool = dataclasses.field(default=False, metadata={"static": True})
    """Whether attention's padding is cheap. Then one runaway answer need not raise every device's rung."""

    @classmethod
    def of(cls, examples: Any, prompt: Prompt, lengths: Array, budget: int, metrics: Metrics) -> Self:
        examples = jax.tree.map(lambda array: constrain(array, "batch"), examples)
        return cls(examples, constrain(lengths), metrics, np.shape(prompt.ids)[-1] - 1, budget)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ladder:
    """The few shapes that a stage is compiled for. Each rung has a fixed factor more positions than the last.

    >>> ladder = Ladder(prompts=16, group=1, prompt=170, budget=930, rungs=6)
    >>> ladder.room(rung := ladder.rung(tokens=2200, longest=400)), ladder.room(rung + 1)
    (Room(tokens=2528, longest=662), Room(tokens=3168, longest=758))
    """

    prompts: int
    """In a microbatch, on one shard."""
    group: int
    prompt: int
    """The positions of each."""
    budget: int
    rungs: int
    spread: float = LONGEST_OVER_MEAN

    @classmethod
    def of(cls, stage: Training, prepared: Prepared) -> Self:
        batch, group = prepared.lengths.shape
        prompts = batch // stage.microbatches
        # Few answers vary more in length, and would visit too many rungs of a fine ladder.
        finest = max(batch // 2, min(group, 3))
        rungs = min(MOST_RUNGS, finest, (stage.steps or ANSWERS_A_RUNG) * batch * group // ANSWERS_A_RUNG)
        prompts //= math.gcd(prompts, shards("batch"))
        sizes = {"prompts": prompts, "group": group, "prompt": prepared.prompt, "budget": prepared.budget}
        return cls(**sizes, rungs=max(rungs, 1), spread=min((batch * group) ** 0.3, LONGEST_OVER_MEAN))

    @property
    def top(self) -> Room:
        return Room(self.prompts * self.group * self.budget, self.budget)

    def room(self, rung: int) -> Room:
        positions, before = 2 ** (rung / self.rungs), self.prompts * self.prompt
        unit = 2 ** min(int(math.log2(positions)) - 5, 7)  # Round sizes suit the matrix units.
        tokens = max(int(math.ceil(positions / unit) * unit) - before, 0)
        if tokens >= self.top.tokens or self.budget < SHORT_BUDGET:
            return self.top
        longest = self.spread * (self.prompt + tokens / self.prompts / self.group)
        return Room(tokens, min(math.ceil(longest / 32) * 32 - self.prompt, tokens, self.budget))

    def rung(self, tokens: int, longest: int) -> int:
        """The lowest that holds so many tokens of answers."""
        tokens, rung = min(max(tokens, LEAST_MEAN * self.prompts * self.group), self.top.tokens), 0
        while (room := self.room(rung)).tokens < tokens or room.longest < longest:
            rung += 1
        return rung


class Fit(NamedTuple):
    ladder: Ladder
    rung: int
    order: Int[np.ndarray, "slots"] | None
    """The example in each slot, unless they stay where they are."""
    kept: Bool[np.ndarray, "slots group"] | None
    """Which of its answers each slot has, if groups are divided."""

    @property
    def positions(self) -> int:
        """What the decoder runs for a microbatch, on one shard."""
        return self.ladder.prompts * self.ladder.prompt + self.ladder.room(self.rung).tokens


def fit(stage: Training, prepared: Prepared) -> Fit:
    """It depends on the batch alone, so a resume repeats it."""
    ladder, lengths = Ladder.of(stage, prepared), np.asarray(prepared.lengths)
    bins = len(lengths) // ladder.prompts
    spreads = [ladder.spread, 2 * ladder.spread] if prepared.fused else [ladder.spread]

    def dealt_out(examples: Int[np.ndarray, "slots"], kept: Bool[np.ndarray, "slots group"] | None) -> Fit:
        tokens = lengths[examples].sum(1, where=True if kept is None else kept)
        dealt = deal(tokens, bins)
        ladders = (dataclasses.replace(ladder, prompts=len(dealt), spread=spread) for spread in spreads)
        own, rung, *_ = _shortest(
            Fit(it, it.rung(int(tokens[dealt].sum(0).max()), int(lengths.max())), None, None) for it in ladders
        )
        if kept is None and bins in (1, len(lengths)):
            return Fit(own, rung, None, None)
        # `accumulate` gives a shard's rows to the microbatches in turn.
        order = dealt.reshape(len(dealt), -1, stage.microbatches).swapaxes(0, 1).ravel()
        return Fit(own, rung, examples[order].astype(np.int32), None if kept is None else kept[order])

    fits = [dealt_out(np.arange(len(lengths)), None)]
    if prepared.divisible and bins > 1:
        fits.append(dealt_out(*divide(lengths, spare=bins)))
    return _shortest(fits)


def _shortest(fits: Iterable[Fit]) -> Fit:
    """The first is the usual one."""
    usual, *others = fits
    return min([usual, *others], key=lambda it: it.positions * (1 if it is usual else LEAST_GAIN))


def deal(tokens: Int[np.ndarray, "slots"], bins: int) -> Int[np.ndarray, "each bins"]:
    """Equally many for each bin, with about equally many tokens: the longest left goes to the lightest with space.

    >>> deal(np.array([9, 1, 4, 2, 3, 1]), bins=2).T.tolist()
    [[0, 1, 5], [2, 4, 3]]
    """
    dealt, (load, count) = np.empty((len(tokens) // bins, bins), int), np.zeros((2, bins), int)
    for index in np.argsort(-tokens, kind="stable"):
        lightest = np.where(count < len(dealt), load, np.inf).argmin()
        dealt[count[lightest], lightest] = index
        load[lightest] += tokens[index]
        count[lightest] += 1
    return dealt


def divide(
    lengths: Int[np.ndarray, "batch group"], spare: int
) -> tuple[Int[np.ndarray, "slots"], Bool[np.ndarray, "slots group"]]:
    """The longest groups spread their answers over `spare` more slots, each with a copy of the prompt.

    >>> examples, kept = divide(np.array([[9, 5, 7], [1, 1, 1]]), spare=1)
    >>> examples.tolist(), kept.astype(int).tolist()
    ([0, 0, 1], [[1, 1, 0], [0, 0, 1], [1, 1, 1]])
    """
    parts, tokens = np.ones(len(lengths), int), lengths.sum(1)
    for _ in range(spare):
        parts[np.where(parts < lengths.shape[1], tokens / parts, -1).argmax()] += 1
    examples, part = np.repeat(np.arange(len(lengths)), parts), np.concatenate([*map(np.arange, parts)])
    rank = np.argsort(-lengths, kind="stable").argsort()
    return examples, (rank % parts[:, None])[examples] == part[:, None]
