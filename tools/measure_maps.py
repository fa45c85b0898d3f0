"""What registration and overlap do to a model's maps, on a labelled data set of plain pictures.

    uv run tools/measure_maps.py shift|seams DATA [--model MODEL] [--find TARGET]      # DATA/{A,B,label}

`shift` moves each later date by 8 to 32 px in a random direction, and scores the ground that every run answers for.
`seams` moves the grid of windows, by cutting the scenes' first rows and columns, and compares the maps.
"""

import argparse
import contextlib
import io
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from scipy import ndimage

from quakecd.data.io.names import match_by_name
from quakecd.train import Detector

LEAST_SHIFT, MOST_SHIFT = 8, 32
CUTS = (77, 128)


def mapped(detector: Detector, pairs: list[np.ndarray], **options: Any) -> tuple[list[np.ndarray], list[dict]]:
    """Pairs are RGBA, so that ground which a shift uncovers is missing."""
    with tempfile.TemporaryDirectory() as name, contextlib.redirect_stderr(io.StringIO()):
        for date, folder in enumerate(folders := [Path(name) / each for each in "AB"]):
            folder.mkdir()
            for number, pair in enumerate(pairs):
                Image.fromarray(pair[date]).save(folder / f"{number:04}.png", compress_level=0)
        result = detector.predict(*folders, maps := Path(name) / "maps", **options)
        return [np.array(Image.open(file)) for file in sorted(maps.glob("*.png"))], result["offsets"]


def iou(ones: list[np.ndarray], others: list[np.ndarray], wheres: list[Any]) -> float:
    both = [(one[where] == 255, other[where] == 255) for one, other, where in zip(ones, others, wheres, strict=True)]
    return sum((one & other).sum() for one, other in both) / sum((one | other).sum() for one, other in both)


def f1(maps: list[np.ndarray], labels: list[np.ndarray], wheres: list[Any]) -> str:
    return f"{2 / (1 + 1 / iou(maps, labels, wheres)):.3f}"


def shift(detector: Detector, pairs: list[np.ndarray], labels: list[np.ndarray]) -> None:
    rng = np.random.default_rng(0)
    steps = rng.uniform(LEAST_SHIFT, MOST_SHIFT, len(pairs)) * np.exp(2j * np.pi * rng.random(len(pairs)))
    moved = [
        np.stack([before, ndimage.shift(after, (round(step.real), round(step.imag), 0), order=0)])
        for (before, after), step in zip(pairs, steps, strict=True)
    ]
    runs = {
        f"{name}, {'registered' if register else 'as it is'}": mapped(detector, dates, register=register)
        for name, dates in (("aligned", pairs), ("shifted", moved))
        for register in (False, True)
    }
    answered = [np.all(np.not_equal(maps, 127), axis=0) for maps in zip(*(it for it, _ in runs.values()), strict=True)]
    measured = [it & offset["is_measured"] for it, offset in zip(answered, runs["shifted, registered"][1], strict=True)]
    for name, (maps, offsets) in runs.items():
        counts = sum(bool(it["down"] or it["right"]) for it in offsets), sum(not it["is_measured"] for it in offsets)
        scores = f"F1 {f1(maps, labels, answered)}, and {f1(maps, labels, measured)} where the shift could be measured"
        print(f"{name}: {scores}; of {len(maps)}, {counts[0]} moved and {counts[1]} warned of")


def seams(detector: Detector, pairs: list[np.ndarray], labels: list[np.ndarray]) -> None:
    everywhere = [...] * len(pairs)
    for overlap in (False, True):
        whole, _ = mapped(detector, pairs, register=False, overlap=overlap)
        line = f"overlap {overlap}: F1 {f1(whole, labels, everywhere)}"
        for cut in CUTS:
            maps, _ = mapped(detector, [pair[:, cut:, cut:] for pair in pairs], register=False, overlap=overlap)
            line += f"; IoU at {cut} px {iou([each[cut:, cut:] for each in whole], maps, everywhere):.3f}"
        print(line)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=("shift", "seams"))
    parser.add_argument("data", type=Path)
    parser.add_argument("--model")
    parser.add_argument("--find")
    given = parser.parse_args()
    files = match_by_name(*(given.data / name for name in ("A", "B", "label")))
    pairs = [np.array([Image.open(file).convert("RGBA") for file in scene[:2]]) for scene in files]
    labels = [255 * (np.array(Image.open(scene[2]).convert("L")) > 127) for scene in files]
    {"shift": shift, "seams": seams}[given.measure](Detector.load(given.model, find=given.find), pairs, labels)
