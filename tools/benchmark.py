"""Times quakecd beside its peers: in turns, on the same weights, inputs, precision and cores.

uv run tools/benchmark.py FOLDER [--corpus CORPUS] [--size small|2b|toy] [--model RUN] [ROW ...]

FOLDER keeps the benchmark's model and inputs, and is reused. With no corpus, the scenes are generated. The peers run in
the environment that tools/reference/environment.sh makes, or in `--peer-python`.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

TOOLS = Path(__file__).resolve().parent
ROWS = {  # The peer, and whether the two results must be equal.
    "leaf_reward": ("plain", True),
    "mask_reward": ("plain", True),
    "encode": ("plain", True),
    "log_probs": ("torch", True),
    "sft": ("torch", False),
    "free_sampling": ("torch", False),
    "constrained_sampling": ("torch", False),
    "grpo": ("torch", False),
}
# Of a float32 result; and of bfloat16, which keeps 8 bits of logits that reach about 16.
TOLERANCE, BFLOAT16_TOLERANCE = 1e-4, 0.25


class Worker:
    """One side of one row, in a process of its own, so that its peak memory is its own. See speed/worker.py."""

    def __init__(self, python: str, side: str, row: str, folder: Path) -> None:
        command = [python, TOOLS / "speed" / f"{side}_side.py", row, folder]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.first, self.times = self.ask(), list[float]()
        self.result = np.load(folder / f"{row}-{side}.npy")

    def ask(self) -> dict[str, Any]:
        print(file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            sys.exit(f"{self.process.args} failed")
        return json.loads(line)

    def time(self) -> None:
        reply = self.ask()
        self.times.append(reply["seconds"])
        self.peak = reply["peak"]

    def finish(self) -> str:
        self.process.communicate()
        median = statistics.median(self.times)
        return f"{median * 1e3:,.1f} | {self.peak / 2**30:.2f} | {max(self.first['seconds'] - median, 0):.1f}"


def compare(row: str, arguments: argparse.Namespace) -> None:
    peer, must_agree = ROWS[row]
    python = arguments.peer_python if peer == "torch" else sys.executable
    ours, theirs = Worker(sys.executable, "jax", row, arguments.folder), Worker(python, peer, row, arguments.folder)
    if must_agree:
        tolerance = BFLOAT16_TOLERANCE if (peer, arguments.size) == ("torch", "2b") else TOLERANCE
        np.testing.assert_allclose(ours.result, theirs.result, rtol=0, atol=tolerance, equal_nan=False, err_msg=row)
    for _ in range(arguments.repeats * (3 if peer == "plain" else 1)):
        ours.time()
        theirs.time()
    ratios = np.divide(theirs.times, ours.times)
    ratio = f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"
    notes = "; ".join(filter(None, (ours.first["note"], theirs.first["note"])))
    print(f"| {row} | {ratio} | {ours.finish()} | {theirs.finish()} | {notes} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("rows", nargs="*", choices=[*ROWS, "alone"], help="by default, all")
    parser.add_argument("--corpus", default="")
    parser.add_argument("--size", choices=("small", "2b", "toy"), default="small")
    parser.add_argument("--model", default="", help="a trained nano, to time `predict` with")
    parser.add_argument("--peer-python", default=str(TOOLS.parent / ".torch" / "bin" / "python"))
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_intermixed_args()
    # The two sides share one GPU.
    os.environ |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    os.environ |= {"TRANSFORMERS_NO_ADVISORY_WARNINGS": "1"}
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Start-up is timed with Python's default, which caches bytecode.

    def run(script: str, *options: str) -> None:
        subprocess.run([sys.executable, TOOLS / "speed" / script, arguments.folder, *options], check=True)

    run("prepare.py", arguments.size, arguments.corpus)
    rows = arguments.rows or [*ROWS, "alone"]
    print("| row | times as fast | ms | GiB | compile, s | peer's ms | GiB | warm-up, s | |\n" + "|---" * 9 + "|")
    for row in filter(ROWS.__contains__, rows):
        compare(row, arguments)
    if "alone" in rows:
        run("alone.py", arguments.model)


if __name__ == "__main__":
    main()
