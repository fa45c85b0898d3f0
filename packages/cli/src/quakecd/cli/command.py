"""Checks on the arguments of every command."""

import collections
from typing import Any

import typer
from typer.core import TyperCommand, TyperOption

from quakecd.cli.output import clear_errors
from quakecd.data.errors import InputError
from quakecd.data.redaction import redacted


class CheckedCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with clear_errors():
            _require_utf8(args)
        try:
            *_, given = self.make_parser(ctx).parse_args(list(args))
            rest = super().parse_args(ctx, args)
        except typer.TyperException as error:  # It quotes the argument, which may be a signed URL.
            error.message = redacted(error.message)
            raise
        options = [
            each.opts[0] for each in given if isinstance(each, TyperOption) and not (each.multiple or each.is_flag)
        ]
        keys = [override.partition("=")[0].strip() for override in ctx.params.get("overrides") or ()]
        for name, times in collections.Counter([*options, *keys]).items():
            if times > 1:
                typer.echo(f"warning: {name} is given {times} times, and only the last is used.", err=True)
        return rest


def _require_utf8(args: list[str]) -> None:
    """GDAL, ArrayRecord and Orbax can open no other names."""
    for argument in args:
        try:
            argument.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"{argument!a} is not UTF-8. If it names a file, rename it.") from error
