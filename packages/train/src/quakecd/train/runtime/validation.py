"""Scores on validation tiles."""

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool

from quakecd.codec import Status
from quakecd.data.corpus.storage import Corpus
from quakecd.data.tiling import spread
from quakecd.eval.metrics import Counts, summarise
from quakecd.train.policy.batching import in_batches
from quakecd.train.policy.bundle import Bundle
from quakecd.train.policy.detector import Predictor
from quakecd.train.policy.policy import Pairs, Policy


def validate(bundle: Bundle, corpus: Corpus, limit: int, mesh: Mesh, *, head: bool) -> dict[str, float]:
    """Accumulated scores of generated masks, or the `head`'s F1, on at most `limit` evenly spread tiles."""
    if not (entries := spread([entry for entry in corpus.entries if entry.split == "val"], limit)):
        return {}
    pairs, change, known = map(np.stack, zip(*map(corpus.tile, entries), strict=True))
    if head:
        masks = in_batches(lambda pairs: _head_masks(bundle.policy, pairs), pairs, mesh)
        return {"head_f1": summarise(map(Counts.of, masks, change, known))["accumulated"]["f1"]}
    masks, status, _ = Predictor(bundle, mesh)(pairs)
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
