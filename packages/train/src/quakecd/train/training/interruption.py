"""When to save and when to stop. All hosts decide alike, though a signal or a clock may tell only one."""

import os
import signal
import threading
import time
from typing import Any, NamedTuple, Self

import numpy as np
from jax.sharding import Mesh
from jaxtyping import ArrayLike, Bool

from quakecd.train.distributed import hosts
from quakecd.train.training.monitor import report

SIGNALS = (signal.SIGTERM, signal.SIGINT)


class Decision(NamedTuple):
    saves: bool
    stops: bool


class Interruptions:
    """While this is open, SIGTERM and Ctrl-C wait for the step under way. A second Ctrl-C does not."""

    def __init__(self, mesh: Mesh, save_seconds: float) -> None:
        self._mesh, self._save_seconds, self._saved_at = mesh, save_seconds, time.monotonic()
        self._caught: set[int] = set()
        self._agreed: int | None = None
        self._handlers: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # No other may handle signals.
            self._handlers = {number: signal.signal(number, self._catch) for number in SIGNALS}
        return self

    def __exit__(self, kind: type | None, *error: object) -> None:
        self._restore_handlers()
        if kind is None:
            self.decide(self.poll())
            if self._agreed:
                report("Saved and stopped. The same command goes on from here.")
                raise SystemExit(128 + self._agreed)

    def poll(self) -> Bool[ArrayLike, "3"]:
        """Whether a save is due, and which signals have come, on any host. It does not wait for the answer."""
        is_due = time.monotonic() - self._saved_at >= self._save_seconds
        return hosts.on_any([is_due, *(number in self._caught for number in SIGNALS)], self._mesh)

    def decide(self, poll: Bool[ArrayLike, "3"]) -> Decision:
        is_due, *signalled = np.asarray(poll).tolist()
        if any(signalled):
            self._agreed = SIGNALS[signalled.index(True)]
        return Decision(saves=is_due or bool(self._agreed), stops=bool(self._agreed))

    def saved(self) -> None:
        self._saved_at = time.monotonic()

    def _catch(self, number: int, _: object) -> None:
        self._caught.add(number)
        if number == signal.SIGINT:  # Only a second Ctrl-C stops at once: a scheduler may repeat SIGTERM.
            signal.signal(signal.SIGINT, self._handlers[signal.SIGINT])
            os.write(2, b"Saving at the end of this step. Ctrl-C again stops at once.\n")  # print is not reentrant.

    def _restore_handlers(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
