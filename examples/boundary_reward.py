"""Adds a reward for outlines to GRPO, with no change to the package.

python examples/boundary_reward.py RECIPE DATA RUN [key=value ...]
"""

import sys

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from quakecd.train import RewardTerm, Rollout, train

TOLERANCE = 4
"""In pixels: half a leaf."""


def widen(mask: Bool[Array, "side side"], pixels: int) -> Bool[Array, "side side"]:
    return jax.lax.reduce_window(mask, False, jax.lax.bitwise_or, (2 * pixels + 1,) * 2, (1, 1), "SAME")


def boundary_f1(rollout: Rollout) -> Float[Array, ""]:
    """The F1 of the outlines, where a pixel counts if the other outline is near. 0 if either mask is empty."""
    ours, true = (mask & widen(~mask & rollout.known, 1) & rollout.known for mask in (rollout.mask, rollout.true_mask))
    precision = (ours & widen(true, TOLERANCE)).sum() / jnp.maximum(ours.sum(), 1)
    recall = (true & widen(ours, TOLERANCE)).sum() / jnp.maximum(true.sum(), 1)
    return 2 * precision * recall / jnp.maximum(precision + recall, 1e-9)


BOUNDARY = RewardTerm("boundary", boundary_f1, weight=0.25)

if __name__ == "__main__":
    recipe, data, run, *overrides = sys.argv[1:]
    print(train(recipe, data, run, overrides=overrides, rewards=[BOUNDARY]))
