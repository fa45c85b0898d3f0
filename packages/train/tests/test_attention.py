import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu import splash_attention

from quakecd.train.distributed.sharding import MeshShape
from quakecd.train.models.attention import KeyValues, attend, attend_after_prompts
from quakecd.train.models.packing import Packing

CASES = {
    "vision": {"group": 0, "prompt": 25, "causal": False, "dim": 72},
    "prompt": {"group": 0, "prompt": 150, "causal": True, "dim": 128},
    "group after a prefix": {"group": 3, "prompt": 37, "causal": True, "dim": 64},
}
CASES |= {f"{name}, with no padding": case | {"padded": False} for name, case in CASES.items()}
cases = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def problem(group, prompt, causal, dim, padded=True):
    """Random inputs whose second prompt may be padded on the left, and a function of a kernel and those inputs."""
    rng = np.random.default_rng(0)
    shapes = [(2, *axes, heads, dim) for axes in [(1, prompt), (group, 50)][: 1 + bool(group)] for heads in (4, 2, 2)]
    matters = np.arange(prompt) >= np.array([[0], [3 if causal and padded else 0]])
    valid, lengths = matters if padded else None, jnp.array([[50, 1, 20], [7, 50, 33]])

    def run(kernel, *inputs):
        if not group:
            mixed = attend(inputs[0], KeyValues(*inputs[1:], valid), causal=causal, kernel=kernel)
            return mixed * matters[:, None, :, None, None]
        first, rest = attend_after_prompts(inputs[:3], inputs[3:], valid, lengths, kernel)
        packing = Packing.of(lengths, 50)
        return packing.after_prompts(first * matters[:, None, :, None, None], packing.pack(rest))

    return run, [rng.normal(size=shape).astype(np.float32) for shape in shapes]


def with_gradients(run, kernel):
    def both(*inputs):
        mixed, backward = jax.vjp(functools.partial(run, kernel), *inputs)
        return mixed, backward(jnp.cos(mixed))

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
    first, rest = (
        [jax.ShapeDtypeStruct((1, *it, heads, 128), jnp.bfloat16) for heads in (32, 8, 8)]
        for it in ((1, 160), (8, 930))
    )
    jax.eval_shape(functools.partial(attend_after_prompts, kernel=kernel), first, rest, None, jnp.ones((1, 8), int))
    return 930 * (160 + 931 / 2)


def test_cudnn_is_given_no_mask_and_little_more_than_the_useful_work(monkeypatch):
    calls = []
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda q, *_, **options: calls.append((q.shape, options)) or q)
    useful = paper_sized("cudnn")
    [((sequences, length, *_), options)] = calls
    assert (sequences, options["mask"], options["is_causal"]) == (8, None, True)
    assert options["query_seq_lengths"].shape == options["key_value_seq_lengths"].shape == (8,)
    assert length * (length + 1) / 2 < 1.05 * useful


def test_splash_takes_large_blocks_skips_those_above_the_diagonal_and_holds_no_dense_mask(monkeypatch):
    kernels, make = [], splash_attention.make_splash_mha_single_device

    def spy(*arguments, **options):
        with jax.ensure_compile_time_eval():
            kernels.append(make(*arguments, **options))
        return kernels[-1]

    monkeypatch.setattr(splash_attention, "make_splash_mha_single_device", spy)
    paper_sized("splash")
    blocks = kernels[0].fwd_mask_info
    assert blocks.partial_mask_blocks is None
    assert (kernels[0].kwargs["block_sizes"].block_kv, np.count_nonzero(blocks.block_mask[0])) == (384, 6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", [CASES["vision, with no padding"], CASES["group after a prefix, with no padding"], CASES["prompt"]]
)
def test_splash_lowers_for_tpu(case):
    run, inputs = problem(**case)
    with jax.set_mesh(MeshShape(data=2, tensor=2).build()):
        traced = with_gradients(run, "splash").trace(*(array.astype(jnp.bfloat16) for array in inputs))
        assert traced.lower(lowering_platforms=("tpu",)).as_text().count("tpu_custom_call") >= 2
