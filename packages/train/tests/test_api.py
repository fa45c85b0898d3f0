import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import toys
from quakecd.data.corpus.building import build_corpus
from quakecd.data.corpus.generated import write_scenes
from quakecd.train import (
    InputError,
    Recipe,
    encode_answers,
    grpo_loss,
    log_probs,
    open_corpus,
    reward_model_loss,
    sample,
    score_masks,
    sft_loss,
    split_policy,
)
from quakecd.train.policy.settings import Decoding
from quakecd.train.stages.grpo import Experience, Grpo, GrpoStep

STAGE = {"kind": "sft", "batch": 4, "learning_rate": 1e-3}
PAIRS = toys.batch(2).prompt.images


def test_a_recipe_built_in_code_is_checked_and_equals_its_own_file(tmp_path):
    recipe = Recipe(scratch={}, dialect={"leaf": 4}, stages={"masks": STAGE})
    (tmp_path / "mine.toml").write_text(recipe.to_toml())
    assert Recipe.load(tmp_path / "mine.toml") == Recipe(**recipe.to_dict()) == recipe
    assert (recipe.override("seed=3").to_dict()["seed"], recipe.to_dict()["seed"]) == (3, 0)
    with pytest.raises(InputError, match=r"stages\.masks\.bach: no such key; did you mean stages\.NAME\.batch"):
        Recipe(stages={"masks": STAGE | {"bach": 4}})
    assert issubclass(InputError, ValueError)


@pytest.mark.slow
def test_samples_hold_the_masks_and_traces_that_their_tokens_spell_and_score_as_they_were_drawn():
    policy = toys.policy(Decoding(trace_budget=3, mask_budget=12))
    samples = sample(policy, PAIRS, jax.random.key(0), group=3, temperature=1.5)
    toys.assert_close(log_probs(policy, PAIRS, samples.ids, temperature=1.5), samples.log_probs, 2e-5)
    assert samples.masks.any()
    for ids, token_mask, mask, trace in zip(*jax.device_get(samples[:2] + samples[4:7:2]), strict=True):
        text = toys.tokenizer().decode(ids[0][token_mask[0]])
        assert text.startswith(f"<think>{toys.tokenizer().decode(trace[0][trace[0] >= 0])}</think><seg>")
        np.testing.assert_array_equal(policy.codec.decode(policy.codec.from_text(text))[0], mask[0])


def test_true_answers_are_spelled_with_their_traces_and_the_loss_counts_only_their_tokens():
    policy, masks = toys.policy(Decoding(trace_budget=2)), np.zeros((2, toys.SIDE, toys.SIDE), bool)
    ids, token_mask = jax.device_get(encode_answers(policy, masks, [[64, 65], [64, 65, 66]]))
    rest = "<BG>*2\n<BG>*2</seg><|im_end|>"
    spelled = [toys.tokenizer().decode(row[0][chosen[0]]) for row, chosen in zip(ids, token_mask, strict=True)]
    assert spelled == [f"<think>ab</think><seg>{rest}", rest]
    assert sft_loss(jnp.where(token_mask, -2.0, jnp.nan), token_mask) == 2


@pytest.mark.slow
def test_the_reward_models_loss_by_hand():
    prefers = np.zeros((1, 3, 3), bool)
    prefers[0, 0, 1] = prefers[0, 2, 0] = True
    expected = (np.log1p(np.exp(-1)) + np.log1p(np.exp(3))) / 2
    assert reward_model_loss(jnp.array([[1.0, 0, -2]]), prefers) == pytest.approx(expected)


def test_the_public_grpo_loss_is_the_one_that_the_stage_trains_by():
    rng, stage = np.random.default_rng(0), Grpo(batch=2, group=2, learning_rate=1, upper_clip=0.3)
    ids = toys.answers(["a<|im_end|>", "abc<|im_end|>", "b<|im_end|>", "cd<|im_end|>"], 6).reshape(2, 2, -1)
    token_mask, advantages = ids != toys.policy().tokens.pad, np.array([[1, -1], [-0.5, 0.5]], np.float32)
    new, old, reference = (rng.normal(-1, 0.3, (3, *ids.shape)) * token_mask).astype(np.float32)

    def scoring(values):
        policy = toys.policy()
        policy.context, policy.log_probs = lambda *_: None, lambda *_: values
        return policy

    experience = Experience.of(toys.batch(2).prompt, advantages, ids, old, token_mask)
    expected, metrics = GrpoStep(stage).loss(scoring(new), experience, scoring(reference))
    assert 0 < metrics["clipped"] < 1
    found = grpo_loss(new, old, advantages, token_mask, reference_log_probs=reference, upper_clip=0.3)
    assert found == pytest.approx(float(expected), rel=1e-5)


def test_each_weight_is_in_the_part_that_the_manual_says():
    def modules(*parts):
        return {".".join(path[:2]).removeprefix("conditioner.") for path, _ in nnx.to_flat_state(split(parts)[1])}

    def split(parts):
        return split_policy(toys.policy(tied=False), parts)

    assert modules("tiles") == {"leaf_head"}
    assert modules("vision") == {"leaf_head", "model.visual"}
    assert modules("decoder") == {"model.language_model", "model.lm_head", "tile_feed"}


def test_a_corpus_opens_as_a_sequence_of_one_split(tmp_path):
    for seed, split in enumerate(("train", "val")):
        write_scenes(tmp_path / "scenes" / split, 1, seed, 128)
    corpus = build_corpus([tmp_path / "scenes"], tmp_path / "corpus", side=64)
    examples = open_corpus(corpus.folder, "val")
    assert [example.id for example in examples] == [entry.id for entry in corpus.entries if entry.split == "val"]
    (last,) = examples[-1:]
    assert (last.pair.shape, last.mask.shape, last.trace) == (
        (2, 64, 64, 3),
        (64, 64),
        corpus.read_traces()[last.id].trace,
    )
    with pytest.raises(InputError, match=r"no split 'test'\. It has train, val"):
        open_corpus(corpus.folder, "test")


def test_masks_are_scored_where_they_are_known():
    predicted, true, known = np.array([[[[1, 1, 0, 1]]], [[[1, 0, 1, 0]]], [[[1, 1, 1, 0]]]])
    assert score_masks(predicted, true, known)["accumulated"]["f1"] == pytest.approx(0.5)
    assert score_masks(predicted, true)["accumulated"]["precision"] == pytest.approx(1 / 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda policy: sample(policy, PAIRS / 255), r"uint8\[batch, 2, side, side, 3\], not float32"),
        (lambda policy: sample(policy, PAIRS[0]), r"not uint8\[2, 64, 64, 3\]"),
        (lambda policy: sample(policy, PAIRS[:, :, :40, :40]), "multiple of 32, not 40 x 40"),
        (lambda policy: sample(policy, PAIRS, temperature=0), "give no key"),
        (lambda policy: sample(policy, PAIRS, group=0), "group must be 1 or more"),
        (lambda policy: log_probs(policy, PAIRS, np.zeros((2, 5), int)), "a group for each pair"),
        (lambda policy: encode_answers(policy, np.zeros((1, 64, 64)), [[5]]), "writes no trace"),
        (lambda policy: split_policy(policy, ["head"]), "vision, tiles, decoder, and not head"),
        (lambda policy: score_masks(np.zeros((1, 4, 4)), np.zeros((4, 4))), r"not \[1, 4, 4\] and \[4, 4\]"),
    ],
)
def test_a_wrong_argument_is_the_one_error_type(call, message):
    with pytest.raises(InputError, match=message):
        call(toys.policy())
