"""Two thresholds (Canny 1986): a low one for where a region ends, and a high one for whether it is there at all.

A real building or cloud is sure at its middle and unsure at its edge. One threshold shrinks it, or lets specks through.
"""

from collections.abc import Callable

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
"""In leaves. So near to thick cloud, its ragged edge may cover a house."""


def hysteresis(
    logits: LeafLogits, thresholds: Thresholds, seeds: Bool[Array, "batch leaves leaves"] | bool = True
) -> LeafLogits:
    """Logits that are positive in each region over the low threshold that passes the high one at one of `seeds`.

    Each is the lesser of a leaf's margin over the first and its region's margin over the second, so they still rank.

    >>> stripes = logit(jnp.tile(jnp.array([0.45, 0.9, 0.1, 0.7, 0.1]), (1, 5, 1)))
    >>> (hysteresis(stripes, jnp.array([[0.4, 0.8]]))[0, 0] > 0).tolist()
    [True, True, False, False, False]
    """
    edge, core = (jax.lax.stop_gradient(logits) - it[:, None, None] for it in logit(thresholds).T)

    def spread(state: tuple[LeafLogits, Array]) -> tuple[LeafLogits, Array]:
        """To each leaf from its neighbours in a region. A region's rim gets its peak too, so its edge does not move."""
        near = _within(1, jnp.where(edge > 0, peaks := state[0], -jnp.inf), -jnp.inf, jax.lax.max)
        return jnp.maximum(peaks, near), (near > peaks).any()

    start = jnp.where(seeds, core, -abs(core)), jnp.array(True)
    return jnp.minimum(edge, jax.lax.while_loop(lambda state: state[1], spread, start)[0])


def under_cloud(
    change: LeafLogits, thresholds: Thresholds, hidden: LeafLogits, built: LeafLogits, brightening: LeafLogits
) -> tuple[LeafLogits, LeafLogits]:
    """`change` and `hidden`, after hysteresis. `brightening` is each leaf's later grey less its earlier.

    A region that is sure only at a cloud's rim is hidden too, unless its building stands in the date with the cloud.
    """
    hidden = hysteresis(hidden, jnp.array([CLOUD]))
    is_near = _within(CLOUD_RIM, hidden, -jnp.inf, jax.lax.max) > 0
    lateness = _within(CLOUD_RIM, brightening * (hidden > 0), 0.0, jax.lax.add)
    kept, found = hysteresis(change, thresholds, ~is_near | (lateness * built > 0)), hysteresis(change, thresholds)
    return kept, jnp.where((found > 0) & (kept <= 0), jnp.maximum(hidden, found), hidden)


def _within(leaves: int, values: LeafLogits, start: float, join: Callable[[Array, Array], Array]) -> LeafLogits:
    return jax.lax.reduce_window(values, start, join, (1, 2 * leaves + 1, 2 * leaves + 1), (1, 1, 1), "SAME")
