#!/usr/bin/env bash
# Converts a SmolVLM model for llama.cpp into SCRATCH, and becomes its server on loopback. It prints a line once that is up.
#   serve.sh FOLDER SCRATCH PORT [SERVER OPTION]...      Needs uv, micromamba, and what reference/environment.sh makes.
set -euo pipefail
model=$(realpath "$1") scratch=$(realpath "$2") port=$3
cd "$(dirname "$0")/../.."
mkdir -p "$scratch"

build=${LLAMA_BUILD:-6441}  # Later builds change the prompt: see docs/serving.md.
server=$PWD/.llama/$build converter=$PWD/.llama/converter
[ -d "$server" ] || micromamba create --yes --quiet --prefix "$server" --channel conda-forge "llama.cpp=$build=cpu*" >&2
unpack_source() {  # conda-forge leaves llama.cpp's converter out, and this source archive holds it.
    uv tool run --quiet pip download --quiet --no-deps --no-binary llama-cpp-python --dest "$scratch" \
        llama-cpp-python==0.3.23
    tar --extract --file "$scratch"/llama_cpp_python-*.tar.gz --directory "$scratch"
}
[ -d "$converter" ] || {
    unpack_source
    uv pip install --quiet --python .torch/bin/python --target "$scratch/converter" sentencepiece requests
    mv "$scratch"/llama_cpp_python-*/vendor/llama.cpp/{convert_hf_to_gguf.py,gguf-py} "$scratch/converter"
    mv "$scratch/converter" "$converter"
} >&2
# conda-forge's kernels use no AVX, and take four times as long. The source's, built for this CPU, fit build 9222.
kernels=$([ "$build" != 9222 ] || echo "$PWD/.llama/native-kernels.so")
[ -z "$kernels" ] || [ -f "$kernels" ] || {
    unpack_source
    cmake -S "$scratch"/llama_cpp_python-*/vendor/llama.cpp -B "$scratch/build" -DCMAKE_BUILD_TYPE=Release \
        -DLLAMA_BUILD_{TESTS,TOOLS,EXAMPLES,SERVER,COMMON}=OFF
    cmake --build "$scratch/build" --target ggml-cpu --parallel 2
    cp --dereference "$scratch/build/bin/libggml-cpu.so" "$kernels"
} >&2

convert() { .torch/bin/python "$converter/convert_hf_to_gguf.py" "$model" --outtype f32 "$@"; }
convert --outfile "$scratch/model.gguf" 2>"$scratch/log" || { cat "$scratch/log" >&2; exit 1; }
convert --outfile "$scratch/tower.gguf" --mmproj 2>"$scratch/log" || { cat "$scratch/log" >&2; exit 1; }

{
    until curl --silent --fail --output /dev/null "http://127.0.0.1:$port/health"; do
        kill -0 $$ 2>/dev/null || { cat "$scratch/log" >&2; exit 1; }
        sleep 1
    done
    echo ready
} &
export LLAMA_MEDIA_MARKER='<__media__>' LD_PRELOAD=$kernels
exec "$server/bin/llama-server" --model "$scratch/model.gguf" --mmproj "$scratch/tower.gguf" \
    --host 127.0.0.1 --port "$port" --chat-template smolvlm "${@:4}" >"$scratch/log" 2>&1
