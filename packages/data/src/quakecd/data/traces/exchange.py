"""Traces out to JSONL for people to check, and back in."""

import dataclasses
from pathlib import Path

import pydantic

from quakecd.data.corpus.storage import TRACES, Corpus, write_lines
from quakecd.data.errors import InputError, listing
from quakecd.data.io.files import staged
from quakecd.data.io.lines import numbered_lines, parse_lines
from quakecd.data.traces.checks import contradiction, unusable

ORIGIN = "imported"


class _Line(pydantic.BaseModel):
    id: str
    trace: str
    negative: str | None = None


def export_traces(corpus: Corpus, path: Path) -> None:
    with staged(path) as target:
        write_lines(target, corpus.read_traces().values())


def import_traces(corpus: Corpus, path: Path) -> int:
    """Takes each trace and negative that differs from the corpus's, all or none. Gives how many windows changed."""
    traces, entries = corpus.read_traces(), {entry.id: entry for entry in corpus.entries}
    lines, updated = _read(path, set(entries)), 0
    for line in lines:
        old = new = traces[line.id]
        if (text := line.trace.strip()) != old.trace:
            entry = entries[line.id]
            flag = None if entry.prompt else contradiction(text, entry.changed > 0, corpus.images)
            new = dataclasses.replace(new, trace=text, others=(), origin=ORIGIN, flag=flag)
        if line.negative is not None and line.negative.strip() != old.negative:
            new = dataclasses.replace(new, negative=line.negative.strip(), negative_origin=ORIGIN)
        traces[line.id] = new
        updated += new != old
    write_lines(corpus.folder / TRACES, traces.values())
    return updated


def _read(path: Path, ids: set[str]) -> list[_Line]:
    lines: dict[str, _Line] = {}
    faults: list[str] = []
    for number, line in parse_lines(numbered_lines(path), _Line, faults):
        if line.id not in ids:
            faults.append(f"line {number}: the corpus has no window {line.id!r}")
        elif lines.setdefault(line.id, line) != line:
            faults.append(f"line {number}: {line.id!r} already has another trace")
        elif reason := unusable(line.trace) or (line.negative is not None and unusable(line.negative)):
            faults.append(f"line {number}: its text is refused: {reason}")
    if faults:
        raise InputError(f'Nothing was imported. {path} needs one {{"id", "trace"}} object a line:{listing(faults)}')
    return list(lines.values())
