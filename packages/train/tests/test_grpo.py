import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import toys
from quakecd.codec import Status, Vocabulary
from quakecd.train import RewardTerm
from quakecd.train.distributed.sharding import MeshShape
from quakecd.train.method.batch import Batch
from quakecd.train.method.grpo import group_advantages
from quakecd.train.method.update import Frozen, Learner, accumulate
from quakecd.train.models.compute import Compute
from quakecd.train.models.lora import Lora, add_adapters
from quakecd.train.models.weights import load_model, named_weights
from quakecd.train.policy.conditioners import Labels
from quakecd.train.policy.parts import split_policy
from quakecd.train.policy.policy import Policy
from quakecd.train.policy.prompt import ChatTemplate
from quakecd.train.policy.settings import Decoding, Dialect, PolicySettings
from quakecd.train.policy.tokens import Tokens
from quakecd.train.stages.grpo import Experience, Grpo, GrpoStep
from toys import assert_close, take_steps

TRL_CASES = {
    "grpo": {},
    "dapo": {"loss_type": "dapo", "upper_clip": 0.28},
    "grpo_finished": {"upper_clip": 0.28, "skip_unfinished": True},
    "dapo_finished": {"loss_type": "dapo", "skip_unfinished": True},
    "gspo": {"loss_type": "gspo", "ratio_clip": 0.05},
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": False},
    "entropy": {"entropy_coef": 0.3},
}
TRLS_LONGEST, TEMPERATURE = 24, 1.3
TRACED = Decoding(constrained=False, trace_budget=4, mask_budget=12)


def policy_like_trls(fixture):
    """TRL bans no token, so here padding, which must be banned, lies past the vocabulary."""
    model = load_model(toys.FIXTURES / "tied", Compute(), MeshShape().build())
    prompt, image, pad = fixture["prompt_ids"][0], model.config.image_token_id, model.config.text.vocab_size
    *head, last = prompt[(prompt != image) | (np.roll(prompt, 1) != image)].tolist()
    tokens = Tokens(
        vocabulary=Vocabulary((pad, *fixture["vocabulary"][1:].tolist())),
        template=ChatTemplate(head=tuple(head), tail=(last,), image=image, pad=pad),
        named_prompts=((),),
        **{"think": 40, "end_think": 41, "end": 95, "banned": (pad,), "used": pad},
    )
    settings = PolicySettings(dialect=Dialect(window=64), decoding=Decoding(constrained=False))
    ids = np.where(fixture["completion_ids"] == fixture["vocabulary"][0], pad, fixture["completion_ids"])
    ids = np.pad(ids, [(0, 0), (0, TRLS_LONGEST - ids.shape[-1])], constant_values=pad)
    return Policy(model, tokens, settings, nnx.Rngs(0)), ids.reshape(2, 4, -1)


class Scored(NamedTuple):
    """Stands in for a policy whose scores are known. So every loss shares one compiled model."""

    values: jax.Array
    entropy: jax.Array | None = None

    def grammar(self, *_):
        return None

    context = grammar

    def log_probs(self, *_):
        return self.values

    def log_probs_and_entropy(self, *_):
        return self


@jax.jit
def scores_and_pullback(policy, prompt, ids, cotangents):
    def scores(policy):
        return Scored(*policy.log_probs_and_entropy(policy.context(prompt), ids, policy.grammar(64), TEMPERATURE))

    scored, pullback = jax.vjp(scores, policy)
    return scored, *pullback(cotangents)


@functools.partial(jax.jit, static_argnums=0)
def rewards(grammar, ids, batch):
    return GrpoStep(Grpo(batch=2, learning_rate=1)).reward(
        grammar, toys.samples(grammar, ids), batch, Frozen(None, None)
    )[0]


@functools.partial(jax.jit, static_argnums=0)
def loss_and_cotangents(stage, scored, experience, reference):
    return jax.value_and_grad(GrpoStep(stage).loss, has_aux=True)(scored, experience, reference)


@pytest.mark.slow
@pytest.mark.parametrize("case", TRL_CASES)
def test_advantages_loss_and_gradient_equal_trls(case):
    """The fixtures come from `tools/reference/make_grpo_fixture.py`."""
    fixture = np.load(toys.FIXTURES / "trl" / f"{case}.npz")
    stage = Grpo(batch=2, group=4, learning_rate=1, temperature=TEMPERATURE, **TRL_CASES[case])
    (policy, ids), (reference, _), pairs = policy_like_trls(fixture), policy_like_trls(fixture), fixture["pairs"]
    reference.model.language_model.norm.weight[...] *= 0.5
    grammar = policy.grammar(64)
    step, batch = GrpoStep(stage), Batch(policy.prompt(pairs), Labels(fixture["masks"]))
    advantages = step.advantages(rewards(grammar, ids, batch))
    assert_close(advantages.ravel(), fixture["advantages"], 1e-5)

    old = fixture["old_per_token_logps"].reshape(2, 4, -1)
    old = np.pad(old, [(0, 0), (0, 0), (0, TRLS_LONGEST - old.shape[-1])])
    experience = Experience.of(batch.prompt, advantages, ids, old, step.token_mask(ids, policy.tokens))
    zeros = Scored(*jnp.zeros((2, *ids.shape)))
    scored, by_reference = (scores_and_pullback(each, batch.prompt, ids, zeros)[0] for each in (policy, reference))
    (loss, metrics), cotangents = loss_and_cotangents(stage, scored, experience, by_reference)
    _, gradient = scores_and_pullback(policy, batch.prompt, ids, cotangents)
    assert 0.03 < metrics["clipped"] < 0.9
    assert metrics["kl"] > 0.01
    assert optax.tree.norm(gradient) > 0.1
    assert_close(loss, fixture["loss"], 1e-5)
    for tensors, weight in named_weights(gradient.model):
        assert_close(weight[...], np.reshape([fixture[name] for name in tensors.names], weight.shape), 1e-5)


def test_advantages_by_hand():
    given = jnp.array([[0, 0.5, 1], [0.7, 0.7, 0.7], [0, jnp.nan, 1], [jnp.inf, 1, jnp.nan], [jnp.nan] * 3])
    half = 0.5 / (0.5**0.5 + 1e-4)
    expected = [[-0.5 / 0.5001, 0, 0.5 / 0.5001], [0] * 3, [-half, 0, half], [0] * 3, [0] * 3]
    np.testing.assert_allclose(group_advantages(given), expected, rtol=1e-6)
    unscaled = [[-0.5, 0, 0.5], [0] * 3, [-0.5, 0, 0.5], [0] * 3, [0] * 3]
    np.testing.assert_array_equal(group_advantages(given, scaled=False), unscaled)


@pytest.mark.slow
def test_the_whole_reward_adds_the_trace_only_behind_the_gate():
    model, batch = toys.reward_model(TRACED), toys.batch(2)
    stage, grammar = Grpo(batch=2, group=3, learning_rate=1, mu=0.1), model.grammar(toys.SIDE)
    empty = "<seg><BG>*2\n<BG>*2</seg>"
    texts = [f"<think>a</think>{empty}", f"<think>bc</think>{empty[:11]}</seg>", f"<think>a</think>{empty[:11]}"]
    texts += [f"<think>{trace}</think>{empty}" for trace in "abc"]
    samples = toys.samples(grammar, toys.answers(texts, grammar.length).reshape(2, 3, -1))
    term = RewardTerm("cut_off", lambda rollout: rollout.status == int(Status.TRUNCATED), weight=-2)
    total, logged = jax.jit(GrpoStep(stage).reward, static_argnums=0)(
        grammar, samples, batch, Frozen(None, None, None, model, (term,))
    )

    traces = np.array([[[64, -1], [65, 66], [64, -1]], [[64, -1], [65, -1], [66, -1]]])
    trace_part = jax.nn.sigmoid(jax.jit(type(model).score)(model, batch.prompt, traces)) * np.array(
        [[1, 1, 0], [1] * 3]
    )
    assert_close(total, np.array([[1, 0.5, -2], [0, 0, 0]]) + 0.1 * trace_part, 1e-6)
    assert (logged["tied_groups"], logged["groups_decided_without_mask"]) == (0, 0.5)
    assert (logged["reward/mask"], logged["reward/cut_off"]) == pytest.approx((0.25, 1 / 6))


@pytest.mark.parametrize("arguments", [("mask", 1), ("a b", 1), ("fine", float("nan"))])
def test_a_reward_term_needs_a_name_of_its_own_and_a_finite_weight(arguments):
    with pytest.raises(ValueError, match="A reward term needs"):
        RewardTerm(arguments[0], lambda rollout: 0, arguments[1])


@pytest.mark.parametrize("loss_type", ["grpo", "dapo", "dr_grpo", "gspo"])
def test_the_losses_of_microbatches_add_up_whatever_length_each_runs_at(loss_type):
    rng, stage = np.random.default_rng(0), Grpo(batch=2, group=2, learning_rate=1, loss_type=loss_type, entropy_coef=1)
    token_mask = np.arange(8)[None, None] < np.array([[1, 3], [2, 8]])[..., None]
    new, entropy, old, reference = rng.normal(-1, 0.3, (4, 2, 2, 8)).astype(np.float32)
    whole = Experience.of(toys.batch(2).prompt, np.float32([[1, -1], [-0.5, 2]]), token_mask * 1, old, token_mask)

    def loss(rows, length):
        experience, at = jax.tree.map(lambda array: array[rows], whole).cut(length), (rows, ..., slice(length))
        return GrpoStep(stage).loss(Scored(new[at], entropy[at]), experience, Scored(reference[at]))[0]

    first, second, both = jax.jit(lambda: [loss(slice(1), 4), loss(slice(1, 2), 8), loss(slice(2), 8)])()
    np.testing.assert_allclose(first + second, both, rtol=1e-6)


@pytest.mark.slow
def test_neither_microbatches_nor_packing_change_the_gradient():
    policy, stage = (
        toys.policy(TRACED),
        Grpo(batch=2, group=2, learning_rate=1, kl=0, trains=("decoder",)),
    )
    grammar, prompt = policy.grammar(toys.SIDE), toys.batch(2).prompt
    ids = toys.answers(["a<|im_end|>", "abc<seg><BG><|im_end|>", "b<|im_end|>", "<seg>" + "<FG>" * 12], grammar.length)
    ids = ids.reshape(2, 2, -1)
    advantages = np.array([[1, -1], [-0.5, 0.5]])
    experience = Experience.of(prompt, advantages, ids, ids * 0 - 6.0, ids != policy.tokens.pad)
    graph, weights, rest = split_policy(policy, stage.trains)

    def gradient(microbatches, room):
        return jax.jit(
            lambda weights: accumulate(
                GrpoStep(stage).gradient(weights, Frozen(graph, rest), room), experience, microbatches
            )
        )

    whole = gradient(1, None)(weights)
    assert optax.tree.norm(whole[0]) > 0.1
    assert_close(gradient(2, 15)(weights), whole, 1e-5)


@pytest.mark.slow
def test_kl_starts_at_zero_against_the_tuned_adapters_and_a_nan_reward_spoils_nothing():
    policy = toys.policy(Decoding(mask_budget=30))
    add_adapters(policy.model, Lora(rank=2), policy.tokens.new, nnx.Rngs(0))
    policy.model.language_model.embed_tokens.adapter.delta[...] = jax.random.normal(jax.random.key(0), (19, 32)) / 4
    stage = Grpo(batch=4, group=4, learning_rate=1e-2, trains=("decoder",))
    term = RewardTerm("flaky", lambda rollout: jnp.where(rollout.mask[:32, :32].any(), rollout.mask.mean(), jnp.nan))
    after, (first, second) = take_steps(stage, policy, toys.batch(4), steps=2, terms=(term,))
    assert (first["kl"] < 1e-9, first["clipped"], first["status/VALID"]) == (True, 0, 1)
    assert second["kl"] > 1e-5
    assert 0 < first["rewards_not_finite"] < 16
    assert all(np.isfinite(array).all() for array in jax.tree.leaves((after, first, second)))
    reference = split_policy(policy, stage.trains)[1]
    assert all("adapter" in path or "tile_feed" in path for path, _ in nnx.to_flat_state(reference))


@pytest.mark.slow
def test_groups_with_no_valid_answer_give_a_finite_update():
    stage = Grpo(batch=2, group=4, learning_rate=1e-2, constrained=False, kl=0, trains=("decoder",))
    stage = dataclasses.replace(stage, loss_type="dapo", skip_unfinished=True)
    after, [metrics] = take_steps(stage, toys.policy(Decoding(mask_budget=9)), toys.batch(2))
    assert (metrics["status/VALID"], metrics["reward"], metrics["tied_groups"]) == (0, 0, 1)
    assert metrics["unfinished"] > 0.5
    assert all(np.isfinite(weight).all() for weight in jax.tree.leaves(after))


@pytest.mark.slow
def test_later_updates_of_a_batch_meet_the_clip():
    stage = Grpo(batch=2, group=4, learning_rate=1e-2, warmup=0, updates=3, kl=0, trains=("decoder",))
    term = RewardTerm("area", lambda rollout: rollout.mask.mean())
    _, [metrics] = take_steps(stage, toys.policy(Decoding(mask_budget=30)), toys.batch(2), terms=(term,))
    assert metrics["clipped"] > 0.05


@pytest.mark.slow
def test_rollout_through_update_traces_abstractly_and_lowers_with_no_callback():
    stage, optimizer = Grpo(batch=2, learning_rate=1, mu=0.1, updates=2), optax.sgd(1)
    graph, weights, rest = split_policy(toys.policy(TRACED), stage.trains)
    terms = (RewardTerm("area", lambda rollout: rollout.mask.mean()),)
    frozen = Frozen(graph, rest, weights, toys.reward_model(TRACED), terms)
    arguments = jax.eval_shape(
        lambda: (Learner(weights, optimizer.init(weights)), frozen, toys.batch(2), jax.random.key(0))
    )
    step = jax.jit(GrpoStep(stage).build(optimizer).at_longest)
    assert {metric.shape for metric in jax.eval_shape(step, *arguments)[1].values()} == {()}
    program = step.trace(*arguments).lower(lowering_platforms=("tpu",)).as_text()
    assert "stablehlo.while" in program
    assert "callback" not in program


@pytest.mark.slow
def test_with_no_gate_a_repair_costs_nothing_and_a_failure_is_an_empty_mask_and_unknown_ground_never_counts():
    grammar, batch = toys.policy(TRACED).grammar(toys.SIDE), toys.batch(1)
    texts = ["<seg><BG>*2\n<BG>*2</seg>", "<seg><BG>*3</seg>", "<seg><FG>", "<seg><FG>|<BG>\n<BG>*2</seg>"]
    samples, known = toys.samples(grammar, toys.answers(texts, grammar.length)[None]), np.ones((1, 64, 64), bool)
    known[:, :32, :32] = False

    def total(batch, **keys):
        step = GrpoStep(Grpo(batch=1, group=4, learning_rate=1, **keys))
        return jax.jit(lambda: step.reward(grammar, samples, batch, Frozen(None, None))[0])()[0].tolist()

    assert total(batch, gate=False, mask_weight=2) == [2, 2, 2, 0]
    assert total(toys.relabelled(batch, known=known)) == [1, 0.5, 0, 1]
