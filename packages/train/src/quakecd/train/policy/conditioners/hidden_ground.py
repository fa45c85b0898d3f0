"""Which leaves get no answer: those under thick cloud."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from quakecd.train.policy.conditioners.base import LeafLogits
from quakecd.train.policy.conditioners.hysteresis import LeafMask, Thresholds, hysteresis, peaks, within

type Grey = Float[Array, "batch images leaves leaves"]

CLOUD = 0.5, 0.9
"""Sand and snow seldom pass the second."""
CLOUD_RIM = 3
"""In leaves. So near to thick cloud, its ragged edge may cover a house."""
WHITE, GLARE = 250, 50
"""The grey of an overexposed leaf, and by how much its patch outshines the other date."""
HINT = 0.1
"""Overexposed cloud passes this chance of cloud somewhere, and overexposed sand seldom does."""
ROOF = 0.9
"""A draft marks more than this share of a white roof, and usually less of a white cloud."""
SURE = 5.0
"""The logit that overexposed cloud hides a leaf."""


def under_cloud(
    change: LeafLogits, thresholds: Thresholds, hidden: LeafLogits, built: LeafLogits, grey: Grey
) -> tuple[LeafLogits, LeafLogits]:
    """`change` and `hidden`, after hysteresis.

    A region that is sure only at a cloud's rim is hidden too, unless its building stands in the date with the cloud.
    """
    found = hysteresis(change, thresholds)
    is_clipped = overexposed_cloud(jax.nn.sigmoid(hidden) > HINT, found > 0, built, grey)
    hidden = jnp.where(is_clipped, SURE, hysteresis(hidden, jnp.array([CLOUD])))
    is_near = within(CLOUD_RIM, hidden, -jnp.inf, jax.lax.max) > 0
    lateness = within(CLOUD_RIM, (grey[:, -1] - grey[:, 0]) * (hidden > 0), 0.0, jax.lax.add)
    kept = hysteresis(change, thresholds, ~is_near | (lateness * built > 0))
    return kept, jnp.where((found > 0) & (kept <= 0), jnp.maximum(hidden, found), hidden)


def overexposed_cloud(seeds: LeafMask, marked: LeafMask, built: LeafLogits, grey: Grey) -> LeafMask:
    """Patches that are pure white in one date alone and hold one of `seeds`, unless marked as a roof in that date.

    Cloud that a sensor or a stretch clips has a hard edge and no texture, so the head finds only parts of it.
    """
    is_white, brightening = grey.max(1) > WHITE, grey[:, -1] - grey[:, 0]
    places = jnp.arange(1.0, is_white[0].size + 1).reshape(1, *is_white.shape[1:])
    patches = (peaks(places * is_white, is_white) * is_white).astype(jnp.int32)

    @jax.vmap
    def mean(values: Array, patches: Array) -> Array:
        zeros = jnp.zeros(places.size + 1)
        return zeros.at[patches].add(values)[patches] / zeros.at[patches].add(1)[patches]

    is_roof = mean(marked & (built * brightening >= 0), patches) > ROOF
    return is_white & (mean(seeds, patches) > 0) & (abs(mean(brightening, patches)) > GLARE) & ~is_roof
