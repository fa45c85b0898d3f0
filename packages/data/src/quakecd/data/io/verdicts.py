"""Polygons that someone reviewed, as labels, however an editor renamed or retyped their fields."""

import difflib
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from quakecd.data.errors import InputError
from quakecd.data.io.names import folded
from quakecd.data.io.values import attribute_named, number_named

FIELD, IMAGE, WINDOWS = "verdict", "image", "windows"
MODELS_OWN = ("pixels", "confidence")
"""A polygon that was drawn has no value in these. The first that a file has decides."""
CHECKED = "checked area"
"""The verdict of an area in which whatever has no other polygon did not change."""
UNREVIEWED, REJECTED, ACCEPTED, DRAWN = "unreviewed", "rejected", "accepted", "drawn"
VERDICTS = CHECKED, UNREVIEWED, REJECTED, ACCEPTED, DRAWN
"""Where polygons overlap, the last of these wins."""
NEVER_REVIEWED = "verdict=none"
"""The polygons of a prediction in which none has a verdict."""
_TYPED = {"accepted": ACCEPTED, "accept": ACCEPTED, "rejected": REJECTED, "reject": REJECTED, CHECKED: CHECKED}
_NULLS = ("", "null", "<null>", "none", "nan", "na")


class SceneNames(NamedTuple):
    """What a review's `image` field may call a scene, and any of the scenes that are given the same review."""

    own: frozenset[str] = frozenset()
    peers: frozenset[str] = frozenset()
    imagery_id: Callable[[], str] | None = None


UNNAMED = SceneNames()


def read_verdicts(columns: Mapping[str, Sequence[str]], path: Path | str) -> list[str] | None:
    """Of each feature; or None if the file is no review, as when its `verdict` is about something else.

    `columns` has each field's values as text, under its folded name.
    """
    is_drawn, is_ours = are_drawn(columns), MODELS_OWN[0] in columns
    # A join prefixes or numbers a field's name, and a Shapefile then cuts it short.
    fields = [
        typed
        for name, column in columns.items()
        if (typed := [_blanked(word) for word in column]) and (FIELD in name or (is_ours and _TYPED.keys() & typed))
    ]
    words = set().union(*fields) - {""}
    if not fields or (
        words and not is_ours and not any(difflib.get_close_matches(it, _TYPED, cutoff=0.8) for it in words)
    ):
        return None
    if strange := words - _TYPED.keys():
        raise InputError(f"{path} has the verdict {min(strange)!r}. Write accepted or rejected, or leave it empty.")
    verdicts = []
    for number, typed_words in enumerate(zip(*fields, strict=True)):
        if len(said := {_TYPED[word] for word in typed_words if word}) > 1:
            raise InputError(
                f"{path}: feature {number + 1} is accepted in one field and rejected in another. Keep one."
            )
        if CHECKED in said and is_drawn and not is_drawn[number]:
            raise InputError(f"{path}: feature {number + 1} is the model's, so accept or reject it. Draw a {CHECKED}.")
        verdicts.append(said.pop() if said else DRAWN if is_drawn and is_drawn[number] else UNREVIEWED)
    return verdicts


def are_drawn(columns: Mapping[str, Sequence[str]]) -> list[bool] | None:
    """Whether each feature is a reviewer's and not the model's, if the file tells."""
    return next(([*map(_is_unset, columns[name])] for name in MODELS_OWN if name in columns), None)


def of_scene(images: Sequence[str], names: SceneNames, is_placed: bool, path: Path | str) -> list[bool]:
    """Which polygons of a review may label a scene, by their `image` fields.

    A single scene's polygons carry the name of its map, whatever that was. A drawn polygon has no name, and only its
    place on the Earth can then tell its scene.
    """
    named = [folded(image) if _blanked(image) else "" for image in images]
    distinct = set(named) - {""}
    if len(distinct) <= 1 and names.peers <= names.own:
        return [True] * len(named)
    is_matched = bool(distinct & names.peers)
    if not is_placed and distinct and not is_matched:
        raise InputError(
            f"{path} is a review of the scenes {', '.join(sorted(distinct)[:5])}, and none is given under that name. "
            "Give the files that were predicted."
        )
    if not is_placed and "" in named:
        raise InputError(
            f"{path}: feature {named.index('') + 1} may belong to any of several scenes that have no CRS. "
            f"Write its scene's name in its field `{IMAGE}`."
        )
    return [not (is_matched and name) or name in names.own for name in named]


def narrowed(
    verdicts: Sequence[str], attributes: Sequence[str], change: Collection[str], ignored: Collection[str], path: object
) -> list[str]:
    """With `--change-value kind=built`, what was accepted but is of another kind is no change. Rejected stays so."""
    wanted, unknown = ({attribute_named(word) for word in words if "=" in word} for words in (change, ignored))

    def narrow(verdict: str, attribute: str) -> str:
        if verdict not in (ACCEPTED, DRAWN) or attribute in wanted:
            return verdict
        if attribute in unknown:
            return UNREVIEWED
        if wanted and attribute.endswith("="):
            raise InputError(
                f"{path} has a polygon of change with no {attribute[:-1]}. Fill it in, or drop {min(wanted)}."
            )
        return REJECTED if wanted else verdict

    return list(map(narrow, verdicts, attributes))


def _blanked(text: str) -> str:
    return "" if text.casefold() in _NULLS else text.casefold()


def _is_unset(text: str) -> bool:
    """An editor with no null for numbers writes 0, or a negative one."""
    number = number_named(text)
    return not _blanked(text) or (number is not None and number <= 0)
