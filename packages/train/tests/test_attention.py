import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu import splash_attention

from quakecd.train.distributed.sharding import MeshShape
from quakecd.train.models.attention import KeyValues, attend

CASES = {
    "vision": {"group": 1, "count": 25, "length": 25, "shared": 0, "causal": False, "dim": 72},
    "prompt": {"group": 1, "count": 150, "length": 150, "shared": 0, "causal": True, "dim": 128},
    "group after a prefix": {"group": 3, "count": 50, "length": 50, "shared": 37, "causal": True, "dim": 64},
    "fewer queries than keys": {"group": 2, "count": 9, "length": 70, "shared": 5, "causal": True, "dim": 64},
}
CASES |= {f"{name}, with no padding": case | {"padded": False} for name, case in CASES.items()}
cases = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def problem(group, count, length, shared, causal, dim, padded=True):
    """Random inputs whose second row may be padded on the left, and a function of a kernel and those inputs."""
    rng = np.random.default_rng(0)
    shapes = [(2, group, count, 4, dim), *[(2, group, length, 2, dim)] * 2, *[(2, shared, 2, dim)] * 2]
    valid = np.arange(shared or length) >= np.array([[0], [3 if causal else 0]])
    matters = valid if padded and not shared else np.ones((2, count), bool)
    valid = valid if padded else None

    def run(kernel, queries, keys, values, shared_keys, shared_values):
        own = KeyValues(keys, values, None if shared else valid)
        mixed = attend(
            queries, own, KeyValues(shared_keys, shared_values, valid) if shared else None, causal=causal, kernel=kernel
        )
        return mixed * matters[:, None, :, None, None]

    return run, [rng.normal(size=shape).astype(np.float32) for shape in shapes]


def with_gradients(run, kernel):
    def both(*inputs):
        mixed, backward = jax.vjp(functools.partial(run, kernel), *inputs)
        return mixed, backward(jnp.cos(inputs[0]))

    return jax.jit(both)


def assert_same_as_xla(case, kernel):
    run, inputs = problem(**case)
    with jax.set_mesh(MeshShape(data=2, tensor=2).build()):
        fused, plain = (with_gradients(run, name)(*inputs) for name in (kernel, "xla"))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=2e-5, equal_nan=False), fused, plain)


@pytest.mark.slow
@cases
def test_splash_equals_xla_in_interpret_mode(case):
    assert_same_as_xla(case, "splash")


@pytest.mark.slow
@cases
def test_the_mask_given_to_cudnn_is_right(case, monkeypatch):
    """cuDNN needs a GPU even to lower, so JAX's own implementation takes its arguments here."""
    real, asked = jax.nn.dot_product_attention, []

    def on_cpu(*arguments, implementation, **options):
        asked.append(implementation)
        assert [array.shape[1] % 2 for array in arguments] == [0] * 3  # As JAX demands of it in training.
        return real(*arguments, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", on_cpu)
    assert_same_as_xla(case, "cudnn")
    assert set(asked) == {"cudnn"}


def paper_sized(kernel):
    """Attention in a GRPO step of `paper`: eight answers of 930 tokens after a prompt of 160."""
    shapes = (1, 8, 930, 32, 128), (1, 8, 930, 8, 128), (1, 160, 8, 128)
    queries, own, shared = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes)
    run = functools.partial(attend, causal=True, kernel=kernel)
    jax.eval_shape(run, queries, KeyValues(own, own), KeyValues(shared, shared))
    return 930 * (160 + 931 / 2)


def test_cudnn_is_given_no_mask_and_little_more_than_the_useful_work(monkeypatch):
    calls = []
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda q, *_, **options: calls.append((q.shape, options)) or q)
    useful = paper_sized("cudnn")
    [((sequences, length, *_), options)] = calls
    assert (sequences, options["mask"], options["is_causal"]) == (8, None, True)
    assert length * (length + 1) / 2 < 1.05 * useful


def test_splash_visits_at_most_one_and_a_half_times_the_useful_blocks_and_holds_no_dense_mask(monkeypatch):
    kernels, make = [], splash_attention.make_splash_mha_single_device

    def spy(*arguments, **options):
        with jax.ensure_compile_time_eval():
            kernels.append(make(*arguments, **options))
        return kernels[-1]

    monkeypatch.setattr(splash_attention, "make_splash_mha_single_device", spy)
    useful, blocks = paper_sized("splash"), kernels[0].fwd_mask_info
    assert blocks.partial_mask_blocks is None
    assert useful < np.count_nonzero(blocks.block_mask[0]) * 128**2 < 1.5 * useful


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", [CASES["vision, with no padding"], CASES["group after a prefix, with no padding"], CASES["prompt"]]
)
def test_splash_lowers_for_tpu(case):
    run, inputs = problem(**case)
    with jax.set_mesh(MeshShape(data=2, tensor=2).build()):
        traced = with_gradients(run, "splash").trace(*(array.astype(jnp.bfloat16) for array in inputs))
        assert traced.lower(lowering_platforms=("tpu",)).as_text().count("tpu_custom_call") >= 2
