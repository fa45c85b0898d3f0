"""A policy on validation tiles: its scores, and a picture of what it samples."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import grain
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int, UInt8

from quakecd.codec import Status, mask_reward
from quakecd.data.corpus.storage import Corpus, Entry
from quakecd.data.corpus.tiling import LabelledWindow, spread
from quakecd.eval.metrics import Counts, summarise
from quakecd.train.distributed.batching import in_batches
from quakecd.train.policy.policy import Policy
from quakecd.train.policy.reward_model import cut_traces
from quakecd.train.policy.sampler import sample
from quakecd.train.policy.settings import Decoding
from quakecd.train.policy.tokens import NO_TOKEN

PICTURED_TILES, PICTURED_ROLLOUTS = 4, 4
_COLOURS = np.array([[0, 0, 0], [60, 130, 255], [255, 80, 60], [255, 255, 255]], np.uint8)
"""Of a true negative, a miss, a false alarm and a hit."""


class Outcomes(NamedTuple):
    counts: Int[Array, "tiles 3"]
    """As in `Counts`."""
    known: Int[Array, "tiles"]
    reward: Float[Array, "tiles"]
    """R_q, with the paper's alpha and beta."""
    status: Int[Array, "tiles"]

    def scores(self) -> dict[str, float]:
        hits, false_alarms, misses = np.asarray(self.counts, np.int64).T
        changed, known = hits + misses > 0, np.sum(self.known, dtype=np.int64)
        return _accumulated(self.counts) | {
            "reward": float(self.reward.mean()),
            "changed_reward": float(self.reward[changed].sum() / max(changed.sum(), 1)),
            "valid_share": float(np.mean(self.status == Status.VALID)),
            # Beside the truth, this shows a collapse to background.
            "predicted_change": float((hits + false_alarms).sum() / known),
            "true_change": float((hits + misses).sum() / known),
        }


def validation_entries(corpus: Corpus, limit: int) -> list[Entry]:
    """Evenly spread. With no validation split there are none: test never stands in."""
    return spread([entry for entry in corpus.entries if entry.split == "val"], limit)


def tiles_of(corpus: Corpus, entries: Sequence[Entry]) -> Any:
    return grain.MapDataset.source(entries).map(corpus.window)


def outcomes(policy: Policy, tiles: Any, mesh: Mesh, decoding: Decoding, key: jax.Array | None = None) -> Outcomes:
    """Of one answer a tile: the greedy one, or with a `key` a sampled one."""
    return in_batches(lambda batch: _outcomes(policy, batch, decoding, key), tiles, mesh)


def head_scores(policy: Policy, tiles: Any, mesh: Mesh) -> dict[str, float]:
    return {"head_f1": _accumulated(in_batches(functools.partial(_head_counts, policy), tiles, mesh))["f1"]}


def picture_rollouts(
    policy: Policy, tiles: Sequence[LabelledWindow], mesh: Mesh, decoding: Decoding, temperature: float, spell: Any
) -> tuple[UInt8[np.ndarray, "height width 3"], dict[str, Any]]:
    """A row for each tile: before, after, the truth, then the errors of each rollout. And what each one said."""
    masks, status, traces = in_batches(lambda batch: _rollouts(policy, batch, decoding, temperature), tiles, mesh, 1)
    rows, notes = [], []
    for tile, *rollouts in zip(tiles, masks, status, traces, strict=True):
        errors = [_COLOURS[2 * mask + tile.change] for mask in (tile.change, *rollouts[0])]
        framed = np.pad([*tile.pair, *errors], [(0, 0), (2, 2), (2, 2), (0, 0)], constant_values=128)
        rows.append(np.hstack(list(framed)))
        said = zip(*rollouts[1:], strict=True)
        notes.append([{"status": Status(code).name, "trace": spell(ids[ids != NO_TOKEN])} for code, ids in said])
    return np.vstack(rows), {"rows": notes}


@jax.jit(static_argnames="decoding")
def _outcomes(policy: Policy, tiles: LabelledWindow, decoding: Decoding, key: jax.Array | None) -> Outcomes:
    pairs = jnp.asarray(tiles.pair)
    phases = policy.phases(pairs.shape[2], decoding)
    symbols = policy.tokens.vocabulary.to_symbols(sample(policy, policy.read(pairs), phases, key=key).ids[:, 0])
    masks, status = phases.codec.decode(symbols)
    known = jnp.sum(tiles.known, (1, 2))
    return Outcomes(_counts(masks, tiles), known, mask_reward(phases.codec, symbols, tiles.change), status)


@jax.jit(static_argnames=("decoding", "temperature"))
def _rollouts(
    policy: Policy, tiles: LabelledWindow, decoding: Decoding, temperature: float
) -> tuple[Array, Array, Array]:
    pairs = jnp.asarray(tiles.pair)
    phases, context = policy.phases(pairs.shape[2], decoding), policy.read(pairs)
    ids = sample(policy, context, phases, key=jax.random.key(0), group=PICTURED_ROLLOUTS, temperature=temperature).ids
    traces = cut_traces(ids, policy.tokens, decoding.trace_budget)
    return *phases.codec.decode(policy.tokens.vocabulary.to_symbols(ids)), traces


@jax.jit
def _head_counts(policy: Policy, tiles: LabelledWindow) -> Int[Array, "batch 3"]:
    assert policy.leaf_head is not None
    leaves, leaf = policy.leaf_head(policy.model.see(jnp.asarray(tiles.pair))) > 0, policy.settings.dialect.leaf
    return _counts(leaves.repeat(leaf, 1).repeat(leaf, 2), tiles)


def _counts(masks: Bool[Array, "batch side side"], tiles: LabelledWindow) -> Int[Array, "batch 3"]:
    kinds = (masks & tiles.change, masks & ~tiles.change, ~masks & tiles.change)
    return jnp.stack([(kind & tiles.known).sum((1, 2)) for kind in kinds], axis=-1)


def _accumulated(counts: Int[Array, "tiles 3"]) -> dict[str, float]:
    return summarise(map(Counts._make, counts.tolist()))["accumulated"]
