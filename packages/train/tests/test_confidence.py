import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage

import toys
from quakecd.codec import Codec
from quakecd.codec.alphabet import BG, FG
from quakecd.train.policy.confidence import UNWRITTEN, marginals, refine_edges
from quakecd.train.policy.grammar import CLASSES, AnswerGrammar


def confidence_of(codec, mask, edit=lambda chances: chances):
    """If every token of the mask's spelling were certain, but for the edit."""
    tokens = toys.policy().tokens
    limits = {"trace_limit": 0, "mask_limit": codec.max_length}
    grammar = AnswerGrammar(tokens=tokens, codec=codec, constrained=True, writes_trace=False, **limits)

    def confidence(mask):
        symbols = codec.encode(mask)
        states = jax.tree.map(lambda field: field[0], grammar.follow(tokens.vocabulary.to_ids(symbols)[None]))
        chances = jax.nn.one_hot(symbols, len(CLASSES))
        return marginals(grammar, states, symbols, edit(chances), codec.leaves(mask))

    return jax.jit(confidence)(mask)


@pytest.mark.parametrize(("leaf", "compact", "runs"), [(8, True, False), (4, False, True), (32, False, True)])
def test_certain_tokens_give_the_mask_itself(leaf, compact, runs):
    mask = ndimage.uniform_filter(np.random.default_rng(0).normal(size=(96, 96)), 24) > 0.03
    mask[:32, :64], mask[64:] = True, False  # Runs of each kind.
    codec = Codec(96, 96, leaf, compact, runs)
    np.testing.assert_array_equal(confidence_of(codec, mask), codec.leaves(mask))


def test_a_leaf_has_the_chance_of_every_token_that_would_set_it():
    mask = np.zeros((32, 32), bool)
    mask[:8, :8] = True  # <seg><Q1000><Q1000></seg>

    def doubt(chances):
        root = jnp.zeros(len(CLASSES)).at[jnp.array([BG, FG, FG + 0b1000, FG + 0b1001])].set([0.2, 0.1, 0.4, 0.3])
        child = jnp.zeros(len(CLASSES)).at[jnp.array([FG + 0b1000, FG + 0b1100])].set([0.6, 0.4])
        return chances.at[1].set(root).at[2].set(child)

    expected = np.full((4, 4), 0.1)
    expected[0, :2] += 0.7 * np.array([1, 0.4])
    expected[2:, 2:] += 0.3 * UNWRITTEN[False]
    np.testing.assert_allclose(confidence_of(Codec(32, 32, 8, True, False), mask, doubt), expected, atol=1e-6)


def test_refining_moves_edges_and_never_what_is_found():
    rng = np.random.default_rng(0)
    leaves, confidence = rng.random((8, 8, 8)) < 0.3, rng.random((8, 8, 8), np.float32)
    refined = np.asarray(refine_edges(jnp.asarray(leaves), jnp.asarray(confidence), 64))
    squares = leaves.repeat(8, 1).repeat(8, 2)
    np.testing.assert_array_equal(refined[:, 4::8, 4::8], leaves)
    assert not (refined & ~ndimage.maximum_filter(squares, (1, 9, 9))).any()
    assert (refined != squares).any()


def test_an_edge_moves_toward_a_leaf_that_was_nearly_set():
    leaves = jnp.array([[[True, False]] * 2] * 2)
    confidence = jnp.array([[[1.0, 0.0]] * 2, [[1.0, 0.4]] * 2])
    assert refine_edges(leaves, confidence, 16)[:, 0].sum(-1).tolist() == [8, 11]
