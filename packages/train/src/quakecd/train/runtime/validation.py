"""Scores on validation tiles."""

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool

from quakecd.codec import Status
from quakecd.data.datasets import Tiles
from quakecd.eval.metrics import Counts, summarise
from quakecd.train.policy.detector import Predictor, in_batches
from quakecd.train.policy.policy import Pairs, Policy
from quakecd.train.policy.settings import Decoding


def validate(policy: Policy, decoding: Decoding | None, tiles: Tiles, limit: int, mesh: Mesh) -> dict[str, float]:
    """Accumulated scores of generated masks, on at most `limit` evenly spread tiles. With no decoding, the head's."""
    chosen = np.unique(np.linspace(0, len(tiles) - 1, limit).astype(int))
    pairs, change, known = tiles.pairs[chosen], tiles.change[chosen], tiles.known[chosen]
    if decoding is None:
        masks = in_batches(lambda pairs: _head_masks(policy, pairs), pairs, mesh)
        return {"head_f1": summarise(map(Counts.of, masks, change, known))["accumulated"]["f1"]}
    masks, status = Predictor(policy, decoding, mesh)(pairs)
    return summarise(map(Counts.of, masks, change, known))["accumulated"] | {
        "valid_share": float(np.mean(status == Status.VALID)),
        "predicted_change": float(masks[known].mean()),  # Beside the truth, this shows a collapse to background.
        "true_change": float(change[known].mean()),
    }


@jax.jit
def _head_masks(policy: Policy, pairs: Pairs) -> Bool[Array, "batch side side"]:
    assert policy.leaf_head is not None
    leaf = policy.settings.dialect.leaf
    return (policy.leaf_head(policy.model.see(pairs)) > 0).repeat(leaf, 1).repeat(leaf, 2)
