import numpy as np
import pytest
from scipy import ndimage

from quakecd.data.corpus.clouds import under_cloud
from quakecd.data.corpus.tiling import BUILT, REMOVED, LabelledWindow
from quakecd.data.errors import InputError
from quakecd.train.training.augment import THICK_CLOUD, Augment
from quakecd.train.workflows.recipe import Recipe

SIDE = 128
GREEN, WHITE = np.uint8([0, 200, 0]), np.uint8([250, 250, 250])


def lawn(*houses, known=None):
    """With white houses built on it, each given by its corner."""
    change = np.zeros((SIDE, SIDE), bool)
    for top, left in houses:
        change[top : top + 24, left : left + 24] = True
    known = np.ones_like(change) if known is None else known
    pair = np.where(np.stack([change & False, change])[..., None], WHITE, GREEN) * known[None, ..., None]
    return LabelledWindow(pair, change, known, change.astype(np.int8))


def views(window, count=30, on_change=False, **keys):
    return [
        Augment(**keys).view(np.random.default_rng(seed), window, SIDE, on_change=on_change) for seed in range(count)
    ]


def is_roof(view):
    """Shadows leave the lawn green."""
    return (view.pair[..., 0] > 20) & (view.pair[..., 0] > 0.3 * view.pair[..., 1])


def test_a_drawn_building_is_change_only_if_one_date_lacks_it():
    seen = views(lawn(), drawn_buildings=1, reverse=0.5)
    roofs, kinds = np.stack([is_roof(view) for view in seen], axis=1), np.stack([view.kinds for view in seen])
    for kind, date in ((BUILT, 1), (REMOVED, 0)):
        assert roofs[date][kinds == kind].mean() > 0.97
        assert roofs[1 - date][kinds == kind].mean() < 0.01
    assert (roofs.all(0) & (kinds == 0)).mean() > 0.03
    assert ((roofs[0] ^ roofs[1]) & (kinds == 0)).mean() > 0.03  # Towers lean.
    assert all(np.array_equal(view.change, view.kinds != 0) for view in seen)


def test_removals_are_drawn_only_if_the_dates_may_be_reversed():
    assert np.unique([view.kinds for view in views(lawn(), drawn_buildings=1)]).tolist() == [0, BUILT]


def test_drawn_buildings_get_no_change_type_beside_change_that_has_none():
    window = lawn((20, 20))._replace(kinds=None)
    seen = views(window, drawn_buildings=1)
    assert any(view.change.sum() > window.change.sum() for view in seen)
    assert not any(view.kinds.any() for view in seen)


@pytest.mark.parametrize("black_is_known", [False, True])
def test_nothing_is_drawn_over_a_labelled_change_or_where_there_is_no_imagery(black_is_known):
    window = lawn((20, 20), known=np.indices((SIDE, SIDE))[1] < 90)
    for view in views(window._replace(known=window.known | black_is_known), drawn_buildings=1):
        assert (view.kinds[window.change] == BUILT).all()
        assert not is_roof(view)[0][ndimage.binary_erosion(window.change, iterations=2)].any()
        assert not view.pair[:, ~window.known].any()
        assert not view.change[~window.known].any()


def test_a_house_that_is_copied_to_the_earlier_date_is_no_longer_change():
    outcomes = set()
    for view in views(window := lawn((20, 20), (80, 70)), standing_buildings=1):
        np.testing.assert_array_equal(view.pair[1], window.pair[1])
        for centre in ((32, 32), (92, 82)):
            outcomes.add((bool(is_roof(view)[0][centre]), bool(view.change[centre]), int(view.kinds[centre])))
    assert outcomes == {(True, False, 0), (False, True, BUILT)}


def test_a_rotated_view_has_slanted_edges_and_keeps_a_speck_that_it_must_hold():
    for view in views(lawn((52, 52)), rotate=1, count=5):
        regions, _ = ndimage.label(view.change)
        assert not view.change[ndimage.find_objects(regions)[0]].all()
    speck = lawn()
    speck.change[0, 0] = True
    assert all(view.change.any() for view in views(speck, on_change=True, rotate=1))


def test_rotation_keeps_some_of_what_a_review_judged_and_leaves_a_prompts_window_alone():
    corner = np.indices((SIDE, SIDE)).max(0) < 10
    assert all(view.known.any() for view in views(lawn(known=corner), rotate=1))
    assert not Augment(rotate=1).under("The building in the centre.").rotate


def test_round_cloud_has_a_smoother_outline_than_ragged_cloud():
    def smooth_share(form):
        """Of the clouds that have an outline, those which a median filter hardly changes."""
        clouds = (under_cloud(np.random.default_rng(seed), lawn().pair[0], form)[1] for seed in range(40))
        outlined = [it for it in clouds if 0.05 < it.mean() < 0.95]
        return np.mean([(ndimage.median_filter(it, 7) != it).sum() < 20 for it in outlined])

    assert smooth_share("round") > 0.5 > smooth_share("ragged")


def test_clipped_cloud_is_flat_white_and_has_less_of_a_veil():
    def of(clipped):
        ground = np.zeros((256, 256, 3), np.uint8)
        clouds = (under_cloud(np.random.default_rng(seed), ground, "round", clipped=clipped) for seed in range(20))
        images, hidden = map(np.stack, zip(*clouds, strict=True))
        return (images[hidden] == 255).mean(), images[~hidden].any(-1).mean()

    (white, veiled), (usually_white, usually_veiled) = of(clipped=True), of(clipped=False)
    assert white > 0.95 > 0.5 > usually_white
    assert veiled < usually_veiled / 2
    clouded = [view for view in views(lawn(), thick_cloud=1, clipped_cloud=1) if view.hidden.any()]
    assert np.mean([(view.pair.max(0)[view.hidden] == 255).mean() for view in clouded]) > 0.8


@pytest.mark.parametrize("form", ["round", "small"])
def test_cloud_hides_about_as_much_of_a_small_crop_as_of_a_window(form):
    def hidden(side):
        ground = np.zeros((side, side, 3), np.uint8)
        return np.mean([under_cloud(np.random.default_rng(seed), ground, form)[1].mean() for seed in range(40)])

    assert hidden(64) < 2 * hidden(256)


def test_small_cloud_hides_some_ground_in_narrow_pieces():
    def depths(share):
        """How far the middle of each view's cloud is from clear ground, in pixels."""
        clouded = views(lawn(), thick_cloud=1, small_cloud=share, round_cloud=1)
        return [ndimage.distance_transform_edt(view.hidden).max() for view in clouded if view.hidden.any()]

    assert 5 < np.median(depths(1)) < 30 < np.median(depths(0))


def test_noise_is_slight_and_leaves_ground_with_no_imagery_black():
    window = lawn(known=np.indices((SIDE, SIDE))[0] < 96)
    noisy = np.stack([view.pair for view in views(window, noise=1)]).astype(int)
    assert 0.3 < abs(noisy[:, :, :64, :, 1] - GREEN[1]).mean() < 3
    assert not noisy[:, :, 96:].any()


def test_a_stages_keys_are_laid_over_the_recipes():
    with pytest.raises(InputError, match=r"stages.grpo.augment.revers\b"):
        Recipe.load("nano", ["stages.grpo.augment.revers=0.2"])
    with pytest.raises(InputError, match=r"stages.grpo.augment.reverse"):
        Recipe.load("nano", ["stages.grpo.augment.reverse=2"])
    recipe = Recipe.load("nano", ["stages.grpo.augment.reverse=0.2"]).override("augment.jitter=0.3")
    assert {recipe.augment_in(name).jitter for name in recipe.stages} == {0.3}
    assert [name for name in recipe.stages if recipe.augment_in(name).reverse] == ["grpo"]
    assert recipe.augment_in("grpo").reverse == pytest.approx(0.2)
    tune = Recipe.load("tune", ["tiles.hidden=true", "stages.traces.augment.turns=true"])
    assert tune.augment_in("traces").thick_cloud == THICK_CLOUD


def test_white_halls_are_large_and_bright():
    houses, halls = (views(lawn(), drawn_buildings=1, white_halls=share) for share in (0, 1))

    def white(seen):
        return np.mean([(view.pair[1].min(-1) > 160).mean() for view in seen])

    assert white(halls) > 0.3 > 0.1 > white(houses)


def test_some_halls_are_larger_than_a_window():
    wide = LabelledWindow(*(np.tile(it, (1, 4, 4, 1) if it.ndim == 4 else (4, 4)) for it in lawn()[:4]))
    halls = Augment(drawn_buildings=1, white_halls=1)
    marked = (halls.view(np.random.default_rng(seed), wide, 4 * SIDE, on_change=False).change for seed in range(20))
    assert any(np.bincount(ndimage.label(it)[0][it], minlength=1).max() > 1.5 * 256**2 for it in marked)


def test_a_hall_never_fills_the_view():
    assert 0.6 < max(view.change.mean() for view in views(lawn(), 60, drawn_buildings=1, white_halls=1)) < 0.92
