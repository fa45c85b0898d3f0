"""The mask reward for other trainers, which are never imported."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from quakecd.codec.alphabet import PAD
from quakecd.codec.codec import Codec
from quakecd.codec.reward import mask_reward
from quakecd.codec.vocabulary import Vocabulary

if TYPE_CHECKING:
    from jaxtyping import Bool, Int, Shaped

SHORTEST_PADDING = 1024


def text_reward(codec: Codec, text: str, mask: Any, alpha: float = 0.3, beta: float = 0.7) -> float:
    """`mask_reward` of one answer as text. The mask holds 0 for no change, and 1 or 255 for change.

    Answers of up to 1,024 symbols share one compiled program, and longer ones one for each power of two.

    >>> text_reward(Codec(32, 64), "<think>Two tiles.</think><seg><FG>*2</seg>", np.ones((32, 64), bool))
    1.0
    """
    if not isinstance(text, str):
        raise ValueError(f"text must be one string, not {type(text).__name__}")
    truth = _as_bool(np.asarray(mask), "this one")
    if truth.ndim != 2:
        raise ValueError(f"mask must have shape [{codec.height}, {codec.width}], not {list(truth.shape)}")
    return float(mask_reward(codec, _padded([codec.from_text(text)], PAD)[0], truth, alpha, beta))


def trl_reward(
    codec: Codec, vocabulary: Vocabulary, *, column: str = "mask", alpha: float = 0.3, beta: float = 0.7
) -> Callable[..., list[float]]:
    """A function for `reward_funcs` that gives `mask_reward` against the data set's `column`.

    A mask there is an array, a nested list or a one-band PIL image, with 0 for no change and 1 or 255 for change.
    Completions are read as token ids, since decoding may strip the mask's tokens. They are padded to a power of two,
    1,024 at least, so their lengths cause no new compilation.
    """

    def quadtree_reward(*, completion_ids: Sequence[Sequence[int]], **columns: Any) -> list[float]:
        if column not in columns:
            raise ValueError(f"the data set has no column {column!r}; name the one with the true masks as column=")
        masks = _as_bool(np.stack([np.asarray(mask) for mask in columns[column]]), repr(column))
        ids = _padded(completion_ids, vocabulary.ids[PAD])
        return mask_reward(codec, vocabulary.to_symbols(ids), masks, alpha, beta).tolist()

    return quadtree_reward


def _as_bool(masks: Shaped[np.ndarray, "*shape"], name: str) -> Bool[np.ndarray, "*shape"]:
    if not ((masks == 0) | (masks == 1) | (masks == 255)).all():
        raise ValueError(f"a mask may hold only 0, and 1 or 255, and {name} holds {np.unique(masks)[:8]}")
    return masks != 0


def _padded(sequences: Sequence[Any], pad: int) -> Int[np.ndarray, "batch length"]:
    longest = max(SHORTEST_PADDING, *map(len, sequences))
    batch = np.full((len(sequences), 1 << (longest - 1).bit_length()), pad, np.int32)
    for row, sequence in zip(batch, sequences, strict=True):
        row[: len(sequence)] = sequence
    return batch
