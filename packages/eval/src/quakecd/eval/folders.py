"""Prediction from files to files."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from quakecd.codec import Status
from quakecd.data.files import require_unused, staged
from quakecd.data.rasters import mask_driver, match_by_name, read_pair, write_mask
from quakecd.eval.windows import Detection

type Detect = Callable[[np.ndarray, np.ndarray], Detection]


def predict_files(
    load: Callable[[], Detect],
    before: Path,
    after: Path,
    output: Path,
    track: Callable[[Sequence[tuple[Path, ...]]], Iterable[tuple[Path, ...]]] = iter,
) -> dict[str, Any]:
    """Writes a mask for two files, or a folder of masks for two folders. The model loads once the paths are checked."""
    pairs = match_by_name(before, after)
    require_unused(output)
    if before.is_file():
        mask_driver(output)
    detect = load()

    statuses, changed, answered = np.zeros(len(Status), int), 0, 0
    with staged(output) as target:
        if before.is_dir():
            target.mkdir()
        for paths in track(pairs):
            first, second = read_pair(*paths)
            seen = first.valid & second.valid
            detection = detect(first.pixels * seen[..., None], second.pixels * seen[..., None])
            georeference = first.georeference or second.georeference
            name = paths[0].stem + (".tif" if georeference else ".png")
            write_mask(
                target / name if before.is_dir() else target, detection.change, detection.answered & seen, georeference
            )
            statuses += np.bincount(detection.status.ravel(), minlength=len(Status))
            changed += int((detection.change & seen).sum())
            answered += int((detection.answered & seen).sum())
    return {
        "output": str(output),
        "pairs": len(pairs),
        "changed_share": changed / max(answered, 1),
        "windows": {status.name: int(statuses[status]) for status in Status},
    }
