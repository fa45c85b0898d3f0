"""CSV manifests, as spreadsheets save them. No row or column is lost in silence."""

import csv
import difflib
import io
import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from quakecd.data.corpus.splits import SPLITS
from quakecd.data.errors import InputError
from quakecd.data.io.lines import read_text

FILES = ("before", "after", "image", "label")
COLUMNS = (*FILES, "split", "prompt", "value")
SYNONYMS = {
    "prompt": ("prompt", "question", "instruction", "query", "text", "expression"),
    "value": ("value",),
    "split": ("split",),
}
"""A column with such a word in its name, or nearly, was probably meant to be the one that it stands under."""
DELIMITERS = ",;\t|"


class Manifest(NamedTuple):
    rows: dict[int, dict[str, str]]
    """By line number, those that are not blank. Each has a cell for every one of `COLUMNS`, which may be empty."""
    has_splits: bool
    unused: list[str]
    """The other columns that hold anything."""


def read_manifest(path: Path) -> Manifest:
    """Titles and a `sep=` line may precede the header."""
    lines = io.StringIO(read_text(path), newline="").readlines()
    skipped, delimiter, header = _find_header(path, lines)
    reader = csv.reader(lines[skipped:], delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, number = {}, skipped + 1
    try:
        for cells in reader:
            row = dict(zip(header, map(str.strip, cells), strict=False))
            if _runs_over_rows(row, lines[number - 1 : skipped + reader.line_num], delimiter, path):
                raise csv.Error("it runs over the rows below")
            if {"prompt", "value"} & set(header) and _overflows(cells, header):
                raise InputError(
                    f"{path}, line {number} has more cells than the header has names. "
                    f"Put a prompt or a value that holds {delimiter!r} in double quotes."
                )
            if any(map(str.strip, cells)):
                rows[number] = dict.fromkeys((*COLUMNS, *header), "") | row
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {number}: a quote is not closed properly ({error}). Remove it.") from error
    others = {name: {row[name] for row in rows.values()} - {""} for name in header if name and name not in COLUMNS}
    for name, held in others.items():
        if held and (meant := _meant_as(name, held)) and meant not in header:
            raise InputError(
                f"{path} has the column {name!r} and no {meant!r}. Rename it to {meant}; or, if it is only a remark, "
                "to note."
            )
    return Manifest(rows, "split" in header, [name for name, held in others.items() if held])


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
            names = {cell.strip().strip('"').strip().casefold() for cell in line.split(delimiter)}
            if names >= {"before", "after", "label"} or names >= {"image", "label"}:
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                header = [cell.strip().casefold() for cell in cells]
                if any(header.count(name) != (name in names) for name in COLUMNS):
                    raise InputError(f"{path}, line {number}: it must name each column once, and has {header}.")
                return number, delimiter, header
    first = next(filter(None, map(str.strip, lines)), "")
    raise InputError(
        f"{path} has no line that names the columns before, after and label, or image and label. "
        f"It begins {first[:80]!r}."
    )


def _meant_as(name: str, cells: set[str]) -> str | None:
    if all(cell.casefold() in SPLITS for cell in cells):
        return "split"
    for column, synonyms in SYNONYMS.items():
        if any(difflib.get_close_matches(word, synonyms, cutoff=0.8) for word in re.findall("[a-z]+", name)):
            return column
    return None


def _overflows(cells: Sequence[str], header: Sequence[str]) -> bool:
    named = max(place for place, name in enumerate(header, 1) if name)
    return any(map(str.strip, cells)) and (len(cells) > len(header) or any(map(str.strip, cells[named:])))


def _runs_over_rows(row: dict[str, str], lines: Sequence[str], delimiter: str, manifest: Path) -> bool:
    """Whether two stray quotes made one row of several lines.

    A note may have several lines, but none lists a scene's files. A prompt may hold anything, so it is taken for rows
    only if every one of the lines is a whole row whose files exist.
    """
    if len(lines) == 1:
        return False
    files = 3 if row.get("before") else 2

    def has_paths(line: str) -> bool:
        return sum(bool(re.search(r"[/\\]|\.\w", part)) for part in line.split(delimiter)) >= files

    def is_a_row(line: str) -> bool:
        parts = [part.strip().strip('"').replace("\\", "/") for part in line.split(delimiter)]
        return len(parts) >= len(row) and sum(os.path.isfile(manifest.parent / part) for part in parts) >= files  # noqa: PTH113

    notes = (cell.splitlines() for name, cell in row.items() if name != "prompt")
    in_a_note = any(len(note) > 1 and any(map(has_paths, note)) for note in notes)
    return in_a_note or all(map(is_a_row, filter(str.strip, lines)))
