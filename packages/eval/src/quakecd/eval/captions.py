"""Traces against people's captions, by the scorers of COCO's caption benchmark."""

import importlib.util
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from quakecd.data.corpus.tiling import spread
from quakecd.eval.metrics import interval, resampled, sum_by

NEEDS_EXTRA = "The data has captions. For BLEU-4 and CIDEr-D, install quakecd's `captions` extra."
MOST_WINDOWS_TRIED = 50


def can_score() -> bool:
    """The library is 100 MB, most of it Java that these two scores do not use, so it is an extra."""
    return importlib.util.find_spec("pycocoevalcap") is not None


def caption_scores(
    traces: Sequence[str], captions: Sequence[Sequence[str]], scenes: Int[np.ndarray, "windows"]
) -> dict[str, Any] | None:
    """`mismatched` is CIDEr-D with each trace given to another window, as if the model had been shown other images.

    `constant` is that of the one caption which, given to every window, scores best. It is chosen among these windows'
    own captions, which flatters it.
    """
    from pycocoevalcap.bleu.bleu import Bleu
    from pycocoevalcap.cider.cider import Cider

    if len(traces) < 2:  # CIDEr weighs words by how few windows' captions have them.
        return None
    references = {index: [*map(_words, own)] for index, own in enumerate(captions)}

    def written(shift: int) -> dict[int, list[str]]:
        return {index: [_words(traces[index - shift])] for index in references}

    def with_interval(by_window: Float[np.ndarray, "windows"]) -> list[float] | None:
        by_scene = sum_by(scenes, np.stack([by_window, np.ones_like(by_window)], axis=-1))
        return interval(np.divide(*resampled(by_scene).T)).tolist() if len(by_scene) > 1 else None

    own, other = (Cider().compute_score(references, written(shift))[1] for shift in (0, len(traces) // 2))
    caption = _best_constant([*references.values()])
    constant = Cider().compute_score(references, {index: [caption] for index in references})[1]
    return {
        "windows": len(traces),
        "bleu_4": Bleu(4).compute_score(references, written(0), verbose=0)[0][3],
        "cider_d": float(own.mean()),
        "mismatched": float(other.mean()),
        "constant": float(constant.mean()),
        "constant_caption": caption,
        "intervals": {
            "cider_d": with_interval(own),
            "above_mismatched": with_interval(own - other),
            "above_constant": with_interval(own - constant),
        },
    }


def _best_constant(references: Sequence[Sequence[str]]) -> str:
    """Of many windows, a spread is tried, since the work is the square of their number."""
    from pycocoevalcap.cider.cider import Cider

    some = dict(enumerate(spread(references, MOST_WINDOWS_TRIED)))
    candidates = dict.fromkeys(caption for own in some.values() for caption in own)
    return max(candidates, key=lambda it: Cider().compute_score(some, {index: [it] for index in some})[0])


def _words(text: str) -> str:
    return " ".join(re.findall(r"\w+", text.casefold()))
