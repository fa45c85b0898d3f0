"""Times quakecd beside its peers: in turns, on the same weights, inputs, precision and cores.

    uv run tools/benchmark.py FOLDER --data LEVIR-CD [ROW ...]
    uv run tools/benchmark.py FOLDER                      # A toy, which only shows that the sides run and agree.

FOLDER keeps the tuned model and the inputs, and is reused. The peers run in the environment that
tools/reference/environment.sh makes.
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
PEERS = {"tower": ["torch"], "sft": ["torch"], "rollouts": ["torch", "llama"], "grpo": ["torch"]}
TOLERANCE = 1e-4


class Worker:
    """One side of one row, in a process of its own, so that its peak memory is its own. See speed/worker.py."""

    def __init__(self, side: str, row: str, folder: Path) -> None:
        python = TOOLS.parent / ".torch" / "bin" / "python" if side == "torch" else sys.executable
        command = [python, TOOLS / "speed" / f"{side}_side.py", row, folder]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.side, self.replies = side, list[dict[str, Any]]()

    def ask(self) -> dict[str, Any]:
        print(file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            sys.exit(f"{self.process.args} failed")
        return json.loads(line)

    def mean(self, key: str, default: float = 0) -> float:
        return statistics.mean(reply.get(key, default) for reply in self.replies)

    def cells(self) -> str:
        return f"{self.mean('seconds'):.1f} | {self.replies[-1]['peak'] / 2**30:.1f}"

    def rate(self, *, decoding: bool = False) -> float:
        """Useful tokens a second, or else steps."""
        return self.mean("tokens", 1) / (self.mean("seconds") - decoding * self.mean("prompt_seconds"))


def once(side: str, row: str, folder: Path) -> dict[str, Any]:
    reply = (worker := Worker(side, row, folder)).ask()
    worker.process.communicate()
    return reply


def compare(row: str, peers: list[str], folder: Path, repeats: int, peak_flops: float) -> None:
    """A first turn compiles, and is not counted. TRL and llama.cpp compile nothing, and TRL's step takes minutes."""
    workers = []
    for side in ("jax", *peers):
        workers.append(worker := Worker(side, row, folder))
        first = worker.ask()
        worker.replies += [first] if not repeats or side == "llama" or (side, row) == ("torch", "grpo") else []
    for turn in range(1 if row == "grpo" else repeats):
        for worker in workers:
            worker.replies += [worker.ask()] if len(worker.replies) == turn else []
    ours, *others = workers
    share = ours.mean("flops") / ours.mean("seconds") / peak_flops
    for peer in others:
        notes = [f"{each.side}: {note}" for each in (ours, peer) if (note := each.replies[-1].get("note"))]
        if ours.mean("tokens"):
            own, its = (each.rate(decoding=True) for each in (ours, peer))
            notes.insert(0, f"{ours.mean('tokens'):.0f} and {peer.mean('tokens'):.0f} tokens")
            notes.insert(1, f"after the prompts, {own:.0f} and {its:.0f} a second, or {own / its:.2f} x")
        cells = f"{ours.rate() / peer.rate():.2f} | {ours.cells()} | {peer.cells()} | {share:.0%}"
        print(f"| {row} | {peer.side} | {cells} | {'; '.join(notes)} |", flush=True)
    for worker in workers:
        worker.process.communicate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("rows", nargs="*", choices=["log_probs", *PEERS], help="by default, all")
    parser.add_argument("--data", type=Path, help="a folder of {train,val,test}/{A,B,label}")
    parser.add_argument("--repeats", type=int, default=2, help="with 0, the first turn is counted")
    arguments = parser.parse_intermixed_args()
    folder, data = arguments.folder.resolve(), arguments.data and arguments.data.resolve()
    rows = arguments.rows or ["log_probs", *PEERS]
    os.environ |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}  # Sides share a GPU.
    os.environ |= {"TRANSFORMERS_NO_ADVISORY_WARNINGS": "1"}

    subprocess.run([sys.executable, TOOLS / "speed" / "prepare.py", folder, *filter(None, [data])], check=True)
    limits = once("jax", "limits", folder)
    print(f"This machine does {limits['flops'] / 1e9:.0f} GFLOP/s, and reads {limits['bytes'] / 1e9:.0f} GB/s.")
    if "log_probs" in rows:
        ours, theirs = (np.array(once(side, "log_probs", folder)["values"]) for side in ("jax", "torch"))
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=TOLERANCE, equal_nan=False)
        print(f"Log-probabilities differ from transformers' by {np.abs(ours - theirs).max():.1e} at most.")
    print("| row | against | times as fast | s | GiB | its s | its GiB | share of FLOP/s | |\n" + "|---" * 9 + "|")
    for row in rows:
        if row in PEERS:
            compare(row, PEERS[row] if data else ["torch"], folder, arguments.repeats, limits["flops"])


if __name__ == "__main__":
    main()
