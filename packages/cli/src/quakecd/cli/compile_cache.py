"""JAX's persistent compilation cache, as the commands use it."""

import contextlib
import glob
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from quakecd.train.distributed.launchers import COORDINATOR

FOLDER = "JAX_COMPILATION_CACHE_DIR"
_UNREADABLE = re.compile(r"Error reading persistent compilation cache entry for '(.+?)'")


def compile_cache_settings(environment: Mapping[str, str]) -> dict[str, str]:
    """What to add to the environment, before JAX is imported, so that compiled programs are kept."""
    if (folder := environment.get(FOLDER)) is not None:
        # JAX would keep the GPU autotuner's cache there too, and the autotuner cannot open a bucket.
        return {"JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES": "none"} if "://" in folder else {}
    if environment.get(COORDINATOR):
        return {}  # Only the first host would fill its cache. Next time the others would wait for it to compile too.
    home = Path(environment.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return {FOLDER: str(home / "quakecd" / "compiled")}


@contextlib.contextmanager
def replacing_damaged_entries() -> Iterator[None]:
    """A kill or a full disk can cut an entry short. JAX then warns and compiles again, but never overwrites it.

    The warning names only the function, so all of that function's entries are removed.
    """
    show, folder = warnings.showwarning, os.environ.get(FOLDER)

    def on_warning(message: Warning | str, *details: Any, **more: Any) -> None:
        unreadable = _UNREADABLE.match(str(message))
        entries = list(Path(folder).glob(f"{glob.escape(unreadable[1])}-*-cache")) if folder and unreadable else []
        if folder and entries and os.access(folder, os.W_OK):
            for entry in entries:
                entry.unlink(missing_ok=True)
        else:
            show(message, *details, **more)

    warnings.showwarning = on_warning
    try:
        yield
    finally:
        warnings.showwarning = show
