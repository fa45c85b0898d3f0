"""Supervised fine-tuning: the next-token loss on the answer."""

import dataclasses
import functools
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from quakecd.train.method.leaves import leaf_losses
from quakecd.train.method.stage import Batch, PolicyTraining, Share, Step, Tracing, Weight
from quakecd.train.method.update import Frozen, Learner, Metrics, gradient_of, update
from quakecd.train.method.workload import Work, Workload
from quakecd.train.policy.grammar import Phases
from quakecd.train.policy.policy import Pairs, Policy
from quakecd.train.policy.settings import PolicySettings
from quakecd.train.policy.tokens import NO_TOKEN

BUCKETS = 8


class Written(NamedTuple):
    ids: Int[Array, "batch length"]
    taught: Bool[Array, "batch length"]
    """The tokens that enter the loss."""


class Examples(NamedTuple):
    pairs: Pairs
    masks: Bool[Array, "batch side side"]
    answers: Int[Array, "batch length"]
    weights: Float[Array, "batch length"]
    """Each token's share of the whole batch's loss."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sft(PolicyTraining):
    kind: Literal["sft"] = "sft"
    target: Literal["mask", "trace_and_mask"] = "mask"
    trace_dropout: Share = 0.0
    trace_swap: Share = 0.0
    expects_teacher: bool = False
    leaf_weight: Weight = 0.0

    def check(self, policy: PolicySettings) -> None:
        super().check(policy)
        if self.leaf_weight and not policy.tiles.head:
            raise ValueError("leaf_weight needs tiles.head=true")
        if self.tracing() and not policy.decoding.trace_budget:
            raise ValueError("its target has a trace, so decoding.trace_budget must be above 0")
        if self.trace_dropout + self.trace_swap >= 1:
            raise ValueError("trace_dropout and trace_swap must add up to less than 1, or no trace is learned")

    def tracing(self) -> Tracing | None:
        return None if self.target == "mask" else Tracing(self.trace_dropout, self.trace_swap, self.expects_teacher)

    def writes_trace(self, before: bool) -> bool:
        return self.tracing() is not None

    def work(self, load: Workload, length: float) -> Work:
        return load.read(1, length, self.trains)

    def phases(self, policy: Policy, side: int) -> Phases:
        """The loss is over all that a free sampler could say, so the model learns the grammar too."""
        return policy.phases(side, policy.settings.decoding.held(False))

    def loss(self, policy: Policy, examples: Examples) -> tuple[Array, Metrics]:
        pairs, masks = examples.pairs, examples.masks
        context = policy.read(pairs)
        log_probs = policy.log_probs(context, examples.answers[:, None], self.phases(policy, masks.shape[-1]))
        token_loss = -(log_probs[:, 0] * examples.weights).sum()
        if not self.leaf_weight:
            return token_loss, {}
        leaf_loss = leaf_losses(policy, context.sight, masks).sum() / self.batch
        return token_loss + self.leaf_weight * leaf_loss, {"token_loss": token_loss, "leaf_loss": leaf_loss}

    def learn(
        self,
        optimizer: optax.GradientTransformation,
        learner: Learner,
        frozen: Frozen,
        batch: Batch,
        written: Written,
        length: int,
    ) -> tuple[Learner, Metrics]:
        ids, taught = (array[:, :length] for array in written)
        examples = Examples(batch.pairs, batch.masks, ids, taught / jnp.maximum(taught.sum(), 1))
        return update(gradient_of(self.loss, learner.weights, frozen), learner, examples, optimizer, self.microbatches)

    def step(self, optimizer: optax.GradientTransformation) -> Step:
        @jax.jit
        def write(learner: Learner, frozen: Frozen, batch: Batch) -> tuple[Written, Array, Metrics]:
            phases = self.phases(frozen.model(learner.weights), batch.masks.shape[-1])
            written = write_answers(phases, batch)
            lengths = (written.ids != phases.tokens.pad).sum(-1)
            metrics = {"answer_length": lengths.mean(), "masks_over_budget": (lengths == 0).sum()}
            metrics["traces_over_budget"] = (batch.own_trace & (batch.traces[:, -1:] != NO_TOKEN).all(-1)).sum()
            return written, bucket(phases, lengths.max()), metrics

        learn = jax.jit(functools.partial(self.learn, optimizer), static_argnums=4, donate_argnums=0)

        def step(learner: Learner, frozen: Frozen, batch: Batch, key: PRNGKeyArray) -> tuple[Learner, Metrics]:
            written, length, seen = write(learner, frozen, batch)  # The length is the global batch's: all hosts agree.
            learner, metrics = learn(learner, frozen, batch, written, int(length))
            return learner, metrics | seen

        return step


def write_answers(phases: Phases, batch: Batch) -> Written:
    """Nothing is ever cut: a trace over its budget is left out, and a mask over its budget leaves no answer."""
    tokens, symbols = phases.tokens, phases.codec.encode(batch.masks)

    def column(token: int) -> Int[Array, "batch 1"]:
        return jnp.full((len(symbols), 1), token)

    ids = jnp.concatenate([tokens.vocabulary.to_ids(symbols[:, : phases.mask_budget]), column(tokens.end)], axis=1)
    taught = ids != tokens.pad
    if phases.decoding.trace_budget:
        has_trace = (batch.traces[:, :1] != NO_TOKEN) & (batch.traces[:, -1:] == NO_TOKEN)
        trace = jnp.concatenate([column(tokens.think), batch.traces[:, :-1], column(tokens.end_think)], axis=1)
        trace = jnp.where(has_trace & (trace != NO_TOKEN), trace, tokens.pad)
        # A stranger's trace is only read. And the model is never taught to open with <seg>, skipping the trace.
        taught = jnp.concatenate([(trace != tokens.pad) & batch.own_trace[:, None], has_trace, taught[:, 1:]], axis=1)
        ids = jnp.concatenate([trace, ids], axis=1)

    packed = jnp.argsort(ids == tokens.pad, axis=1, stable=True)
    ids, taught = (jnp.take_along_axis(array, packed, axis=1) for array in (ids, taught))
    fits = (symbols != 0).sum(-1, keepdims=True) <= phases.mask_budget
    return Written(jnp.where(fits, ids, tokens.pad), taught & fits)


def bucket(phases: Phases, length: Int[Array, ""]) -> Int[Array, ""]:
    """The least of a few fixed lengths that holds `length`. Each is compiled once."""
    size = max(32, -(-phases.length // BUCKETS))
    return jnp.minimum(-(-jnp.maximum(length, 1) // size) * size, phases.length)
