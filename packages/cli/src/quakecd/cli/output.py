"""Results on standard output; progress and errors on standard error. Names and messages are never read as markup."""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any

import typer

from quakecd.data.errors import InputError
from quakecd.data.io.files import reporting_no_room
from quakecd.data.redaction import redacted


@contextlib.contextmanager
def clear_errors() -> Iterator[None]:
    """What the user can mend exits with 2, and no traceback."""
    try:
        yield
    except (InputError, OSError) as error:
        typer.echo(f"error: {redacted(error)}", err=True)
        raise typer.Exit(2) from error


def show(result: dict[str, Any], as_json: bool, describe: Callable[[dict[str, Any]], str]) -> None:
    with clear_errors(), reporting_no_room("The standard output"):
        typer.echo(json.dumps(result) if as_json else describe(result))
