#!/usr/bin/env bash
# Makes .torch, the environment of transformers and TRL: torch stays out of the workspace. Needs uv and micromamba.
set -euo pipefail
cd "$(dirname "$0")/../.."

[ -x .torch/bin/python ] || micromamba create --yes --quiet --prefix "$PWD/.torch" --channel conda-forge \
    python=3.12 pytorch-cpu=2.13.0 torchvision
uv pip install --quiet --python .torch/bin/python --no-sources --reinstall-package quakecd-codec \
    transformers==5.27.1 trl==1.20.0 pillow jinja2 jax==0.12.1 ./packages/codec
