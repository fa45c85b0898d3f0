"""A step on packed answers. Their lengths come to the host, which deals the examples out and chooses a program."""

import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from quakecd.train.distributed.sharding import constrain, on_cpu
from quakecd.train.method.update import Frozen, Learner, Metrics, Room
from quakecd.train.training.dealing import Ladder, Prepared, fit
from quakecd.train.training.settings import Training
from quakecd.train.training.timing import compiling


class PackedStep:
    def __init__(
        self,
        stage: Training,
        prepare: Callable[[Learner, Frozen, Any, PRNGKeyArray], Prepared],
        learn: Callable[[Learner, Frozen, Any, Room], tuple[Learner, Metrics]],
    ) -> None:
        """`prepare` is compiled already, or made of programs that are."""

        @functools.partial(jax.jit, donate_argnames="learner", static_argnames="room")
        def packed_update(
            learner: Learner, frozen: Frozen, examples: Any, order: Array | None, kept: Array | None, room: Room
        ) -> tuple[Learner, Metrics]:
            if order is not None:
                examples = jax.tree.map(lambda array: constrain(array[constrain(order)], "batch"), examples)
            return learn(learner, frozen, examples if kept is None else examples.only(kept), room)

        self.stage, self.prepare, self.update = stage, prepare, packed_update
        self.programs: dict[tuple[int, Room], Future[jax.stages.Compiled]] = {}
        self._compilers = ThreadPoolExecutor(thread_name_prefix="compile")

    def __call__(self, learner: Learner, frozen: Frozen, batch: Any, key: PRNGKeyArray) -> tuple[Learner, Metrics]:
        return self.learn(learner, frozen, self.prepare(learner, frozen, batch, key))

    def at_longest(self, learner: Learner, frozen: Frozen, batch: Any, key: PRNGKeyArray) -> tuple[Learner, Metrics]:
        """The step at its top rung, which can be traced as a whole."""
        prepared = self.prepare(learner, frozen, batch, key)
        top = Ladder.of(self.stage, prepared).top
        learner, metrics = self.update(learner, frozen, prepared.examples, None, None, top)
        return learner, metrics | prepared.metrics

    def learn(self, learner: Learner, frozen: Frozen, prepared: Prepared) -> tuple[Learner, Metrics]:
        ladder, rung, order, kept = fitted = fit(self.stage, prepared)
        room, arguments = ladder.room(rung), (learner, frozen, prepared.examples, order, kept)
        if (ladder.prompts, room) not in self.programs:
            for near in map(ladder.room, (rung, rung + 1, rung - 1) if _compiles_ahead() else (rung,)):
                if (shape := (ladder.prompts, near)) not in self.programs and near.tokens:
                    self.programs[shape] = self._compilers.submit(self.update.lower(*arguments, near).compile)
        with compiling():
            program = self.programs[ladder.prompts, room].result()
        learner, metrics = program(*arguments)
        lengths = np.asarray(prepared.lengths)
        bins = len(lengths if order is None else order) // ladder.prompts
        share = (len(lengths) * ladder.prompt + lengths.sum()) / (bins * fitted.positions)
        return learner, metrics | prepared.metrics | {"packed_share": share}


def _compiles_ahead() -> bool:
    """A CPU has no cores to spare. Among GPUs, tuning a kernel could block a collective that is in flight."""
    return not on_cpu() and (jax.default_backend() == "tpu" or jax.device_count() == 1)
