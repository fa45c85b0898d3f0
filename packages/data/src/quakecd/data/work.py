"""Long jobs: run in parallel and in order, with progress and notes for the user."""

import collections
import contextlib
import dataclasses
import functools
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, Protocol

from quakecd.data.redaction import redacted

WORKERS = min(os.cpu_count() or 1, 8)

type Tell = Callable[[str], object]
"""Takes a sentence for the user, such as how their files were read."""


@dataclasses.dataclass(frozen=True)
class Team:
    """The processes that share one job."""

    index: int = 0
    size: int = 1
    each: Callable[[Callable[[], Any]], list[Any]] = lambda action: [action()]
    """Every process runs the action, and gets all their results, or the error of one. Results are plain data."""

    @property
    def leads(self) -> bool:
        return self.index == 0

    def share[T](self, items: Sequence[T]) -> Sequence[T]:
        """This process's. The shares, one after another, are the items in order."""
        return items[len(items) * self.index // self.size : len(items) * (self.index + 1) // self.size]

    def lead(self, action: Callable[[], Any]) -> Any:
        """The first process runs the action, and all get its result."""
        return self.each(lambda: action() if self.leads else None)[0]


ALONE = Team()


class Track(Protocol):
    """Passes items through, and may show progress."""

    def __call__[T](self, items: Iterable[T], total: int, description: str) -> Iterable[T]: ...


def quietly[T](items: Iterable[T], total: int, description: str) -> Iterable[T]:
    return items


def with_progress[T](items: Iterable[T], total: int, description: str) -> Iterable[T]:
    """A bar on standard error, if that is a terminal."""
    from rich import progress

    screen = _screen()
    return progress.track(items, description, total, console=screen, transient=True, disable=not screen.is_terminal)


def tell_nobody(note: str) -> None:
    pass


def tell_stderr(note: str) -> None:
    print(redacted(note), file=sys.stderr)


@functools.cache
def _screen() -> Any:
    """Bars can be nested only if they share a console."""
    from rich.console import Console

    return Console(stderr=True)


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


@contextlib.contextmanager
def ahead[T](items: Iterator[T]) -> Iterator[Iterator[T]]:
    """The same items, each made in a thread while the caller works on the one before. None may be None."""

    def passed() -> Iterator[T]:
        coming = pool.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, items, None)
            yield item

    with ThreadPoolExecutor(1) as pool:
        yield passed()


def _processes(workers: int) -> Executor:
    """loky's workers neither fork a running JAX nor run the user's script again, and they exit if it is killed."""
    import loky

    ignore = (signal.SIGINT, signal.SIG_IGN)
    one_thread = {"OPENBLAS_NUM_THREADS": "1"}
    return loky.ProcessPoolExecutor(workers, timeout=30, initializer=signal.signal, initargs=ignore, env=one_thread)
