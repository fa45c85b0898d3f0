"""The best score that a representation allows: that of a label's own round trip."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool

from quakecd.codec import Codec
from quakecd.data.labels import Label, LabelSet
from quakecd.data.sources import find_labels
from quakecd.data.tiling import cut, grid
from quakecd.data.work import Track, quietly
from quakecd.eval.metrics import Counts, summarise


def oracle_of_files(
    paths: Sequence[Path], codec: Codec, change_values: Sequence[int] = (), track: Track = quietly
) -> dict[str, Any]:
    """The oracle of all the labels found in files, folders and zip files, each counted once."""
    found: dict[Path, LabelSet] = {}
    for path in paths:
        files = find_labels(path.resolve())
        found |= dict.fromkeys(files, LabelSet(files, change_values))
    return oracle((labels.read(file) for file, labels in track(found.items(), len(found), "encoding")), codec)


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
