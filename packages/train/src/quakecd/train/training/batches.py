"""A stage's examples, each a pure function of seed, stage and its own number, augmentation included."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import grain
import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Int

from quakecd.codec import Codec
from quakecd.data.corpus.storage import Entry
from quakecd.data.corpus.tiling import LabelledWindow
from quakecd.data.traces import brief, template
from quakecd.train.distributed.batching import Examples, global_batch, in_batches
from quakecd.train.method.stage import Batch, PolicyTraining, Tracing
from quakecd.train.policy.settings import PolicySettings
from quakecd.train.policy.tokens import NO_TOKEN
from quakecd.train.training.augment import Augment
from quakecd.train.training.data import TrainingData

NO_TRACE: tuple[Any, Any] = np.zeros(0, np.int32), np.False_
"""The `traces` and `own_trace` of an example in a stage without traces."""


def read_ahead(examples: Examples, size: int, start: int, mesh: Mesh) -> Iterator[Any]:
    """Each global batch after the first `start`, read in a thread."""
    firsts = grain.MapDataset.range(start * size, len(examples), size)
    batches = firsts.map(lambda first: global_batch(examples, range(first, first + size), mesh))
    yield from batches.to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=4))


def curriculum_lengths(
    data: TrainingData, stage: PolicyTraining, codec: Codec, mesh: Mesh
) -> Int[np.ndarray, "windows"] | None:
    """The tokens in each training mask, if the stage's order needs them. Each host reads only its own share."""
    if stage.order == "shuffled":
        return None
    masks = grain.MapDataset.source(data.training(stage.subset)).map(lambda entry: data.corpus.window(entry).change)
    return in_batches(jax.jit(lambda masks: (codec.encode(masks) != 0).sum(-1)), masks, mesh)


@dataclasses.dataclass(frozen=True, kw_only=True)
class WindowExamples:
    data: TrainingData
    tokenize: Callable[[str], list[int]]
    stage: PolicyTraining
    augment: Augment
    policy: PolicySettings
    seed: tuple[int, int]
    """The run's seed and the stage's number."""
    lengths: Int[np.ndarray, "windows"] | None = None
    """From `curriculum_lengths`."""

    def __len__(self) -> int:
        return self.stage.step_count(len(self._entries)) * self.stage.batch

    def __getitem__(self, number: int) -> Batch:
        index, focused = self._plan[number]
        rng, entry = np.random.default_rng([*self.seed, number]), self._entries[index]
        window, trace = self.data.corpus.window(entry), NO_TRACE
        if tracing := self.stage.tracing:
            view, text, is_own = self._traced_view(rng, entry, window, tracing, on_change=bool(focused))
            trace = self._trace_ids(text), np.bool_(is_own)
        else:
            view = self.augment.view(rng, window, self.stage.side(self.policy), on_change=bool(focused))
        kinds = view.kinds if self.policy.tiles.draft else None
        known = view.known if self.data.has_reviews else None
        features, find = self.data.features(view.pair), self.data.find(entry)
        return Batch._make((view.pair, view.change, *trace, features, find, kinds, known, None))

    def _traced_view(
        self, rng: np.random.Generator, entry: Entry, window: LabelledWindow, tracing: Tracing, *, on_change: bool
    ) -> tuple[LabelledWindow, str, bool]:
        """A view of the window, the trace to put before its mask, and whether that trace is about it."""
        draw, stored, side = rng.random(), self.data.traces[entry.id], self.stage.side(self.policy)
        is_own = draw >= tracing.dropout + tracing.swap
        if is_own and stored.origin != template.ORIGIN and side == self.data.corpus.side:
            return window, stored.trace, True  # A flip or a change of colour would make its words false.
        view = self.augment.view(rng, window, side, on_change=on_change)
        if is_own and stored.origin == template.ORIGIN:
            facts = template.measure(view)
            return view, brief.describe(facts) if self.policy.tiles.draft else template.describe(facts, rng), True
        other = self._entries[int(rng.integers(len(self._entries)))]
        if draw < tracing.swap and self.policy.tiles.draft and self.data.traces[other.id].origin == template.ORIGIN:
            return view, brief.describe(template.measure(self.data.corpus.window(other))), False
        return view, self.data.traces[other.id].trace if draw < tracing.swap else "", False

    def _trace_ids(self, text: str) -> Int[np.ndarray, "slots"]:
        """One slot past the budget shows the step that a trace is too long, so that it is counted and never cut."""
        slots = self.policy.decoding.trace_budget + 1
        ids = self.tokenize(text)[:slots] if text else []
        return np.array(ids + [NO_TOKEN] * (slots - len(ids)), np.int32)

    @functools.cached_property
    def _entries(self) -> Sequence[Entry]:
        return self.data.training(self.stage.subset)

    @functools.cached_property
    def _plan(self) -> Int[np.ndarray, "examples 2"]:
        """For each example of the stage, its window, and whether its crop must hold change."""
        rng, count = np.random.default_rng(self.seed), len(self)

        def epochs(indices: Int[np.ndarray, "windows"]) -> Int[np.ndarray, "examples"]:
            return np.concatenate([rng.permutation(indices) for _ in range(-(-count // len(indices)))])[:count]

        def by_source(indices: Int[np.ndarray, "windows"]) -> Int[np.ndarray, "examples"]:
            sources = np.array([self._entries[index].source for index in indices])
            if not (weights := {name: it for name, it in self.data.weights.items() if it and name in sources}):
                return epochs(indices)
            drawn = rng.choice(list(weights), count, p=np.divide(list(weights.values()), sum(weights.values())))
            mixed = np.empty(count, int)
            for name in weights:
                mixed[drawn == name] = epochs(indices[sources == name])[: np.count_nonzero(drawn == name)]
            return mixed

        chosen = by_source(np.arange(len(self._entries)))
        changed = np.flatnonzero([entry.changed for entry in self._entries])
        focused = (rng.random(count) < self.stage.focus) & (len(changed) > 0)
        if focused.any():
            chosen = np.where(focused, by_source(changed), chosen)
        plan = np.stack([chosen, focused], axis=-1)
        if self.lengths is not None:
            # Empty masks are the shortest. Sorted with the rest they all come first, and teach "no change".
            slots = np.flatnonzero(np.isin(chosen, changed) | (self.stage.order == "shortest_first"))
            plan[slots] = plan[slots[np.argsort(self.lengths[chosen[slots]], kind="stable")]]
        return plan
