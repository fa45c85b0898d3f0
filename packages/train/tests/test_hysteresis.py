import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage, special

import toys
from quakecd.data.errors import InputError
from quakecd.train.policy.conditioners import TileOptions
from quakecd.train.policy.conditioners.hysteresis import hysteresis, under_cloud
from quakecd.train.policy.targets import Target
from quakecd.train.workflows.recipe import Recipe
from quakecd.train.workflows.sources import note_unknown_targets

THRESHOLDS = jnp.array([[0.4, 0.8]])


def smooth_logits(count):
    return np.float32(
        12 * ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(count, 32, 32)), (0, 2, 2)) - 1
    )


def test_it_keeps_the_connected_regions_that_have_a_sure_leaf():
    logits, thresholds = smooth_logits(8), np.float32([[0.4, 0.8], [0.6, 0.95]] * 4)
    for found, chance, (low, high) in zip(
        hysteresis(logits, thresholds), special.expit(logits), thresholds, strict=True
    ):
        expected = ndimage.binary_propagation(chance > high, np.ones((3, 3)), chance > low)
        assert expected.sum() < (chance > low).sum()
        np.testing.assert_array_equal(found > 0, expected)


def test_even_thresholds_change_nothing():
    np.testing.assert_array_equal(hysteresis(logits := smooth_logits(2), jnp.array([[0.5, 0.5]])), logits)


def test_the_leaves_on_both_sides_of_a_sure_regions_edge_keep_their_margins():
    chances = np.tile(np.float32([0.3, 0.6, 0.999, 0.45, 0.35]), (1, 5, 1))
    margins = np.asarray(hysteresis(special.logit(chances), THRESHOLDS))[..., [0, 1, 3, 4]]
    np.testing.assert_allclose(margins, special.logit(chances[..., [0, 1, 3, 4]]) - special.logit(0.4), atol=1e-5)


def test_a_winding_region_is_kept_whole():
    snake = np.zeros((1, 32, 32), bool)
    snake[:, ::2], snake[:, 1::4, -1], snake[:, 3::4, 0] = True, True, True
    logits = np.where(snake, 0.0, -5)
    logits[0, 0, 0] = 5
    np.testing.assert_array_equal(hysteresis(logits, THRESHOLDS) > 0, snake)


@pytest.mark.parametrize("later", [1, -1])
@pytest.mark.parametrize("built", [1, 0, -1])
def test_change_at_a_clouds_rim_is_hidden_if_the_cloud_could_have_made_it(later, built):
    cloud, at_rim, reaching_out, sand = np.zeros((4, 1, 32, 32), bool)
    cloud[..., :8], at_rim[:, 2:6, 8:11], reaching_out[:, 12:16, 8:14], sand[:, 24:, 24:] = True, True, True, True
    found, white = np.where(at_rim | reaching_out, 5.0, -5), np.select([cloud, sand], [5.0, 1.0], -5)
    change, hidden = under_cloud(found, THRESHOLDS, white, np.full_like(found, built), 100.0 * later * cloud)
    np.testing.assert_array_equal(change > 0, reaching_out | (at_rim & (later == built)))
    np.testing.assert_array_equal(hidden > 0, cloud | (at_rim & (later != built)))


def test_the_decoder_is_shown_each_targets_own():
    prompt, targets = toys.batch(2).prompt._replace(target=np.arange(2)), (Target(name="ponds"), Target(name="roads"))

    def shown(**thresholds):
        policy = toys.policy(tiles=TileOptions(draft=True, hysteresis=thresholds), targets=targets)
        return jax.jit(lambda policy: policy.context(prompt).conditioning[0])(policy)

    assert [np.array_equal(*rows) for rows in zip(shown(), shown(roads=(0.01, 0.02)), strict=True)] == [True, False]


@pytest.mark.parametrize(
    ("recipe", "value", "words"),
    [("tune", "[0.8, 0.4]", "the lower first"), ("tune", "[0, 1]", "between 0"), ("nano", "[0.4, 0.8]", "draft=true")],
)
def test_a_recipe_is_refused(recipe, value, words):
    with pytest.raises(InputError, match=words):
        Recipe.load(recipe, [f"tiles.hysteresis.buildings={value}"])


def test_a_misspelt_target_is_named(capsys):
    targets = Target(name="buildings"), Target(name="any")
    note_unknown_targets(Recipe.load("general").replace(targets=targets))
    assert not capsys.readouterr().err
    typos = ["tiles.hysteresis.bulidings=[0.3, 0.9]", "stages.leaves.change_weights.amy=2"]
    note_unknown_targets(Recipe.load("general", typos).replace(targets=targets))
    assert "for amy, bulidings, to no effect" in capsys.readouterr().err
