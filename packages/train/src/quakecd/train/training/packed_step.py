"""A step on packed answers. Their lengths come to the host, which deals the examples out and chooses a program."""

import dataclasses
import functools
import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from quakecd.train.distributed.sharding import constrain, on_cpu, shards
from quakecd.train.method.update import Frozen, Learner, Metrics, Room
from quakecd.train.policy.prompt import Prompt
from quakecd.train.training.settings import Training
from quakecd.train.training.timing import compiling

LONGEST_OVER_MEAN = 2.5
"""Of a prompt and its answer, or less in a small batch. A longer one takes a higher rung."""
MOST_RUNGS, ANSWERS_A_RUNG = 6, 1000
"""For each doubling of length. Every rung is compiled, so a stage that sees few answers has fewer."""
SHORT_BUDGET, LEAST_MEAN = 128, 32
"""Tokens of an answer, below which another program would not repay its compilation."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Prepared:
    """A batch with its answers."""

    examples: Any
    lengths: Int[Array, "batch group"]
    metrics: Metrics
    prompt: int = dataclasses.field(metadata={"static": True})
    budget: int = dataclasses.field(metadata={"static": True})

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
        # Few prompts vary more in length, and would visit too many rungs of a fine ladder.
        rungs = min(MOST_RUNGS, batch // 2, (stage.steps or ANSWERS_A_RUNG) * batch * group // ANSWERS_A_RUNG)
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


def deal(tokens: Int[np.ndarray, "batch"], bins: int) -> Int[np.ndarray, "each bins"]:
    """Equally many examples for each bin, with about equally many tokens: the longest left goes to the lightest.

    >>> deal(np.array([9, 1, 8, 2]), bins=2).T.tolist()
    [[0, 1], [2, 3]]
    """
    dealt, load = np.argsort(-tokens, kind="stable").reshape(-1, bins), np.zeros(bins, int)
    for row in dealt:
        row[np.argsort(load, kind="stable")] = row.copy()
        load += tokens[row]
    return dealt


def fit(stage: Training, prepared: Prepared) -> tuple[Ladder, int, Int[np.ndarray, "batch"] | None]:
    """The ladder, the rung and the examples' order. They depend on the batch alone, so a resume repeats them."""
    ladder, lengths = Ladder.of(stage, prepared), np.asarray(prepared.lengths)
    dealt = deal(lengths.sum(1), bins := len(lengths) // ladder.prompts)
    rung = ladder.rung(int(lengths.sum(1)[dealt].sum(0).max()), int(lengths.max()))
    # `accumulate` gives a shard's rows to the microbatches in turn.
    order = dealt.reshape(ladder.prompts, -1, stage.microbatches).swapaxes(0, 1).ravel().astype(np.int32)
    return ladder, rung, order if 1 < bins < len(lengths) else None


class PackedStep:
    def __init__(
        self,
        stage: Training,
        prepare: Callable[[Learner, Frozen, Any, PRNGKeyArray], Prepared],
        learn: Callable[[Learner, Frozen, Any, Room], tuple[Learner, Metrics]],
    ) -> None:
        """`prepare` is compiled already, or made of programs that are."""

        @functools.partial(jax.jit, donate_argnames="learner", static_argnames="room")
        def packed_update(learner: Learner, frozen: Frozen, examples: Any, order: Array | None, room: Room) -> Any:
            if order is not None:
                examples = jax.tree.map(lambda array: constrain(array[constrain(order)], "batch"), examples)
            return learn(learner, frozen, examples, room)

        self.stage, self.prepare, self.update = stage, prepare, packed_update
        self.programs: dict[Room, Future[jax.stages.Compiled]] = {}
        self._compilers = ThreadPoolExecutor(thread_name_prefix="compile")

    def __call__(self, learner: Learner, frozen: Frozen, batch: Any, key: PRNGKeyArray) -> tuple[Learner, Metrics]:
        return self.learn(learner, frozen, self.prepare(learner, frozen, batch, key))

    def at_longest(self, learner: Learner, frozen: Frozen, batch: Any, key: PRNGKeyArray) -> tuple[Learner, Metrics]:
        """The step at its top rung, which can be traced as a whole."""
        prepared = self.prepare(learner, frozen, batch, key)
        learner, metrics = self.update(learner, frozen, prepared.examples, None, Ladder.of(self.stage, prepared).top)
        return learner, metrics | prepared.metrics

    def learn(self, learner: Learner, frozen: Frozen, prepared: Prepared) -> tuple[Learner, Metrics]:
        ladder, rung, order = fit(self.stage, prepared)
        room, arguments = ladder.room(rung), (learner, frozen, prepared.examples, order)
        if room not in self.programs:
            for near in map(ladder.room, (rung, rung + 1, rung - 1) if _compiles_ahead() else (rung,)):
                if near not in self.programs and near.tokens:
                    self.programs[near] = self._compilers.submit(self.update.lower(*arguments, near).compile)
        with compiling():
            program = self.programs[room].result()
        learner, metrics = program(*arguments)
        batch = len(prepared.lengths)
        useful = batch * ladder.prompt + np.asarray(prepared.lengths).sum()
        share = useful / (batch * (ladder.prompt + room.tokens / ladder.prompts))
        return learner, metrics | prepared.metrics | {"packed_share": share}


def _compiles_ahead() -> bool:
    """A CPU has no cores to spare. Among GPUs, tuning a kernel could block a collective that is in flight."""
    return not on_cpu() and (jax.default_backend() == "tpu" or jax.device_count() == 1)
