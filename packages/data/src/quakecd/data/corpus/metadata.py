"""What a user says of each source: what its labels mark, and how large its pixels are."""

import dataclasses
import math
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, Self

from quakecd.data.corpus.tiling import KINDS
from quakecd.data.errors import InputError
from quakecd.data.io.review_settings import BUILDINGS

ANY = "any"
BOTH = "both"
LONGEST_TARGET, LONGEST_PROMPT = 60, 2000

type BySource[T] = Mapping[str | None, T]
"""What holds for all the other sources is under None."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class SourceMetadata:
    target: str | None = None
    """The name by which `--find` asks for what its labels mark."""
    pixel_size: float | None = None
    """In metres."""
    kind: str | None = None
    """`built` or `removed`, if nearly all of its change is; `both`, if each pixel says which."""
    reviewed: bool = False
    """Its labels are verdicts on a few polygons. The ground between them is unknown."""


@dataclasses.dataclass(frozen=True)
class SourceOptions:
    targets: BySource[str] = dataclasses.field(default_factory=dict)
    pixel_sizes: BySource[float] = dataclasses.field(default_factory=dict)
    kinds: BySource[str] = dataclasses.field(default_factory=dict)

    @classmethod
    def parse(cls, find: Iterable[str] = (), pixel_size: Iterable[str] = (), kind: Iterable[str] = ()) -> Self:
        """Each is typed as `VALUE`, for every source, or as `SOURCE=VALUE`."""
        return cls(
            _by_source("--find", find, target_name),
            _by_source("--pixel-size", pixel_size, _metres),
            _by_source("--kind", kind, _change_type),
        )

    def require_known(self, sources: Collection[str]) -> None:
        for name in (*self.targets, *self.pixel_sizes, *self.kinds):
            if name is not None and name not in sources:
                raise InputError(f"No source is named {name!r}. The sources are: {', '.join(sources)}.")

    def of(self, source: str, measured_size: float | None, *, single_date: bool) -> SourceMetadata:
        """A size that is stated for all sources gives way to one that is measured. Footprints are of buildings."""
        target, kind = (
            given.get(source, None if single_date else given.get(None)) for given in (self.targets, self.kinds)
        )
        return SourceMetadata(
            target=target or (BUILDINGS if single_date else None),
            pixel_size=self.pixel_sizes.get(source) or measured_size or self.pixel_sizes.get(None),
            kind=BOTH if single_date else kind,
        )


NO_SOURCE_OPTIONS = SourceOptions()


def target_name(text: str) -> str:
    """Case and spacing do not tell targets apart.

    >>> target_name(" Solar  panels")
    'solar panels'
    """
    name = " ".join(text.casefold().split())
    if not 0 < len(name) <= LONGEST_TARGET or not all(each.isalnum() or each in " -_,'" for each in name):
        raise InputError(f"{text!r} cannot name a target. Use plain words, of at most {LONGEST_TARGET} characters.")
    return name


def checked_prompt(text: str) -> str:
    """A prompt as it is stored and asked: stripped, with plain newlines and composed accents.

    >>> checked_prompt(" Find the roads.\\r\\nNot the tracks. ")
    'Find the roads.\\nNot the tracks.'
    """
    if not (prompt := unicodedata.normalize("NFC", re.sub("\r\n?", "\n", text).strip())):
        raise InputError("The prompt is empty. Say what to find.")
    if len(prompt) > LONGEST_PROMPT:
        raise InputError(f"The prompt has {len(prompt):,} characters. Shorten it to {LONGEST_PROMPT:,}.")
    if re.search("[\ud800-\udfff]", prompt):
        raise InputError("The prompt is not valid Unicode. Type it again, in UTF-8.")
    return prompt


def _by_source(flag: str, arguments: Iterable[str], read: Callable[[str], Any]) -> BySource[Any]:
    values: dict[str | None, Any] = {}
    for argument in arguments:
        source, _, text = (part.strip() for part in argument.rpartition("="))
        if values.setdefault(source or None, value := read(text)) != value:
            raise InputError(f"{flag} is given twice for {source or 'all sources'}. Give each as SOURCE=VALUE, once.")
    return values


def _metres(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise InputError(f"--pixel-size is {text!r}. Give metres, as in 0.5.")


def _change_type(text: str) -> str:
    if text.casefold() not in KINDS:
        raise InputError(f"--kind is {text!r}. Give {' or '.join(KINDS)}.")
    return text.casefold()
