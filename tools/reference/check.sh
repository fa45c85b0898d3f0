#!/usr/bin/env bash
# Checks against a live transformers: parity at the 2B model's true widths, and exports.
# torch stays out of the workspace, in an environment of its own, .torch. Needs uv and micromamba.
set -euo pipefail
cd "$(dirname "$0")/../.."

python=$PWD/.torch/bin/python
[ -x "$python" ] || micromamba create --yes --quiet --prefix "$PWD/.torch" --channel conda-forge \
    python=3.12 pytorch-cpu=2.13.0 torchvision
uv pip install --quiet --python "$python" --no-sources --reinstall-package quakecd-codec \
    transformers==5.27.1 pillow jinja2 jax==0.12.1 ./packages/codec

wide=$(mktemp -d)
trap 'rm -rf "$wide"' EXIT
export HF_HUB_OFFLINE=1 HF_HUB_DISABLE_PROGRESS_BARS=1 JAX_PLATFORMS=cpu
"$python" tools/reference/make_fixtures.py --wide "$wide"
QUAKECD_WIDE_CHECKPOINT=$wide uv run pytest --quiet --numprocesses=0 packages/train/tests/test_parity.py
uv run tools/reference/check_export.py "$python"
