"""A policy on validation windows: its scores, and a picture of what it samples."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, UInt8

from quakecd.codec import Status
from quakecd.data.corpus.tiling import LabelledWindow
from quakecd.data.traces.claims import agreement_of, agrees
from quakecd.data.traces.kinds import region_kinds
from quakecd.eval.metrics import Counts, summarise
from quakecd.train.distributed import hosts
from quakecd.train.distributed.batching import WINDOWS_PER_DEVICE, Examples, in_batches
from quakecd.train.distributed.sharding import shards
from quakecd.train.method.rewards import mask_rewards
from quakecd.train.planning.accelerators import least_usable_bytes
from quakecd.train.planning.layouts import windows_at_once
from quakecd.train.policy.conditioners import Labels
from quakecd.train.policy.policy import Policy
from quakecd.train.policy.prompt import Prompt
from quakecd.train.policy.sampler import generate

PICTURED_WINDOWS, PICTURED_ROLLOUTS = 4, 4
_COLOURS = np.array([[0, 0, 0], [60, 130, 255], [255, 80, 60], [255, 255, 255]], np.uint8)
"""Of a true negative, a miss, a false alarm and a hit."""

type WindowBatch = tuple[LabelledWindow, Prompt]


class Outcomes(NamedTuple):
    counts: Int[ArrayLike, "windows 3"]
    """As in `Counts`."""
    known: Int[ArrayLike, "windows"]
    reward: Float[ArrayLike, "windows"]
    """R_q, with the paper's alpha and beta."""
    status: Int[ArrayLike, "windows"]
    masks: Bool[ArrayLike, "windows side side"]
    traces: Int[ArrayLike, "windows slots"]
    built: Float[ArrayLike, "windows leaves leaves"] | None = None


def outcomes(
    policy: Policy, windows: Examples, mesh: Mesh, key: PRNGKeyArray | None = None, constrained: bool | None = None
) -> Outcomes:
    """Of one answer to each window: the greedy one, or with a `key` a sampled one."""
    most = windows_at_once(policy, mesh, least_usable_bytes() / 3)  # The rest may hold an optimiser's state.
    each = min(most, max(-(-len(windows) // shards("batch", mesh)), WINDOWS_PER_DEVICE))
    return in_batches(lambda batch: _outcomes(policy, batch, key, constrained), windows, mesh, each)


def answer_scores(policy: Policy, windows: Examples, mesh: Mesh, detokenize: Callable[[Any], str]) -> dict[str, float]:
    return greedy_scores(policy, windows, mesh, detokenize) | free_scores(policy, windows, mesh)


def greedy_scores(policy: Policy, windows: Examples, mesh: Mesh, detokenize: Callable[[Any], str]) -> dict[str, float]:
    counts, known, reward, status = map(np.asarray, (found := outcomes(policy, windows, mesh))[:4])
    hits, false_alarms, misses = counts.astype(np.int64).T
    pixels = known.sum(dtype=np.int64)
    scores = accumulated(counts) | {
        "reward": float(reward.mean()),
        "changed_reward": _mean(reward[hits + misses > 0]),
        "valid_share": _mean(status == Status.VALID),
        # Beside the truth, this shows a collapse to background.
        "predicted_change": float((hits + false_alarms).sum() / pixels),
        "true_change": float((hits + misses).sum() / pixels),
    }
    if policy.settings.writes_trace:
        scores["agreement"] = _mean(changed_agreements(found, windows, detokenize))
    return scores


def changed_agreements(
    found: Outcomes, windows: Examples, detokenize: Callable[[Any], str]
) -> Float[np.ndarray, "changed"]:
    """Of each trace with its own mask, on the windows whose label has change. Each host reads a share of them."""
    counts, masks, traces = map(np.asarray, (found.counts, found.masks, found.traces))

    def of(index: int) -> float:
        window = windows[index][0]
        kinds = region_kinds(masks[index], None if found.built is None else np.asarray(found.built)[index])
        predicted = window._replace(change=masks[index], kinds=kinds)
        return agreement_of(detokenize(traces[index]), predicted, True)

    team, changed = hosts.team(), np.flatnonzero(counts[:, 0] + counts[:, 2]).tolist()
    return np.concatenate(team.each(lambda: np.array([of(index) for index in team.share(changed)], float)))


def free_scores(policy: Policy, windows: Examples, mesh: Mesh) -> dict[str, float]:
    """Of samples at temperature 1 with no grammar: they show whether the model itself has learned the language."""
    counts, _, _, status, *_ = map(np.asarray, outcomes(policy, windows, mesh, jax.random.key(0), constrained=False))
    hits, false_alarms, misses = counts.T
    changed = hits + misses > 0
    return {
        "free_valid_share": _mean(status == Status.VALID),
        "free_changed_parsed_share": _mean(status[changed] < Status.GRAMMAR_FAILURE),
        "free_changed_nonempty_share": _mean((hits + false_alarms)[changed] > 0),
    }


def head_scores(policy: Policy, windows: Examples, mesh: Mesh) -> dict[str, float]:
    return {"head_f1": accumulated(in_batches(functools.partial(_head_counts, policy), windows, mesh))["f1"]}


def picture_rollouts(
    policy: Policy, windows: Examples, mesh: Mesh, detokenize: Callable[[Any], str], **sampling: Any
) -> tuple[UInt8[np.ndarray, "height width 3"], dict[str, Any]]:
    """A row for each window: its images, the truth, then the errors of each rollout. And what each one said."""
    rollouts = in_batches(lambda batch: _rollouts(policy, batch[1], **sampling), windows, mesh, per_device=1)
    rows, notes = [], []
    for index, (masks, statuses, traces, built) in enumerate(zip(*rollouts, strict=True)):
        window = windows[index][0]
        errors = [_COLOURS[2 * mask + window.change] for mask in (window.change, *masks)]
        framed = np.pad([*window.pair, *errors], [(0, 0), (2, 2), (2, 2), (0, 0)], constant_values=128)
        rows.append(np.hstack(list(framed)))
        own = (window._replace(change=mask, kinds=region_kinds(mask, built)) for mask in masks)
        said = zip(statuses, map(detokenize, traces), own, strict=True)
        notes.append(
            [{"status": Status(code).name, "trace": text, "trace_agrees": agrees(text, it)} for code, text, it in said]
        )
    return np.vstack(rows), {"rows": notes}


@jax.jit(static_argnames="constrained")
def _outcomes(policy: Policy, batch: WindowBatch, key: PRNGKeyArray | None, constrained: bool | None) -> Outcomes:
    windows, prompt = batch
    samples = generate(policy, prompt, key=key, constrained=constrained)
    reward = mask_rewards(policy.grammar(prompt.side), samples, Labels(windows.change, windows.known))
    known, masks = jnp.sum(windows.known, (1, 2)), samples.masks[:, 0]
    reward, status, traces, built = jax.tree.map(
        lambda of: of[:, 0], (reward, samples.status, samples.traces, samples.built)
    )
    return Outcomes(_counts(masks, windows), known, reward, status, masks, traces, built)


@jax.jit(static_argnames=("temperature", "constrained"))
def _rollouts(policy: Policy, prompt: Prompt, temperature: float, constrained: bool | None) -> tuple[Array, ...]:
    key = jax.random.key(0)
    samples = generate(
        policy, prompt, key=key, group=PICTURED_ROLLOUTS, temperature=temperature, constrained=constrained
    )
    built = jnp.zeros((len(samples.ids), 1, 1)) if samples.built is None else samples.built[:, 0]
    return samples.masks, samples.status, samples.traces, built


@jax.jit
def _head_counts(policy: Policy, batch: WindowBatch) -> Int[Array, "batch 3"]:
    (windows, prompt), leaf = batch, policy.codec.leaf
    leaves = policy.conditioner.leaf_logits(policy.tile_features(prompt), prompt) > 0
    return _counts(leaves.repeat(leaf, 1).repeat(leaf, 2), windows)


def _counts(masks: Bool[Array, "batch side side"], windows: LabelledWindow) -> Int[Array, "batch 3"]:
    planes = (masks & windows.change, masks & ~windows.change, ~masks & windows.change)
    return jnp.stack([(plane & windows.known).sum((1, 2)) for plane in planes], axis=-1)


def accumulated(counts: Int[np.ndarray, "windows 3"]) -> dict[str, float]:
    return summarise(map(Counts._make, counts.tolist()))["accumulated"]


def _mean(values: np.ndarray) -> float:
    """0 if there are none."""
    return float(values.sum() / max(len(values), 1))
