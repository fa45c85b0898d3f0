"""A preference set as the reward model's examples, and the model's scores on the validation part."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils.epath import Path
from jax.sharding import Mesh
from jaxtyping import Array, Float

from quakecd.data.corpus.storage import Entry
from quakecd.data.errors import InputError
from quakecd.data.traces import template, wording
from quakecd.train.checkpoints.preference_set import read_preferences
from quakecd.train.distributed.batching import Examples, Lazy, in_batches
from quakecd.train.method.preferences import RANKS, Preference
from quakecd.train.method.reward_model import Comparisons, RewardModel
from quakecd.train.policy.prompt import Prompt
from quakecd.train.policy.settings import PolicySettings
from quakecd.train.policy.tokens import NO_TOKEN
from quakecd.train.training.augment import Augment
from quakecd.train.training.data import TrainingData
from quakecd.train.training.monitor import report
from quakecd.train.training.settings import Training

SLOTS = len(RANKS)
HARD_NEGATIVES = "truth>negative"


@dataclasses.dataclass(frozen=True)
class Group:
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
    def __init__(
        self,
        path: Path,
        data: TrainingData,
        make_prompt: Callable[[Entry, np.ndarray], Prompt],
        tokenize: Callable[[str], list[int]],
        policy: PolicySettings,
    ) -> None:
        self._data, self._make_prompt, self._tokenize = data, make_prompt, tokenize
        self._budget, self._wording = (budget := policy.decoding.trace_budget), policy.wording
        corpus, (header, preferences) = data.corpus, read_preferences(path)
        entries = {entry.id: entry for entry in corpus.entries if entry.split != "test"}
        if header.corpus != corpus.manifest["fingerprint"] or not entries.keys() >= {pair.tile for pair in preferences}:
            raise InputError(f"{path} is about the windows of another corpus. Give the data that it was mined from.")
        fits = functools.cache(lambda text: len(tokenize(text)) <= budget)
        usable = [pair for pair in preferences if fits(pair.chosen) and fits(pair.rejected)]
        if left_out := len(preferences) - len(usable):
            report(f"warning: left out {left_out} preference(s) with a trace over decoding.trace_budget.")

        groups: list[Group] = []
        for pair in usable:
            last = groups[-1] if groups and groups[-1].entry.id == pair.tile else None
            if last is None or len({*last.texts, pair.chosen, pair.rejected}) > SLOTS:
                groups.append(Group(entries[pair.tile], []))
            groups[-1].preferences.append(pair)
        self.training, self.validation = ([p for p in groups if p.entry.split == split] for split in ("train", "val"))
        if not self.training:
            raise InputError(f"{path} holds no preference about a training window. Mine it from more data.")

    def examples(self, stage: Training, fresh_pairs: float, augment: Augment, seed: tuple[int, int]) -> Examples:
        """A pure function of the seed and the number. Mined traces are fixed, so their window is never augmented."""
        count, entries = stage.step_count(len(self.training)) * stage.batch, self._data.training("all")
        shuffle = np.random.default_rng(seed).permutation
        order = np.concatenate([shuffle(len(self.training)) for _ in range(-(-count // len(self.training)))])

        def example(number: int) -> Comparisons:
            rng = np.random.default_rng([*seed, number])
            if rng.random() >= fresh_pairs:
                return self._mined(self.training[order[number]])
            side = self._data.corpus.side
            entry = entries[rng.integers(len(entries))]
            view = augment.under(entry.prompt).view(rng, self._data.corpus.window(entry), side, on_change=False)
            facts = template.measure(view)
            texts = [wording.describe(facts, self._wording, rng)]
            texts += [wording.falsified(facts, side, self._wording, rng) for _ in range(SLOTS - 1)]
            return self._comparisons(entry, view.pair, texts, [(0, slot) for slot in range(1, SLOTS)])

        return Lazy(range(count), example)

    def validate(self, model: RewardModel, mesh: Mesh) -> dict[str, float]:
        """Accuracy by ranks, and two checks that it is earned: by length alone, and on the wrong images."""
        if not (groups := self.validation):
            return {}
        order = np.random.default_rng(0).permutation(len(groups))
        others = dict(zip(order, np.roll(order, 1), strict=True))

        def scores(images_of: Callable[[int], int]) -> Float[np.ndarray, "groups slots"]:
            examples = Lazy(
                range(len(groups)), lambda index: self._mined(groups[index], groups[images_of(index)].entry)
            )
            return in_batches(functools.partial(_scores, model), examples, mesh)

        own = scores(int)
        right, right_on_others = _correct_by_ranks(groups, own), _correct_by_ranks(groups, scores(others.__getitem__))
        means: dict[str, Any] = {"accuracy": np.mean(list(itertools.chain(*right.values())))}
        means |= {f"accuracy/{ranks}": np.mean(correct) for ranks, correct in sorted(right.items())}
        if HARD_NEGATIVES in right:
            means[f"accuracy_on_other_images/{HARD_NEGATIVES}"] = np.mean(right_on_others[HARD_NEGATIVES])
        lengths = [[len(self._tokenize(text)) for text in group.texts] for group in groups]
        scored = [(row[: len(tokens)], tokens) for row, tokens in zip(own, lengths, strict=True)]
        means["length_correlation"] = correlation_within(scored)
        return {name: float(mean) for name, mean in means.items()}

    def _mined(self, group: Group, shown: Entry | None = None) -> Comparisons:
        return self._comparisons(
            group.entry, self._data.corpus.window(shown or group.entry).pair, group.texts, group.slots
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
        is_over = np.int32(sum(len(self._tokenize(text)) > self._budget for text in texts))
        return Comparisons(self._make_prompt(entry, pair), traces, prefers, is_over)


def correlation_within(groups: Sequence[tuple[Sequence[float], Sequence[float]]]) -> float:
    """Pearson's, with each group's means taken out: GRPO only ever compares answers to one prompt."""
    first, second = np.hstack([np.array(group) - np.mean(group, axis=1, keepdims=True) for group in groups])
    return float(first @ second / max(np.linalg.norm(first) * np.linalg.norm(second), 1e-12))


def _correct_by_ranks(groups: Sequence[Group], scores: Float[np.ndarray, "groups slots"]) -> dict[str, list[bool]]:
    by_ranks = collections.defaultdict(list)
    for group, row in zip(groups, scores, strict=True):
        for pair, (chosen, rejected) in zip(group.preferences, group.slots, strict=True):
            by_ranks[pair.ranks].append(row[chosen] > row[rejected])
    return by_ranks


@jax.jit
def _scores(model: RewardModel, batch: Comparisons) -> Float[Array, "batch slots"]:
    return model.score(batch.prompt, jnp.asarray(batch.traces))
