"""Our extra first step: teaching the layers below the decoder to find change, through the leaf head alone."""

import dataclasses
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from quakecd.train.method.stage import Batch, PolicyTraining, Step, StepShape
from quakecd.train.method.update import Frozen, Learner, Metrics, gradient_of, update
from quakecd.train.method.workload import Work, Workload
from quakecd.train.policy.parts import Part
from quakecd.train.policy.policy import Policy
from quakecd.train.policy.settings import PolicySettings
from quakecd.train.policy.tile_layers import TileFeatures

ALARM_WEIGHT = 0.2


def leaf_losses(policy: Policy, tiles: TileFeatures, masks: Bool[Array, "batch side side"]) -> Float[Array, "batch"]:
    """The head's mean cross-entropy against the leaves that the answer must spell; and any summary's, tile by tile."""
    assert policy.leaf_head is not None
    leaves = policy.settings.dialect.codec(masks.shape[-1]).leaves(masks).astype(jnp.float32)
    losses = optax.sigmoid_binary_cross_entropy(policy.leaf_head(tiles), leaves).mean((1, 2))
    if policy.scene_summary is None:
        return losses
    batch, rows, columns = (alarms := policy.scene_summary.alarms(tiles)).shape
    changed = leaves.reshape(batch, rows, -1, columns, policy.leaf_head.side).max((2, 4))
    return losses + ALARM_WEIGHT * optax.sigmoid_binary_cross_entropy(alarms, changed).mean((1, 2))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Leaves(PolicyTraining):
    chooses_by: ClassVar[str] = "head_f1"
    trains_answers: ClassVar[bool] = False

    kind: Literal["leaves"] = "leaves"
    trains: tuple[Part, ...] = ("vision",)

    def check(self, policy: PolicySettings) -> None:
        super().check(policy)
        if not policy.tiles.head or self.trains not in (("vision",), ("tiles",)):
            raise ValueError(
                "it needs tiles.head=true, and trains only 'vision' or only 'tiles'. Set its steps to 0 to skip it"
            )

    def shape(self, policy: Policy) -> StepShape:
        return StepShape(answers=0, length=0)

    def work(self, load: Workload, length: float) -> Work:
        return Work(load.prompt - load.text_tokens, load.encode_images(self.trains))

    def step(self, optimizer: optax.GradientTransformation) -> Step:
        def loss(policy: Policy, batch: Batch) -> tuple[Array, Metrics]:
            _, tiles = policy.encode_images(batch.pairs, batch.features)
            return leaf_losses(policy, tiles, batch.masks).sum() / self.batch, {}

        @jax.jit(donate_argnames="learner")
        def step(learner: Learner, frozen: Frozen, batch: Batch, key: PRNGKeyArray) -> tuple[Learner, Metrics]:
            return update(gradient_of(loss, learner.weights, frozen), learner, batch, optimizer, self.microbatches)

        return step
