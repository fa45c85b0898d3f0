"""The work in the accelerator benchmark's programs, which needs no accelerator to count."""

import pytest
from accelerator import counts, gpu_compiler

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "batch", "bins", "least"),
    [
        ("traces", 16, 1, 0.9),
        ("traces", 128, 1, 0.9),
        ("traces", 128, 8, 0.9),
        ("grpo", 4, 1, 0.8),
        ("grpo", 4, 2, 0.8),
        ("grpo", 64, 8, 0.8),
        ("grpo", 64, 16, 0.8),
        ("grpo", 64, 32, 0.8),
    ],
)
def test_few_of_the_decoders_positions_are_padding(name, batch, bins, least):
    assert least <= counts.useful_share(name, batch, bins) < 1


def test_a_full_step_computes_little_more_than_is_useful():
    assert 1 < counts.flops_over_useful() <= 1.2


def test_a_tpu_updates_the_cache_once_for_each_answer_and_pass():
    assert counts.tpu_cache_updates() == 32


@pytest.mark.skipif(not gpu_compiler.is_installed(), reason="needs the cuda extra")
def test_a_decoding_pass_on_a_gpu_has_few_kernels_and_moves_little_more_than_it_must():
    counted = counts.gpu_decoding_pass()
    assert 4 < counted["kernels_a_layer"] <= 16
    assert 1 < counted["bytes_over_least"] <= 1.3
