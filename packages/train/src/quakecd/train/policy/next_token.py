"""The distribution of an answer's next token, in two steps: its class, and then, if that is ordinary text, the word.

All other classes are one token each. So where text is not allowed, as in a constrained mask, the head is 36 rows.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from quakecd.codec.alphabet import FOREIGN
from quakecd.train.distributed.sharding import constrain
from quakecd.train.models.backbone import Backbone
from quakecd.train.models.layers import project
from quakecd.train.models.softmax import NEVER, log_partition, mean_logit
from quakecd.train.policy.tokens import Tokens

BLOCKS = 128


class Choice(NamedTuple):
    token: Int[Array, "*batch"]
    log_prob: Float[Array, "*batch"]
    entropy: Float[Array, "*batch"]


class _Word(NamedTuple):
    token: Int[Array, "batch group"]
    logit: Float[Array, "batch group"]
    log_partition: Float[Array, "batch group"]
    mean_logit: Float[Array, "batch group"]


class NextToken:
    def __init__(self, model: Backbone, tokens: Tokens, temperature: float) -> None:
        self.head, self.chunk, self.temperature = model.token_tables[-1], model.compute.logit_chunk, temperature
        self.ids = tokens.of_classes
        self.rows = self.head.embed(jnp.asarray(self.ids))
        every = np.arange(self.head.weight.shape[0])
        self.is_word = (every < tokens.used) & ~np.isin(every, [*tokens.banned, *self.ids])

    def log_probs(
        self,
        hidden: Float[Array, "batch group length width"],
        allowed: Bool[Array, "batch group length classes"],
        targets: Int[Array, "batch group length"],
    ) -> Float[Array, "batch group length"]:
        may_be_word = allowed[..., FOREIGN]
        classes = self._classes(hidden, allowed, self._words(hidden, may_be_word))
        rows = constrain(self.head.embed(targets).astype(hidden.dtype), "batch")
        logit = jnp.einsum("...d,...d->...", hidden, rows, preferred_element_type=jnp.float32) / self.temperature
        logit = jnp.where(may_be_word & jnp.asarray(self.is_word)[targets], logit, NEVER)
        is_class = targets[..., None] == self.ids[None, None, None]
        return jnp.where(is_class.any(-1), classes.sum(-1, where=is_class), logit) - jax.nn.logsumexp(classes, axis=-1)

    def entropy(
        self, hidden: Float[Array, "batch group length width"], allowed: Bool[Array, "batch group length classes"]
    ) -> Float[Array, "batch group length"]:
        """`log Z - E[logit]`. It is differentiable."""
        table = self.head.weight[...]
        words = mean_logit(table, hidden, self.is_word, temperature=self.temperature, chunk=self.chunk)
        classes = self._classes(hidden, allowed, self._words(hidden, allowed[..., FOREIGN]))
        means = jnp.where(allowed, self._classes(hidden, allowed, words), 0)
        return jax.nn.logsumexp(classes, axis=-1) - (jax.nn.softmax(classes) * means).sum(-1)

    def symbol_probs(
        self, hidden: Float[Array, "*batch width"], allowed: Bool[Array, "*batch classes"]
    ) -> Float[Array, "*batch classes"]:
        """Of each class, given that it is not ordinary text."""
        return jax.nn.softmax(self._classes(hidden, allowed, jnp.full(hidden.shape[:-1], NEVER, jnp.float32)))

    def choose(
        self,
        hidden: Float[Array, "batch group width"],
        allowed: Bool[Array, "batch group classes"],
        key: PRNGKeyArray | None,
    ) -> Choice:
        """A sample, or the likeliest token if there is no `key`."""
        class_key, *word_keys = [None] * 3 if key is None else jax.random.split(key, 3)
        no_word = _Word(jnp.zeros(hidden.shape[:2], jnp.int32), *[jnp.zeros(hidden.shape[:2])] * 3)
        word = jax.lax.cond(allowed[..., FOREIGN].any(), lambda: self._word(hidden, *word_keys), lambda: no_word)
        classes, logits, means = (
            self._classes(hidden, allowed, it) for it in (word.log_partition, word.logit, word.mean_logit)
        )
        chosen = _pick(logits if key is None else classes, class_key, axis=-1)
        total = jax.nn.logsumexp(classes, axis=-1)
        return Choice(
            token=jnp.where(chosen == FOREIGN, word.token, jnp.asarray(self.ids)[chosen]),
            log_prob=jnp.take_along_axis(logits, chosen[..., None], axis=-1)[..., 0] - total,
            entropy=total - (jax.nn.softmax(classes) * means).sum(-1),
        )

    def _words(self, hidden: Float[Array, "*batch width"], needed: Bool[Array, "*batch"]) -> Float[Array, "*batch"]:
        """The logit of all ordinary text together."""
        table = self.head.weight[...]
        return log_partition(table, hidden, self.is_word, needed, temperature=self.temperature, chunk=self.chunk)

    def _classes(
        self,
        hidden: Float[Array, "*batch width"],
        allowed: Bool[Array, "*batch classes"],
        words: Float[Array, "*batch"],
    ) -> Float[Array, "*batch classes"]:
        logits = project(hidden, self.rows, jnp.float32) / self.temperature
        is_text = jax.lax.broadcast_to_rank(jnp.arange(len(self.ids)) == FOREIGN, allowed.ndim)
        return jnp.where(allowed, jnp.where(is_text, words[..., None], logits), NEVER)

    def _word(
        self, hidden: Float[Array, "batch group width"], block_key: PRNGKeyArray | None, row_key: PRNGKeyArray | None
    ) -> _Word:
        """Picks a block of rows and then a row in it, which takes far fewer random numbers."""
        table = self.head.weight[...].astype(hidden.dtype)
        # With the rows first, a CPU streams the table past the few tokens, five times as fast.
        logits = jax.lax.dot_general(table, hidden, (((1,), (2,)), ((), ())), preferred_element_type=jnp.float32)
        logits = jnp.where(self.is_word[:, None, None], constrain(logits, "vocab", "batch") / self.temperature, NEVER)
        logits = jnp.pad(logits, [(0, -len(table) % BLOCKS), (0, 0), (0, 0)], constant_values=NEVER)
        logits = logits.reshape(BLOCKS, -1, *hidden.shape[:2])
        peaks = logits.max(1)
        weights = jnp.exp(logits - peaks[:, None])
        totals = weights.sum(1)
        blocks, means = peaks + jnp.log(totals), (weights * logits).sum(1) / totals
        block = _pick(peaks if block_key is None else blocks, block_key, axis=0)
        within = jnp.take_along_axis(logits, block[None, None], axis=0)[0]
        row = _pick(within, row_key, axis=0)
        return _Word(
            token=block * len(within) + row,
            logit=jnp.take_along_axis(within, row[None], axis=0)[0],
            log_partition=jax.nn.logsumexp(blocks, axis=0),
            mean_logit=(jax.nn.softmax(blocks, axis=0) * means).sum(0),
        )


def _pick(logits: Float[Array, "*shape"], key: PRNGKeyArray | None, axis: int) -> Int[Array, "..."]:
    return logits.argmax(axis) if key is None else jax.random.categorical(key, logits, axis)
