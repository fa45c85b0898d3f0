import dataclasses
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import toys
from quakecd.train.models.compute import Compute
from quakecd.train.models.lora import Lora, add_adapters, merge_adapters
from quakecd.train.policy.settings import Decoding
from quakecd.train.stages.sft import Sft
from quakecd.train.training.optimizer import build_optimizer
from toys import assert_close, changed, take_steps


@pytest.mark.slow
def test_accumulation_does_not_change_an_sft_step():
    stage, batch = Sft(batch=8, learning_rate=1, leaf_weight=3), toys.batch(8)
    whole, [metrics] = take_steps(stage, toys.policy(), batch, optax.sgd(1))
    parts, [summed] = take_steps(dataclasses.replace(stage, microbatches=4), toys.policy(), batch, optax.sgd(1))
    assert metrics["gradient_norm"] > 0.1
    assert_close((parts, summed), (whole, metrics), 1e-5)


@pytest.mark.slow
def test_an_answer_over_the_budget_is_left_out_and_counted_not_cut():
    policy, batch = toys.policy(Decoding(mask_budget=20)), toys.batch(8)
    stage = Sft(batch=8, learning_rate=1)
    grammar = policy.grammar(toys.SIDE, constrained=False)
    lengths = np.count_nonzero(grammar.codec.encode(batch.labels.masks), axis=-1)
    written = np.sum(toys.targets(grammar, batch).ids != policy.tokens.pad, axis=-1)
    np.testing.assert_array_equal(written, np.where(lengths <= 20, lengths + 1, 0))
    assert 0 < take_steps(stage, policy, batch)[1][0]["masks_over_budget"] == (lengths > 20).sum() < 8


@pytest.mark.slow
def test_an_answer_is_its_trace_then_its_mask_and_only_its_own_trace_is_taught():
    policy, stage = toys.policy(Decoding(trace_budget=3)), Sft(batch=4, learning_rate=1, target="trace_and_mask")
    traces = np.array([[64, 65, 66, -1], [64, -1, -1, -1], [-1, -1, -1, -1], [64, 65, 66, 67]])
    batch = toys.batch(4)._replace(traces=traces, own_trace=np.array([True, False, False, True]))
    batch.labels.masks[:] = False
    ids, taught = jax.device_get(toys.targets(policy.grammar(toys.SIDE, constrained=False), batch))
    rest = "<BG>*2\n<BG>*2</seg><|im_end|>"
    assert [toys.tokenizer().decode(row[row != policy.tokens.pad]) for row in ids] == [
        f"{trace}<seg>{rest}" for trace in ("<think>abc</think>", "<think>a</think>", "", "")
    ]
    assert [toys.tokenizer().decode(row[chosen]) for row, chosen in zip(ids, taught, strict=True)] == [
        start + rest for start in ("<think>abc</think><seg>", "<seg>", "", "")
    ]
    [metrics] = take_steps(stage, policy, batch)[1]
    assert metrics["traces_over_budget"] == 1
    assert metrics["loss"] < 10


@pytest.mark.slow
@pytest.mark.parametrize("tied", [True, False])
def test_lora_trains_the_19_rows_and_no_frozen_weight_even_with_decay(tied):
    base, policy = toys.policy(tied=tied), toys.policy(tied=tied)
    add_adapters(policy.model, Lora(rank=2), policy.tokens.new, nnx.Rngs(0))
    stage = Sft(batch=4, learning_rate=1e-2, weight_decay=0.5, trains=("decoder",))
    batch = toys.batch(4)
    every_token = np.indices((4, 16, 4)).reshape(3, -1)  # Each quadrant pattern, so that each row is an input.
    leaves = np.zeros((4, 4, 4, 2, 2), bool)
    leaves.reshape(4, 16, 4)[...] = (every_token[1] >> every_token[2] & 1).reshape(4, 16, 4)
    masks = leaves.swapaxes(2, 3).reshape(4, 8, 8).repeat(8, 1).repeat(8, 2)
    masks[0] = False
    tuned, _ = take_steps(stage, policy, toys.relabelled(batch, masks=masks), steps=2)
    assert all("adapter" in name or "tile_feed" in name for name in changed(policy, tuned))

    logits = jax.jit(lambda policy: policy.log_probs(policy.context(batch.prompt), answers, grammar))
    grammar = policy.grammar(toys.SIDE, constrained=False)
    answers = toys.targets(grammar, batch).ids[:, None]
    adapted = logits(tuned)
    merge_adapters(tuned.model)
    assert_close(logits(tuned), adapted, 1e-4)
    assert sum("_proj" in name for name in changed(base, tuned)) == 7
    for before, after in zip(base.model.token_tables, tuned.model.token_tables, strict=True):
        assert tuple(np.flatnonzero((before.weight[...] != after.weight[...]).any(-1))) == policy.tokens.new


def test_weight_decay_spares_tables_norms_and_biases():
    policy = toys.policy()
    weights = nnx.state(policy)
    for name in ("adamw", "muon"):
        optimizer = build_optimizer(Sft(batch=1, learning_rate=1, weight_decay=0.5, optimizer=name), 1)

        @jax.jit
        def decay(weights, optimizer=optimizer):
            updates, _ = optimizer.update(jax.tree.map(jnp.zeros_like, weights), optimizer.init(weights), weights)
            return optax.apply_updates(weights, updates)

        decayed = changed(policy, nnx.merge(nnx.graphdef(policy), decay(weights)))
        assert {"model.visual.patch_embed.weight", "model.language_model.layers.mlp.up_proj.weight"} <= decayed
        assert not [name for name in decayed if "norm" in name or "embed_tokens" in name]


@pytest.mark.slow
def test_logits_exist_for_one_chunk_of_the_answer_at_a_time():
    policy = toys.policy()
    policy.model.compute = Compute(logit_chunk=20)
    grammar, batch = policy.grammar(toys.SIDE), toys.batch(4)
    answers, vocabulary = toys.targets(grammar, batch).ids[:, None], policy.model.config.text.vocab_size
    gradient = jax.grad(lambda policy: policy.log_probs(policy.context(batch.prompt), answers, grammar).sum())
    program = jax.jit(gradient).lower(policy).as_text()
    shapes = [math.prod(map(int, shape.split("x"))) for shape in re.findall(rf"<([\dx]+)x{vocabulary}xf32>", program)]
    width = policy.model.config.text.hidden_size  # Of the table, transposed.
    assert answers.size > 2 * width
    assert 10 < max(set(shapes) - {width}) <= 20


def test_vision_rate_scales_the_towers_updates_alone():
    weights = nnx.state(toys.policy())

    def updates(rate):
        optimizer = build_optimizer(Sft(batch=1, learning_rate=1, vision_rate=rate), 1)
        return jax.jit(lambda it: optimizer.update(jax.tree.map(jnp.ones_like, it), optimizer.init(it), it)[0])(weights)

    expected, found = updates(1), updates(0.25)
    expected["model"]["visual"] = jax.tree.map(lambda it: np.asarray(it) / 4, expected["model"]["visual"])
    assert_close(found, expected, 1e-6)
