import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from quakecd.train.distributed.sharding import MeshShape
from quakecd.train.models.attention import KeyValues, attend

CASES = {
    "vision": {"group": 1, "count": 24, "length": 24, "shared": 0, "causal": False, "dim": 72},
    "padded prompt": {"group": 1, "count": 150, "length": 150, "shared": 0, "causal": True, "dim": 128},
    "group after a prefix": {"group": 3, "count": 50, "length": 50, "shared": 37, "causal": True, "dim": 64},
    "fewer queries than keys": {"group": 2, "count": 9, "length": 70, "shared": 5, "causal": True, "dim": 64},
}
cases = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def problem(group, count, length, shared, causal, dim):
    """Random inputs whose second row is padded on the left, and a function of a kernel and those inputs."""
    rng = np.random.default_rng(0)
    shapes = [(2, group, count, 4, dim), *[(2, group, length, 2, dim)] * 2, *[(2, shared, 2, dim)] * 2]
    valid = np.arange(shared or length) >= np.array([[0], [3 if causal else 0]])
    matters = np.ones((2, count), bool) if shared else valid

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


@cases
def test_splash_equals_xla_in_interpret_mode(case):
    assert_same_as_xla(case, "splash")


@cases
def test_the_mask_given_to_cudnn_is_right(case, monkeypatch):
    """cuDNN needs a GPU even to lower, so JAX's own implementation takes its arguments here."""
    real, asked = jax.nn.dot_product_attention, []

    def on_cpu(*arguments, implementation, **options):
        asked.append(implementation)
        return real(*arguments, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", on_cpu)
    assert_same_as_xla(case, "cudnn")
    assert set(asked) == {"cudnn"}


@cases
def test_splash_lowers_for_tpu(case):
    run, inputs = problem(**case)
    with jax.set_mesh(MeshShape(data=2, tensor=2).build()):
        traced = with_gradients(run, "splash").trace(*(array.astype(jnp.bfloat16) for array in inputs))
        assert traced.lower(lowering_platforms=("tpu",)).as_text().count("tpu_custom_call") >= 2
