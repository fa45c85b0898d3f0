#!/usr/bin/env bash
# Checks against a live transformers, TRL and torchvision: real weights, the export of `plain`, the GRPO loss, the ResNet,
# and the example for verl against its source. With --release, also exports of Qwen's format, the benchmark, and TRL.
set -euo pipefail
cd "$(dirname "$0")/../.."
tools/reference/environment.sh

python=$PWD/.torch/bin/python
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export HF_HUB_DISABLE_PROGRESS_BARS=1 JAX_PLATFORMS=cpu
uv run tools/reference/check_pretrained.py "$python" HuggingFaceTB/SmolVLM-256M-Instruct
"$python" tools/reference/check_dinov2.py record "$scratch"
uv run tools/reference/check_dinov2.py compare "$scratch"
export HF_HUB_OFFLINE=1
uv run tools/reference/compare_export.py "$python" tests/fixtures/plain
if [ "${1-}" = --release ]; then uv run tools/reference/check_export.py "$python"; fi
export XLA_FLAGS=--xla_backend_optimization_level=0  # The rest take longer to compile than to run.
"$python" tools/reference/make_grpo_fixture.py "$scratch"
"$python" tools/reference/check_resnet.py record "$scratch"
uv run tools/reference/check_resnet.py compare "$scratch"
if [ "${1-}" = --release ]; then
    uv run tools/benchmark.py "$scratch/benchmark" --repeats 0
    "$python" tools/reference/check_trl.py "$scratch/benchmark/model"
fi
uv pip install --quiet --no-deps --target "$scratch/verl" verl==0.9.1
uv run tools/reference/check_verl.py "$scratch/verl"
