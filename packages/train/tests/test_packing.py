import dataclasses
import itertools

import jax
import numpy as np
import optax
import pytest

import toys
from quakecd.train.distributed.sharding import MeshShape, batch_sharding, create_sharded
from quakecd.train.method.update import accumulate
from quakecd.train.policy.grammar import DONE
from quakecd.train.policy.settings import Decoding
from quakecd.train.stages.sft import Sft
from quakecd.train.training import packed_step
from quakecd.train.training.packed_step import Prepared, fit


@pytest.mark.parametrize(("devices", "microbatches", "group"), list(itertools.product((1, 4), (1, 2), (1, 8))))
def test_every_microbatch_on_every_device_fits_its_room(devices, microbatches, group):
    rng, stage = np.random.default_rng(0), Sft(batch=16, microbatches=microbatches, learning_rate=1, steps=5000)
    seen = jax.jit(
        lambda rows: accumulate(lambda part: (part.reshape(devices, -1).sum(1)[None] % 1009, {}), rows, microbatches)[0]
    )
    with jax.set_mesh(MeshShape(data=devices, tensor=4 // devices).build()):
        for spread in (1, 30, 300, 3000):
            lengths = rng.exponential(spread, (16, group)).astype(int).clip(0, 500)
            ladder, rung, order = fit(stage, Prepared(None, lengths, {}, 170, 500))
            room, ordered = ladder.room(rung), lengths if order is None else lengths[order]
            assert order is None or sorted(order) == list(range(16))
            tokens = ordered.reshape(devices, -1, microbatches, group).sum((1, 3))
            assert tokens.max() <= room.tokens <= ladder.top.tokens
            assert lengths.max() <= room.longest <= 500
            # `accumulate` splits the rows as that reshape does.
            np.testing.assert_array_equal(seen(ordered)[0], (tokens % 1009).sum(1))


@pytest.mark.slow
def test_a_packed_step_on_four_devices_equals_a_padded_one_on_one(monkeypatch):
    stage, batch = Sft(batch=16, learning_rate=1, leaf_weight=3), toys.batch(16)
    batch.labels.masks[3:] = False
    policy = toys.policy(Decoding(mask_budget=60))
    padded, [metrics] = toys.take_steps(stage, policy, batch, optax.sgd(1))
    monkeypatch.setattr(packed_step, "SHORT_BUDGET", 0)
    monkeypatch.setattr(packed_step, "LEAST_MEAN", 1)
    with jax.set_mesh(mesh := MeshShape().build()):
        arguments = create_sharded(lambda it: it, mesh, policy), jax.device_put(batch, batch_sharding(mesh))
        packed, [summed] = toys.take_steps(dataclasses.replace(stage, microbatches=2), *arguments, optax.sgd(1))
    assert summed.pop("packed_share") > 1.2 * metrics.pop("packed_share")
    assert metrics["gradient_norm"] > 0.1
    toys.assert_close(*jax.device_get(((packed, summed), (padded, metrics))), 1e-5)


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
