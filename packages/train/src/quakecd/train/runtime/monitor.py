"""What a person sees of a run: progress on standard error, and `metrics.jsonl`."""

import collections
import json
import time
from collections.abc import Mapping
from pathlib import Path
from types import TracebackType
from typing import Self

import numpy as np
from rich import progress
from rich.console import Console

RECORDS_PER_STAGE = 100
LINES_PER_STAGE = 10
"""Printed where there is no terminal to draw a bar on."""

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class Monitor:
    """Follows one stage."""

    def __init__(self, run: Path, name: str, steps: int, batch: int) -> None:
        self._log, self._name, self._steps, self._batch = run / "metrics.jsonl", name, steps, batch
        self._pending: dict[str, list[float]] = collections.defaultdict(list)
        self._started = time.monotonic()
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}"),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.fields[status]}"),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            console=console,
            disable=not console.is_terminal,
            refresh_per_second=2,
        )
        self._task = self._bar.add_task(name, total=steps, status="compiling")

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if console.is_terminal:
            self._bar.stop()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def stepped(self, step: int, metrics: Mapping[str, float]) -> None:
        """Notes a step's metrics. The log gets their means since its last record."""
        for name, value in metrics.items():
            self._pending[name].append(value)
        means = {name: float(np.mean(values)) for name, values in self._pending.items()}
        speed = step * self._batch / self.seconds
        shown = [f"{name} {means[name]:.3f}" for name in ("loss", "reward") if name in means]
        status = f"{'  '.join(shown)}  {speed:.1f} pairs/s"
        self._bar.update(self._task, completed=step, status=status)
        if self._passes(step, RECORDS_PER_STAGE):
            self._record(step, "train", means | {"pairs_per_second": speed})
            self._pending.clear()
        if not console.is_terminal and self._passes(step, LINES_PER_STAGE):
            left = (self._steps - step) * self._batch / speed
            console.print(f"{self._name} {step}/{self._steps}  {status}  {left:.0f} s left")

    def validated(self, step: int, scores: Mapping[str, float]) -> None:
        self._record(step, "validation", scores)
        shown = "  ".join(f"{name} {value:.3f}" for name, value in scores.items())
        console.print(f"{self._name} {step}/{self._steps}  validation: {shown}")

    def _passes(self, step: int, parts: int) -> bool:
        return step * parts // self._steps > (step - 1) * parts // self._steps

    def _record(self, step: int, split: str, values: Mapping[str, float]) -> None:
        record = {"stage": self._name, "step": step, "split": split, "seconds": round(self.seconds, 1), **values}
        with self._log.open("a", encoding="utf-8") as log:
            log.write(json.dumps(record) + "\n")
