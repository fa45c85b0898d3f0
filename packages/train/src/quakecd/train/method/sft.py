"""Step 1, supervised fine-tuning: the next-token loss on the true answer."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from quakecd.codec.alphabet import NEWLINE
from quakecd.train.method.batch import Batch
from quakecd.train.method.leaves import leaf_losses
from quakecd.train.method.update import Metrics, Room
from quakecd.train.policy.conditioners.base import Keys, cover
from quakecd.train.policy.grammar import AnswerGrammar
from quakecd.train.policy.policy import Policy
from quakecd.train.policy.tokens import NO_TOKEN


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
    """A batch with its true answers."""

    batch: Batch
    ids: Int[Array, "batch length"]
    weights: Float[Array, "batch length"]
    """Each token's share of the whole batch's loss."""
    keys: Keys
    """One for each example, so that its noise does not depend on the microbatches."""


def encode_targets(
    grammar: AnswerGrammar,
    masks: Bool[ArrayLike, "batch side side"],
    traces: Int[ArrayLike, "batch slots"] | None,
    own_trace: Bool[ArrayLike, "batch"] | None,
) -> Targets:
    """Nothing is cut: a trace that fills its last slot is left out, and a mask over its budget leaves no answer."""
    tokens, symbols = grammar.tokens, grammar.codec.encode(masks)

    def column(token: int) -> Int[Array, "batch 1"]:
        return jnp.full((len(symbols), 1), token)

    ids = jnp.concatenate([tokens.vocabulary.to_ids(symbols[:, : grammar.mask_budget]), column(tokens.end)], axis=1)
    loss_mask = ids != tokens.pad
    if grammar.writes_trace:
        traces, own_trace = jnp.asarray(traces), jnp.asarray(own_trace)
        has_trace = (traces[:, :1] != NO_TOKEN) & (traces[:, -1:] == NO_TOKEN)
        trace = jnp.concatenate([column(tokens.think), traces[:, :-1], column(tokens.end_think)], axis=1)
        trace = jnp.where(has_trace & (trace != NO_TOKEN), trace, tokens.pad)
        # A trace swapped in from another window is context, with no loss on it. An opening <seg> has no loss either,
        # or the model would learn to skip its trace.
        learned = (trace != tokens.pad) & own_trace[:, None]
        loss_mask = jnp.concatenate([learned, has_trace, loss_mask[:, 1:]], axis=1)
        ids = jnp.concatenate([trace, ids], axis=1)

    padding_last = jnp.argsort(ids == tokens.pad, axis=1, stable=True)
    ids, loss_mask = (jnp.take_along_axis(array, padding_last, axis=1) for array in (ids, loss_mask))
    fits = (symbols != 0).sum(-1, keepdims=True) <= grammar.mask_budget
    return Targets(jnp.where(fits, ids, tokens.pad), loss_mask & fits)


def where_known(grammar: AnswerGrammar, targets: Targets, known: Bool[ArrayLike, "batch side side"]) -> Targets:
    """A token is learned only if most of each leaf that it speaks of is known: its cell's, or else the window's."""
    codec, cell = grammar.codec, grammar.automaton.cell(grammar.follow(targets.ids).mask)
    leaves = cover(known, codec.height // codec.leaf) > 0.5
    cells = jax.lax.collapse(cover(leaves, codec.rows) == 1, 1)
    is_count = grammar.tokens.vocabulary.to_symbols(targets.ids) > NEWLINE
    is_known = jnp.where((cell >= 0) & ~is_count, jnp.take_along_axis(cells, cell.clip(0), 1), cells.all(1)[:, None])
    return targets._replace(loss_mask=targets.loss_mask & is_known)


def with_answers(policy: Policy, batch: Batch, key: PRNGKeyArray) -> tuple[Examples, Metrics]:
    """Also counts, for the log, what was left out."""
    grammar, labels = policy.grammar(batch.prompt.side, constrained=False), batch.labels
    targets = encode_targets(grammar, labels.masks, batch.traces, batch.own_trace)
    if labels.known is not None and not policy.conditioner.shows_labels:
        targets = where_known(grammar, targets, labels.known)
    lengths = (targets.ids != grammar.tokens.pad).sum(-1)
    counts = {"answer_length": lengths.mean(), "masks_over_budget": (lengths == 0).sum()}
    is_over = (
        False if batch.traces is None else (jnp.asarray(batch.traces)[:, -1] != NO_TOKEN) & jnp.asarray(batch.own_trace)
    )
    weights = targets.loss_mask / jnp.maximum(targets.loss_mask.sum(), 1)
    examples = Examples(batch, targets.ids, weights, jax.random.split(key, len(weights)))
    return examples, counts | {"traces_over_budget": jnp.sum(is_over)}


def answer_loss(
    policy: Policy, examples: Examples, *, room: Room, leaf_weight: float, batch_size: int
) -> tuple[Array, Metrics]:
    """These examples' part of a whole batch's loss. No grammar applies, so the model learns that too."""
    batch, ids, weights, keys = examples
    context, grammar = policy.context(batch.prompt, batch.labels, keys), policy.grammar(batch.prompt.side, False)
    log_probs = policy.log_probs(context, ids[:, None, : room.longest], grammar, room=room.tokens)[:, 0]
    token_loss = sft_loss(log_probs, weights[:, : room.longest] > 0) * weights.sum()
    if not leaf_weight:
        return token_loss, {}
    leaf_loss = leaf_losses(policy, context.tiles, batch).sum() / batch_size
    return token_loss + leaf_weight * leaf_loss, {"token_loss": token_loss, "leaf_loss": leaf_loss}
