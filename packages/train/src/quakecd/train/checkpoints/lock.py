"""One run at a time in a folder."""

import contextlib
import fcntl
import sys
import threading
import time
from collections.abc import Iterator

from etils.epath import Path

from quakecd.data.errors import InputError
from quakecd.train.distributed.folders import in_bucket

LOCK = ".lock"
LEASE_SECONDS = 90
LOOKS = 30
"""How many times a lease is read while it runs out."""


def locked(folder: Path) -> contextlib.AbstractContextManager[None]:
    return _leased(folder) if in_bucket(folder) else _flocked(folder)


@contextlib.contextmanager
def _flocked(folder: Path) -> Iterator[None]:
    """The kernel releases the lock however the process ends."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / LOCK).open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise InputError(f"Another run is using {folder}. Stop it, or choose another output.") from error
        yield


@contextlib.contextmanager
def _leased(folder: Path) -> Iterator[None]:
    """A bucket has no locks, so the holder keeps writing the time."""
    lease, released = folder / LOCK, threading.Event()
    _await_lapse(lease)

    def renew() -> None:
        while not released.wait(LEASE_SECONDS / 3):
            with contextlib.suppress(OSError):  # There are two more tries before it lapses.
                lease.write_text(str(time.time()))

    lease.write_text(str(time.time()))
    (renewing := threading.Thread(target=renew, daemon=True)).start()
    try:
        yield
    finally:
        released.set()
        renewing.join()
        lease.unlink(missing_ok=True)


def _await_lapse(lease: Path) -> None:
    """A killed run leaves its lease behind, and a scheduler may start it again at once. Only a live run renews it."""
    written = _written_at(lease)
    if (left := min(written + LEASE_SECONDS - time.time(), LEASE_SECONDS)) <= 0:
        return
    print(f"Waiting up to {left:.0f} s for an earlier run's lease on {lease.parent} to end.", file=sys.stderr)
    for _ in range(LOOKS):
        time.sleep(left / LOOKS)
        if _written_at(lease) > written:
            raise InputError(f"Another run is using {lease.parent}. Stop it, or choose another output.")


def _written_at(lease: Path) -> float:
    try:
        return float(lease.read_text() or 0)
    except FileNotFoundError:
        return 0
