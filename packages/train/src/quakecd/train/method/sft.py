"""Step 1, supervised fine-tuning: the next-token loss on the true answer."""

import dataclasses
import functools
from typing import ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from quakecd.codec.alphabet import NEWLINE, TILE
from quakecd.train.method.leaves import kind_covers, leaf_losses, with_guesses
from quakecd.train.method.stage import Batch, PolicyTraining, Share, Step, Tracing, Weight
from quakecd.train.method.update import Frozen, Learner, Metrics, gradient_of, update
from quakecd.train.method.workload import Work, Workload
from quakecd.train.policy.grammar import AnswerGrammar
from quakecd.train.policy.policy import Context, Policy
from quakecd.train.policy.settings import PolicySettings
from quakecd.train.policy.tokens import NO_TOKEN

BUCKETS, STEPS_A_BUCKET = 8, 150
"""A short stage has fewer lengths, since one more would take longer to compile than it saves."""
DRAFT_NOISE = 0.7
"""In logits. It leaves the tokens unsure where the draft is, which is what edges are refined by."""


def sft_loss(log_probs: Float[Array, "*batch length"], token_mask: Bool[Array, "*batch length"]) -> Float[Array, ""]:
    """The mean of `-log p(token)` over all the tokens in `token_mask`; 0 if there are none.

    >>> print(sft_loss(jnp.array([[-1.0, -3.0, -9.0]]), jnp.array([[True, True, False]])))
    2.0
    """
    return -log_probs.sum(where=token_mask) / jnp.maximum(token_mask.sum(), 1)


class Targets(NamedTuple):
    """True answers, as tokens."""

    ids: Int[Array, "batch length"]
    loss_mask: Bool[Array, "batch length"]


class Examples(NamedTuple):
    batch: Batch
    ids: Int[Array, "batch length"]
    weights: Float[Array, "batch length"]
    """Each token's share of the whole batch's loss."""
    noise: Float[Array, "batch leaves leaves"] | None = None
    """For a policy's draft."""


def encode_targets(
    grammar: AnswerGrammar,
    masks: Bool[Array, "batch side side"],
    traces: Int[Array, "batch slots"],
    own_trace: Bool[Array, "batch"],
) -> Targets:
    """Nothing is cut: a trace that fills its last slot is left out, and a mask over its budget leaves no answer."""
    tokens, symbols = grammar.tokens, grammar.codec.encode(masks)

    def column(token: int) -> Int[Array, "batch 1"]:
        return jnp.full((len(symbols), 1), token)

    ids = jnp.concatenate([tokens.vocabulary.to_ids(symbols[:, : grammar.mask_budget]), column(tokens.end)], axis=1)
    loss_mask = ids != tokens.pad
    if grammar.writes_trace:
        has_trace = (traces[:, :1] != NO_TOKEN) & (traces[:, -1:] == NO_TOKEN)
        trace = jnp.concatenate([column(tokens.think), traces[:, :-1], column(tokens.end_think)], axis=1)
        trace = jnp.where(has_trace & (trace != NO_TOKEN), trace, tokens.pad)
        # A trace swapped in from another pair is context, with no loss on it. An opening <seg> has no loss either,
        # or the model would learn to skip its trace.
        learned = (trace != tokens.pad) & own_trace[:, None]
        loss_mask = jnp.concatenate([learned, has_trace, loss_mask[:, 1:]], axis=1)
        ids = jnp.concatenate([trace, ids], axis=1)

    padding_last = jnp.argsort(ids == tokens.pad, axis=1, stable=True)
    ids, loss_mask = (jnp.take_along_axis(array, padding_last, axis=1) for array in (ids, loss_mask))
    fits = (symbols != 0).sum(-1, keepdims=True) <= grammar.mask_budget
    return Targets(jnp.where(fits, ids, tokens.pad), loss_mask & fits)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sft(PolicyTraining):
    takes_reviews: ClassVar[bool] = True

    kind: Literal["sft"] = "sft"
    target: Literal["mask", "trace_and_mask"] = "mask"
    trace_dropout: Share = 0.0
    trace_swap: Share = 0.0
    expects_teacher: bool = False
    leaf_weight: Weight = 0.0

    def check(self, policy: PolicySettings) -> None:
        super().check(policy)
        if self.leaf_weight and not policy.tiles.has_head:
            raise ValueError("leaf_weight needs tiles.head=true or tiles.draft=true")
        if self.tracing and not policy.decoding.trace_budget:
            raise ValueError("its target has a trace, so decoding.trace_budget must be above 0")
        if self.trace_dropout + self.trace_swap >= 1:
            raise ValueError("trace_dropout and trace_swap must add up to less than 1, or no trace is learned")

    @property
    def tracing(self) -> Tracing | None:
        return None if self.target == "mask" else Tracing(self.trace_dropout, self.trace_swap, self.expects_teacher)

    def writes_trace(self, before: bool) -> bool:
        return self.tracing is not None

    def work(self, load: Workload, length: float) -> Work:
        return load.forward(1, length, self.trains)

    def loss(self, policy: Policy, examples: Examples) -> tuple[Array, Metrics]:
        """It is over all that a free sampler could say, so the model learns the grammar too."""
        batch, ids, weights, noise = examples
        context, grammar = policy.prefill(batch.pairs, batch.features, batch.find), _free_grammar(policy, batch)
        context = context if noise is None else _with_true_draft(policy, context, batch, noise)
        token_loss = sft_loss(policy.log_probs(context, ids[:, None], grammar)[:, 0], weights > 0) * weights.sum()
        if not self.leaf_weight:
            return token_loss, {}
        leaf_loss = leaf_losses(policy, context.tiles, batch, {}).sum() / self.batch
        return token_loss + self.leaf_weight * leaf_loss, {"token_loss": token_loss, "leaf_loss": leaf_loss}

    def learn(
        self,
        optimizer: optax.GradientTransformation,
        learner: Learner,
        frozen: Frozen,
        batch: Batch,
        targets: Targets,
        length: int | None,
        key: PRNGKeyArray,
    ) -> tuple[Learner, Metrics]:
        ids, loss_mask = (array[:, :length] for array in targets)
        settings, noise = frozen.model(learner.weights).settings, None
        if settings.tiles.draft:
            leaves = batch.masks.shape[1] // settings.dialect.leaf
            noise = DRAFT_NOISE * jax.random.normal(key, (len(ids), leaves, leaves))
        examples = Examples(with_guesses(batch, frozen), ids, loss_mask / jnp.maximum(loss_mask.sum(), 1), noise)
        return update(gradient_of(self.loss, learner.weights, frozen), learner, examples, optimizer, self.microbatches)

    def step(self, optimizer: optax.GradientTransformation) -> Step:
        buckets = BUCKETS if self.steps is None else min(self.steps // STEPS_A_BUCKET + 2, BUCKETS)
        prepare = jax.jit(functools.partial(_prepare, buckets=buckets))
        learn = jax.jit(functools.partial(self.learn, optimizer), static_argnums=4, donate_argnums=0)

        def step(learner: Learner, frozen: Frozen, batch: Batch, key: PRNGKeyArray) -> tuple[Learner, Metrics]:
            targets, length, counts = prepare(learner, frozen, batch)  # The global batch's length: all hosts agree.
            learner, metrics = learn(learner, frozen, batch, targets, int(length), key)
            return learner, metrics | counts

        return step

    def longest_step(self, optimizer: optax.GradientTransformation) -> Step:
        def step(learner: Learner, frozen: Frozen, batch: Batch, key: PRNGKeyArray) -> tuple[Learner, Metrics]:
            return self.learn(optimizer, learner, frozen, batch, _prepare(learner, frozen, batch)[0], None, key)

        return step


def _with_true_draft(
    policy: Policy, context: Context, batch: Batch, noise: Float[Array, "batch leaves leaves"]
) -> Context:
    """Teacher forcing: the decoder is shown a draft that leans the true way, and the true mask's summary.

    Shown the draft's mistakes, it learns to trust the tiles that it has written instead, and misses whole regions.
    """
    assert policy.draft_feed is not None
    assert context.draft is not None
    leaves, dtype = _free_grammar(policy, batch).codec.leaves(batch.masks), context.tiles.dtype
    draft = context.draft._replace(change=jnp.where(leaves, 1, -1) * abs(context.draft.change) + noise)
    built, removed = kind_covers(batch.known_kinds, leaves.shape[1])
    summary = policy.draft_feed.summary(leaves, built - removed, batch.pairs)
    return context._replace(feed=policy.draft_feed.by_tile(draft).astype(dtype), summary=summary.astype(dtype))


def _free_grammar(policy: Policy, batch: Batch) -> AnswerGrammar:
    return policy.grammar(batch.masks.shape[-1], constrained=False)


def _prepare(
    learner: Learner, frozen: Frozen, batch: Batch, buckets: int = 1
) -> tuple[Targets, Int[Array, ""], Metrics]:
    """A batch's targets, the length to run it at, and counts for the log."""
    policy = frozen.model(learner.weights)
    grammar, settings = _free_grammar(policy, batch), policy.settings
    targets = encode_targets(grammar, batch.masks, batch.traces, batch.own_trace)
    if batch.known is not None and not settings.tiles.draft:  # With a draft, the tokens only learn to spell it.
        targets = _where_known(grammar, targets, batch.known)
    lengths = (targets.ids != grammar.tokens.pad).sum(-1)
    counts = {"answer_length": lengths.mean(), "masks_over_budget": (lengths == 0).sum()}
    counts["traces_over_budget"] = (batch.own_trace & (batch.traces[:, -1:] != NO_TOKEN).all(-1)).sum()
    return targets, _bucket(grammar, lengths.max(), buckets), counts


def _where_known(grammar: AnswerGrammar, targets: Targets, known: Bool[Array, "batch side side"]) -> Targets:
    """A token is learned only if all that it speaks of is known: its tile, or for a trace or a run, the window."""
    codec, tile = grammar.codec, grammar.tile(grammar.follow(targets.ids))
    tiles = known.reshape(len(known), codec.rows, TILE, codec.columns, TILE).all((2, 4)).reshape(len(known), -1)
    is_count = grammar.tokens.vocabulary.to_symbols(targets.ids) > NEWLINE
    is_known = jnp.where((tile >= 0) & ~is_count, jnp.take_along_axis(tiles, tile.clip(0), 1), tiles.all(1)[:, None])
    return targets._replace(loss_mask=targets.loss_mask & is_known)


def _bucket(grammar: AnswerGrammar, length: Int[Array, ""], buckets: int) -> Int[Array, ""]:
    """The least of a few fixed lengths that holds `length`. Each is compiled once."""
    size = max(32, -(-grammar.length // buckets))
    return jnp.minimum(-(-jnp.maximum(length, 1) // size) * size, grammar.length)
