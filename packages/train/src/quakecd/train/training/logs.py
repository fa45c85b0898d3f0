"""What a run records: `metrics.jsonl`, TensorBoard's events, pictures and a page. Only the lead writes."""

import contextlib
import io
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from etils.epath import Path
from jaxtyping import UInt8

from quakecd.data.work import tell_stderr
from quakecd.train.distributed import hosts
from quakecd.train.distributed.folders import write_json, write_whole
from quakecd.train.training.callbacks import Callbacks
from quakecd.train.training.run_page import Rollouts, run_page

METRICS, TENSORBOARD, ROLLOUTS, PAGE = "metrics.jsonl", "tensorboard", "rollouts", "run.html"


class StageLog:
    def __init__(self, run: Path, name: str, start: int, callbacks: Callbacks | None = None) -> None:
        """What an earlier try logged after step `start` is dropped, since those steps are taken again."""
        from tensorboardX import SummaryWriter  # Slow to import.

        self._run, self._name, self.callbacks = run, name, callbacks or Callbacks()
        self._rollouts: Rollouts | None = None
        earlier = _whole_records(run / METRICS) if hosts.is_lead() and (run / METRICS).exists() else []
        last = start or -1  # A stage that starts over validates step 0 again.
        self._lines = [json.dumps(old) for old in earlier if old["stage"] != name or old["step"] <= last]
        # A full disk kills the board's thread, and a queue with a limit would then block for ever.
        folder = str(run / TENSORBOARD / name)
        self._board = SummaryWriter(folder, purge_step=last + 1, max_queue=0) if hosts.is_lead() else None

    def record(self, step: int, split: str, seconds: float, values: Mapping[str, float]) -> None:
        if not self._board:
            return
        record = {"stage": self._name, "step": step, "split": split, "seconds": round(seconds, 1), **values}
        self._lines.append(json.dumps(record))
        write_whole(self._run / METRICS, "\n".join([*self._lines, ""]).encode())  # A bucket cannot append.
        for key, value in values.items():
            self._board.add_scalar(f"{split}/{key.replace('>', '_over_')}", value, step)
        if split == "validation":
            self.write_page()

    def show(self, step: int, picture: UInt8[np.ndarray, "height width 3"], notes: dict[str, Any]) -> None:
        from PIL import Image

        if not self._board:
            return
        Image.fromarray(picture).save(png := io.BytesIO(), "PNG")
        write_whole(self._run / ROLLOUTS / f"{self._name}-{step}.png", png.getvalue())
        write_json(self._run / ROLLOUTS / f"{self._name}-{step}.json", notes)
        self._board.add_image("rollouts", picture, step, dataformats="HWC")
        self._rollouts = Rollouts(self._name, step, png.getvalue(), notes["rows"])
        self.callbacks.tell("on_rollouts", self._name, step, picture, notes["rows"])

    def write_page(self) -> None:
        if self._board:
            page = run_page(self._run.name, list(map(json.loads, self._lines)), self._rollouts)
            write_whole(self._run / PAGE, page.encode(errors="replace"))

    def close(self) -> None:
        if self._board:
            self._board.close()


def _whole_records(path: Path) -> list[dict[str, Any]]:
    """A damaged line of a log is no reason to lose a run."""
    lines, records = [line for line in path.read_bytes().splitlines() if line.strip()], []
    for line in lines:
        with contextlib.suppress(ValueError):
            if isinstance(record := json.loads(line), dict) and {"stage", "step"} <= record.keys():
                records.append(record)
    if len(records) < len(lines):
        tell_stderr(f"warning: {len(lines) - len(records)} damaged line(s) of {path} are dropped.")
    return records
