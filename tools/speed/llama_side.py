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
SLOTS, CONTEXT = PROMPTS * GROUP, 768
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
    """Every slot would encode the images for itself. So they are filled beforehand, and each prompt is charged once."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--parallel", SLOTS, "--ctx-size", SLOTS * CONTEXT, "--threads", os.cpu_count(), "--threads-http", SLOTS]
    command = [SERVER, inputs.model, inputs.folder / "gguf", port, *options, "-ctk", "f32", "-ctv", "f32"]
    server, given = subprocess.Popen([*map(str, command)], stdout=subprocess.PIPE), prompts(inputs)
    atexit.register(server.terminate)
    if not server.stdout.readline():
        raise SystemExit("llama-server did not start.")

    def ask(slot: int, **request: Any) -> dict[str, Any]:
        body = json.dumps({"prompt": given[slot // GROUP], "id_slot": slot, "cache_prompt": True, **request}).encode()
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/completion", body) as reply:
            return json.load(reply)

    prompt_seconds = PROMPTS * min(ask(slot, n_predict=1)["timings"]["prompt_ms"] for slot in range(SLOTS)) / 1000

    def sample(seed: int, grammar: str) -> dict[str, Any]:
        request = PLAIN_SAMPLING | {"n_predict": inputs.generation["max_new_tokens"], "grammar": grammar}
        began = time.perf_counter()
        with ThreadPoolExecutor(SLOTS) as pool:
            replies = list(pool.map(lambda slot: ask(slot, seed=seed * SLOTS + slot, **request), range(SLOTS)))
        assert max(reply["timings"]["prompt_n"] for reply in replies) < 8, "A slot read its prompt again."
        lengths = [reply["tokens_predicted"] for reply in replies]
        return {
            "seconds": prompt_seconds + time.perf_counter() - began,
            "prompt_seconds": prompt_seconds,
            "tokens": sum(lengths),
            "peak": peak_bytes(server.pid),
            "note": f"longest {max(lengths)}, grammar {'on' if grammar else 'off'}",
        }

    def work(seed: int) -> dict[str, Any]:
        both = [sample(seed, grammar) for grammar in ("", (inputs.model / "grammar.gbnf").read_text())]
        return max(both, key=lambda reply: reply["tokens"] / reply["seconds"])

    return work


if __name__ == "__main__":
    serve([rollouts])
