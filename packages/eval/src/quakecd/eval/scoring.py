"""Scores of mask files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from quakecd.data.labels import LabelSet
from quakecd.data.rasters import match_by_name, require_same_size
from quakecd.eval.metrics import Counts, summarise


def score_files(predictions: Path, labels: Path, change_values: Sequence[int] = ()) -> dict[str, Any]:
    """Two files, or two folders matched by name. A prediction's nodata counts as no change; a label's is left out."""
    pairs = match_by_name(predictions, labels)
    predicted_set, true_set = (
        LabelSet([pair[0] for pair in pairs]),
        LabelSet([pair[1] for pair in pairs], change_values),
    )

    def count(paths: tuple[Path, ...]) -> Counts:
        predicted, true = predicted_set.read(paths[0]), true_set.read(paths[1])
        require_same_size(paths, (predicted.change.shape, true.change.shape))
        return Counts.of(predicted.change, true.change, true.known)

    return summarise(map(count, pairs))
