#!/usr/bin/env bash
# Converts a SmolVLM model for llama.cpp, serves it on loopback, and checks it on a corpus. Needs uv and micromamba.
#   check.sh export FOLDER CORPUS [WINDOWS]   an export answers with quakecd's masks
#   check.sh teacher FOLDER CORPUS            a pretrained model writes traces into the corpus
set -euo pipefail
kind=$1 model=$(realpath "$2") corpus=$(realpath "$3")
cd "$(dirname "$0")/../.."

tools/reference/environment.sh
scratch=$(mktemp -d)
trap 'jobs -p | xargs -r kill; rm -rf "$scratch"' EXIT
port=$(uv run python -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
url=http://127.0.0.1:$port
[ "$kind" = export ] || limit="--n-predict 256"  # A small model may repeat itself without end.
coproc tools/serving/serve.sh "$model" "$scratch" "$port" ${limit:-}
read -r -u "${COPROC[0]}"

if [ "$kind" = export ]; then
    JAX_PLATFORMS=cpu uv run tools/serving/compare.py "$url" "$model" "$corpus" "${@:4}"
else
    uv run quakecd corpus -o "$corpus" --teacher "$(basename "$model")" --teacher-url "$url/v1" --concurrency 1
fi
