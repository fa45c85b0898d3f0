"""The stage that samples and does not train: preference mining over a corpus."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, NamedTuple

import jax
import numpy as np
from jaxtyping import ArrayLike, Float, Int, PRNGKeyArray
from pydantic import Field

from quakecd.data.corpus.storage import Entry
from quakecd.data.corpus.tiling import LabelledWindow
from quakecd.data.traces.claims import agreement_of
from quakecd.train.checkpoints import run_folder
from quakecd.train.checkpoints.model_folder import ModelAndTokenizer
from quakecd.train.checkpoints.preference_set import Header, read_preferences, write_preferences
from quakecd.train.distributed import hosts
from quakecd.train.distributed.batching import Lazy, gathered
from quakecd.train.method.batch import Batch
from quakecd.train.method.preferences import ROLLOUT_RANKS, Candidate, preferences_about, rank_rollouts, rollout_ious
from quakecd.train.planning.work import StepShape, Workload
from quakecd.train.policy.policy import Policy
from quakecd.train.policy.sampler import generate
from quakecd.train.policy.settings import PolicySettings
from quakecd.train.stages.job import NEEDS_TRACES, Artifact, Job, Run, Work
from quakecd.train.training.batches import false_trace, true_trace
from quakecd.train.training.bounds import Count, Positive, Share
from quakecd.train.training.reading import read_ahead
from quakecd.train.training.settings import Stage, Subset


@dataclasses.dataclass(frozen=True, kw_only=True)
class Preferences(Stage):
    kind: Literal["preferences"] = "preferences"
    subset: Subset = "rl"
    rollouts: Annotated[Count, Field(ge=3)] = 10
    temperature: Positive = 1.0
    constrained: bool | None = None
    margin: Share = 0.1
    rank_by: Literal["iou", "claims"] = "iou"


class Rollouts(NamedTuple):
    traces: Int[ArrayLike, "prompts group budget"]
    ious: Float[ArrayLike, "prompts group"]
    answer_length: Float[ArrayLike, "prompts"]


def build(stage: Preferences) -> Job:
    shape = StepShape(batch=stage.batch, answers=stage.rollouts, samples=True)

    def check(policy: PolicySettings) -> None:
        if not policy.decoding.trace_budget:
            raise ValueError("it compares traces, so decoding.trace_budget must be above 0")

    def prepare(run: Run) -> Work:
        return functools.partial(_mine, stage, shape, run, run.policy())

    return Job(
        shape=shape, check=check, prepare=prepare, makes=Artifact.PREFERENCES, needs=NEEDS_TRACES, reads=stage.subset
    )


@jax.jit(static_argnames="stage")
def roll_out(stage: Preferences, policy: Policy, batch: Batch, key: PRNGKeyArray) -> Rollouts:
    """The part that runs on the devices."""
    samples = generate(
        policy,
        batch.prompt,
        key=key,
        group=stage.rollouts,
        temperature=stage.temperature,
        constrained=stage.constrained,
    )
    return Rollouts(samples.traces, rollout_ious(samples, batch.labels), samples.token_mask.sum(-1).mean(-1))


def pick(
    stage: Preferences, traces: Sequence[str], ious: Sequence[float], read_label: Callable[[], LabelledWindow]
) -> list[Candidate]:
    """One window's best, middle and worst rollout."""
    merits = ious
    if stage.rank_by == "claims":
        label = read_label()
        merits = [agreement_of(trace, label, bool(label.change.any())) for trace in traces]
    [picked] = rank_rollouts(np.array([merits], np.float32))
    return [Candidate(traces[index], ious[index], merits[index]) for index in picked]


def _mine(stage: Preferences, shape: StepShape, run: Run, model: ModelAndTokenizer) -> dict[str, Any] | None:
    """Mines the stage's subset, and validation windows for the reward model to be scored on."""
    site, data, prompter, settings = run.site, run.data, run.prompter(model), model.policy.settings
    training = data.training(stage.subset)
    order = np.random.default_rng(site.seed).permutation(len(training))[: stage.steps and stage.steps * stage.batch]
    entries = [training[index] for index in order] + data.validation
    batches = list(itertools.batched(entries, stage.batch))

    def example(entry: Entry) -> Batch:
        window = data.window(entry)
        return Batch(prompter(entry, window.pair), data.labels(window))

    examples = Lazy(entries + entries[-1:] * (-len(entries) % stage.batch), example)
    path, fingerprint = site.folder / run_folder.PREFERENCES, data.corpus.manifest["fingerprint"]
    header, found = read_preferences(path) if path.exists() else (Header(corpus=fingerprint, steps=0), [])
    workload = Workload.of(model.policy, words=prompter.longest, cached=prompter.cache is not None)
    with (
        read_ahead(examples, stage.batch, header.steps, site.mesh) as read,
        jax.set_mesh(site.mesh),
        site.monitor(len(batches), stage.batch, header.steps) as monitor,
    ):
        for step, batch in enumerate(monitor.waiting_for(read), header.steps + 1):
            rollouts = gathered(roll_out(stage, model.policy, batch, site.key(step)), site.mesh)
            rng, picked_ious = np.random.default_rng([*site.seed, step]), []
            for entry, traces, ious in zip(batches[step - 1], *rollouts[:2], strict=False):  # Less padding.
                # Every host goes through the whole batch here, so a window is read only if it is needed.
                read_label = functools.partial(data.corpus.window, entry)
                picked = pick(stage, list(map(model.detokenize, traces)), ious.tolist(), read_label)
                truth, negative = (write(data, entry, settings, rng) for write in (true_trace, false_trace))
                found += preferences_about(entry.id, entry.split, truth, picked, negative, stage.margin)
                picked_ious.append([rollout.iou for rollout in picked])
            means = zip(ROLLOUT_RANKS, np.mean(picked_ious, 0).tolist(), strict=True)
            work = workload.step(shape, float(rollouts.answer_length.mean()))
            monitor.stepped(step, {f"iou/{rank}": iou for rank, iou in means}, work)

            decision, asked = site.interruptions.after_step(rollouts), site.callbacks.stop(site.mesh)
            if decision.saves or asked or step == len(batches):
                hosts.on_lead(functools.partial(write_preferences, path, Header(corpus=fingerprint, steps=step), found))
                site.interruptions.saved()
            if (decision.stops or asked) and step < len(batches):
                return None
    counts = collections.Counter(pair.ranks for pair in found if pair.split == "train")
    return {"pairs": counts.total(), "kinds": dict(counts), "steps": len(batches), "seconds": round(monitor.seconds, 1)}
