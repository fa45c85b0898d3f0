"""The commands that turn a mask into tokens, and back."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from quakecd.cli import output
from quakecd.cli.options import (
    AsJson,
    ChangeValues,
    Compact,
    IgnoreValues,
    Leaf,
    MinCover,
)
from quakecd.data.errors import InputError
from quakecd.data.io.options import ReadOptions
from quakecd.data.work import tell_stderr


def encode(
    mask: Annotated[Path, Argument(help="A mask. Sides that 32 does not divide are padded with no change.")],
    leaf: Leaf = 8,
    compact: Compact = False,
    min_cover: MinCover = 0.0,
    change_values: ChangeValues = None,
    ignore_values: IgnoreValues = None,
    as_json: AsJson = False,
) -> None:
    """Print a mask as quadtree tokens."""
    from quakecd.data.spelling import encode_file

    with output.clear_errors():
        options = ReadOptions.parse(change_values=change_values, ignore_values=ignore_values)
        result = encode_file(mask, leaf, compact, min_cover, options, tell_stderr)
    output.show(result, as_json, lambda result: result["text"])


def decode(
    text_file: Annotated[Path, Argument(help="UTF-8 text that holds one <seg>...</seg>.")],
    size: Annotated[str, Option(metavar="HxW", help="The mask's height and width, as in 256x256.")],
    mask: Annotated[Path, Option("--output", "-o", help="The mask to write (.png or .tif).")],
    leaf: Leaf = 8,
    compact: Compact = False,
    as_json: AsJson = False,
) -> None:
    """Write quadtree tokens as a mask, and print their status."""
    from quakecd.data.spelling import decode_file

    with output.clear_errors():
        if not (sides := re.fullmatch(r"\s*([1-9]\d{0,8})\s*[xX]\s*([1-9]\d{0,8})\s*", size)):
            raise InputError(f"--size must be a height and a width in pixels, as in 256x256, not {size!r}.")
        result = decode_file(text_file, (int(sides[1]), int(sides[2])), mask, leaf, compact)
    output.show(result, as_json, lambda result: f"{result['status']}: {result['meaning']}.")


COMMANDS = (encode, decode)
