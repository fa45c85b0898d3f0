"""What a trace in the template's wording says of a mask, and whether that is so."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from quakecd.data.corpus.tiling import LabelledWindow
from quakecd.data.traces import brief
from quakecd.data.traces.checks import contradiction
from quakecd.data.traces.template import DENIALS, FINDINGS, MOST_PLACES, NOTICEABLE, NUMBERS, PLACES, Facts, measure

CLAIMS = ("change", "place", "regions", "area", "extent", "tone")
BRIEF_CLAIMS = ("change", "place", "area", "kind")
TOLERANCE = 0.25
"""By how much of the measured value a number may be off."""

_DENIAL = re.compile(rf", ({'|'.join(DENIALS)})\.")
_PLACE = {
    images: re.compile(rf", (?:{'|'.join(findings)}) (?:over much of the scene|mainly at the ([a-z ]+))\.")
    for images, findings in FINDINGS.items()
}
_REGIONS = re.compile(rf"(?:It forms|I count) ({'|'.join(NUMBERS)}|\d{{1,9}}) regions?\b")
_AREA = re.compile(r"covering (?:about (\d{1,9})|under 1)% of the area")
_EXTENT = re.compile(r"spans (\d{1,9}) pixels across and (\d{1,9}) down")
_TONES = ("darker", "about as bright", "brighter")
_TONE = re.compile(rf"(?:those pixels are|that ground is) ({'|'.join(_TONES)})")
_BRIEF_PLACE = {
    images: re.compile(re.escape(brief.phrases(images)[0]).replace(r"\{\}", f"({'|'.join(PLACES)})"))
    for images in (1, 2)
}
_BRIEF_AREA = re.compile(r"It covers (\d{1,9}) to (\d{1,9})% of the area\.")
_BRIEF_KIND = re.compile("|".join(map(re.escape, (*brief.KINDS, *brief.TONES, *brief.TONES_IN_ONE))))
SOME = 1 / 5
"""The least share of the change that a trace may call "some"."""


def check(trace: str, facts: Facts) -> dict[str, bool]:
    """Whether each claim that the trace makes is true of a mask with these facts. One that is made twice is false."""
    if _is_brief(trace):
        return _check_brief(trace, facts)
    judges: dict[str, tuple[re.Pattern[str], Callable[[re.Match[str]], bool]]] = {
        "change": (_PLACE[facts.images], lambda _: True),
        "place": (_PLACE[facts.images], lambda said: _is_placed(said[1], facts.places)),
        "regions": (_REGIONS, lambda said: _near(_count(said[1]), facts.regions, 0)),
        "area": (_AREA, lambda said: _near(int(said[1] or 0), facts.percent, 1)),
        "extent": (_EXTENT, lambda said: all(map(_near, map(int, said.group(2, 1)), facts.largest, (8, 8)))),
        "tone": (_TONE, lambda said: said[1] == _TONES[facts.tone + 1]),
    }
    verdicts = {
        claim: len(said) == 1 and facts.regions > 0 and holds(said[0])
        for claim, (pattern, holds) in judges.items()
        if (said := list(pattern.finditer(trace)))
    }
    if denials := _DENIAL.findall(trace):
        return {"change": len(denials) == 1 and not verdicts and not facts.regions}
    return verdicts


def agreement_of(trace: str, predicted: LabelledWindow, label_has_change: bool) -> float:
    """The share of a whole trace's claims that are made, and are true of the mask written after it.

    Saying less must not pay. So a missing claim is false, a denial of change is one whole claim, and the share is 0
    where the mask and the label differ on whether anything changed.
    """
    facts = measure(predicted)
    if (facts.regions > 0) != label_has_change:
        return 0.0
    return sum(check(trace, facts).values()) / (len(_claims_due(trace)) if facts.regions else 1)


def agrees(trace: str, predicted: LabelledWindow, extent: Sequence[int] | None = None) -> bool | None:
    """Whether a trace makes every claim, and each is true of its own mask.

    Of a trace in other words it can only be told that it denies change or invents it. Otherwise this is None.
    """
    if not trace:
        return None
    if not (verdicts := check(trace, facts := measure(predicted, extent))):
        return False if contradiction(trace, facts.regions > 0, facts.images) else None
    return all(verdicts.values()) and len(verdicts) == (len(_claims_due(trace)) if facts.regions else 1)


def check_both(trace: str, predicted: LabelledWindow, true: LabelledWindow) -> dict[str, list[bool | None]]:
    """Whether each claim is true of the mask that follows the trace, and of the true one, if its label tells."""
    facts = measure(true)
    with_true = {claim: bool(holds) for claim, holds in check(trace, facts).items()}
    if facts.regions and facts.built is None and facts.images == 2 and any(kind in trace for kind in brief.KINDS):
        del with_true["kind"]
    verdicts = check(trace, measure(predicted))
    return {claim: [bool(holds), with_true.get(claim)] for claim, holds in verdicts.items()}


def tally(checked: Sequence[dict[str, list[bool | None]]]) -> dict[str, Any]:
    """For each claim, how many traces made it, and the share of those that each mask bears out."""
    return {
        claim: {
            "made": len(verdicts),
            "predicted": sum(bool(predicted) for predicted, _ in verdicts) / len(verdicts),
            "true": None
            if any(true is None for _, true in verdicts)
            else sum(bool(true) for _, true in verdicts) / len(verdicts),
        }
        for claim in dict.fromkeys(CLAIMS + BRIEF_CLAIMS)
        if (verdicts := [each[claim] for each in checked if claim in each])
    }


def _is_brief(trace: str) -> bool:
    return any(pattern.search(trace) for pattern in (*_BRIEF_PLACE.values(), _BRIEF_AREA, _BRIEF_KIND))


def _claims_due(trace: str) -> tuple[str, ...]:
    return BRIEF_CLAIMS if _is_brief(trace) else CLAIMS


def _check_brief(trace: str, facts: Facts) -> dict[str, bool]:
    """Any word outside its three sentences, such as a stutter or a denial, makes its claim of change false."""

    def is_placed(said: re.Match[str]) -> bool:
        return facts.ninths[PLACES.index(said[1])] >= brief.MUCH * max(facts.ninths)

    def is_covered(said: re.Match[str]) -> bool:
        low, high = map(int, said.groups())
        return (low, high) in brief.RANGES and low <= facts.share <= high

    judges: dict[str, tuple[re.Pattern[str], Callable[[re.Match[str]], bool]]] = {
        "place": (_BRIEF_PLACE[facts.images], is_placed),
        "area": (_BRIEF_AREA, is_covered),
        "kind": (_BRIEF_KIND, lambda said: _is_of_kind(said[0], facts)),
    }
    rest, verdicts = trace, {}
    for claim, (pattern, holds) in judges.items():
        if said := list(pattern.finditer(trace)):
            verdicts[claim], rest = len(said) == 1 and facts.regions > 0 and holds(said[0]), pattern.sub("", rest, 1)
    return {"change": facts.regions > 0 and not rest.strip()} | verdicts


def _is_of_kind(sentence: str, facts: Facts) -> bool:
    """Where the mask has kinds, a trace must say which. Brightness may be off by half of what is noticeable."""
    if facts.built is not None:
        true = facts.built < 0.5, SOME <= facts.built <= 1 - SOME, facts.built > 0.5
        return sentence in brief.KINDS and true[brief.KINDS.index(sentence)]
    shift, (_, tones) = facts.brightening / NOTICEABLE, brief.phrases(facts.images)
    return sentence in tones and (shift < -0.5, abs(shift) < 1.5, shift > 0.5)[tones.index(sentence)]


def _is_placed(said: str | None, places: tuple[int, ...]) -> bool:
    """A list of places must be short and have no repeats, or naming them all would always be right."""
    if not said:
        return len(places) > MOST_PLACES
    named = said.split(" and the ")
    return len(named) == len({*named} & {*PLACES}) <= MOST_PLACES and PLACES[places[0]] in named


def _count(said: str) -> int:
    return NUMBERS.index(said) if said in NUMBERS else int(said)


def _near(said: int, measured: int, least: int) -> bool:
    return abs(said - measured) <= max(least, TOLERANCE * measured)
