"""Following a stage: progress on standard error, and means and speeds for the log."""

import collections
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Self

import numpy as np
from rich import progress
from rich.console import Console

from quakecd.train.distributed import hosts
from quakecd.train.planning.work import Work
from quakecd.train.training.logs import StageLog
from quakecd.train.training.timing import Waits

RECORDS_PER_STAGE = 100
LINES_PER_STAGE = 10
"""Printed where there is no terminal to draw a bar on."""

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def report(message: str) -> None:
    """Prints once, however many hosts there are."""
    if hosts.is_lead():
        console.print(message)


def shown_score(name: str, value: float) -> str:
    """Scores of masks, and accuracy, are in percent wherever `train` prints them.

    >>> shown_score("f1", 0.5), shown_score("reward", 0.5)
    ('50.00%', '0.500')
    """
    return (
        f"{value:.2%}"
        if name.startswith(("precision", "recall", "f1", "iou", "head_f1", "accuracy"))
        else f"{value:.3f}"
    )


class Monitor:
    def __init__(
        self, log: StageLog, name: str, steps: int, batch: int, start: int, seconds: float, peak_flops: float | None
    ) -> None:
        """A resumed stage has `start` steps and so many `seconds` behind it."""
        self._peak_flops = peak_flops
        self.log, self._name, self._steps, self._batch, self._start = log, name, steps, batch, start
        self._began, self._earlier = time.monotonic(), seconds
        self._pending: dict[str, list[float]] = collections.defaultdict(list)
        self._work: list[Work] = []
        self._recorded, self.waits = self.seconds, Waits()
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}"),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.fields[status]}"),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            console=console,
            disable=not (console.is_terminal and hosts.is_lead()),
            refresh_per_second=2,
        )
        self._task = self._bar.add_task(name, total=steps, completed=start, status="compiling")

    def __enter__(self) -> Self:
        self.waits.__enter__()
        self._bar.start()
        return self

    def __exit__(self, kind: type | None, *error: object) -> None:
        self.waits.__exit__()
        self.log.close()
        if not self._bar.disable:
            self._bar.stop()
        if kind is None:
            self.log.write_page()

    @property
    def seconds(self) -> float:
        return self._earlier + time.monotonic() - self._began

    def waiting_for[Batch](self, batches: Iterable[Batch]) -> Iterator[Batch]:
        remaining = iter(batches)
        while True:
            with self.waits.of("input_wait"):
                batch = next(remaining, None)
            if batch is None:
                return
            yield batch

    def stepped(self, step: int, metrics: Mapping[str, float], work: Work) -> None:
        """Notes a step's metrics, and the work in each of its examples. The log gets means since its last record."""
        self._work.append(work)
        for name, value in metrics.items():
            self._pending[name].append(value)
        speed = (step - self._start) * self._batch / (self.seconds - self._earlier)
        shown = [f"{name} {np.mean(self._pending[name]):.3f}" for name in ("loss", "reward") if name in metrics]
        status = "  ".join([*shown, f"{speed:.1f} pairs/s"])
        self._bar.update(self._task, completed=step, status=status)
        if self._passes(step, RECORDS_PER_STAGE):
            self._record(step)
        if not console.is_terminal and self._passes(step, LINES_PER_STAGE):
            left = (self._steps - step) * self._batch / speed
            report(f"{self._name} {step}/{self._steps}  {status}  {left:.0f} s left")
        self.log.callbacks.tell("on_step", self._name, step, dict(metrics))

    def validated(self, step: int, scores: Mapping[str, float]) -> None:
        self.log.record(step, "validation", self.seconds, scores)
        shown = "  ".join(f"{name} {shown_score(name, value)}" for name, value in scores.items())
        report(f"{self._name} {step}/{self._steps}  validation: {shown}")
        self.log.callbacks.tell("on_validation", self._name, step, dict(scores))

    def _record(self, step: int) -> None:
        """Speeds are by the wall clock, so compilation, validation and saves count against them."""
        rate = self._batch / (self.seconds - self._recorded)
        tokens, flops = (rate * total for total in map(sum, zip(*self._work, strict=True)))
        values = {name: float(np.mean(values)) for name, values in self._pending.items()}
        values |= {"pairs_per_second": rate * len(self._work), "tokens_per_second": tokens, "flops_per_second": flops}
        values |= {kind: waited / (self.seconds - self._recorded) for kind, waited in self.waits.take().items()}
        if self._peak_flops:
            values["mfu"] = flops / self._peak_flops
        self.log.record(step, "train", self.seconds, values)
        self._pending.clear()
        self._work, self._recorded = [], self.seconds

    def _passes(self, step: int, parts: int) -> bool:
        return step * parts // self._steps > (step - 1) * parts // self._steps
