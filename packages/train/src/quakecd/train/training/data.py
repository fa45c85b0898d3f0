"""The part of a corpus that a run uses."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import grain
import numpy as np
from jaxtyping import UInt8

from quakecd.data.corpus.storage import Corpus, Entry, Trace
from quakecd.data.corpus.tiling import spread
from quakecd.train.method.stage import Subset
from quakecd.train.models.backbone import ImageFeatures
from quakecd.train.training.feature_cache import FeatureCache


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingData:
    corpus: Corpus
    traces: Mapping[str, Trace]
    most_training: int | None = None
    most_validation: int = 512
    cache: FeatureCache | None = None
    targets: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """The number of each source's target."""
    weights: Mapping[str, float] = dataclasses.field(default_factory=dict)
    """How often each source is drawn. With none, all windows are drawn alike."""

    def training(self, subset: Subset) -> list[Entry]:
        return [entry for entry in self.corpus.training(subset) if entry.id in self._used]

    @property
    def validation(self) -> list[Entry]:
        """Evenly spread. With no validation split there are none: test never stands in."""
        return spread([entry for entry in self.corpus.entries if entry.split == "val"], self.most_validation)

    @property
    def has_reviews(self) -> bool:
        """Other unknown ground is black, and so is taught as no change."""
        return any(meaning.reviewed for meaning in self.corpus.sources.values())

    def features(self, pair: UInt8[np.ndarray, "2 side side 3"]) -> ImageFeatures | None:
        """None if the step is to compute them."""
        return self.cache(pair) if self.cache else None

    def find(self, entry: Entry) -> np.int32 | None:
        """None if every window is of the first target."""
        return np.int32(self.targets[entry.source]) if any(self.targets.values()) else None

    def windows(self, entries: Sequence[Entry]) -> Any:
        """Each entry's `LabelledWindow`, its features and its target, read when they are asked for."""

        def read(entry: Entry) -> tuple[Any, ...]:
            window = self.corpus.window(entry)
            return window, self.features(window.pair), self.find(entry)

        return grain.MapDataset.source(entries).map(read)

    @functools.cached_property
    def _used(self) -> set[str]:
        entries = [entry for entry in self.corpus.training("all") if self.weights.get(entry.source, 1)]
        return {entry.id for entry in spread(entries, self.most_training or len(entries))}
