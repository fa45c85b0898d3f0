"""Learning from windows that are labelled only in places."""

import jax
import numpy as np

import toys
from quakecd.train.method.leaves import leaf_losses, with_guesses
from quakecd.train.method.sft import _where_known
from quakecd.train.method.update import Frozen
from quakecd.train.policy.parts import split_policy
from quakecd.train.policy.settings import Decoding, TileOptions


def test_unknown_ground_teaches_the_starting_model_nothing():
    policy, batch = toys.policy(tiles=TileOptions(draft=True)), toys.batch(1)
    graph, weights, rest = split_policy(policy, ("tiles",))

    @jax.jit
    def largest_gradient(known):
        reviewed = with_guesses(batch._replace(masks=batch.masks & known, known=known), Frozen(graph, rest, weights))
        tiles = policy.encode_images(batch.pairs)[1]
        return abs(jax.grad(lambda tiles: leaf_losses(policy, tiles, reviewed, {}).sum())(tiles)).max((0, 1, 4))

    known = np.zeros_like(batch.masks)
    known[:, :32, 32:] = True
    np.testing.assert_array_equal(largest_gradient(known) > 1e-8, [[False, True], [False, False]])


def test_only_the_tokens_of_known_tiles_are_learned():
    policy, batch = toys.policy(Decoding(mask_budget=100)), toys.batch(1)
    grammar, known = policy.grammar(toys.SIDE), np.zeros_like(batch.masks)
    known[:, :32, 32:] = known[:, 32:60] = True
    targets = toys.targets(grammar, batch._replace(masks=known & (np.arange(32 * 2) < 40)[None, None]))
    learned = _where_known(grammar, targets, jax.numpy.asarray(known)).loss_mask
    np.testing.assert_array_equal(learned, grammar.tile(grammar.follow(targets.ids)) == 1)
    assert learned.any()
