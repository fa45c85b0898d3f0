#!/usr/bin/env bash
# Parity with a live transformers at the 2B model's true widths. It needs 12 GB of memory.
set -euo pipefail
cd "$(dirname "$0")/../.."
tools/reference/environment.sh

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
HF_HUB_OFFLINE=1 .torch/bin/python tools/reference/make_fixtures.py --wide "$scratch"
XLA_FLAGS= QUAKECD_WIDE_CHECKPOINT=$scratch uv run pytest --quiet --numprocesses=0 \
    packages/train/tests/test_parity.py -k 'not fails and not chunks'
