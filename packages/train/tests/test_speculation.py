"""Several tokens a pass, and compaction, change how long sampling takes and nothing else."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import toys
from quakecd.train.distributed.sharding import MeshShape
from quakecd.train.models.compute import Compute
from quakecd.train.policy import sampler
from quakecd.train.policy.sampler import generate_after
from quakecd.train.policy.settings import Decoding
from quakecd.train.policy.speculation import speculate


def sampled(policy, prompt, tokens_per_pass, **options):
    policy.model.compute, grammar = Compute(tokens_per_pass=tokens_per_pass), policy.grammar(toys.SIDE)

    @jax.jit
    def run(policy, prompt):
        answers = generate_after(policy, context := policy.context(prompt), grammar, **options)
        return answers, policy.log_probs(context, answers.ids, grammar, options.get("temperature", 1.0))

    return jax.device_get(run(policy, prompt))


@pytest.mark.slow
def test_greedy_answers_are_those_of_one_token_a_pass(monkeypatch):
    policy, prompt = toys.policy(Decoding(mask_budget=40, trace_budget=3)), toys.batch(8).prompt
    plain, _ = sampled(policy, prompt, 1, with_probs=True)
    monkeypatch.setattr(sampler, "FIRST_CAPACITY", 16)
    monkeypatch.setattr(sampler, "COMPACTION", 2)
    fast, _ = sampled(policy, prompt, 4, with_probs=True)
    np.testing.assert_array_equal(fast.ids, plain.ids)
    np.testing.assert_allclose(fast.log_probs, plain.log_probs, atol=2e-5)
    np.testing.assert_allclose(fast.symbol_probs, plain.symbol_probs, atol=2e-5)
    assert (plain.positions_run == plain.token_mask.sum(-1).max()).all()
    assert fast.positions_run.max() / 4 < plain.positions_run.max()


@pytest.mark.slow
def test_sampled_answers_are_as_frequent_as_the_model_says_on_a_mesh_and_after_compaction(monkeypatch):
    monkeypatch.setattr(sampler, "FIRST_CAPACITY", 5)
    policy, prompt = toys.policy(Decoding(mask_budget=11)), toys.batch(1).prompt
    prompt = jax.tree.map(lambda array: array.repeat(4, 0), prompt)
    with jax.set_mesh(MeshShape().build()):
        answers, log_probs = sampled(policy, prompt, 3, key=jax.random.key(0), group=1500, temperature=0.5)
    np.testing.assert_allclose(answers.log_probs, log_probs, atol=5e-5)
    assert len(np.unique(answers.positions_run)) == 2  # Some went on after the others were set aside.
    _, first, counts = np.unique(answers.ids.reshape(6000, -1), axis=0, return_index=True, return_counts=True)
    expected = 6000 * np.exp(log_probs.sum(-1).ravel()[first], dtype=float)
    common = expected > 10
    assert common.sum() > 10
    observed, expected = (np.append(each[common], 6000 - each[common].sum()) for each in (counts, expected))
    assert scipy.stats.chisquare(observed, expected).pvalue > 0.001


@pytest.mark.parametrize("runs", [False, True])
def test_an_empty_mask_and_its_end_are_guessed_whole(runs):
    policy = toys.policy(Decoding(mask_budget=20))
    grammar = policy.grammar(toys.SIDE)
    grammar = type(grammar)(**vars(grammar) | {"codec": type(grammar.codec)(64, 64, runs=runs)})
    guessed = speculate(grammar, grammar.start((1, 1)), jnp.zeros((1, 1, 2), jnp.int32), 10).tokens[0, 0]
    row = "<BG>*2" if runs else "<BG>|<BG>"
    assert grammar.codec.to_text(policy.vocabulary.to_symbols(guessed[:-1])) == f"<seg>{row}\n{row}</seg>"
    assert guessed[-1] == policy.tokens.end
