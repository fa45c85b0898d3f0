"""What every side of the benchmark shares: its inputs, and doing a row's work once for each line that it is sent."""

import dataclasses
import json
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

TRACE_TOKENS, GROUP, KL, LEARNING_RATE = 84, 8, 0.04, 1e-6


@dataclasses.dataclass(frozen=True)
class Size:
    masks: int
    """For the codec's rows."""
    batch: int
    """For SFT."""
    prompts: int
    """For sampling and GRPO."""
    new_tokens: int
    tuning_steps: int
    dtype: str = "float32"


SIZES = {
    "toy": Size(masks=160, batch=2, prompts=1, new_tokens=40, tuning_steps=1),
    "small": Size(masks=4096, batch=8, prompts=2, new_tokens=200, tuning_steps=150),
    "2b": Size(masks=4096, batch=16, prompts=4, new_tokens=200, tuning_steps=0, dtype="bfloat16"),
}


class Inputs:
    """What prepare.py wrote."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.model, self._arrays = folder, folder / "model", np.load(folder / "inputs.npz")
        self.size = SIZES[str(self["size"])]

    def __getitem__(self, name: str) -> np.ndarray:
        return self._arrays[name]


class Row(NamedTuple):
    work: Callable[[], Any]
    """Returns when the work is done."""
    finish: Callable[[Any], Any] = lambda result: result
    """Makes an array of what `work` returned. It is not timed."""
    note: Callable[[Any], str] = lambda result: ""


def peak_bytes() -> int:
    """Linux's high-water mark. Unlike `getrusage`, it does not count the parent process."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def serve(side: str, rows: list[Callable[[Inputs], Row]], device_peak: Callable[[], int | None] = lambda: None) -> None:
    replies, sys.stdout = sys.stdout, sys.stderr  # Libraries may print.
    name, inputs = sys.argv[1], Inputs(Path(sys.argv[2]))
    row = {build.__name__: build for build in rows}[name](inputs)
    for number, _ in enumerate(sys.stdin):
        began = time.perf_counter()
        result = row.work()
        reply = {"seconds": time.perf_counter() - began, "peak": device_peak() or peak_bytes()}
        if number == 0:
            np.save(inputs.folder / f"{name}-{side}.npy", row.finish(result))
            reply["note"] = row.note(result)
        print(json.dumps(reply), file=replies, flush=True)
