import jax
import numpy as np
import optax
import pytest

import toys
from quakecd.data.errors import InputError
from quakecd.train.method.leaves import with_pseudo_labels
from quakecd.train.policy.conditioners import TileOptions
from quakecd.train.stages.leaves import Leaves
from quakecd.train.training.augment import THICK_CLOUD
from quakecd.train.workflows.recipe import Recipe

HIDDEN = TileOptions(draft=True, hidden=True)


@jax.jit
def hidden_leaves(policy, prompt):
    return policy.context(prompt).conditioning.hidden > 0


def test_the_head_learns_where_either_date_is_white_and_a_review_keeps_that():
    batch, hidden = toys.batch(4), np.zeros((4, toys.SIDE, toys.SIDE), bool)
    batch = toys.relabelled(batch, masks=hidden.copy())  # Change beside a cloud would be hidden too.
    hidden[0, :32], hidden[1, :, 32:] = True, True
    for date in range(2):
        batch.prompt.images[date, date][hidden[date]] = 255
    stage = Leaves(batch=4, learning_rate=1)
    policy, _ = toys.take_steps(
        stage, toys.policy(tiles=HIDDEN), toys.relabelled(batch, hidden=hidden), optax.adam(0.02), steps=60
    )
    np.testing.assert_array_equal(hidden_leaves(policy, batch.prompt), hidden[:, ::8, ::8])

    known = np.zeros_like(hidden)
    known[:, :8] = True
    reviewed = jax.jit(with_pseudo_labels)(toys.relabelled(batch, hidden=hidden & False, known=known), policy)
    np.testing.assert_array_equal(reviewed.labels.hidden, hidden & ~known)


def test_only_a_model_that_looks_for_cloud_is_shown_it_by_default():
    assert Recipe.load("tune", ["tiles.hidden=true"]).augment_in("traces").thick_cloud == THICK_CLOUD > 0
    assert not Recipe.load("tune", ["tiles.hidden=true", "augment.thick_cloud=0"]).augment_in("traces").thick_cloud
    assert not Recipe.load("tune").augment_in("traces").thick_cloud
    with pytest.raises(InputError, match="needs draft=true"):
        Recipe.load("nano", ["tiles.hidden=true"])
