#!/usr/bin/env bash
# Installs the wheel, the last commit by its git URL, and the codec alone, each in an empty environment elsewhere.
# It needs uv and micromamba.
set -euo pipefail
repository=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
uv build --quiet --wheel --out-dir "$scratch" "$repository"
python=$(cd "$repository" && uv python find)
cd "$scratch"
export HF_HUB_OFFLINE=1 JAX_PLATFORMS=cpu XDG_CACHE_HOME=$scratch/cache UV_CACHE_DIR=$(uv cache dir)

install() {
    uv venv --quiet --python "$python" "$1"
    uv pip install --quiet --no-sources --python "$1" "$2"
}
packages() { uv pip freeze --quiet --python "$1" | grep -o '^[[:alnum:]_-]*' | sort; }

install wheel "$(echo quakecd-*.whl)"
install git "git+file://$repository"
wheel/bin/python -c 'import pathlib, quakecd.data.corpus.generated as made; made.write_scenes(pathlib.Path("scenes"), 1, 0)'
for environment in wheel git; do
    "$environment/bin/quakecd" predict scenes/A scenes/B -o "$environment-maps" | grep '1 VALID'
    ls "$environment"/lib/*/site-packages/quakecd/{cli,codec,data,eval,maps,train}/py.typed >/dev/null
done
cmp wheel-maps/00000.png git-maps/00000.png

install codec "git+file://$repository#subdirectory=packages/codec"
install bare jax
diff <(packages codec | grep -vx quakecd-codec) <(packages bare)
codec/bin/python "$repository/examples/plain_loop.py"
ls codec/lib/*/site-packages/quakecd/codec/py.typed >/dev/null

# The codec again, on the oldest Python, JAX and NumPy that it names.
micromamba create --yes --quiet --prefix "$scratch/oldest" --channel conda-forge python=3.10
uv pip install --quiet --no-sources --python oldest/bin/python --resolution lowest-direct \
    --requirements "$repository/packages/codec/pyproject.toml" "$repository/packages/codec" 'pytest>=8' 'hypothesis>=6.100' 'pillow>=11'
cd "$repository/packages/codec/tests"
XLA_FLAGS=--xla_backend_optimization_level=0 "$scratch/oldest/bin/pytest" --quiet --config-file oldest.ini
