"""What a run that tuned a model does last, so that it hands back no less than it was given."""

import dataclasses

import jax
from etils.epath import Path

from quakecd.data.errors import InputError
from quakecd.maps.calibration import UNCALIBRATED
from quakecd.train.checkpoints import run_folder, saving
from quakecd.train.checkpoints.manifest import Manifest
from quakecd.train.distributed import hosts
from quakecd.train.inference.calibrating import calibrate_run
from quakecd.train.training.data import TrainingData
from quakecd.train.training.monitor import report


def finish_tuning(base: Path | None, run: Path, data: TrainingData) -> None:
    parent, stages = Manifest.read(base) if base else None, run_folder.holding(run, run_folder.POLICY)
    # The lead is about to write this, so the other hosts must not read it for themselves.
    if not (parent and stages) or hosts.on_lead(lambda: _is_calibrated(stages[-1])):
        return
    own = Manifest.read(stages[-1])
    assert own is not None
    if all(saving.read_progress(stage).kept_start for stage in stages):
        hosts.on_lead(lambda: _as_parent(own, parent).write(stages[-1] / run_folder.POLICY))
    elif parent.calibrations and jax.process_count() > 1:  # The other hosts would idle until a barrier timed out.
        report(f"To calibrate its confidence, run on one host: quakecd calibrate {run} {data.corpus.folder}")
    elif parent.calibrations:
        targets = own.policy.targets
        taught = {source: targets[index].name for source, index in data.targets.items() if targets}
        priors = parent.calibrations if own.policy.images == parent.policy.images else ()
        try:
            calibrate_run(run, data.corpus, taught, data.most_validation, priors)
            report("Its confidence is calibrated on the windows that were held out.")
        except InputError as error:
            report(f"Its confidence is not calibrated, and its outputs will say so. {error}")


def _is_calibrated(model: Path) -> bool:
    return bool((manifest := Manifest.read(model)) and manifest.calibrations)


def _as_parent(own: Manifest, parent: Manifest) -> Manifest:
    """With the parent's weights, its pixel sizes and its calibration still hold."""
    if own.policy.images != parent.policy.images:
        return own
    known, imagery = {it.name: it for it in parent.policy.targets}, own.imagery
    unsized = (dataclasses.replace(it, pixel_size=None, pixel_range=None) for it in own.policy.targets)
    targets = tuple(dataclasses.replace(known.get(it.name, it), default=it.default) for it in unsized)
    if imagery and parent.imagery:
        imagery = dataclasses.replace(parent.imagery, bands=imagery.bands, band_count=imagery.band_count)
    added = (UNCALIBRATED,) * (len(targets) - len(parent.calibrations))
    return dataclasses.replace(
        own,
        policy=dataclasses.replace(own.policy, targets=targets, resolution=parent.policy.resolution),
        imagery=imagery,
        calibrations=parent.calibrations and parent.calibrations + added,
    )
