"""The part of a corpus that a run uses, and the prompt and the labels of each of its windows."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import UInt8

from quakecd.data.corpus.storage import Corpus, Entry, Trace
from quakecd.data.corpus.tiling import LabelledWindow, spread
from quakecd.data.traces import captions
from quakecd.train.checkpoints.model_folder import ModelAndTokenizer
from quakecd.train.distributed.batching import Lazy
from quakecd.train.policy.conditioners import Labels
from quakecd.train.policy.prompt import Prompt, Words
from quakecd.train.training.feature_cache import FeatureCache
from quakecd.train.training.settings import Subset


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingData:
    corpus: Corpus
    traces: Mapping[str, Trace]
    most_training: int | None = None
    most_validation: int = 512
    targets: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """The index of each source's target, for its windows that have no prompt of their own."""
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
        return any(source.reviewed for source in self.corpus.sources.values())

    @functools.cached_property
    def has_captions(self) -> bool:
        return any(self.traces[name].origin == captions.ORIGIN for name in self._used)

    def window(self, entry: Entry) -> LabelledWindow:
        """For a loss. Black ground, as past a scene's edge, is taught as no change; other unknown ground is not."""
        window = self.corpus.window(entry)
        if self.has_reviews or not self.corpus.has_unknown_ground or window.known.all():
            return window
        return window._replace(known=window.known | ~window.pair.any((0, 3)))

    def labels(self, window: LabelledWindow) -> Labels:
        known = window.known if self.has_reviews or self.corpus.has_unknown_ground else None
        return Labels(window.change, known, window.kinds)

    @functools.cached_property
    def _used(self) -> set[str]:
        entries = [entry for entry in self.corpus.training("all") if self.weights.get(entry.source, 1)]
        return {entry.id for entry in spread(entries, self.most_training or len(entries))}


class Prompter:
    """Makes one model's prompts for a run's windows. All are as long as the longest, so a step compiles once."""

    def __init__(self, data: TrainingData, model: ModelAndTokenizer, cache: FeatureCache | None = None) -> None:
        # It goes to the input's workers, so it holds no weights.
        self._data, self.cache, self._vision = data, cache, model.policy.model.config.vision
        self._tokens, self._prompted = model.policy.tokens, model.policy.settings.prompted
        self._words = {
            text: model.tokenize(text) for text in {entry.prompt for entry in data.corpus.entries} if text is not None
        }
        lengths = {len(self._query(entry)[1]) for entry in data.corpus.entries if entry.split != "test"}
        self.longest, self._is_padded = max(lengths), len(lengths) > 1

    def __call__(self, entry: Entry, images: UInt8[np.ndarray, "images side side 3"]) -> Prompt:
        """With no batch axis. `images` are a view of the entry's window."""
        target, words = self._query(entry)
        image_tokens = self._vision.tokens_per_side(images.shape[-2]) ** 2
        [ids], valid = self._tokens.template.fill([words], image_tokens, self.longest if self._is_padded else None)
        features = self.cache(images) if self.cache else None
        return Prompt(images, ids, None if valid is None else valid[0], np.int32(target), features)

    def windows(self, entries: Sequence[Entry]) -> Lazy:
        """Each entry's window as it is stored, with its prompt."""
        return Lazy(entries, lambda entry: (window := self._data.corpus.window(entry), self(entry, window.pair)))

    def _query(self, entry: Entry) -> tuple[int, Words]:
        if entry.prompt is None:
            return (target := self._data.targets.get(entry.source, 0)), self._tokens.named_prompts[target]
        assert self._prompted is not None
        return self._prompted, self._words[entry.prompt]
