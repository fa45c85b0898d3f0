"""The best score that a representation allows: that of a label's own round trip."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from jaxtyping import Bool

from quakecd.codec import Codec
from quakecd.data.labels import Label
from quakecd.data.tiling import cut, grid
from quakecd.eval.metrics import Counts, summarise

WINDOW = 256


def oracle(labels: Iterable[Label], codec: Codec) -> dict[str, Any]:
    """Scores each label whole, after a round trip in windows of the codec's size, as a model would write it."""
    lengths = []

    def round_trip(mask: Bool[np.ndarray, "height width"]) -> Bool[np.ndarray, "height width"]:
        decoded = np.zeros_like(mask)
        for window in grid(mask.shape, codec.height):
            symbols = codec.encode(cut(mask, window))
            height, width = decoded[window].shape
            decoded[window] = np.asarray(codec.decode(symbols)[0])[:height, :width]
            lengths.append(np.count_nonzero(np.asarray(symbols)))
        return decoded

    scores = summarise(Counts.of(round_trip(label.change), label.change, label.known) for label in labels)
    return scores | {"tokens_per_window": {"mean": float(np.mean(lengths)), "max": int(max(lengths))}}
