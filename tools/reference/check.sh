#!/usr/bin/env bash
# Checks against a live transformers and TRL: parity at the 2B model's true widths, exports, and the benchmark.
# It needs 12 GB of memory.
set -euo pipefail
cd "$(dirname "$0")/../.."
tools/reference/environment.sh

python=$PWD/.torch/bin/python
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir "$scratch/wide"
export HF_HUB_OFFLINE=1 HF_HUB_DISABLE_PROGRESS_BARS=1 JAX_PLATFORMS=cpu
uv run tools/reference/check_export.py "$python" &  # Much of each check is compilation, on one core.
exports=$!
"$python" tools/reference/make_fixtures.py --wide "$scratch/wide"
XLA_FLAGS= QUAKECD_WIDE_CHECKPOINT=$scratch/wide uv run pytest --quiet --numprocesses=0 \
    packages/train/tests/test_parity.py -k 'not fails and not chunks'
"$python" tools/reference/make_grpo_fixture.py "$scratch"
"$python" tools/reference/check_resnet.py record "$scratch"
uv run tools/reference/check_resnet.py compare "$scratch"
uv run tools/benchmark.py "$scratch/benchmark" --size toy --repeats 1
wait "$exports"
