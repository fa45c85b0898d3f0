"""Fitting a model's confidence to how often it is right, on held-out windows."""

import dataclasses
import math
import shutil
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from etils import epath
from jax.sharding import Mesh

from quakecd.data.corpus.storage import Corpus
from quakecd.data.corpus.tiling import spread
from quakecd.data.errors import InputError
from quakecd.data.io.files import require_unused, staged
from quakecd.data.io.options import AS_IS, ReadOptions, Source
from quakecd.data.work import Tell, Track, quietly, tell_nobody
from quakecd.eval.cases import Split, find_validation, of_corpus
from quakecd.eval.held_out import HeldOut
from quakecd.eval.methods import answered_cases
from quakecd.maps.calibration import STEPS, UNCALIBRATED, Calibration, Tally, tally
from quakecd.train.checkpoints import run_folder
from quakecd.train.checkpoints.manifest import Manifest
from quakecd.train.checkpoints.model_folder import ModelAndTokenizer
from quakecd.train.inference.evaluation import Asking, method_of
from quakecd.train.inference.loading import load_for_inference
from quakecd.train.inference.predictor import Predictor
from quakecd.train.models.hub import IN_WHEEL, locate
from quakecd.train.policy.targets import PROMPTED
from quakecd.train.stages.unfinished import note_on_stage

THRESHOLDS = (0.2, 0.35, 0.5, 0.65, 0.8)


def calibrate(
    model: str | Path,
    data: Sequence[Source],
    output: Path | None = None,
    *,
    find: str | None = None,
    prompt: str | None = None,
    options: ReadOptions = AS_IS,
    track: Track = quietly,
    tell: Tell = tell_nobody,
) -> dict[str, Any]:
    """Stores a curve for each target that the data covers, in the model's own folder or in a copy at `output`."""
    folder = run_folder.policy_folder(located := locate(model))
    if output:
        require_unused(output)
    else:
        _require_own(model, located, folder)
    splits = [find_validation(source, options, track, tell) for source in data]
    loaded, mesh = load_for_inference(model)
    curves, targets = fit_calibrations(loaded, mesh, splits, find=find, prompt=prompt, name=model)
    stored = Manifest.read(folder)
    assert stored is not None
    manifest = dataclasses.replace(stored, calibrations=curves)
    if output:
        with staged(output) as draft:
            shutil.copytree(folder, draft, copy_function=shutil.copyfile)
            manifest.write(draft / run_folder.POLICY)
    else:
        manifest.write(folder / run_folder.POLICY)
    return {"model": str(output or model), "targets": targets}


def calibrate_run(
    run: epath.Path, corpus: Corpus, targets: Mapping[str, str], most: int, parent: Sequence[Calibration]
) -> None:
    """On about `most` of the validation windows that a run held out. `targets` has what each source taught."""
    folder = run_folder.policy_folder(run)
    if not (stored := Manifest.read(folder)) or stored.calibrations:
        return
    if not (windows := sum(entry.split == "val" for entry in corpus.entries)):
        raise InputError("No window was held out.")
    whole = of_corpus(corpus, "val", targets=targets)
    scenes = spread(whole.scenes, math.ceil(len(whole.scenes) * most / windows))
    split = dataclasses.replace(whole, rows={scene: whole.rows[scene] for scene in scenes})
    loaded, mesh = load_for_inference(folder, tell=tell_nobody)
    curves, _ = fit_calibrations(loaded, mesh, [split], priors=parent)
    dataclasses.replace(stored, calibrations=curves).write(folder / run_folder.POLICY)


def fit_calibrations(
    loaded: ModelAndTokenizer,
    mesh: Mesh,
    splits: Sequence[Split],
    *,
    find: str | None = None,
    prompt: str | None = None,
    name: str | Path | None = None,
    priors: Sequence[Calibration] = (),
) -> tuple[tuple[Calibration, ...], list[dict[str, Any]]]:
    """The model's curves, with new ones for the targets that the splits ask for; and a report on each of those.

    A review judges only what a model marked. So its other ground counts as `priors`, or the model's own curves, say.
    """
    asking = Asking(Predictor(dataclasses.replace(loaded, calibrations=()), mesh, name=name), find, prompt)
    method, settings = method_of(asking), loaded.policy.settings
    held_out = HeldOut([method])
    halves: dict[int, np.ndarray] = defaultdict(lambda: np.zeros((2, 2, STEPS + 1)))
    scenes: dict[int, dict[tuple[int, str], int]] = defaultdict(dict)
    unjudged: dict[int, np.ndarray] = defaultdict(lambda: np.zeros((2, STEPS + 1)))
    prior = dict(enumerate(priors or loaded.calibrations))
    for number, split in enumerate(splits):
        cases = split.open(settings.dialect.window, method.profile_for(split), split.scenes).each
        for case, (answer,) in answered_cases(held_out(cases), [method]):
            if not answer.failed and answer.confidence is not None:
                target, (change, known) = asking.target_of(case), case.footprint.label
                scene = scenes[target].setdefault((number, split.rows[case.scene].imagery), len(scenes[target]))
                halves[target][scene % 2] += tally(case.footprint.of(answer.confidence)[known], change[known])
                if case.is_review:
                    rest = case.footprint.of(answer.confidence)[case.footprint.of(case.valid) & ~known]
                    unjudged[target] += tally(rest, prior.get(target, UNCALIBRATED)(rest))
    if held_out.left_out and not halves:
        raise InputError("The model trained on all of that ground, where it is right too often. Give other scenes.")
    if not halves:
        raise InputError("No validation window has a label and an answer that parses, so there is nothing to fit.")

    names: Sequence[str | None] = [target.name for target in settings.targets] or [None]
    curves, report = list(loaded.calibrations or [UNCALIBRATED] * len(names)), []
    for target, both in sorted(halves.items()):
        pixels, changed = (counts := both.sum(0)).sum(1)
        if not 0 < changed < pixels:
            raise InputError(
                f"The validation labels mark {'every' if changed else 'no'} pixel that they judge, so they cannot "
                "calibrate a model. Give data that has both classes."
            )
        before, curves[target] = curves[target], Calibration.fit(counts + unjudged[target])
        report.append(
            {
                "target": "prompts" if names[target] == PROMPTED else names[target],
                "scenes": len(scenes[target]),
                "error_before": before.expected_error(counts),
                "error_after": curves[target].expected_error(counts),
                "error_across_halves": _across_halves(*both),
                "thresholds": {str(at): curves[target].precision_and_recall(counts, at) for at in THRESHOLDS},
            }
        )
    return tuple(curves), report


def _across_halves(one: Tally, other: Tally) -> float | None:
    """Each half of the scenes is scored by a curve that is fitted on the other."""
    if not (one[1].any() and other[1].any()):
        return None
    return (Calibration.fit(one).expected_error(other) + Calibration.fit(other).expected_error(one)) / 2


def _require_own(model: str | Path, located: epath.Path, folder: epath.Path) -> None:
    """Only a finished model in the user's own folder is altered."""
    if folder in IN_WHEEL.values():
        cause = "is part of quakecd"
    elif not epath.Path(model).expanduser().is_dir():
        cause = "is a download from the Hub"
    elif located not in (folder, folder.parent.parent):
        cause = f"takes its policy from {folder}"
    elif note_on_stage(located):
        cause = "has not finished training"
    else:
        return
    raise InputError(f"{model} {cause}, so it is not altered. Add -o FOLDER for a calibrated copy.")
