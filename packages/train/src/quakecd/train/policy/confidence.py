"""How sure a policy is of each leaf, by its own token probabilities, and the finer edges that this gives."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from quakecd.codec import tree
from quakecd.codec.alphabet import BAR, FG
from quakecd.train.policy.grammar import AnswerGrammar, AnswerState

UNWRITTEN = {True: 0.8, False: 0.35}
"""A leaf's chance under a node that the answer never came to, by whether the mask has that leaf."""
LEAST_MARGIN = 0.1
"""It keeps the centre of each leaf on the side that the tokens chose."""
_QUADRANTS = (np.arange(1, BAR - FG)[:, None] >> np.arange(3, -1, -1)[None] & 1).astype(np.float32)


def leaf_confidence(
    grammar: AnswerGrammar,
    ids: Int[Array, "batch length"],
    chances: Float[Array, "batch length classes"],
    leaves: Bool[Array, "batch rows columns"],
) -> Float[Array, "batch rows columns"]:
    """Of one answer to each prompt, whose mask has these `leaves`. `chances` are the sampler's `symbol_probs`."""
    symbols = grammar.tokens.vocabulary.to_symbols(ids)
    return jax.vmap(lambda *answer: marginals(grammar, *answer))(grammar.follow(ids), symbols, chances, leaves)


def marginals(
    grammar: AnswerGrammar,
    states: AnswerState,
    symbols: Int[Array, "length"],
    chances: Float[Array, "length classes"],
    leaves: Bool[Array, "rows columns"],
) -> Float[Array, "rows columns"]:
    """A leaf is set if a node above it is full, or names its quadrant and the node below sets it."""
    codec, cell, order = grammar.codec, grammar.automaton.cell(states.mask), jnp.arange(len(symbols))
    level, quadrant = tree.next_node(states.mask.pending)
    level, node = jnp.where(jax.vmap(tree.is_node)(symbols) & (cell >= 0), level, -1), cell
    for below in reversed(range(codec.depth)):
        parent = jax.lax.cummax(jnp.where(level == below + 1, order, 0))
        node = jnp.where(level == below, 4 * node[parent] + quadrant, node)

    guess = jnp.where(tree.to_z_order(leaves, codec.depth).ravel(), UNWRITTEN[True], UNWRITTEN[False])
    value, named = jnp.ones_like(guess), chances[:, FG + 1 : BAR] @ _QUADRANTS
    for above in range(min(1, codec.depth), codec.depth + 1):
        nodes = len(guess) >> 2 * above
        token = jnp.full(nodes, -1).at[jnp.where(level == above, node, nodes)].set(order, mode="drop")
        by_quadrant = named[token].ravel().repeat(4 ** (above - 1)) if above else 0
        value = chances[token, FG].repeat(4**above) + by_quadrant * value
        value = jnp.where((token >= 0).repeat(4**above), value, guess)
    first_of_run = jax.lax.cummax(jnp.where(token >= 0, jnp.arange(nodes), 0))
    return tree.from_z_order(value.reshape(nodes, -1)[first_of_run].reshape(codec.rows, codec.columns, -1), codec.depth)


def refine_edges(
    leaves: Bool[Array, "batch rows columns"], confidence: Float[Array, "batch rows columns"], side: int
) -> Bool[Array, "batch {side} {side}"]:
    """Between the centres of a set leaf and an unset one, the edge goes where the confidence crosses one half.

    So the tokens alone decide what is found, and where.
    """
    held = jnp.where(leaves, jnp.maximum(confidence, 0.5 + LEAST_MARGIN), jnp.minimum(confidence, 0.5 - LEAST_MARGIN))
    return jax.image.resize(held, (len(leaves), side, side), "linear") > 0.5
