"""When to save and when to stop. All hosts decide alike, though a signal or a clock may tell only one."""

import os
import signal
import threading
import time
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import ArrayLike, Bool

from quakecd.train.distributed import hosts
from quakecd.train.training.monitor import report

SIGNALS = (signal.SIGTERM, signal.SIGINT)
SLOW_STEP_SECONDS = 0.5


class Decision(NamedTuple):
    saves: bool
    stops: bool


class Interruptions:
    """While this is open, SIGTERM and Ctrl-C wait for the step under way. A second Ctrl-C does not."""

    def __init__(self, mesh: Mesh, save_seconds: float) -> None:
        self._mesh, self._save_seconds = mesh, save_seconds
        self._saved_at = self._stepped_at = time.monotonic()
        self._steps_are_slow = True  # The first one compiles.
        self._unread: Bool[ArrayLike, "4"] | None = None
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
            self._decide(self._poll())
            if self._agreed:
                report("Saved and stopped. The same command goes on from here.")
                raise SystemExit(128 + self._agreed)

    def after_step(self, results: Any) -> Decision:
        """What to do once the step that computes `results` has ended.

        A slow step is waited for, so that a signal during it is obeyed at its end. Between quick steps that wait would
        leave the devices idle, so there the hosts act on the poll of the step before.
        """
        poll = self._unread
        if self._steps_are_slow:
            jax.block_until_ready(results)
            poll, self._unread = self._poll(), None
        else:
            self._unread = self._poll()
        self._stepped_at = time.monotonic()
        return Decision(saves=False, stops=False) if poll is None else self._decide(poll)

    def saved(self) -> None:
        self._saved_at = self._stepped_at = time.monotonic()
        self._unread, self._steps_are_slow = None, True  # With no poll to act on, the next step is waited for.

    def _poll(self) -> Bool[ArrayLike, "4"]:
        """Whether any host has a save due, a slow step, or either signal. It does not wait for the answer."""
        now = time.monotonic()
        clocks = now - self._saved_at >= self._save_seconds, now - self._stepped_at >= SLOW_STEP_SECONDS
        return hosts.on_any([*clocks, *(number in self._caught for number in SIGNALS)], self._mesh)

    def _decide(self, poll: Bool[ArrayLike, "4"]) -> Decision:
        is_due, self._steps_are_slow, *signalled = np.asarray(poll).tolist()
        if any(signalled):
            self._agreed = SIGNALS[signalled.index(True)]
        return Decision(saves=is_due or bool(self._agreed), stops=bool(self._agreed))

    def _catch(self, number: int, _: object) -> None:
        self._caught.add(number)
        if number == signal.SIGINT:  # Only a second Ctrl-C stops at once: a scheduler may repeat SIGTERM.
            signal.signal(signal.SIGINT, self._handlers[signal.SIGINT])
            os.write(2, b"Saving at the end of this step. Ctrl-C again stops at once.\n")  # print is not reentrant.

    def _restore_handlers(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
