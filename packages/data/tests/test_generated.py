import numpy as np

from quakecd.data.corpus.generated import generate_scene


def test_generated_buildings_appear_and_vanish_where_the_label_says():
    scene = generate_scene(np.random.default_rng(0))
    brighter = scene.after.sum(-1, int) - scene.before.sum(-1, int)
    brighter -= int(np.median(brighter))
    assert abs(brighter[scene.change]).mean() > 5 * abs(brighter[~scene.change]).mean()
    assert 0.05 < (brighter[scene.change] > 0).mean() < 0.95
