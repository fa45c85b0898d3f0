"""Preferences as JSON lines that a person can read: a header, then one pair a line."""

import dataclasses
import json
from collections.abc import Sequence

from etils.epath import Path

from quakecd.data.errors import InputError, listing
from quakecd.data.io.lines import numbered_lines, parse_lines
from quakecd.train.distributed.folders import write_whole
from quakecd.train.method.preferences import Preference

FORMAT = 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Header:
    format: int = FORMAT
    corpus: str
    """The fingerprint of the corpus whose windows are meant."""
    steps: int
    """How many batches of prompts have been mined."""


def write_preferences(path: Path, header: Header, preferences: Sequence[Preference]) -> None:
    lines = (json.dumps(vars(line), ensure_ascii=False) + "\n" for line in (header, *preferences))
    write_whole(path, "".join(lines).encode())


def read_preferences(path: Path) -> tuple[Header, list[Preference]]:
    lines, faults = numbered_lines(path), list[str]()
    headers = [header for _, header in parse_lines(lines[:1], Header, faults)]
    if headers and headers[0].format != FORMAT:
        raise InputError(f"{path} has format {headers[0].format}, and this release reads {FORMAT}. Upgrade it.")
    preferences = [preference for _, preference in parse_lines(lines[1:], Preference, faults)]
    if faults or not headers:
        raise InputError(f"{path} needs its header, then one preference a line. Mend it.{listing(faults)}")
    return headers[0], preferences
