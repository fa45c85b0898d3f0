"""Text and JSON Lines that a person may have edited."""

import zipfile
from collections.abc import Iterator

import pydantic
from etils.epath import Path, PathLike

from quakecd.data.errors import InputError


def read_text(path: PathLike | zipfile.Path) -> str:
    try:
        return (path if isinstance(path, zipfile.Path) else Path(path)).read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def numbered_lines(path: PathLike) -> list[tuple[int, str]]:
    """Those that are not blank."""
    return [(number, line) for number, line in enumerate(read_text(path).split("\n"), 1) if line.strip()]


def parse_lines[T](lines: list[tuple[int, str]], kind: type[T], faults: list[str]) -> Iterator[tuple[int, T]]:
    """A line that is not of this kind is added to `faults`."""
    adapter = pydantic.TypeAdapter(kind)
    for number, line in lines:
        try:
            yield number, adapter.validate_json(line)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            faults.append(f"line {number}: {' '.join(map(str, (*first['loc'], first['msg'])))}")
