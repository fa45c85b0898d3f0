"""Supervised fine-tuning: the next-token loss on the answer."""

import dataclasses
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from quakecd.train.policy.phases import Phases
from quakecd.train.policy.policy import Policy
from quakecd.train.policy.settings import Decoding, PolicySettings
from quakecd.train.runtime.stage import Batch, Stage, Step, Weight
from quakecd.train.runtime.update import Frozen, Learner, Metrics, update
from quakecd.train.stages.leaves import leaf_losses

BUCKETS = 4


class Examples(NamedTuple):
    batch: Batch
    answers: Int[Array, "batch length"]
    weights: Float[Array, "batch length"]
    """Each token's share of the whole batch's loss."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sft(Stage):
    kind: Literal["sft"] = "sft"
    leaf_weight: Weight = 0.0

    def check(self, policy: PolicySettings) -> None:
        super().check(policy)
        if self.leaf_weight and not policy.tiles.head:
            raise ValueError("leaf_weight needs tiles.head=true")

    def decoding(self, policy: PolicySettings) -> Decoding:
        return dataclasses.replace(policy.decoding, trace_budget=0)

    def phases(self, policy: Policy, side: int) -> Phases:
        """The loss is over all that a free sampler could say, so the model learns the grammar too."""
        return policy.phases(side, dataclasses.replace(self.decoding(policy.settings), constrained=False))

    def loss(self, policy: Policy, examples: Examples) -> tuple[Array, Metrics]:
        pairs, masks = examples.batch
        context = policy.read(pairs)
        log_probs = policy.log_probs(context, examples.answers[:, None], self.phases(policy, masks.shape[-1]))
        token_loss = -(log_probs[:, 0] * examples.weights).sum()
        if not self.leaf_weight:
            return token_loss, {}
        leaf_loss = leaf_losses(policy, context.sight, masks).sum() / self.batch
        return token_loss + self.leaf_weight * leaf_loss, {"token_loss": token_loss, "leaf_loss": leaf_loss}

    def step(self, optimizer: optax.GradientTransformation) -> Step:
        @jax.jit
        def write(weights: Learner, frozen: Frozen, batch: Batch) -> tuple[Array, Array]:
            phases = self.phases(frozen.policy(weights.weights), batch.masks.shape[-1])
            answers = write_answers(phases, batch)
            return answers, bucket(phases, (answers != phases.tokens.pad).sum(-1).max())

        @jax.jit(static_argnames="length", donate_argnames="learner")
        def learn(
            learner: Learner, frozen: Frozen, batch: Batch, answers: Array, length: int
        ) -> tuple[Learner, Metrics]:
            spoken = answers[:, :length] != frozen.policy(learner.weights).tokens.pad
            examples = Examples(batch, answers[:, :length], spoken / jnp.maximum(spoken.sum(), 1))
            learner, metrics = update(self.loss, learner, frozen, examples, optimizer, self.microbatches)
            return learner, metrics | {"over_budget": (~spoken[:, 0]).sum(), "answer_length": spoken.sum(-1).mean()}

        def step(learner: Learner, frozen: Frozen, batch: Batch, key: PRNGKeyArray) -> tuple[Learner, Metrics]:
            answers, length = write(learner, frozen, batch)  # The length is the global batch's, so all hosts agree.
            return learn(learner, frozen, batch, answers, int(length))

        return step


def write_answers(phases: Phases, batch: Batch) -> Int[Array, "batch length"]:
    """Each mask's ids and the end token. An answer over the budget is all padding: none is ever cut."""
    symbols = phases.codec.encode(batch.masks)
    lengths = (symbols != 0).sum(-1, keepdims=True)
    ids = phases.tokens.vocabulary.to_ids(jnp.pad(symbols, [(0, 0), (0, 1)])[:, : phases.length])
    ids = jnp.where(jnp.arange(phases.length)[None] == lengths, phases.tokens.end, ids)
    return jnp.where(lengths <= phases.mask_budget, ids, phases.tokens.pad)


def bucket(phases: Phases, length: Int[Array, ""]) -> Int[Array, ""]:
    """The least of a few fixed lengths that holds `length`. Each is compiled once."""
    size = max(32, -(-phases.length // BUCKETS))
    return jnp.minimum(-(-jnp.maximum(length, 1) // size) * size, phases.length)
