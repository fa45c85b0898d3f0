"""Prediction from files to files."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from quakecd.codec import Status
from quakecd.data.files import require_unused, staged
from quakecd.data.rasters import mask_driver, match_by_name, read_pair, write_mask
from quakecd.data.work import Track, quietly
from quakecd.eval.windows import Detection

TRACES = ".traces.jsonl"

type Detect = Callable[[np.ndarray, np.ndarray], Detection]


def predict_files(
    load: Callable[[], Detect],
    before: Path,
    after: Path,
    output: Path,
    track: Track = quietly,
) -> dict[str, Any]:
    """Writes a mask for two files, or a folder of masks for two folders. The model loads once the paths are checked."""
    pairs = match_by_name(before, after)
    require_unused(output)
    if before.is_file():
        mask_driver(output)
        require_unused(output.with_suffix(TRACES))
    detect = load()

    statuses, changed, answered = np.zeros(len(Status), int), 0, 0
    with staged(output) as target:
        if before.is_dir():
            target.mkdir()
        for paths in track(pairs, len(pairs), "predicting"):
            first, second = read_pair(*paths)
            seen = first.valid & second.valid
            detection = detect(first.pixels * seen[..., None], second.pixels * seen[..., None])
            georeference = first.georeference or second.georeference
            name = paths[0].stem + (".tif" if georeference else ".png")
            path = target / name if before.is_dir() else target
            write_mask(path, detection.change, detection.answered & seen, georeference)
            _write_traces(path.with_suffix(TRACES), detection)
            statuses += np.bincount(detection.status.ravel(), minlength=len(Status))
            changed += int((detection.change & seen).sum())
            answered += int((detection.answered & seen).sum())
    return {
        "output": str(output),
        "pairs": len(pairs),
        "changed_share": changed / max(answered, 1),
        "windows": {status.name: int(statuses[status]) for status in Status},
    }


def _write_traces(path: Path, detection: Detection) -> None:
    """One line for each window."""
    with path.open("w", encoding="utf-8") as file:
        for (row, column), status in np.ndenumerate(detection.status):
            place = {"top": row * detection.window, "left": column * detection.window}
            file.write(
                json.dumps(place | {"status": Status(status).name, "trace": detection.traces[row][column]}) + "\n"
            )
