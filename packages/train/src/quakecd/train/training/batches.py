"""A stage's examples, each a pure function of seed, stage and its own number, augmentation included."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Int

from quakecd.codec import Codec
from quakecd.data.corpus.storage import Entry, Trace
from quakecd.data.corpus.tiling import LabelledWindow
from quakecd.data.traces import captions, template, wording
from quakecd.train.distributed.batching import Lazy, in_batches
from quakecd.train.method.batch import Batch
from quakecd.train.policy.conditioners import Labels
from quakecd.train.policy.prompt import Prompt
from quakecd.train.policy.settings import PolicySettings
from quakecd.train.policy.tokens import NO_TOKEN
from quakecd.train.training.augment import Augment
from quakecd.train.training.data import TrainingData
from quakecd.train.training.settings import PolicyTraining


class Tracing(NamedTuple):
    """The shares of a stage's examples that get no trace, and another window's."""

    dropout: float = 0.0
    swap: float = 0.0


def true_trace(data: TrainingData, entry: Entry, policy: PolicySettings, rng: np.random.Generator) -> str:
    """The corpus's. It stores the template's in the full wording, so for another they are written again."""
    stored = data.traces[entry.id]
    if stored.origin != template.ORIGIN or policy.wording == "full":
        return _one_of(stored, rng)
    return wording.describe(template.measure(data.corpus.window(entry)), policy.wording, rng)


def _one_of(stored: Trace, rng: np.random.Generator) -> str:
    return stored.texts[rng.integers(len(stored.texts))] if stored.others else stored.trace


def false_trace(data: TrainingData, entry: Entry, policy: PolicySettings, rng: np.random.Generator) -> str:
    """The corpus has hard negatives only for RL windows. The template makes the others, in the policy's wording."""
    stored = data.traces[entry.id]
    if stored.negative and (stored.negative_origin != template.ORIGIN or policy.wording == "full"):
        return stored.negative
    return wording.falsified(template.measure(data.corpus.window(entry)), data.corpus.side, policy.wording, rng)


def curriculum_lengths(
    data: TrainingData, stage: PolicyTraining, codec: Codec, mesh: Mesh
) -> Int[np.ndarray, "windows"] | None:
    """The tokens in each training mask, if the stage's order needs them. Each host reads only its own share."""
    if stage.order == "shuffled":
        return None
    masks = Lazy(data.training(stage.subset), lambda entry: data.corpus.window(entry).change)
    return in_batches(jax.jit(lambda masks: (codec.encode(masks) != 0).sum(-1)), masks, mesh)


@dataclasses.dataclass(frozen=True, kw_only=True)
class WindowExamples:
    data: TrainingData
    prompt: Callable[[Entry, np.ndarray], Prompt]
    tokenize: Callable[[str], list[int]]
    stage: PolicyTraining
    augment: Augment
    policy: PolicySettings
    seed: tuple[int, int]
    """The run's seed and the stage's number."""
    tracing: Tracing | None = None
    """None if the batches need no traces."""
    lengths: Int[np.ndarray, "windows"] | None = None
    """From `curriculum_lengths`."""

    def __len__(self) -> int:
        return self.stage.step_count(len(self._entries)) * self.stage.batch

    def __getitem__(self, number: int) -> Batch:
        index, focused = self._plan[number]
        rng, entry = np.random.default_rng([*self.seed, number]), self._entries[index]
        window, side = self.data.window(entry), self.stage.crop or self.policy.dialect.window
        view_of = functools.partial(self._view, entry, rng, side=side, on_change=bool(focused))
        if self.tracing is None:
            view = view_of(window)
            return Batch(self.prompt(entry, view.pair), self._labels(view))
        draw, stored = rng.random(), self.data.traces[entry.id]
        is_template = stored.origin == template.ORIGIN
        # Captions begin in many ways and the template in one, so a model taught both would write the template.
        is_own = draw >= sum(self.tracing) and not (is_template and self.data.has_captions)
        if is_own and not is_template and side == self.data.corpus.side:
            view, text = window, _one_of(stored, rng)  # A change of colour or of scale would make its words false.
            if stored.origin == captions.ORIGIN:
                turning = Augment(turns=self.augment.turns).under(entry.prompt).under(text)
                view = turning.view(rng, window, side, on_change=False)
        elif is_own and is_template:
            text = wording.describe(template.measure(view := view_of(window)), self.policy.wording, rng)
        else:
            view, is_own = view_of(window), False
            other = self._entries[int(rng.integers(len(self._entries)))]
            text = true_trace(self.data, other, self.policy, rng) if draw < self.tracing.swap else ""
        return Batch(self.prompt(entry, view.pair), self._labels(view), self._trace_ids(text), np.bool_(is_own))

    def _view(
        self, entry: Entry, rng: np.random.Generator, window: LabelledWindow, *, side: int, on_change: bool
    ) -> LabelledWindow:
        target = self.policy.targets[self.data.targets.get(entry.source, 0)] if self.policy.targets else None
        augment = self.augment.under(entry.prompt, target.name if target else None)
        view = augment.view(rng, window, side, on_change=on_change)
        # Drawn buildings have change types, which a target with none must not learn to speak of.
        is_untyped = target and augment.drawn_buildings and not target.kinds
        return view._replace(kinds=np.zeros_like(view.kinds)) if is_untyped else view

    def _labels(self, view: LabelledWindow) -> Labels:
        hidden = np.zeros_like(view.change) if view.hidden is None else view.hidden
        return self.data.labels(view)._replace(hidden=hidden if self.augment.thick_cloud else None)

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
