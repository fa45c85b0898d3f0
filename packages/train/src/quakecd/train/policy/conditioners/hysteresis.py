"""Two thresholds (Canny 1986): a low one for where a region ends, and a high one for whether it is there at all.

A real building or cloud is sure at its middle and unsure at its edge. One threshold shrinks it, or lets specks through.
"""

import jax
import jax.numpy as jnp
from jax.scipy.special import logit
from jaxtyping import Array, Bool, Float

from quakecd.train.policy.conditioners.base import LeafLogits

type Thresholds = Float[Array, "#batch 2"]
"""Probabilities, the low one first."""

CLOUD = 0.5, 0.9
"""Sand and snow seldom pass the second."""
CLOUD_RIM = 3
"""In leaves. So near to thick cloud, its ragged edge may make a house seem to come or go."""


def hysteresis(
    logits: LeafLogits, thresholds: Thresholds, seeds: Bool[Array, "batch leaves leaves"] | bool = True
) -> LeafLogits:
    """Logits that are positive in each region over the low threshold that passes the high one at one of `seeds`.

    Each is the lesser of a leaf's margin over the first and its region's margin over the second, so they still rank.

    >>> stripes = logit(jnp.tile(jnp.array([0.45, 0.9, 0.1, 0.7, 0.1]), (1, 5, 1)))
    >>> (hysteresis(stripes, jnp.array([[0.4, 0.8]]))[0, 0] > 0).tolist()
    [True, True, False, False, False]
    """
    edge, core = (logits - it[:, None, None] for it in logit(thresholds).T)

    def spread(_: int, peaks: LeafLogits) -> LeafLogits:
        """To each leaf from its neighbours in a region. A region's rim gets its peak too, so its edge does not move."""
        return jnp.maximum(peaks, _highest_within(jnp.where(edge > 0, peaks, -jnp.inf), 1))

    peaks = jnp.where(seeds, core, -abs(core))
    return jnp.minimum(edge, jax.lax.fori_loop(0, logits.shape[1], spread, peaks))


def under_cloud(change: LeafLogits, thresholds: Thresholds, hidden: LeafLogits) -> tuple[LeafLogits, LeafLogits]:
    """Both after hysteresis. A region that is sure only at the rim of a cloud is taken for hidden ground."""
    hidden = hysteresis(hidden, jnp.array([CLOUD]))
    kept = hysteresis(change, thresholds, _highest_within(hidden, CLOUD_RIM) <= 0)
    found = hysteresis(change, thresholds)
    return kept, jnp.where((found > 0) & (kept <= 0), jnp.maximum(hidden, found), hidden)


def _highest_within(logits: LeafLogits, leaves: int) -> LeafLogits:
    return jax.lax.reduce_window(logits, -jnp.inf, jax.lax.max, (1, 2 * leaves + 1, 2 * leaves + 1), (1, 1, 1), "SAME")
