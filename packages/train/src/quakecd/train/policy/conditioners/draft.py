"""The draft: a head predicts the mask from the tile features alone, and the decoder is shown that.

A trace is written before its mask, so it can only be true of that mask if the decoder knows what it will draw.
"""

import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, Real, UInt8

from quakecd.data.corpus.tiling import BUILT, REMOVED
from quakecd.train.models.layers import Linear
from quakecd.train.models.vit import space_to_depth
from quakecd.train.policy.conditioners.base import (
    Conditioner,
    Conditioning,
    Keys,
    Labels,
    Layout,
    LeafLogits,
    TileFeatures,
    by_leaf,
    cover,
    leaf_cross_entropy,
)
from quakecd.train.policy.conditioners.hysteresis import hysteresis, under_cloud
from quakecd.train.policy.conditioners.options import TileOptions
from quakecd.train.policy.conditioners.tile_features import TileConditioner
from quakecd.train.policy.prompt import Prompt

AREA_STEPS = np.sqrt([2, 6, 15, 40, 96, 240, 600, 1500])
"""In percent. Like the next two, they are part of what trained weights mean."""
MOSTLY, GREY_STEP = 2 / 3, 8
MEASUREMENTS = 1 + 9 + len(AREA_STEPS) + 1 + 2 + 2
NOISE = 0.7
"""In logits. It leaves the tokens unsure where the draft is, which is what edges are refined by."""
TYPE_WEIGHT, HIDDEN_WEIGHT = 0.3, 0.5
EVEN = 0.5, 0.5
"""Thresholds with which hysteresis changes nothing."""


class Draft(NamedTuple):
    change: LeafLogits
    """For each leaf, the logit that it changed."""
    built: LeafLogits
    """The logit that a change there is something built, not removed."""


class DraftConditioner(TileConditioner):
    shows_labels: ClassVar[bool] = True

    def __init__(self, options: TileOptions, layout: Layout, rngs: nnx.Rngs) -> None:
        super().__init__(options, layout, rngs)
        self.draft_head = DraftHead(self.channels, layout.leaves_per_tile, len(layout.targets) or 1, rngs)
        self.draft_feed = DraftFeed(layout.leaves_per_tile, layout.width, rngs)
        self.hidden_head = HiddenHead(self.channels, layout.leaves_per_tile, rngs) if options.hidden else None

    @property
    def judges(self) -> list[nnx.Module | None]:
        return [*super().judges, self.draft_head, self.hidden_head]

    def draft(self, tiles: TileFeatures, prompt: Prompt) -> Draft:
        """For a target that was taught no change types, `built` is 0."""
        has_types = jnp.array([target.kinds for target in self.layout.targets] or [False])
        change, built = self.draft_head(tiles, target := jnp.asarray(prompt.target))
        return Draft(change, built * has_types[target][:, None, None])

    def _decided(self, tiles: TileFeatures, prompt: Prompt) -> tuple[Draft, LeafLogits | None]:
        """The draft and the hidden ground, positive where they are to be marked."""
        draft, hidden = self.draft(tiles, prompt), None
        by_target = [self.options.hysteresis.get(target.name, EVEN) for target in self.layout.targets] or [EVEN]
        thresholds = jnp.array(by_target)[jnp.asarray(prompt.target)]
        if self.hidden_head:
            brightening = _brightening(jnp.asarray(prompt.images), draft.change.shape[1])
            change, hidden = under_cloud(draft.change, thresholds, self.hidden_head(tiles), draft.built, brightening)
        else:
            change = hysteresis(draft.change, thresholds) if self.options.hysteresis else draft.change
        return draft._replace(change=change), hidden

    def condition(
        self, tiles: TileFeatures, prompt: Prompt, labels: Labels | None = None, keys: Keys | None = None
    ) -> Conditioning:
        """With `labels` it is teacher forcing: the draft leans the true way, and the summary is the true mask's.

        Shown the draft's mistakes, a decoder learns to trust the tiles that it has written, and misses whole regions.
        """
        draft, hidden = jax.lax.stop_gradient(self._decided(tiles, prompt))
        leaves, types = draft.change > 0, draft.built
        if labels is not None:
            leaves = dataclasses.replace(self.layout.codec, height=prompt.side, width=prompt.side).leaves(labels.masks)
            types = jnp.subtract(*_type_covers(labels, leaves.shape[1]))
            noise = NOISE * jax.vmap(lambda key: jax.random.normal(key, leaves.shape[1:]))(keys)
            draft = draft._replace(change=jnp.where(leaves, 1, -1) * abs(draft.change) + noise)
        by_tile, summary = (
            self.draft_feed.by_tile(draft),
            self.draft_feed.summary(leaves, types, jnp.asarray(prompt.images)),
        )
        return Conditioning(by_tile.astype(tiles.dtype), summary.astype(tiles.dtype), built=draft.built, hidden=hidden)

    def leaf_logits(self, tiles: TileFeatures, prompt: Prompt) -> LeafLogits:
        return self.draft(tiles, prompt).change

    def leaf_losses(self, tiles: TileFeatures, prompt: Prompt, labels: Labels, weights: Array) -> Float[Array, "batch"]:
        """Against how much of each leaf changed or is hidden, and against the type of change where that is known."""
        change, built = self.draft(tiles, prompt)
        was_built, was_removed = _type_covers(labels, change.shape[1])
        likelihood = was_built * jax.nn.log_sigmoid(built) + was_removed * jax.nn.log_sigmoid(-built)
        losses = leaf_cross_entropy(change, cover(labels.masks, change.shape[1]), labels, weights)
        if self.hidden_head and labels.hidden is not None:
            hidden, alike = cover(labels.hidden, change.shape[1]), jnp.ones_like(weights)
            losses += HIDDEN_WEIGHT * leaf_cross_entropy(self.hidden_head(tiles), hidden, Labels(labels.hidden), alike)
        return losses - TYPE_WEIGHT * likelihood.mean((1, 2))

    def inherit(self, other: Conditioner) -> None:
        super().inherit(other)
        self.draft_head.grow(len(self.layout.targets) or 1)


def _type_covers(labels: Labels, leaves: int) -> list[Float[Array, "batch _ _"]]:
    """How much of each leaf was built, and how much removed."""
    types = jnp.zeros_like(labels.masks, jnp.int8) if labels.change_types is None else labels.change_types
    return [cover(jnp.equal(types, sign), leaves) for sign in (BUILT, REMOVED)]


class DraftHead(nnx.Module):
    """A linear head for each target. Change is read from the dates' sum and its type from their difference."""

    def __init__(self, channels: int, leaves_per_side: int, targets: int, rngs: nnx.Rngs) -> None:
        shape = targets, 2, leaves_per_side**2, channels
        self.weight = nnx.Param(0.1 * rngs.normal(shape) * channels**-0.5)
        self.bias = nnx.Param(jnp.full(targets, -2.0))
        self.side = leaves_per_side

    def __call__(self, tiles: TileFeatures, target: Int[Array, "batch"]) -> Draft:
        before, after = (tiles[:, date].astype(jnp.float32) for date in (0, -1))
        read = jnp.stack([(before + after) / 2, after - before])
        logits = jnp.einsum("kbrcd,bkld->kbrcl", read, self.weight[...].astype(jnp.float32)[target])
        change, built = (by_leaf(each, self.side) for each in logits)
        return Draft(change + self.bias[...][target][:, None, None], built)

    def grow(self, targets: int) -> None:
        """A new target starts as a copy of the last."""
        rows = np.minimum(np.arange(targets), self.bias.shape[0] - 1)
        self.weight, self.bias = nnx.Param(self.weight[...][rows]), nnx.Param(self.bias[...][rows])


class HiddenHead(nnx.Module):
    """One for all targets, and the same whichever date has the cloud."""

    def __init__(self, channels: int, leaves_per_side: int, rngs: nnx.Rngs) -> None:
        self.weight = nnx.Param(0.1 * rngs.normal((channels, leaves_per_side**2)) * channels**-0.5)
        self.bias = nnx.Param(jnp.full((), -3.0))
        self.side = leaves_per_side

    def __call__(self, tiles: TileFeatures) -> LeafLogits:
        weight, bias = (it[...].astype(jnp.float32) for it in (self.weight, self.bias))
        return by_leaf(tiles.astype(jnp.float32).mean(1) @ weight + bias, self.side)


class DraftFeed(nnx.Module):
    def __init__(self, leaves_per_side: int, width: int, rngs: nnx.Rngs) -> None:
        self.leaves = Linear(2 * leaves_per_side**2, width, (None, "embed"), rngs, bias=False)
        self.whole = Linear(MEASUREMENTS, width, (None, "embed"), rngs, bias=False)
        for linear in (self.leaves, self.whole):
            linear.weight[...] *= 2 * width**-0.5  # To the size of a token's embedding.
        self.side = leaves_per_side

    def by_tile(self, draft: Draft) -> Float[Array, "batch tiles width"]:
        """For the tokens that describe each tile. One curve keeps how sure the draft is, and one which way it leans."""
        curves = jnp.stack([jnp.tanh(draft.change / 4), jax.nn.sigmoid(2 * draft.change)], axis=-1)
        return jax.lax.collapse(self.leaves(space_to_depth(curves, self.side)), 1, 3)

    def summary(
        self,
        leaves: Bool[Array, "batch rows columns"],
        types: Real[Array, "batch rows columns"],
        images: UInt8[Array, "batch images side side 3"],
    ) -> Float[Array, "batch width"]:
        """For the tokens of the trace."""
        return self.whole(measurements(leaves, types, images))


def measurements(
    leaves: Bool[Array, "batch rows columns"],
    types: Real[Array, "batch rows columns"],
    images: UInt8[Array, "batch images side side 3"],
) -> Float[Array, "batch measurements"]:
    """Whether, where, how much and what type, each as soft steps."""
    batch, side, _ = leaves.shape
    leaf, changed = images.shape[2] // side, leaves.astype(jnp.float32)
    count = jnp.maximum(changed.sum((1, 2)), 1)[:, None]
    thirds = np.eye(3, dtype=np.float32)[3 * np.arange(side * leaf) // (side * leaf)].reshape(side, leaf, 3).mean(1)
    ninths = jnp.einsum("brc,ri,cj->bij", changed, thirds, thirds).reshape(batch, 9)
    built, removed, shift = (
        (changed * values).sum((1, 2))[:, None] / count for values in (types > 0, types < 0, _brightening(images, side))
    )
    has_types = built + removed > 0
    parts = [
        jnp.full((batch, 1), 2.0),
        3 * (ninths / jnp.maximum(ninths.max(-1, keepdims=True), 1e-6)) ** 8,
        _steps(jnp.log(100 * count / side**2), np.log(AREA_STEPS), 0.1),
        2.0 * has_types,
        has_types * _steps(built, np.array([1 - MOSTLY, MOSTLY]), 0.05),
        ~has_types * _steps(shift, np.array([-GREY_STEP, GREY_STEP]), 2),
    ]
    return jnp.concatenate(parts, axis=-1) * leaves.any((1, 2))[:, None]


def _brightening(images: UInt8[Array, "batch images side side 3"], leaves: int) -> LeafLogits:
    """Each leaf's later grey, less its earlier."""
    leaf = images.shape[2] // leaves
    grey = images.astype(jnp.float32).reshape(len(images), -1, leaves, leaf, leaves, leaf * 3).mean((3, 5))
    return grey[:, -1] - grey[:, 0]


def _steps(values: Float[Array, "batch 1"], edges: np.ndarray, width: float) -> Float[Array, "batch edges"]:
    return jnp.tanh((values - edges[None]) / width)
