"""The loop of a stage that samples and does not train: preference mining over a corpus."""

import collections
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from quakecd.data.corpus.storage import Entry
from quakecd.data.corpus.tiling import LabelledWindow
from quakecd.data.traces import template
from quakecd.train.checkpoints import run_folder
from quakecd.train.checkpoints.model_folder import ModelAndTokenizer
from quakecd.train.checkpoints.preference_set import Header, read_preferences, write_preferences
from quakecd.train.distributed import hosts
from quakecd.train.distributed.batching import gathered
from quakecd.train.method.preferences import ROLLOUT_RANKS, Preferences
from quakecd.train.method.stage import Batch
from quakecd.train.method.workload import Workload
from quakecd.train.training.batches import NO_TRACE, read_ahead
from quakecd.train.training.data import TrainingData
from quakecd.train.training.loop import StageSite


def mine(site: StageSite, stage: Preferences, model: ModelAndTokenizer, data: TrainingData) -> dict[str, Any] | None:
    """Mines the stage's subset, and validation windows for the reward model to be scored on. None if told to stop."""
    training = data.training(stage.subset)
    order = np.random.default_rng(site.seed).permutation(len(training))[: stage.steps and stage.steps * stage.batch]
    prompts = [training[index] for index in order] + data.validation
    groups = list(itertools.batched(prompts, stage.batch))
    windows = data.windows(prompts + prompts[-1:] * (-len(prompts) % stage.batch))
    examples = windows.map(lambda read: Batch(read[0].pair, read[0].change, *NO_TRACE, *read[1:]))

    path, fingerprint = site.folder / run_folder.PREFERENCES, data.corpus.manifest["fingerprint"]
    header, found = read_preferences(path) if path.exists() else (Header(corpus=fingerprint, steps=0), [])
    roll_out, workload = jax.jit(stage.roll_out), Workload.of(model.policy, cached=data.cache is not None)
    with jax.set_mesh(site.mesh), site.monitor(len(groups), stage.batch, header.steps) as monitor:
        for step, batch in enumerate(read_ahead(examples, stage.batch, header.steps, site.mesh), header.steps + 1):
            rollouts, picked_ious = gathered(roll_out(model.policy, batch, site.key(step)), site.mesh), []
            for entry, traces, ious in zip(groups[step - 1], *rollouts[:2], strict=False):  # Less padding.
                # Every host goes through the whole batch here, so a window is read only if it is needed.
                read_label = functools.cache(functools.partial(data.corpus.window, entry))
                picked = stage.pick(list(map(model.detokenize, traces)), ious.tolist(), read_label)
                truth, negative = _true_and_false_trace(data, entry, read_label)
                found += stage.preferences(entry.id, entry.split, truth, picked, negative)
                picked_ious.append([rollout.iou for rollout in picked])
            means = zip(ROLLOUT_RANKS, np.mean(picked_ious, 0).tolist(), strict=True)
            work = stage.work(workload, float(rollouts.answer_length.mean()))
            monitor.stepped(step, {f"iou/{rank}": iou for rank, iou in means}, work)

            decision, asked = site.interruptions.after_step(rollouts), site.callbacks.stop(site.mesh)
            if decision.saves or asked or step == len(groups):
                hosts.on_lead(functools.partial(write_preferences, path, Header(corpus=fingerprint, steps=step), found))
                site.interruptions.saved()
            if (decision.stops or asked) and step < len(groups):
                return None
    kinds = collections.Counter(pair.kind for pair in found if pair.split == "train")
    return {"pairs": kinds.total(), "kinds": dict(kinds), "steps": len(groups), "seconds": round(monitor.seconds, 1)}


def _true_and_false_trace(
    data: TrainingData, entry: Entry, read_label: Callable[[], LabelledWindow]
) -> tuple[str, str]:
    """The corpus has hard negatives only for RL windows. The template makes the others."""
    stored = data.traces[entry.id]
    negative = stored.negative or template.negative_trace(entry, read_label(), data.corpus.manifest["seed"])
    return stored.trace, negative
