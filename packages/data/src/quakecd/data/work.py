"""Long jobs: run in threads, in order, with progress."""

import collections
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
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


def in_parallel[T, R](function: Callable[[T], R], items: Iterable[T], workers: int) -> Iterator[R]:
    """Like `map`. Only a few items are taken ahead, so memory stays flat and an interruption is prompt."""
    pool = ThreadPoolExecutor(workers)
    try:
        running: collections.deque[Future[R]] = collections.deque()
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > 4 * workers:
                yield running.popleft().result()
        yield from (future.result() for future in running)
    finally:
        pool.shutdown(cancel_futures=True)
