"""The program. Each command imports what it needs when it runs, so that `--help` does not wait for JAX."""

import functools
import logging
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import typer

from quakecd.cli import corpus, experiments, launching, output, predicting, scoring, spelling, training
from quakecd.cli.command import CheckedCommand
from quakecd.data.errors import InputError
from quakecd.train.distributed.launchers import COORDINATOR

os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # Or it reports that torch is missing.
logging.getLogger("asyncio").disabled = True  # Or Orbax prints a traceback for each array of a damaged checkpoint.


def _prepared(command: Callable[..., None]) -> Callable[..., None]:
    """The command, after what all need that work in this process. `launch` would pass the settings on to its hosts."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        with output.clear_errors():
            _refuse_buckets(arguments.values())
        os.environ.update(compile_cache_settings(os.environ))
        command(**arguments)

    return run


def _refuse_buckets(arguments: Iterable[Any]) -> None:
    """As a Path, gs://b/maps would be written to a local folder named `gs:`. Arguments that take a bucket are text."""
    for given in arguments:
        if isinstance(given, list):
            _refuse_buckets(given)
        elif isinstance(given, Path) and given.parts[:1] == ("gs:",):
            raise InputError(
                f"gs://{given.relative_to('gs:')} is in a bucket, and this argument needs a path on a disk. "
                "Give one, and copy it with `gcloud storage cp --recursive`."
            )


def compile_cache_settings(environment: Mapping[str, str]) -> dict[str, str]:
    """What to add to the environment, before JAX is imported, so that compiled programs are kept."""
    if (folder := environment.get("JAX_COMPILATION_CACHE_DIR")) is not None:
        # JAX would keep the GPU autotuner's cache there too, and the autotuner cannot open a bucket.
        return {"JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES": "none"} if "://" in folder else {}
    if environment.get(COORDINATOR):
        return {}  # Only the first host would fill its cache. Next time the others would wait for it to compile too.
    home = Path(environment.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return {"JAX_COMPILATION_CACHE_DIR": str(home / "quakecd" / "compiled")}


app = typer.Typer(
    help="Show what changed between two satellite or aerial images.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for module in (corpus, training, predicting, scoring, experiments, spelling):
    for command in module.COMMANDS:
        app.command(cls=CheckedCommand)(_prepared(command))
app.add_typer(launching.app, name="launch")
