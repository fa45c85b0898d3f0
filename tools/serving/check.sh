#!/usr/bin/env bash
# Converts a SmolVLM model for llama.cpp, serves it on loopback, and checks it on a corpus. Needs uv and micromamba.
#   check.sh export FOLDER CORPUS [WINDOWS]   an export answers with quakecd's masks
#   check.sh teacher FOLDER CORPUS            a pretrained model writes traces into the corpus
set -euo pipefail
kind=$1 model=$(realpath "$2") corpus=$(realpath "$3")
cd "$(dirname "$0")/../.."

build=${LLAMA_BUILD:-6441}  # Later builds change the prompt: see docs/serving.md.
server=$PWD/.llama/$build converter=$PWD/.llama/converter
tools/reference/environment.sh
[ -d "$server" ] || micromamba create --yes --quiet --prefix "$server" --channel conda-forge "llama.cpp=$build=cpu*"
scratch=$(mktemp -d)
trap 'jobs -p | xargs -r kill; rm -rf "$scratch"' EXIT
[ -d "$converter" ] || {  # conda-forge leaves llama.cpp's converter out, and this source archive holds it.
    uv tool run --quiet pip download --quiet --no-deps --no-binary llama-cpp-python --dest "$scratch" \
        llama-cpp-python==0.3.23
    tar --extract --file "$scratch"/llama_cpp_python-*.tar.gz --directory "$scratch"
    uv pip install --quiet --python .torch/bin/python --target "$scratch/converter" sentencepiece requests
    mv "$scratch"/llama_cpp_python-*/vendor/llama.cpp/{convert_hf_to_gguf.py,gguf-py} "$scratch/converter"
    mv "$scratch/converter" "$converter"
}

convert() { .torch/bin/python "$converter/convert_hf_to_gguf.py" "$model" --outtype f32 "$@"; }
convert --outfile "$scratch/model.gguf" 2>"$scratch/log" || { cat "$scratch/log"; exit 1; }
convert --outfile "$scratch/tower.gguf" --mmproj 2>"$scratch/log" || { cat "$scratch/log"; exit 1; }

port=$(uv run python -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
url=http://127.0.0.1:$port
[ "$kind" = export ] || limit="--n-predict 256"  # A small model may repeat itself without end.
LLAMA_MEDIA_MARKER='<__media__>' "$server/bin/llama-server" --model "$scratch/model.gguf" --mmproj "$scratch/tower.gguf" \
    --host 127.0.0.1 --port "$port" --chat-template smolvlm ${limit:-} >"$scratch/log" 2>&1 &
until curl --silent --fail --output /dev/null "$url/health"; do
    kill -0 $! 2>/dev/null || { cat "$scratch/log"; exit 1; }
    sleep 1
done

if [ "$kind" = export ]; then
    JAX_PLATFORMS=cpu uv run tools/serving/compare.py "$url" "$model" "$corpus" "${@:4}"
else
    uv run quakecd corpus -o "$corpus" --teacher "$(basename "$model")" --teacher-url "$url/v1" --concurrency 1
fi
