import dataclasses
import itertools

import jax
import numpy as np
import pytest
from etils.epath import Path
from flax import nnx

import toys
from quakecd.data.corpus.tiling import LabelledWindow
from quakecd.data.errors import InputError
from quakecd.data.traces import template
from quakecd.train.checkpoints.preference_set import Header, read_preferences, write_preferences
from quakecd.train.method.preferences import (
    RANKS,
    Preference,
    ordered_pairs,
    preferences_about,
    rank_rollouts,
    rollout_ious,
)
from quakecd.train.method.reward_model import Comparisons, RewardModel
from quakecd.train.models.lora import Lora, add_adapters
from quakecd.train.policy.conditioners import Labels
from quakecd.train.policy.settings import Decoding
from quakecd.train.stages.preferences import Preferences, pick
from quakecd.train.stages.reward import Reward
from quakecd.train.training.comparisons import correlation_within

TRACED = Decoding(constrained=False, trace_budget=4, mask_budget=12)
PAIR = Preference(
    tile="a@0,0", split="train", chosen_rank="truth", rejected_rank="worst", chosen='né "x"\n\u2028', rejected=""
)


def test_the_middle_rollout_is_the_farthest_from_both_ends():
    ious = np.random.default_rng(0).random((50, 10)).round(1)
    ious[0] = 0
    for row, (best, middle, worst) in zip(ious, np.asarray(rank_rollouts(ious)), strict=True):
        spread = abs(row - row.max()) * abs(row - row.min())
        assert len({best, middle, worst}) == 3
        assert (row[best], spread[middle], row[worst]) == pytest.approx((row.max(), spread.max(), row.min()))


def test_iou_is_as_usual_after_a_repair_and_0_after_a_failure_even_if_nothing_changed():
    grammar = toys.policy(TRACED).grammar(toys.SIDE)
    texts = ["<seg><BG>*2\n<BG>*2</seg>", "<seg><FG>*3</seg>", "<seg>|</seg>", "<seg><BG>*2\n<BG>*2"]
    masks = np.zeros((2, 64, 64), bool)
    masks[1, :32, :32] = True
    samples = toys.samples(grammar, np.stack([toys.answers(texts, 12)] * 2))
    assert rollout_ious(samples, Labels(masks)).tolist() == [[1, 0, 0, 0], [0, 0.5, 0, 0]]
    assert rollout_ious(samples, Labels(masks, known=masks))[1, 1] == 1


def test_pairs_follow_the_order_but_for_close_rollouts_and_equal_traces():
    stage, traces = Preferences(batch=1), {rank: rank for rank in RANKS}

    def missing(traces, *ious):
        ious = dict(zip(RANKS[1:4], np.float32(ious).tolist(), strict=True))
        return set(itertools.combinations(RANKS, 2)) - set(ordered_pairs(traces, ious, stage.margin))

    assert missing(traces, 0.9, 0.8, 0.7) == set()
    assert missing(traces, 0.9, 0.81, 0) == {("best", "middle")}
    assert missing(traces | {"best": "truth"}, 1, 0.5, 0) == {("truth", "best")}


def test_ranked_by_claims_the_truest_trace_wins_whatever_mask_followed_it():
    change = np.zeros((64, 64), bool)
    change[:16, :16] = True
    label = LabelledWindow(np.zeros((2, 64, 64, 3), np.uint8), change, np.ones_like(change))
    facts = template.measure(label)
    said = (template.Facts(light=0), dataclasses.replace(facts, regions=7), facts)
    denial, miscount, true = (template.describe(each, np.random.default_rng(0)) for each in said)

    def among_rollouts(rank_by):
        stage = Preferences(batch=1, rank_by=rank_by)
        picked = pick(stage, [denial, miscount, true], [0.9, 0.52, 0.5], lambda: label)
        pairs = preferences_about("a@0,0", "train", "truth", picked, "negative", stage.margin)
        return [
            (pair.chosen, pair.rejected, pair.chosen_iou) for pair in pairs if pair.chosen_iou and pair.rejected_iou
        ]

    assert among_rollouts("iou") == [(denial, miscount, 0.9), (denial, true, 0.9)]
    assert among_rollouts("claims") == [(true, miscount, 0.5), (true, denial, 0.5), (miscount, denial, 0.52)]


def test_a_trace_is_cut_from_any_answer():
    texts = ["<think>ab</think><seg><BG>", "<think></think>a", "abc<seg>d", "<think>a<|im_end|>", "<seg>", "abcde"]
    cut = toys.policy(TRACED).grammar(toys.SIDE).traces(toys.answers(texts, 8))
    assert [toys.tokenizer().decode(ids[ids >= 0]) for ids in np.asarray(cut)] == ["ab", "", "abc", "a", "", "abcd"]


@pytest.mark.slow
def test_a_score_depends_on_the_images_and_the_whole_trace_but_not_on_padding_or_neighbours():
    model, prompt, score = toys.reward_model(TRACED), toys.batch(2).prompt, jax.jit(RewardModel.score)
    tight = score(model, prompt, np.array([[[64, 65], [64, 66], [64, -1]]] * 2))
    padded = score(model, prompt, np.array([[[64, 65, -1, -1, -1]]] * 2))
    toys.assert_close(padded[:, 0], tight[:, 0], 1e-5)
    assert np.diff(np.sort(tight, axis=None)).min() > 1e-4


@pytest.mark.slow
def test_the_pairwise_loss_by_hand_and_lora_trains_only_adapters_and_the_head():
    model, prompt = toys.reward_model(TRACED), toys.batch(2).prompt
    add_adapters(model.model, Lora(rank=2), model.tokens.new, nnx.Rngs(0))
    traces, prefers = np.array([[[64, 65], [64, 66], [64, -1]]] * 2), np.zeros((2, 3, 3), bool)
    prefers[0, 0, 1] = prefers[0, 0, 2] = prefers[1, 2, 1] = True
    scores = np.asarray(jax.jit(RewardModel.score)(model, prompt, traces))
    margins = np.array([scores[0, 0] - scores[0, 1], scores[0, 0] - scores[0, 2], scores[1, 2] - scores[1, 1]])

    stage = Reward(batch=2, microbatches=2, learning_rate=1e-2)
    tuned, history = toys.take_steps(stage, model, Comparisons(prompt, traces, prefers, np.zeros(2, int)), steps=20)
    assert history[0]["loss"] == pytest.approx(np.log1p(np.exp(-margins)).mean(), abs=1e-5)
    assert (history[-1]["accuracy"], history[-1]["loss"] < 0.1) == (pytest.approx(1), True)
    assert {name for name in toys.changed(model, tuned) if "adapter" not in name} == {"score_head.weight"}


def test_length_correlation_ignores_differences_between_prompts():
    assert correlation_within([([1, 2], [10, 20]), ([-9, -8], [80, 90])]) == pytest.approx(1)
    assert correlation_within([([1, 1], [10, 20])]) == 0


def test_a_preference_set_reads_back_as_written_or_as_notepad_saves_it(tmp_path):
    path, header = Path(tmp_path) / "set.jsonl", Header(corpus="abc", steps=3)
    write_preferences(path, header, [PAIR, PAIR])
    assert "né" in path.read_text()
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert read_preferences(path) == (header, [PAIR, PAIR])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [('"format": 1', '"format": 2', "has format 2"), ('"chosen":', '"choosen":', "line 2: chosen Field required")],
)
def test_a_preference_set_from_a_later_release_or_with_a_slip_is_refused(old, new, message, tmp_path):
    write_preferences(path := Path(tmp_path) / "set.jsonl", Header(corpus="abc", steps=3), [PAIR])
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        read_preferences(path)
