import numpy as np
import pytest

from quakecd.codec import Codec, Status, text_reward
from quakecd.eval.metrics import Counts
from quakecd.eval.representations import Quadtree
from quakecd.eval.seeds import TERMS, over_seeds, run_scores, sums_by_scene


def run(recalls):
    """A scene for each recall, with 1,000 changed pixels."""
    terms = [{"windows": 1, "hits": 1000 * recall, "misses": 1000 * (1 - recall)} for recall in recalls]
    return {str(scene): [own.get(name, 0) for name in TERMS] for scene, own in enumerate(terms)}


def test_the_reward_is_the_codecs_and_counts_only_windows_with_change():
    codec, label = Codec(64, 64), np.zeros((64, 64), bool)
    label[:20, :40] = True
    texts = ["<seg><FG>|<BG>\n<BG>*2</seg>", "<seg><FG>*3\n<BG>*2</seg>", "<seg><FG>"]

    def verdict(text, label):
        mask, status = Quadtree().read(text, 64)
        counts = [*Counts.of(mask, label, label | True)]
        tokens = Quadtree().length(f"<think>A * B.</think>{text}", 64)
        return {"counts": counts, "oracle": counts, "status": Status(status).name, "agreement": 0, "tokens": tokens}

    verdicts = [*(verdict(text, label) for text in texts), verdict(texts[0], label & False)]
    scores = run_scores(sums_by_scene(verdicts, None, np.array([0, 0, 1, 2]), "abc"))
    assert scores["changed_reward"] == pytest.approx(np.mean([text_reward(codec, text, label) for text in texts]))
    assert scores["tokens"] == (9 + 9 + 2 + 9) / 4


def test_scenes_are_paired_so_a_small_steady_gain_is_told_from_chance():
    recalls = np.random.default_rng(0).uniform(0.1, 0.8, 30)
    _, better = over_seeds([[run(recalls)] * 3, [run(recalls + 0.01)] * 3])
    assert better["intervals"]["recall"] == pytest.approx([0.01, 0.01])


def test_seeds_that_disagree_widen_the_interval():
    recalls = np.full(30, 0.5)
    _, mixed = over_seeds([[run(recalls)] * 3, [run(recalls + gain) for gain in (-0.1, 0.1, 0.3)]])
    assert (mixed["difference"]["recall"], mixed["deviation"]["recall"]) == pytest.approx((0.1, 0.2))
    assert mixed["intervals"]["recall"] == pytest.approx([-0.1, 0.3])
