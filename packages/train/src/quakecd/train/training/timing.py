"""Where the training thread's wall time goes, when it does not go to steps."""

import collections
import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any, Self

import jax

COMPILING = "/jax/core/compile/"
"""How the names of JAX's events begin, for tracing, lowering and compiling."""
KINDS = ("compile_wait", "input_wait", "save_wait")


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Around a wait for another thread's compilation."""
    began = time.time()
    yield
    jax.monitoring.record_event_time_span(f"{COMPILING}wait", began, time.time())


class Waits:
    """Spans of time by kind, in the thread that made it."""

    def __init__(self) -> None:
        self._thread = threading.current_thread()
        self._spans: dict[str, list[tuple[float, float]]] = collections.defaultdict(list)

    def __enter__(self) -> Self:
        jax.monitoring.register_event_time_span_listener(self._heard)
        return self

    def __exit__(self, *error: object) -> None:
        jax.monitoring.unregister_event_time_span_listener(self._heard)

    @contextlib.contextmanager
    def of(self, kind: str) -> Iterator[None]:
        began = time.time()
        yield
        self._spans[kind].append((began, time.time()))

    def take(self) -> dict[str, float]:
        """The seconds of each kind since the last call. Spans that nest count once."""
        seconds = dict.fromkeys(KINDS, 0.0)
        for kind in KINDS:
            reached = 0.0
            for start, end in sorted(self._spans.pop(kind, [])):
                seconds[kind] += max(end - max(start, reached), 0)
                reached = max(reached, end)
        return seconds

    def _heard(self, event: str, start_time: float, end_time: float, **details: Any) -> None:
        if event.startswith(COMPILING) and threading.current_thread() is self._thread:
            self._spans["compile_wait"].append((start_time, end_time))
