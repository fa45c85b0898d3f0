"""Calibrates a model's confidence on validation data, and reports its expected calibration error.

    uv run tools/calibrate.py MODEL --fit TARGET=DATA... [--check TARGET=DATA]... [--write]

Each DATA is a data set or a corpus, whose validation split is read, or all of it if it has none. The error on what is
fitted is measured across halves: each half of the scenes is scored by a curve fitted on the other. `--write` stores the
curves in the model's manifest, and needs a `--fit` for each target. For a model with no named targets, give DATA alone.
"""

import argparse
import dataclasses
import itertools
import zlib
from collections import defaultdict
from pathlib import Path

import numpy as np

from quakecd.data.errors import InputError
from quakecd.data.io.options import AS_IS
from quakecd.eval.cases import find_split
from quakecd.maps.calibration import STEPS, UNCALIBRATED, Calibration, Tally, tally
from quakecd.maps.prediction import upsampled
from quakecd.train.checkpoints import run_folder
from quakecd.train.checkpoints.manifest import Manifest
from quakecd.train.inference.detector import Predictor
from quakecd.train.models.hub import locate


def halves(predictor: Predictor, data: Path) -> np.ndarray:
    """The tallies of two halves of the scenes."""
    try:
        split = find_split(data, "val", AS_IS, registers=True)
    except InputError:
        split = find_split(data, None, AS_IS, registers=True)
        assert split.name != "test", f"{data} has a test split and no validation split"
    counts = np.zeros((2, 2, STEPS + 1))
    for cases in itertools.batched(split.open(predictor.window, None, split.scenes).each, 64):
        answers = predictor(np.stack([case.window.pair for case in cases]))
        for case, said in zip(cases, (upsampled(it, predictor.window) for it in answers.confidence), strict=True):
            known = case.window.known
            counts[zlib.crc32(case.scene.encode()) % 2] += tally(said[known], case.window.change[known])
    return counts


def trade_off(curve: Calibration, counts: Tally) -> str:
    def scores(threshold: float) -> str:
        marked, hits = counts[:, curve(np.linspace(0, 1, STEPS + 1)) > np.float32(threshold)].sum(1)
        return f"{threshold}: {hits / max(marked, 1):.2f} / {hits / counts[1].sum():.2f}"

    return "precision / recall at " + ", ".join(map(scores, (0.2, 0.35, 0.5, 0.65, 0.8)))


def main(model: str, fit: list[str], check: list[str], write: bool) -> None:
    loaded, curves = Predictor.load(model), dict[str, Calibration]()
    fitted = defaultdict(dict)
    for target, _, data in (argument.rpartition("=") for argument in fit):
        fitted[target][data] = halves(loaded.finding(target or None), Path(data))
    for target, by_data in fitted.items():
        both = sum(by_data.values())
        curves[target], across = Calibration.fit(both.sum(0)), [Calibration.fit(half) for half in both[::-1]]
        for data, counts in by_data.items():
            errors = [curve.expected_error(half) for curve, half in zip(across, counts, strict=True)]
            print(
                f"{target} on {data}: ECE {UNCALIBRATED.expected_error(counts.sum(0)):.3f} before, "
                f"{curves[target].expected_error(counts.sum(0)):.3f} after, {np.mean(errors):.3f} across halves; "
                + trade_off(curves[target], counts.sum(0))
            )
    for target, _, data in (argument.rpartition("=") for argument in check):
        predictor = loaded.finding(target or None)
        curve, counts = curves.get(target, predictor.calibration), halves(predictor, Path(data)).sum(0)
        print(f"{target} on {data}, not fitted: ECE {curve.expected_error(counts):.3f}; {trade_off(curve, counts)}")
    if write:
        folder = run_folder.policy_folder(locate(model))
        manifest = Manifest.read(folder)
        in_order = tuple(curves[name] for name in [target.name for target in manifest.policy.targets] or [""])
        dataclasses.replace(manifest, calibrations=in_order).write(folder / run_folder.POLICY)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--fit", action="append", default=[])
    parser.add_argument("--check", action="append", default=[])
    parser.add_argument("--write", action="store_true")
    main(**vars(parser.parse_args()))
