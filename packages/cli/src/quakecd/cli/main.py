"""The program. Each command imports what it needs when it runs, so that `--help` does not wait for JAX."""

import logging
import os
from pathlib import Path

import typer

from quakecd.cli import corpus, experiments, predicting, scoring, spelling, training
from quakecd.cli.command import CheckedCommand

os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # Or it reports that torch is missing.
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(_CACHE / "quakecd" / "compiled"))
logging.getLogger("asyncio").disabled = True  # Or Orbax prints a traceback for each array of a damaged checkpoint.

app = typer.Typer(
    help="Show what changed between two satellite or aerial images.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for module in (corpus, training, predicting, scoring, experiments, spelling):
    for command in module.COMMANDS:
        app.command(cls=CheckedCommand)(command)
