"""Preferences as JSON lines that a person can read: a header, then one pair a line."""

import dataclasses
import json
from collections.abc import Sequence

import pydantic
from etils.epath import Path

from quakecd.data.errors import InputError
from quakecd.train.folders import write_whole

FORMAT = 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Header:
    format: int = FORMAT
    corpus: str
    """The fingerprint of the corpus whose tiles are meant."""
    steps: int
    """How many batches of prompts have been mined."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Preference:
    tile: str
    split: str
    chosen_rank: str
    rejected_rank: str
    chosen_iou: float | None = None
    """Of the mask that followed the trace. Only rollouts have one."""
    rejected_iou: float | None = None
    chosen: str
    rejected: str

    @property
    def kind(self) -> str:
        return f"{self.chosen_rank}>{self.rejected_rank}"


def write_preferences(path: Path, header: Header, preferences: Sequence[Preference]) -> None:
    lines = (json.dumps(vars(line), ensure_ascii=False) + "\n" for line in (header, *preferences))
    write_whole(path, "".join(lines).encode())


def read_preferences(path: Path) -> tuple[Header, list[Preference]]:
    content = path.read_bytes().removeprefix(b"\xef\xbb\xbf")
    first, *rest = [(number, line) for number, line in enumerate(content.splitlines(), 1) if line.strip()] or [(1, b"")]

    def parse[T](kind: pydantic.TypeAdapter[T], number: int, line: bytes) -> T:
        try:
            return kind.validate_json(line)
        except pydantic.ValidationError as error:
            fault = error.errors()[0]
            cause = ": ".join([*map(str, fault["loc"]), fault["msg"]])
            raise InputError(f"{path}, line {number}: {cause}. Mend the line, and save the file as UTF-8.") from error

    if (version := parse(pydantic.TypeAdapter(dict), *first).get("format")) != FORMAT:
        raise InputError(f"{path} has format {version} in its first line, and this release reads {FORMAT}.")
    pair = pydantic.TypeAdapter(Preference)
    return parse(pydantic.TypeAdapter(Header), *first), [parse(pair, *line) for line in rest]
