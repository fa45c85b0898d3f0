"""A preference set as the reward model's examples, and the model's scores on the validation part."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import grain
import jax
import numpy as np
from etils.epath import Path
from jax.sharding import Mesh
from jaxtyping import Array, Float

from quakecd.data.corpus.storage import Entry
from quakecd.data.errors import InputError
from quakecd.data.traces import template
from quakecd.train.checkpoints.preference_set import read_preferences
from quakecd.train.distributed.batching import Examples, in_batches
from quakecd.train.method.preferences import RANKS, Preference
from quakecd.train.method.reward_model import Comparisons, Reward, RewardModel
from quakecd.train.policy.tokens import NO_TOKEN
from quakecd.train.training.augment import Augment
from quakecd.train.training.data import TrainingData
from quakecd.train.training.monitor import report

SLOTS = len(RANKS)
HARD_NEGATIVES = "truth>negative"


@dataclasses.dataclass(frozen=True)
class Prompt:
    """Preferences about one window, among at most SLOTS traces."""

    entry: Entry
    preferences: list[Preference]

    @property
    def texts(self) -> list[str]:
        return list(dict.fromkeys(text for pair in self.preferences for text in (pair.chosen, pair.rejected)))

    @property
    def slots(self) -> list[tuple[int, int]]:
        return [(self.texts.index(pair.chosen), self.texts.index(pair.rejected)) for pair in self.preferences]


class PreferenceData:
    def __init__(self, path: Path, data: TrainingData, tokenize: Callable[[str], list[int]], budget: int) -> None:
        self._data, self._tokenize, self._budget = data, tokenize, budget
        corpus, (header, preferences) = data.corpus, read_preferences(path)
        entries = {entry.id: entry for entry in corpus.entries if entry.split != "test"}
        if header.corpus != corpus.manifest["fingerprint"] or not entries.keys() >= {pair.tile for pair in preferences}:
            raise InputError(f"{path} is about the windows of another corpus. Give the data that it was mined from.")
        fits = functools.cache(lambda text: len(tokenize(text)) <= budget)
        usable = [pair for pair in preferences if fits(pair.chosen) and fits(pair.rejected)]
        if left_out := len(preferences) - len(usable):
            report(f"warning: left out {left_out} preference(s) with a trace over decoding.trace_budget.")

        prompts: list[Prompt] = []
        for pair in usable:
            last = prompts[-1] if prompts and prompts[-1].entry.id == pair.tile else None
            if last is None or len({*last.texts, pair.chosen, pair.rejected}) > SLOTS:
                prompts.append(Prompt(entries[pair.tile], []))
            prompts[-1].preferences.append(pair)
        self.training, self.validation = ([p for p in prompts if p.entry.split == split] for split in ("train", "val"))
        if not self.training:
            raise InputError(f"{path} holds no preference about a training window. Mine it from more data.")

    def examples(self, stage: Reward, augment: Augment, seed: tuple[int, int]) -> Examples:
        """A pure function of the seed and the number. Mined traces are fixed, so their window is never augmented."""
        count, entries = stage.step_count(len(self.training)) * stage.batch, self._data.training("all")
        shuffle = np.random.default_rng(seed).permutation
        order = np.concatenate([shuffle(len(self.training)) for _ in range(-(-count // len(self.training)))])

        def example(number: int) -> Comparisons:
            rng = np.random.default_rng([*seed, number])
            if rng.random() >= stage.fresh_pairs:
                return self._mined(self.training[order[number]])
            side = self._data.corpus.side
            entry = entries[rng.integers(len(entries))]
            view = augment.view(rng, self._data.corpus.window(entry), side, on_change=False)
            facts = template.measure(view)
            claims = [facts, *(template.contradict(facts, side, rng) for _ in range(SLOTS - 1))]
            texts = [template.describe(claim, rng) for claim in claims]
            return self._comparisons(entry, view.pair, texts, [(0, slot) for slot in range(1, SLOTS)])

        return grain.MapDataset.range(count).map(example)

    def validate(self, model: RewardModel, mesh: Mesh) -> dict[str, float]:
        """Accuracy by kind of pair, and two checks that it is earned: by length alone, and on the wrong images."""
        if not (prompts := self.validation):
            return {}
        order = np.random.default_rng(0).permutation(len(prompts))
        others = dict(zip(order, np.roll(order, 1), strict=True))

        def scores(images_of: Callable[[int], int]) -> Float[np.ndarray, "prompts slots"]:
            examples = grain.MapDataset.range(len(prompts))
            examples = examples.map(lambda index: self._mined(prompts[index], prompts[images_of(index)].entry))
            return in_batches(functools.partial(_scores, model), examples, mesh)

        own = scores(int)
        right, right_on_others = _correct_by_kind(prompts, own), _correct_by_kind(prompts, scores(others.__getitem__))
        means: dict[str, Any] = {"accuracy": np.mean(list(itertools.chain(*right.values())))}
        means |= {f"accuracy/{kind}": np.mean(correct) for kind, correct in sorted(right.items())}
        if HARD_NEGATIVES in right:
            means[f"accuracy_on_other_images/{HARD_NEGATIVES}"] = np.mean(right_on_others[HARD_NEGATIVES])
        lengths = [[len(self._tokenize(text)) for text in prompt.texts] for prompt in prompts]
        groups = [(row[: len(tokens)], tokens) for row, tokens in zip(own, lengths, strict=True)]
        means["length_correlation"] = correlation_within(groups)
        return {name: float(mean) for name, mean in means.items()}

    def _mined(self, prompt: Prompt, shown: Entry | None = None) -> Comparisons:
        return self._comparisons(
            prompt.entry, self._data.corpus.window(shown or prompt.entry).pair, prompt.texts, prompt.slots
        )

    def _comparisons(
        self, entry: Entry, pair: np.ndarray, texts: Sequence[str], slots: Sequence[tuple[int, int]]
    ) -> Comparisons:
        traces, prefers = np.full((SLOTS, self._budget), NO_TOKEN, np.int32), np.zeros((SLOTS, SLOTS), bool)
        prefers[*np.transpose(slots)] = True
        for slot, ids in enumerate(map(self._tokenize, texts)):
            if len(ids) <= self._budget:
                traces[slot, : len(ids)] = ids
            else:
                prefers[slot] = prefers[:, slot] = False
        return Comparisons._make((pair, traces, prefers, self._data.features(pair), self._data.find(entry)))


def correlation_within(groups: Sequence[tuple[Sequence[float], Sequence[float]]]) -> float:
    """Pearson's, with each group's means taken out: GRPO only ever compares answers to one prompt."""
    first, second = np.hstack([np.array(group) - np.mean(group, axis=1, keepdims=True) for group in groups])
    return float(first @ second / max(np.linalg.norm(first) * np.linalg.norm(second), 1e-12))


def _correct_by_kind(prompts: Sequence[Prompt], scores: Float[np.ndarray, "prompts slots"]) -> dict[str, list[bool]]:
    by_kind = collections.defaultdict(list)
    for prompt, row in zip(prompts, scores, strict=True):
        for pair, (chosen, rejected) in zip(prompt.preferences, prompt.slots, strict=True):
            by_kind[pair.kind].append(row[chosen] > row[rejected])
    return by_kind


@jax.jit
def _scores(model: RewardModel, batch: Comparisons) -> Float[Array, "batch slots"]:
    return model.score(batch.pairs, batch.traces, batch.features, batch.find)
