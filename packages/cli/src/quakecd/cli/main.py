"""The program. Each command imports what it needs when it runs, so that `--help` does not wait for JAX."""

import functools
import logging
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import typer

from quakecd.cli import corpus, experiments, launching, output, predicting, scoring, spelling, training
from quakecd.cli.command import CheckedCommand
from quakecd.cli.compile_cache import compile_cache_settings, replacing_damaged_entries
from quakecd.data.errors import InputError

logging.getLogger("asyncio").disabled = True  # Or Orbax prints a traceback for each array of a damaged checkpoint.

RUN_A_MODEL = ("train", "demo", "predict", "evaluate", "explain", "calibrate", "sweep")
"""The others keep to the CPU. On one worker of a TPU slice, starting the TPU would wait for all the rest."""


def _prepared(command: Callable[..., None]) -> Callable[..., None]:
    """The command, after what all need that work in this process. `launch` would pass the settings on to its hosts."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        with output.clear_errors():
            _refuse_buckets(arguments.values())
        os.environ.update(compile_cache_settings(os.environ))
        if command.__name__ not in RUN_A_MODEL:
            os.environ["JAX_PLATFORMS"] = "cpu"
        with replacing_damaged_entries():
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
