"""One run at a time in a folder."""

import contextlib
import fcntl
import threading
import time
from collections.abc import Iterator

from etils.epath import Path

from quakecd.data.errors import InputError
from quakecd.train.distributed.folders import in_bucket

LOCK = ".lock"
LEASE_SECONDS = 90


def locked(folder: Path) -> contextlib.AbstractContextManager[None]:
    folder.mkdir(parents=True, exist_ok=True)
    return _leased(folder) if in_bucket(folder) else _flocked(folder)


@contextlib.contextmanager
def _flocked(folder: Path) -> Iterator[None]:
    """The kernel releases the lock however the process ends."""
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
    if lease.exists() and (age := time.time() - float(lease.read_text() or 0)) < LEASE_SECONDS:
        raise InputError(
            f"Another run was using {folder} {age:.0f} s ago. Stop it, or choose another output. "
            f"If it was killed, its lease ends after {LEASE_SECONDS} s."
        )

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
