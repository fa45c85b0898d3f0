"""What a trace in the template's wording says of a mask, and whether that is so."""

import re
from collections.abc import Sequence
from typing import Any

from quakecd.data.corpus.tiling import LabelledWindow
from quakecd.data.traces.template import NUMBERS, PLACES, Facts, measure

CLAIMS = ("change", "place", "regions", "area", "extent", "tone")
TOLERANCE = 0.25
"""By how much of the measured value a number may be off."""

_DENIAL = re.compile(r", (no part needs marking|I find no region to mark)\.")
_PLACE = re.compile(r", (?:the ground changed|I find change) (?:over much of the scene|mainly at the ([a-z ]+))\.")
_REGIONS = re.compile(rf"(?:It forms|I count) ({'|'.join(NUMBERS)}|\d{{1,9}}) regions?\b")
_AREA = re.compile(r"covering (?:about (\d{1,9})|under 1)% of the area")
_EXTENT = re.compile(r"spans (\d{1,9}) pixels across and (\d{1,9}) down")
_TONES = ("darker", "about as bright", "brighter")
_TONE = re.compile(rf"(?:those pixels are|that ground is) ({'|'.join(_TONES)})")


def check(trace: str, facts: Facts) -> dict[str, bool]:
    """Whether each claim that the trace makes is true of a mask with these facts."""
    if _DENIAL.search(trace):
        return {"change": not facts.regions}
    verdicts: dict[str, bool] = {}
    if said := _PLACE.search(trace):
        named, fullest = (said[1] or "").split(" and the "), [PLACES[place] for place in facts.places]
        verdicts |= {"change": True, "place": bool(set(fullest[:1]) & set(named)) if said[1] else len(fullest) > 3}
    if said := _REGIONS.search(trace):
        verdicts["regions"] = _near(NUMBERS.index(said[1]) if said[1] in NUMBERS else int(said[1]), facts.regions, 0)
    if said := _AREA.search(trace):
        verdicts["area"] = _near(int(said[1] or 0), facts.percent, 1)
    if said := _EXTENT.search(trace):
        verdicts["extent"] = _near(int(said[2]), facts.largest[0], 8) and _near(int(said[1]), facts.largest[1], 8)
    if said := _TONE.search(trace):
        verdicts["tone"] = said[1] == _TONES[facts.tone + 1]
    return {claim: holds and facts.regions > 0 for claim, holds in verdicts.items()}


def check_both(trace: str, predicted: LabelledWindow, true: LabelledWindow) -> dict[str, list[bool]]:
    """Whether each claim is true of the mask that follows the trace, and of the true one."""
    with_true = check(trace, measure(true))
    return {claim: [bool(holds), bool(with_true[claim])] for claim, holds in check(trace, measure(predicted)).items()}


def agreement(checked: Sequence[dict[str, list[bool]]]) -> dict[str, Any]:
    """For each claim, how many traces made it, and the share of those that each mask bears out."""
    return {
        claim: {
            "made": len(verdicts),
            "predicted": sum(predicted for predicted, _ in verdicts) / len(verdicts),
            "true": sum(true for _, true in verdicts) / len(verdicts),
        }
        for claim in CLAIMS
        if (verdicts := [each[claim] for each in checked if claim in each])
    }


def _near(said: int, measured: int, least: int) -> bool:
    return abs(said - measured) <= max(least, TOLERANCE * measured)
