"""Running a preferences stage over a corpus."""

import collections
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from quakecd.data.corpus.storage import Corpus, Entry, Trace
from quakecd.data.traces import template
from quakecd.train.checkpoints import run_folder as runs
from quakecd.train.checkpoints.model_folder import Bundle
from quakecd.train.checkpoints.preference_set import Header, Preference, read_preferences, write_preferences
from quakecd.train.distributed import hosts
from quakecd.train.distributed.batching import gathered
from quakecd.train.method.preferences import RANKS, Picks, Preferences
from quakecd.train.method.workload import Workload
from quakecd.train.policy.tokens import NO_TOKEN
from quakecd.train.training.batches import read_ahead
from quakecd.train.training.logs import StageLog
from quakecd.train.training.loop import Place
from quakecd.train.training.monitor import Monitor
from quakecd.train.training.validation import tiles_of, validation_entries


def mine(
    place: Place, stage: Preferences, bundle: Bundle, corpus: Corpus, traces: Mapping[str, Trace], validation_tiles: int
) -> dict[str, Any] | None:
    """Mines the stage's subset, and validation tiles for the reward model to be scored on. None if told to stop."""
    training = corpus.training(stage.subset)
    order = np.random.default_rng(place.seed).permutation(len(training))[: stage.steps and stage.steps * stage.batch]
    prompts = [training[index] for index in order] + validation_entries(corpus, validation_tiles)
    groups = list(itertools.batched(prompts, stage.batch))
    tiles = tiles_of(corpus, prompts + prompts[-1:] * (-len(prompts) % stage.batch))

    path, fingerprint = place.folder / runs.PREFERENCES, corpus.manifest["fingerprint"]
    header, found = read_preferences(path) if path.exists() else (Header(corpus=fingerprint, steps=0), [])
    pick, workload, start = jax.jit(stage.pick), Workload.of(bundle.policy), header.steps
    monitor = Monitor(StageLog(place.run, place.name, start), place.name, len(groups), stage.batch, start)
    with jax.set_mesh(place.mesh), monitor:
        for step, batch in enumerate(read_ahead(tiles, stage.batch, start, place.mesh), start + 1):
            picks = gathered(pick(bundle.policy, batch.pair, batch.change, place.key(step)), place.mesh)
            for entry, *row in zip(groups[step - 1], *picks, strict=False):  # The last batch was filled up.
                found += _preferences(stage, entry, _with_negative(corpus, entry, traces), Picks(*row), bundle)
            seen = {f"iou/{rank}": float(iou) for rank, iou in zip(RANKS[1:4], picks.ious.mean(0), strict=True)}
            monitor.stepped(step, seen, stage.work(workload, float(picks.answer_length.mean())))

            verdict = place.interruptions.read(place.interruptions.ask())
            if verdict.saves or step == len(groups):
                hosts.on_lead(functools.partial(write_preferences, path, Header(corpus=fingerprint, steps=step), found))
                place.interruptions.saved()
            if verdict.stops and step < len(groups):
                return None
    kinds = collections.Counter(pair.kind for pair in found if pair.split == "train")
    return {"pairs": kinds.total(), "kinds": dict(kinds), "steps": len(groups), "seconds": round(monitor.seconds, 1)}


def _with_negative(corpus: Corpus, entry: Entry, traces: Mapping[str, Trace]) -> tuple[str, str]:
    """A tile's true trace and its hard negative. The corpus has negatives only for RL tiles; the template has more."""
    stored = traces[entry.id]
    return stored.trace, stored.negative or template.negative_trace(
        entry, corpus.window(entry), corpus.manifest["seed"]
    )


def _preferences(
    stage: Preferences, entry: Entry, stored: tuple[str, str], picks: Picks, bundle: Bundle
) -> Iterator[Preference]:
    sampled = [str(bundle.tokenizer.decode(ids[ids != NO_TOKEN].tolist())) for ids in picks.traces]
    texts = dict(zip(RANKS, [stored[0], *sampled, stored[1]], strict=True))
    ious = dict(zip(RANKS[1:4], picks.ious.tolist(), strict=True))
    shown = {rank: round(iou, 4) for rank, iou in ious.items()}
    for chosen, rejected in stage.ordered_pairs(texts, ious):
        yield Preference(
            tile=entry.id,
            split=entry.split,
            chosen_rank=chosen,
            rejected_rank=rejected,
            chosen_iou=shown.get(chosen),
            rejected_iou=shown.get(rejected),
            chosen=texts[chosen],
            rejected=texts[rejected],
        )
