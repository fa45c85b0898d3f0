import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from flax import nnx

import toys
from quakecd.codec import Status
from quakecd.train.models import cache
from quakecd.train.models.compute import Compute
from quakecd.train.models.lora import Lora, adapters, add_adapters
from quakecd.train.policy import sampler
from quakecd.train.policy.conditioners import TileOptions
from quakecd.train.policy.next_token import NextToken
from quakecd.train.policy.sampler import generate_after
from quakecd.train.policy.settings import Decoding

TEMPERATURE = 1.7
DECODINGS = {
    "constrained": Decoding(mask_budget=20),
    "constrained, with a trace": Decoding(mask_budget=9, trace_budget=6),
    "free": Decoding(constrained=False, mask_budget=30),
    "free, with a trace": Decoding(constrained=False, mask_budget=20, trace_budget=6),
}


@functools.cache
def sampled(name):
    policy = toys.policy(DECODINGS[name], TileOptions() if name == "free" else toys.ALL_TILE_OPTIONS)
    grammar = policy.grammar(toys.SIDE)

    @jax.jit
    def run(policy, prompt):
        context = policy.context(prompt)
        answers = generate_after(policy, context, grammar, key=jax.random.key(0), group=64, temperature=TEMPERATURE)
        return answers, policy.log_probs(context, answers.ids, grammar, TEMPERATURE)

    with mock.patch.object(sampler, "FIRST_CAPACITY", 8 if name == "free, with a trace" else 128):  # So that it grows.
        answers, recomputed = jax.device_get(run(policy, toys.batch(2).prompt))
    return grammar, answers, recomputed


@pytest.mark.slow
@pytest.mark.parametrize("name", DECODINGS)
def test_the_trainer_recomputes_the_samplers_own_log_probabilities(name):
    _, answers, recomputed = sampled(name)
    assert answers.log_probs.min() < -1
    np.testing.assert_allclose(recomputed, answers.log_probs, atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["constrained", "constrained, with a trace"])
def test_constrained_by_the_grammar_every_answer_is_valid_within_its_budget(name):
    grammar, answers, _ = sampled(name)
    tokens, ids = grammar.tokens, answers.ids.reshape(128, -1)
    assert (grammar.codec.decode(tokens.vocabulary.to_symbols(ids))[1] == Status.VALID).all()
    lengths = (ids != tokens.pad).sum(-1)
    assert (ids[np.arange(128), lengths - 1] == tokens.end).all()
    mask_lengths = lengths - 1 - (ids == tokens.new[0]).argmax(-1)
    assert mask_lengths.max() == DECODINGS[name].mask_budget


@pytest.mark.slow
def test_a_trace_cannot_use_up_the_masks_budget():
    grammar, answers, _ = sampled("constrained, with a trace")
    ids = answers.ids.reshape(128, -1)
    assert (ids[:, 0] == grammar.tokens.think).all()
    closed_at = (ids == grammar.tokens.end_think).argmax(-1)
    assert closed_at.min() >= 1
    assert closed_at.max() == 7
    assert (ids[np.arange(128), closed_at + 1] == grammar.tokens.new[0]).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["free", "free, with a trace"])
def test_a_free_sampler_never_says_a_placeholder_or_a_spare_row(name):
    grammar, answers, _ = sampled(name)
    said = set(answers.ids.ravel().tolist()) - {grammar.tokens.pad}
    assert len(said) > 250
    assert grammar.tokens.image in grammar.tokens.banned
    assert not said & set(grammar.tokens.banned)
    assert max(said) < grammar.tokens.used
    assert (np.diff((answers.ids == grammar.tokens.pad).astype(int)) >= 0).all()


@pytest.mark.slow
def test_scoring_bans_what_sampling_bans():
    policy = toys.policy(DECODINGS["free"])
    grammar, tokens = policy.grammar(toys.SIDE), policy.tokens
    answers = jnp.arange(tokens.used + toys.SPARE_ROWS)[None, :, None]
    chances = np.exp(
        jax.jit(lambda policy: policy.log_probs(policy.context(toys.batch(1).prompt), answers, grammar))(policy)
    )
    chances = np.where(answers == tokens.pad, 0, chances).ravel()
    assert chances.sum() == pytest.approx(1, abs=1e-5)
    assert set(np.flatnonzero(chances == 0)) == {*tokens.banned, *range(tokens.used, len(chances))}


@pytest.mark.slow
def test_choices_follow_the_plain_softmax():
    policy, draws = toys.policy(), 20_000
    tokens, grammar = policy.tokens, policy.grammar(toys.SIDE, constrained=False)
    hidden = 3 * np.random.default_rng(0).standard_normal((1, 1, 32), np.float32)
    logits = np.array(policy.model.logits(hidden)[0, 0]) / TEMPERATURE
    logits[[*tokens.banned, *range(tokens.used, len(logits))]] = -np.inf
    chances = scipy.special.softmax(logits)

    @jax.jit
    def run(policy):
        choose, allowed = (
            NextToken(policy.model, tokens, TEMPERATURE).choose,
            grammar.allowed(grammar.start((1, draws))),
        )
        return choose(hidden.repeat(draws, 1), allowed, jax.random.key(0)), choose(hidden, allowed[:, :1], None)

    drawn, greedy = jax.device_get(run(policy))
    counts = np.bincount(drawn.token[0], minlength=len(chances))
    assert (abs(counts - draws * chances) <= 5 * np.sqrt(draws * chances) + (chances > 0)).all()
    np.testing.assert_allclose(drawn.log_prob, np.log(chances[drawn.token]), atol=1e-5)
    np.testing.assert_allclose(drawn.entropy, scipy.special.entr(chances).sum(), atol=1e-5)
    assert greedy.token == logits.argmax()


@pytest.mark.slow
def test_unrolled_decoding_with_merged_adapters_samples_what_the_trainer_scores():
    policy = toys.policy(DECODINGS["constrained"], depth=3)
    policy.model.compute, grammar = Compute(unroll_decoding=True), policy.grammar(toys.SIDE)
    add_adapters(policy.model, Lora(rank=2), policy.tokens.new, nnx.Rngs(0))
    rng = np.random.default_rng(0)
    for _, weight in nnx.iter_graph(adapters(policy.model)):
        if isinstance(weight, nnx.LoRAParam):
            weight.set_value(jnp.asarray(rng.normal(0, 0.05, weight.shape), jnp.float32))

    @jax.jit
    def run(policy):
        context = policy.context(toys.batch(2).prompt)
        answers = generate_after(policy, context, grammar, key=jax.random.key(0), group=4)
        return answers.log_probs, policy.log_probs(context, answers.ids, grammar, 1.0)

    assert len(jax.eval_shape(sampler.for_sampling, policy).model.language_model.unstacked) == 3
    np.testing.assert_allclose(*run(policy), atol=2e-5)


@pytest.mark.slow
def test_greedy_is_the_limit_of_a_low_temperature():
    policy = toys.policy(DECODINGS["constrained"])
    grammar = policy.grammar(toys.SIDE)

    @jax.jit
    def run(policy):
        context = policy.context(toys.batch(2).prompt)
        return generate_after(policy, context, grammar), generate_after(
            policy, context, grammar, key=jax.random.key(1), temperature=1e-5
        )

    greedy, cold = run(policy)
    np.testing.assert_array_equal(greedy.ids, cold.ids)


@pytest.mark.slow
def test_the_summary_reaches_only_tokens_outside_the_mask_and_knows_where_things_are():
    policy, prompt = toys.policy(tiles=TileOptions(summary=True)), toys.batch(1).prompt
    context = jax.jit(lambda policy: policy.context(prompt))(policy)
    previous = jnp.full((1, 1, 2), 64)
    x, _ = policy.decoder_inputs(context, previous, jnp.arange(2)[None, None], jnp.array([[[-1, 0]]]))
    np.testing.assert_allclose(
        (x - policy.model.embed(previous))[0, 0], [context.conditioning.summary[0], np.zeros(32)], atol=1e-5
    )
    mirrored = context.tiles[:, :, :, ::-1]
    assert abs(policy.conditioner.scene_summary(mirrored) - context.conditioning.summary).max() > 0.01


def test_tile_options_tie_an_input_to_its_tile_in_the_second_image():
    policy = toys.policy()
    context = jax.jit(lambda policy: policy.context(toys.batch(1).prompt))(policy)
    previous = jnp.full((1, 1, 3), policy.tokens.new[2])
    x, positions = policy.decoder_inputs(context, previous, jnp.arange(3)[None, None], jnp.array([[[-1, 1, 2]]]))
    prompt = toys.batch(1).prompt.ids[0]
    origin = np.flatnonzero(prompt == policy.tokens.image)[4] - 2  # The first image's 4 tokens take 2 positions.
    start = len(prompt) - 1 - 4
    assert positions[0, 0].tolist() == [[start] * 3, [start + 1, origin, origin + 1], [start + 2, origin + 1, origin]]
    np.testing.assert_allclose(
        (x - policy.model.embed(previous))[0, 0], [np.zeros(32), *context.conditioning.by_tile[0, 1:3]], atol=1e-6
    )


@pytest.mark.slow
@pytest.mark.parametrize("device", ["GPU", "TPU"])
def test_each_accelerators_cache_samples_what_the_trainer_scores(device, monkeypatch):
    """JAX's own attention takes cuDNN's arguments. The last few answers go on by themselves."""
    real, policy = jax.nn.dot_product_attention, toys.policy(DECODINGS["constrained"])
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *arrays, implementation, **keys: real(*arrays, **keys))
    monkeypatch.setattr(cache, "on_tpu", lambda: device == "TPU")
    monkeypatch.setattr(sampler, "FIRST_CAPACITY", 8)
    policy.model.compute = Compute(attention="cudnn" if device == "GPU" else "xla", tokens_per_pass=3)
    prompt, grammar = policy.prompt(toys.batch(2).prompt.images, texts=[[64], [65, 66, 67]]), policy.grammar(toys.SIDE)

    @jax.jit
    def run(policy):
        answers = generate_after(policy, context := policy.context(prompt), grammar, key=jax.random.key(0), group=8)
        return answers.log_probs, policy.log_probs(context, answers.ids, grammar)

    np.testing.assert_allclose(*run(policy), atol=2e-5)
