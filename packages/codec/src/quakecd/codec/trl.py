"""The mask reward for TRL's `GRPOTrainer`. TRL itself is never imported."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from quakecd.codec.codec import Codec
from quakecd.codec.reward import mask_reward
from quakecd.codec.vocabulary import Vocabulary

SHORTEST_PADDING = 1024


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
        masks = np.stack([np.asarray(mask) for mask in columns[column]])
        if not ((masks == 0) | (masks == 1) | (masks == 255)).all():
            raise ValueError(f"a mask may hold only 0, and 1 or 255, and {column!r} holds {np.unique(masks)[:8]}")
        longest = max(SHORTEST_PADDING, *map(len, completion_ids))
        ids = np.full((len(completion_ids), 1 << (longest - 1).bit_length()), vocabulary.ids[0], np.int32)
        for row, completion in zip(ids, completion_ids, strict=True):
            row[: len(completion)] = completion
        return mask_reward(codec, vocabulary.to_symbols(ids), masks != 0, alpha, beta).tolist()

    return quadtree_reward
