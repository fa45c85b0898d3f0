"""CSV manifests, as spreadsheets save them. No row is lost in silence."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from quakecd.data.errors import InputError
from quakecd.data.io.lines import read_text

ROLES = ("before", "after", "label")
DELIMITERS = ",;\t|"


def read_rows(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """The rows that are not blank, with their line numbers. Titles and a `sep=` line may precede the header."""
    lines = io.StringIO(read_text(path), newline="").readlines()
    skipped, delimiter, header = _find_header(path, lines)
    reader = csv.reader(lines[skipped:], delimiter=delimiter, skipinitialspace=True, strict=True)
    number = skipped + 1
    try:
        for cells in reader:
            if any(_holds_a_row(cell, delimiter) for cell in cells):
                raise csv.Error("it runs over the rows below")
            if any(stripped := [cell.strip() for cell in cells]):
                yield number, dict.fromkeys(header, "") | dict(zip(header, stripped, strict=False))
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {number}: a quote is not closed properly ({error}). Remove it.") from error


def file_named(manifest: Path, cell: str) -> str:
    """A path is relative to the manifest, and the disk may spell its accents in another Unicode normal form."""
    if cell.isascii():
        return str(manifest.parent / cell)
    spellings = [
        manifest.parent / name for name in (cell, *(unicodedata.normalize(form, cell) for form in ("NFC", "NFD")))
    ]
    return str(next(filter(Path.exists, spellings), spellings[0]))


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """The number of its line, the delimiter, and the columns."""
    for number, line in enumerate(lines, 1):
        for delimiter in DELIMITERS:
            header = [cell.strip().strip('"').strip().casefold() for cell in line.split(delimiter)]
            if set(ROLES) <= set(header):
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                header = [cell.strip().casefold() for cell in cells]
                if any(header.count(role) != 1 for role in ROLES) or header.count("split") > 1:
                    raise InputError(f"{path}, line {number}: it must name each column once, and has {header}.")
                return number, delimiter, header
    first = next(filter(None, map(str.strip, lines)), "")
    raise InputError(f"{path} has no line that names the columns before, after and label. It begins {first[:80]!r}.")


def _holds_a_row(cell: str, delimiter: str) -> bool:
    """A note may have several lines, but none of them lists a scene's files."""
    lines = cell.splitlines()
    paths = (sum(bool(re.search(r"[/\\]|\.\w", part)) for part in line.split(delimiter)) for line in lines)
    return len(lines) > 1 and max(paths) >= len(ROLES)
