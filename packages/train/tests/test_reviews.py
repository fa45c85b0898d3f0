"""Learning from windows that are labelled only in places."""

import jax
import numpy as np
import pytest

import toys
from quakecd.train.method.leaves import leaf_losses, with_pseudo_labels
from quakecd.train.method.sft import where_known
from quakecd.train.policy.conditioners import TileOptions
from quakecd.train.policy.settings import Decoding


@pytest.mark.slow
@pytest.mark.parametrize("tiles", [TileOptions(draft=True), TileOptions(head=True)], ids=["draft", "feed"])
@pytest.mark.parametrize("is_review", [True, False])
def test_unknown_ground_teaches_the_starting_model_nothing(tiles, is_review):
    policy, batch = toys.policy(tiles=tiles), toys.batch(1)
    start = policy if is_review else None

    @jax.jit
    def largest_gradient(known):
        reviewed = with_pseudo_labels(toys.relabelled(batch, masks=batch.labels.masks & known, known=known), start)
        tiles = policy.tile_features(batch.prompt)
        return abs(jax.grad(lambda tiles: leaf_losses(policy, tiles, reviewed).sum())(tiles)).max((0, 1, 4))

    known = np.zeros_like(batch.labels.masks)
    known[:, :32, 32:] = True
    np.testing.assert_array_equal(largest_gradient(known) > 1e-8, [[False, True], [False, False]])


def test_only_the_tokens_of_known_tiles_are_learned():
    policy, batch = toys.policy(Decoding(mask_budget=100)), toys.batch(1)
    grammar, known = policy.grammar(toys.SIDE), np.zeros_like(batch.labels.masks)
    known[:, :32, 32:] = known[:, 32:60] = True
    targets = toys.targets(grammar, toys.relabelled(batch, masks=known & (np.arange(32 * 2) < 40)[None, None]))
    learned = where_known(grammar, targets, jax.numpy.asarray(known)).loss_mask
    np.testing.assert_array_equal(learned, grammar.tile(grammar.follow(targets.ids)) == 1)
    assert learned.any()
