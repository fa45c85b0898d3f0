"""Our extra first step: teaching the layers below the decoder to find change, through a conditioner's head alone."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from quakecd.train.method.batch import Batch
from quakecd.train.policy.conditioners.base import TileFeatures, cover
from quakecd.train.policy.policy import Policy


def leaf_losses(policy: Policy, tiles: TileFeatures, batch: Batch) -> Float[Array, "batch"]:
    """The head's mean cross-entropy over leaves, with change weighted as each example's target says."""
    weights = jnp.array([target.change_weight for target in policy.settings.targets] or [1.0], jnp.float32)
    return policy.conditioner.leaf_losses(tiles, batch.prompt, batch.labels, weights[batch.prompt.target])


def with_pseudo_labels(batch: Batch, start: Policy | None) -> Batch:
    """Holds unknown ground to what the `start` model's head says, if one is given.

    Taught only the few polygons of a review, a head would mark ever more around them.
    """
    if start is None or batch.labels.known is None or not start.settings.tiles.has_head:
        return batch
    tiles, labels = start.tile_features(batch.prompt), batch.labels
    logits = start.conditioner.leaf_logits(tiles, batch.prompt)
    unknown = cover(jnp.logical_not(batch.labels.known), logits.shape[1])
    if labels.hidden is not None and (hidden := start.conditioner.condition(tiles, batch.prompt).hidden) is not None:
        leaf = start.codec.leaf  # Real cloud in the imagery stays cloud.
        real = (hidden > 0).repeat(leaf, 1).repeat(leaf, 2) & jnp.logical_not(batch.labels.known)
        labels = labels._replace(hidden=real | labels.hidden)
    return batch._replace(labels=labels._replace(pseudo_labels=unknown * jax.nn.sigmoid(logits)))
