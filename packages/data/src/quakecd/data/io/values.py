"""The values that a label can hold, and the words that users name them by."""

import contextlib
import re
from collections.abc import Collection, Iterable, Mapping

import numpy as np

from quakecd.data.errors import InputError

type Colour = tuple[int, int, int]
type Value = float | Colour | str
"""A number, which is also a grey; a colour; a polygon's `FIELD=VALUE`; or one of the words below."""

NODATA, TRANSPARENT, POLYGONS = "nodata", "transparent", "polygons"
OUTSIDE = "outside"
"""Ground that the label's raster does not reach."""
COLOURS: dict[str, Value] = {
    "black": 0.0,
    "white": 255.0,
    "red": (255, 0, 0),
    "green": (0, 255, 0),
    "blue": (0, 0, 255),
    "yellow": (255, 255, 0),
    "cyan": (0, 255, 255),
    "magenta": (255, 0, 255),
}
MOST_SHOWN = 16
_NUMBER = r"-?\d+(?:\.\d+)?"


def colour_value(red: int, green: int, blue: int) -> Value:
    """A grey is the same value whether it is stored in one band or in three."""
    return float(red) if red == green == blue else (red, green, blue)


def name_of(value: Value) -> str:
    """As it is typed after `--change-value`."""
    if isinstance(value, tuple):
        return next((name for name, colour in COLOURS.items() if colour == value), ",".join(map(str, value)))
    return value if isinstance(value, str) else f"{value:.10g}"


def names_of(values: Iterable[Value]) -> list[str]:
    return [name_of(value) for value in sorted(values, key=lambda value: (type(value).__name__, value))]


def in_words(values: Collection[Value]) -> str:
    names, separator = names_of(values), "; " if any("," in name_of(value) for value in values) else ", "
    more = f" and {len(names) - MOST_SHOWN} more, up to {names[-1]}" if len(names) > MOST_SHOWN else ""
    return separator.join(names[:MOST_SHOWN]) + more or "nothing"


def field_named(words: Iterable[str]) -> str | None:
    """The polygon attribute that these words test, if any."""
    fields = {word.partition("=")[0].strip() for word in words if "=" in word}
    if negated := next((field for field in fields if field.casefold().startswith("not ")), None):
        raise InputError(f"{negated}= cannot be negated. Name the polygons that count, one option for each.")
    if len(fields) > 1:
        raise InputError(f"Polygons are told apart by one field, not by {' and '.join(sorted(fields))}. Choose one.")
    return min(fields, default=None)


def attribute_named(word: str) -> str:
    return "=".join(part.strip() for part in word.split("=", 1))


def number_named(word: str) -> float | None:
    with contextlib.suppress(ValueError):
        return float(word)
    return None


def values_named(word: str, present: Collection[Value], indexed: Mapping[int, set[Value]]) -> set[Value]:
    """Those of the `present` values that a word names. `indexed` has the colours that each palette index stands for."""
    if word.casefold().startswith("not "):
        others = values_named(word[4:].strip(), present, indexed)
        return set(present) - others - {NODATA, OUTSIDE} if others else set()
    if "=" in word:
        return set(present) & {attribute_named(word)}
    if ends := re.fullmatch(rf"({_NUMBER})\s*-\s*({_NUMBER})", word):
        low, high = map(float, ends.groups())
        numbers: set[Value] = {value for value in present if isinstance(value, float) and low <= value <= high}
        return set().union(*(colours for index, colours in indexed.items() if low <= index <= high)) or numbers
    if (number := number_named(word)) is None:
        return {_colour_named(word)} & set(present)

    found = {value for value in present if isinstance(value, float) and _is_same_number(value, number)}
    colours = found | indexed.get(int(number) if number.is_integer() else -1, set())
    colours = colours or {value for value in present if isinstance(value, tuple) and max(value) == number}
    if len(colours) > 1:
        raise InputError(f"The label value {word} could mean {in_words(colours)}. Name a colour, as in red or 0,0,0.")
    return colours


def _is_same_number(stored: float, typed: float) -> bool:
    """0.1 in a file of float32 is not quite 0.1."""
    return stored == typed or (not typed.is_integer() and np.float32(stored) == np.float32(typed))


def _colour_named(word: str) -> Value:
    if word.casefold() in (NODATA, TRANSPARENT, POLYGONS, *COLOURS):
        return COLOURS.get(word.casefold(), word.casefold())
    if re.fullmatch(r"#[0-9a-fA-F]{6}", word):
        return colour_value(*bytes.fromhex(word[1:]))
    if re.fullmatch(r"\d{1,5}(\s*,\s*\d{1,5}){2}", word):
        return colour_value(*map(int, word.split(",")))
    raise InputError(
        f"{word!r} is no label value. Give a number, a range such as 1-99, a colour such as red, 255,0,0 or '#ff0000', "
        "or a polygon attribute such as kind=new. For several, repeat the option."
    )
