import dataclasses
import functools
import itertools

import jax
import numpy as np
import optax
import pytest

import toys
from quakecd.train.distributed.sharding import MeshShape, batch_sharding, create_sharded
from quakecd.train.method.grpo import grpo_loss
from quakecd.train.method.update import accumulate
from quakecd.train.models.compute import Compute
from quakecd.train.policy.grammar import DONE
from quakecd.train.policy.settings import Decoding
from quakecd.train.stages.grpo import Experience, Grpo, GrpoStep
from quakecd.train.stages.job import Objective
from quakecd.train.stages.sft import Sft
from quakecd.train.training import dealing
from quakecd.train.training.dealing import Prepared, fit
from quakecd.train.training.packed_step import PackedStep


@pytest.mark.parametrize(("devices", "microbatches", "group"), list(itertools.product((1, 4), (1, 2), (1, 8))))
def test_every_microbatch_on_every_device_fits_its_room(devices, microbatches, group):
    rng, stage = np.random.default_rng(0), Sft(batch=16, microbatches=microbatches, learning_rate=1, steps=5000)
    seen = jax.jit(
        lambda rows: accumulate(lambda part: (part.reshape(devices, -1).sum(1)[None] % 1009, {}), rows, microbatches)[0]
    )
    with jax.set_mesh(MeshShape(data=devices, tensor=4 // devices).build()):
        for spread in (1, 30, 300, 3000):
            lengths = rng.exponential(spread, (16, group)).astype(int).clip(0, 500)
            lengths[1:] //= rng.choice([1, 8], (15, 1))
            ladder, rung, order, kept = fit(stage, Prepared(None, lengths, {}, 170, 500, group > 1, fused=group > 1))
            order = np.arange(16) if order is None else order
            kept = np.ones((16, group), bool) if kept is None else kept
            np.testing.assert_array_equal(np.eye(16)[order].T @ kept, 1)  # Every answer lies in one slot.
            room, ordered = ladder.room(rung), lengths[order] * kept
            tokens = ordered.reshape(devices, -1, microbatches, group).sum((1, 3))
            assert tokens.max() <= room.tokens <= ladder.top.tokens
            assert lengths.max() <= room.longest <= 500
            # `accumulate` splits the rows as that reshape does.
            np.testing.assert_array_equal(seen(ordered)[0], (tokens % 1009).sum(1))


def test_one_runaway_answer_does_not_lengthen_every_devices_row():
    stage, lengths = Sft(batch=64, microbatches=8, learning_rate=1, steps=5000), np.full((64, 8), 100)
    usual = fit(stage, Prepared(None, lengths, {}, 170, 930, fused=True)).positions
    lengths[3, 5] = 930
    ladder, rung, *_ = fitted = fit(stage, Prepared(None, lengths, {}, 170, 930, fused=True))
    assert ladder.room(rung).longest == 930
    assert fitted.positions < 1.15 * usual


@pytest.mark.slow
def test_a_packed_step_on_four_devices_equals_a_padded_one_on_one(monkeypatch):
    stage, batch = Sft(batch=16, learning_rate=1, leaf_weight=3), toys.batch(16)
    batch.labels.masks[3:] = False
    policy = toys.policy(Decoding(mask_budget=60))
    padded, [metrics] = toys.take_steps(stage, policy, batch, optax.sgd(1))
    monkeypatch.setattr(dealing, "SHORT_BUDGET", 0)
    monkeypatch.setattr(dealing, "LEAST_MEAN", 1)
    with jax.set_mesh(mesh := MeshShape().build()):
        arguments = create_sharded(lambda it: it, mesh, policy), jax.device_put(batch, batch_sharding(mesh))
        packed, [summed] = toys.take_steps(dataclasses.replace(stage, microbatches=2), *arguments, optax.sgd(1))
    assert summed.pop("packed_share") > 1.2 * metrics.pop("packed_share")
    assert metrics["gradient_norm"] > 0.1
    toys.assert_close(*jax.device_get(((packed, summed), (padded, metrics))), 1e-5)


@pytest.mark.slow
def test_groups_that_are_divided_among_devices_give_the_same_update(monkeypatch):
    monkeypatch.setattr(dealing, "SHORT_BUDGET", 0)
    monkeypatch.setattr(dealing, "LEAST_MEAN", 1)
    stage = Grpo(batch=4, group=4, trains=("decoder",), learning_rate=1, entropy_coef=0.1, loss_type="dapo")
    policy, rng = toys.policy(Decoding(mask_budget=60, constrained=False)), np.random.default_rng(0)
    lengths = np.array([[60, 58, 50, 55], [2, 5, 3, 1], [4, 4, 2, 2], [3, 1, 1, 3]])
    mask = np.arange(60) < lengths[..., None]
    ids = np.where(mask, rng.integers(40, 90, mask.shape, np.int32), policy.tokens.pad)
    ids[..., 0] = policy.tokens.open_mask
    experience = Experience.of(toys.batch(4).prompt, rng.normal(size=(4, 4)), ids, mask * -6.0, mask)

    def step_with(divisible):
        prepared = Prepared(experience, lengths, {}, experience.prompt.ids.shape[-1] - 1, 60, divisible)
        return lambda optimizer: PackedStep(
            stage, lambda *_: prepared, functools.partial(GrpoStep(stage).learn, optimizer)
        )

    with jax.set_mesh(mesh := MeshShape().build()):
        policy = create_sharded(lambda it: it, mesh, policy)
        experience = jax.device_put(experience, batch_sharding(mesh))
        (whole, [one]), (divided, [other]) = (
            toys.take_steps(stage, policy, None, optax.sgd(1), step=step_with(divisible)) for divisible in (False, True)
        )
    assert other.pop("packed_share") > one.pop("packed_share")
    assert one["gradient_norm"] > 0.1
    toys.assert_close(*jax.device_get(((divided, other), (whole, one))), 1e-5)


@pytest.mark.parametrize(
    ("attention", "trains", "loss", "divides"),
    [
        ("cudnn", ("decoder",), None, True),
        ("xla", ("decoder",), None, False),
        ("cudnn", ("vision", "decoder"), None, False),
        ("cudnn", ("decoder",), grpo_loss, False),
    ],
)
def test_groups_stay_whole_for_a_users_loss_and_where_a_copy_of_the_prompt_is_costly(attention, trains, loss, divides):
    policy = toys.policy()
    policy.model.compute = Compute(attention=attention)
    step = GrpoStep(Grpo(batch=4, trains=trains, learning_rate=1), Objective(loss=loss))
    assert step.divides_groups(policy) == divides


def test_following_whole_answers_equals_stepping_through_them():
    for decoding in (Decoding(mask_budget=9), Decoding(mask_budget=9, trace_budget=4)):
        grammar = (policy := toys.policy(decoding)).grammar(toys.SIDE, constrained=False)
        tokens = policy.tokens
        ids = np.random.default_rng(0).choice(
            [64, tokens.new[2], tokens.end_think, tokens.open_mask, tokens.end],
            (500, 20),
            p=[0.5, 0.32, 0.08, 0.08, 0.02],
        )

        @jax.jit
        def both(ids, grammar=grammar):
            _, stepped = jax.lax.scan(lambda now, token: (grammar.step(now, token), now), grammar.start((500,)), ids.T)
            states = jax.tree.map(lambda field: field.T, stepped), grammar.follow(ids)
            return [(it.phase, it.spent * (it.phase != DONE), it.mask) for it in states]

        stepped, followed = both(ids)
        assert len(np.unique(stepped[0])) == 2 + grammar.writes_trace
        jax.tree.map(np.testing.assert_array_equal, followed, stepped)
