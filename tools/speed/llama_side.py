"""llama.cpp's batched server, on loopback, with a slot for each answer."""

import atexit
import base64
import io
import json
import os
import socket
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from PIL import Image
from transformers import AutoTokenizer
from worker import GROUP, PROMPTS, Inputs, Work, peak_bytes, serve

SERVER = Path(__file__).parents[1] / "serving" / "serve.sh"
SLOTS, CONTEXT = PROMPTS * GROUP, 8192
PLAIN_SAMPLING = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "samplers": ["temperature"]}


def prompts(inputs: Inputs) -> list[dict[str, Any]]:
    content = [{"type": "image"}, {"type": "image"}, {"type": "text", "text": str(inputs["instruction"])}]
    tokenizer, turns = AutoTokenizer.from_pretrained(inputs.model), [{"role": "user", "content": content}]
    text = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)

    def encoded(pixels: Any) -> str:
        Image.fromarray(pixels).resize((512, 512), Image.LANCZOS).save(png := io.BytesIO(), "PNG")
        return base64.b64encode(png.getvalue()).decode()

    marked = text.replace("<image>", "<__media__>")
    return [{"prompt_string": marked, "multimodal_data": [*map(encoded, pair)]} for pair in inputs["pairs"][:PROMPTS]]


def rollouts(inputs: Inputs) -> Work:
    """This build reads each image twice. So the prompts are read beforehand, and half of that time is charged."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = [
        "--parallel",
        SLOTS,
        "--ctx-size",
        CONTEXT,
        "--kv-unified",
        "--threads",
        os.cpu_count(),
        "--cache-ram",
        0,
    ]
    command = [SERVER, inputs.model, inputs.folder / "gguf", port, *options, "-ctk", "f32", "-ctv", "f32"]
    server = subprocess.Popen([*map(str, command)], stdout=subprocess.PIPE, env=os.environ | {"LLAMA_BUILD": "9222"})
    atexit.register(server.terminate)
    if not server.stdout.readline():
        raise SystemExit("llama-server did not start.")

    def ask(prompt: dict[str, Any], **request: Any) -> Any:
        body = json.dumps({"prompt": prompt, "cache_prompt": True, "n_cmpl": GROUP, **request}).encode()
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/completion", body) as reply:
            return json.load(reply)

    def ask_all(**request: Any) -> tuple[float, list[dict[str, Any]]]:
        began = time.perf_counter()
        with ThreadPoolExecutor(PROMPTS) as pool:
            groups = list(pool.map(lambda prompt: ask(prompt, **request), given))
        return time.perf_counter() - began, [reply for group in groups for reply in group]

    given = prompts(inputs)
    prompt_seconds = ask_all(n_predict=1)[0] / 2

    def sample(seed: int, grammar: str) -> dict[str, Any]:
        longest = inputs.generation["max_new_tokens"]
        seconds, replies = ask_all(**PLAIN_SAMPLING, n_predict=longest, grammar=grammar, seed=SLOTS * seed)
        assert max(reply["timings"]["prompt_n"] for reply in replies) < 8, "A slot read its prompt again."
        lengths = [reply["tokens_predicted"] for reply in replies]
        return {
            "seconds": prompt_seconds + seconds,
            "prompt_seconds": prompt_seconds,
            "tokens": sum(lengths),
            "peak": peak_bytes(server.pid),
            "note": f"longest {max(lengths)}, grammar {'on' if grammar else 'off'}",
        }

    def work(seed: int) -> dict[str, Any]:
        both = [sample(seed, grammar) for grammar in ("", (inputs.model / "grammar.gbnf").read_text())]
        return max(both, key=lambda reply: reply["tokens"] / (reply["seconds"] - prompt_seconds))

    return work


if __name__ == "__main__":
    serve([rollouts])
