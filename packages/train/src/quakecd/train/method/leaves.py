"""Our extra first step: teaching the layers below the decoder to find change, through the leaf head alone."""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int8, PRNGKeyArray

from quakecd.data.corpus.tiling import BUILT, REMOVED
from quakecd.train.method.stage import Batch, PolicyTraining, Positive, Step, StepShape
from quakecd.train.method.update import Frozen, Learner, Metrics, gradient_of, update
from quakecd.train.method.workload import Work, Workload
from quakecd.train.policy.draft import Draft
from quakecd.train.policy.parts import Part
from quakecd.train.policy.policy import Find, Policy
from quakecd.train.policy.settings import PolicySettings
from quakecd.train.policy.tile_layers import TileFeatures

ALARM_WEIGHT, KIND_WEIGHT = 0.2, 0.3


def draft_losses(
    draft: Draft,
    masks: Bool[Array, "batch side side"],
    kinds: Int8[Array, "batch side side"],
    weights: Float[Array, "#batch"],
    guesses: Float[Array, "batch rows columns"] | None = None,
) -> Float[Array, "batch"]:
    """Cross-entropy against how much of each leaf changed, and against the kind of change where that is known.

    `weights` are of change against its absence. A larger one buys recall with precision.
    """
    changed = _leaf_cover(masks, draft.change.shape[1]) + (0 if guesses is None else guesses)
    built, removed = kind_covers(kinds, draft.change.shape[1])
    likelihood = weights[:, None, None] * changed * jax.nn.log_sigmoid(draft.change)
    likelihood += (1 - changed) * jax.nn.log_sigmoid(-draft.change)
    likelihood += KIND_WEIGHT * (built * jax.nn.log_sigmoid(draft.built) + removed * jax.nn.log_sigmoid(-draft.built))
    return -likelihood.mean((1, 2))


def with_guesses(batch: Batch, frozen: Frozen) -> Batch:
    """Taught only a few polygons, a head marks ever more around them. So unknown ground is held to its first guess."""
    if batch.known is None:
        return batch
    policy = frozen.model(frozen.reference)
    if not policy.settings.tiles.has_head:
        return batch
    logits = head_logits(policy, policy.encode_images(batch.pairs, batch.features)[1], batch.find)
    return batch._replace(guesses=_leaf_cover(~batch.known, logits.shape[1]) * jax.nn.sigmoid(logits))


def head_logits(policy: Policy, tiles: TileFeatures, find: Find) -> Float[Array, "batch leaves leaves"]:
    return policy.leaf_head(tiles) if policy.leaf_head else policy.draft(tiles, find).change


def kind_covers(kinds: Int8[Array, "batch side side"], leaves: int) -> list[Float[Array, "batch _ _"]]:
    """How much of each leaf was built, and how much removed."""
    return [_leaf_cover(kinds == kind, leaves) for kind in (BUILT, REMOVED)]


def _leaf_cover(masks: Bool[Array, "batch side side"], leaves: int) -> Float[Array, "batch {leaves} {leaves}"]:
    return masks.reshape(len(masks), leaves, -1, leaves, masks.shape[1] // leaves).mean((2, 4))


def leaf_losses(
    policy: Policy, tiles: TileFeatures, batch: Batch, change_weights: Mapping[str, float]
) -> Float[Array, "batch"]:
    """The head's mean cross-entropy against the leaves that the answer must spell; and any summary's, tile by tile."""
    masks = batch.masks
    if policy.draft_head:
        weights = jnp.array([change_weights.get(target.name, 1.0) for target in policy.settings.targets] or [1.0])
        weights = weights[:1] if batch.find is None else weights[batch.find]
        return draft_losses(policy.draft(tiles, batch.find), masks, batch.known_kinds, weights, batch.guesses)
    assert policy.leaf_head is not None
    leaves = policy.settings.dialect.codec(masks.shape[-1]).leaves(masks).astype(jnp.float32)
    leaves = leaves if batch.guesses is None else jnp.minimum(leaves + batch.guesses, 1)
    losses = optax.sigmoid_binary_cross_entropy(policy.leaf_head(tiles), leaves).mean((1, 2))
    if policy.scene_summary is None:
        return losses
    _, rows, columns = (alarms := policy.scene_summary.alarms(tiles)).shape
    changed = leaves.reshape(len(masks), rows, -1, columns, policy.leaf_head.side).max((2, 4))
    return losses + ALARM_WEIGHT * optax.sigmoid_binary_cross_entropy(alarms, changed).mean((1, 2))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Leaves(PolicyTraining):
    chooses_by: ClassVar[str] = "head_f1"
    trains_answers: ClassVar[bool] = False
    takes_reviews: ClassVar[bool] = True

    kind: Literal["leaves"] = "leaves"
    trains: tuple[Part, ...] = ("vision",)
    change_weights: dict[str, Positive] = dataclasses.field(default_factory=dict, hash=False)

    def check(self, policy: PolicySettings) -> None:
        super().check(policy)
        if not policy.tiles.has_head or self.trains not in (("vision",), ("tiles",)):
            raise ValueError(
                "it needs tiles.head=true or tiles.draft=true, and trains only 'vision' or only 'tiles'. "
                "Set its steps to 0 to skip it"
            )

    def shape(self, policy: Policy) -> StepShape:
        return StepShape(answers=0, length=0)

    def work(self, load: Workload, length: float) -> Work:
        return Work(load.prompt - load.text_tokens, load.encode_images(self.trains))

    def step(self, optimizer: optax.GradientTransformation) -> Step:
        def loss(policy: Policy, batch: Batch) -> tuple[Array, Metrics]:
            _, tiles = policy.encode_images(batch.pairs, batch.features)
            return leaf_losses(policy, tiles, batch, self.change_weights).sum() / self.batch, {}

        @jax.jit(donate_argnames="learner")
        def step(learner: Learner, frozen: Frozen, batch: Batch, key: PRNGKeyArray) -> tuple[Learner, Metrics]:
            batch = with_guesses(batch, frozen)
            return update(gradient_of(loss, learner.weights, frozen), learner, batch, optimizer, self.microbatches)

        return step
