"""Checks on a trace that someone else wrote. They read English keywords, so a flag asks for a look, and no more."""

import re

MAX_CHARACTERS = 4000

_CONTROL = re.compile(r"</?(seg|think)>|<[BF]G>|<Q[01]{4}>|<\|\w+\|>")
_CLAUSES = re.compile(r"[.;:!?]|\b(?:but|however|while|although|except)\b")
_NEGATION = re.compile(r"\b(no|not|nothing|none|neither|without|never)\b|n['\u2019]t\b")
_SURFACE = re.compile(r"\b(light(ing)?|illumination|season(al)?|shadows?|colou?rs?|brightness|tones?)\b")
_CHANGE = re.compile(r"\bchange[sd]?\b")
_EVENT = re.compile(
    r"\b(chang(e|es|ed)|new(ly)?|built|construct(ed|ion)|demoli(shed|tion)|removed|(dis)?appeared|replaced|cleared)\b"
)
_SAME = re.compile(r"\b(unchanged|identical|the same|no (\w+ )?differences?)\b")


def unusable(trace: str) -> str | None:
    """Why a trace cannot be trained on, if so."""
    if not trace.strip():
        return "empty"
    if len(trace) > MAX_CHARACTERS:
        return f"over {MAX_CHARACTERS} characters"
    if re.search("[\ud800-\udfff]", trace):
        return "not valid Unicode"
    return "holds mask or control tokens" if _CONTROL.search(trace) else None


def contradiction(trace: str, has_change: bool, images: int = 2) -> str | None:
    """A flag, if the trace denies a change that the mask has, or reports one that it has not.

    One image may be asked about anything, so no keyword tells what its trace means.
    """
    if images == 1:
        return None
    clauses = _CLAUSES.split(trace.casefold())
    events = [clause for clause in clauses if _EVENT.search(clause)]
    reported = [clause for clause in events if not _NEGATION.search(clause)]
    denied = len(reported) < len(events) or any(map(_SAME.search, clauses))
    # "The colours changed" is not the change that a mask shows; "a new roof of a bright colour" is.
    if any(not _SURFACE.search(clause) or _EVENT.search(_CHANGE.sub("", clause)) for clause in reported):
        return None if has_change else "reports a change, but the mask is empty"
    return "denies any change, but the mask has some" if denied and has_change else None
