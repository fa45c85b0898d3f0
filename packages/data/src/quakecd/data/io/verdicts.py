"""Polygons that someone reviewed, as labels."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from quakecd.data.errors import InputError

FIELD, MODELS_OWN = "verdict", "pixels"
"""A polygon that was drawn has no value in the second."""
LAYER = "change"
VERDICTS = UNREVIEWED, REJECTED, ACCEPTED, DRAWN = "unreviewed", "rejected", "accepted", "drawn"
"""Where polygons overlap, the last of these wins."""
NEVER_REVIEWED = "verdict=none"
"""The polygons of a prediction in which none has a verdict. They are plain labels."""
_TYPED = {"accepted": ACCEPTED, "accept": ACCEPTED, "rejected": REJECTED, "reject": REJECTED}


def read_verdicts(columns: Mapping[str, Sequence[str]], path: Path | str) -> list[str] | None:
    """Of each feature; or None if the file is no review, as when its `verdict` is about something else."""
    typed = [word.casefold() for word in columns.get(FIELD, ())]
    strange = [word for word in typed if word and word not in _TYPED]
    if not typed or (MODELS_OWN not in columns and (strange or not any(typed))):
        return None
    if strange:
        raise InputError(f"{path} has the verdict {strange[0]!r}. Write accepted or rejected, or leave it empty.")
    predicted = columns.get(MODELS_OWN, ["any"] * len(typed))
    return [_TYPED.get(word, UNREVIEWED if own else DRAWN) for word, own in zip(typed, predicted, strict=True)]
