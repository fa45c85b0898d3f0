"""What every side of the benchmark shares: its inputs, and doing a row's work once for each line that it is sent."""

import json
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

SFT_BATCH, PROMPTS, GROUP, KL, LEARNING_RATE = 4, 2, 8, 0.04, 1e-6

type Work = Callable[[int], dict[str, Any]]
"""Takes a seed, and returns when it is done. Its reply may have useful `tokens` and `flops`, a `note`, `values` that
both sides must agree on, and its own count of `seconds`, of which `prompt_seconds` came before the first token."""


class Inputs:
    """What prepare.py wrote."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.model, self._arrays = folder, folder / "model", dict(np.load(folder / "inputs.npz"))
        self.generation = json.loads((self.model / "generation_config.json").read_text())
        self.batch, self.prompts = (2, 1) if self["is_toy"] else (SFT_BATCH, PROMPTS)

    def __getitem__(self, name: str) -> np.ndarray:
        return self._arrays[name]


def peak_bytes(process: int | str = "self") -> int:
    """Linux's high-water mark. Unlike `getrusage`, it does not count the parent process."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[0])


def serve(rows: list[Callable[[Inputs], Work]], device_peak: Callable[[], int | None] = lambda: None) -> None:
    replies, sys.stdout = sys.stdout, sys.stderr  # Libraries may print.
    work = {build.__name__: build for build in rows}[sys.argv[1]](Inputs(Path(sys.argv[2])))
    for seed, _ in enumerate(sys.stdin):
        began = time.perf_counter()
        reply = work(seed)
        measured = {"seconds": time.perf_counter() - began, "peak": device_peak() or peak_bytes()}
        print(json.dumps(measured | reply), file=replies, flush=True)
