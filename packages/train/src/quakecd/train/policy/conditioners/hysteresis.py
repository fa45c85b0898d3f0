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
type LeafMask = Bool[Array, "batch leaves leaves"]


def hysteresis(logits: LeafLogits, thresholds: Thresholds, seeds: LeafMask | bool = True) -> LeafLogits:
    """Logits that are positive in each region over the low threshold that passes the high one at one of `seeds`.

    Each is the lesser of a leaf's margin over the first and its region's margin over the second, so they still rank.

    >>> stripes = logit(jnp.tile(jnp.array([0.45, 0.9, 0.1, 0.7, 0.1]), (1, 5, 1)))
    >>> (hysteresis(stripes, jnp.array([[0.4, 0.8]]))[0, 0] > 0).tolist()
    [True, True, False, False, False]
    """
    edge, core = (jax.lax.stop_gradient(logits) - it[:, None, None] for it in logit(thresholds).T)
    return jnp.minimum(edge, peaks(jnp.where(seeds, core, -abs(core)), edge > 0))


def peaks(values: LeafLogits, regions: LeafMask) -> LeafLogits:
    """The greatest value in each leaf's region. A region's rim gets its peak too, so its edge does not move."""

    def spread(state: tuple[LeafLogits, Array]) -> tuple[LeafLogits, Array]:
        near = within(1, jnp.where(regions, most := state[0], -jnp.inf), -jnp.inf, jax.lax.max)
        return jnp.maximum(most, near), (near > most).any()

    return jax.lax.while_loop(lambda state: state[1], spread, (values, jnp.array(True)))[0]


def within(leaves: int, values: LeafLogits, start: float, join: Callable[[Array, Array], Array]) -> LeafLogits:
    """For each leaf, the values that lie within so many leaves of it, joined."""
    return jax.lax.reduce_window(values, start, join, (1, 2 * leaves + 1, 2 * leaves + 1), (1, 1, 1), "SAME")
