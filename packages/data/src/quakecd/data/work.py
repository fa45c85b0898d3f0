"""Long jobs: run in parallel, in order, with progress."""

import collections
import signal
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Protocol


class Track(Protocol):
    """Passes items through, and may show progress."""

    def __call__[T](self, items: Iterable[T], total: int, description: str) -> Iterable[T]: ...


def quietly[T](items: Iterable[T], total: int, description: str) -> Iterable[T]:
    return items


def with_progress[T](items: Iterable[T], total: int, description: str) -> Iterable[T]:
    """A bar on standard error, if that is a terminal."""
    from rich import console, progress

    screen = console.Console(stderr=True)
    return progress.track(items, description, total, console=screen, transient=True, disable=not screen.is_terminal)


def in_parallel[T, R](
    function: Callable[[T], R], items: Iterable[T], workers: int, *, processes: bool = False
) -> Iterator[R]:
    """Like `map`. Only a few items are taken ahead, so memory stays flat and an interruption is prompt."""
    pool = _processes(workers) if processes and workers > 1 else ThreadPoolExecutor(workers)
    running: collections.deque[Future[R]] = collections.deque()
    try:
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > 2 * workers:
                yield running.popleft().result()
        yield from (future.result() for future in running)
    finally:
        for future in running:
            future.cancel()
        pool.shutdown()


def _processes(workers: int) -> Executor:
    """loky's neither fork a running JAX nor run the user's script again. Left idle by a kill, they exit."""
    import loky

    ignore = (signal.SIGINT, signal.SIG_IGN)
    one_thread = {"OPENBLAS_NUM_THREADS": "1"}
    return loky.ProcessPoolExecutor(workers, timeout=30, initializer=signal.signal, initargs=ignore, env=one_thread)
