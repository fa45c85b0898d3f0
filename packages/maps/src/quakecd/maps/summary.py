"""What a prediction found, in all of its scenes."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from quakecd.data.io.notes import notes_on_findings
from quakecd.data.io.overcast import Overcast
from quakecd.data.io.pairs import Finding
from quakecd.data.io.registration import Offset
from quakecd.maps.scenes import STATUSES, Scene

CHANGE_TYPES = {"built": "built", "removed": "removed", "other": "changed"}
TOO_MUCH, SOME_CLOUD = 0.25, 0.005
"""Of a scene's pixels."""
NO_ANSWER = "Nothing could be mapped."


def summarise(scenes: Sequence[Scene]) -> dict[str, Any]:
    tally, findings, swamped, clouded = Counter[str](), list[Finding](), [], []
    for scene in scenes:
        counts, found = scene.summary()
        tally.update(counts)
        findings += found
        if scene.pair.images == 2 and counts["changed"] > TOO_MUCH * counts["answered"]:
            swamped.append((counts["changed"] / counts["answered"], scene.name))
        if (share := counts["hidden pixels"] / max(counts["hidden pixels"] + counts["answered"], 1)) > SOME_CLOUD:
            clouded.append((share, scene.name))
    notes, offsets = list(notes_on_findings(findings)), [each for each in findings if isinstance(each, Offset)]
    if swamped:
        share, name = max(swamped)
        others = f", and over {TOO_MUCH:.0%} of {len(swamped) - 1} more map(s)" if len(swamped) > 1 else ""
        notes.append(
            f"warning: {share:.0%} of the answered ground in {name} is marked as change{others}. Cloud, snow, season "
            "or an offset is the likelier cause of so much. Look at the dates before you trust it."
        )
    if clouded:
        share, name = max(clouded)
        others = f", and part of {len(clouded) - 1} more map(s)" if len(clouded) > 1 else ""
        notes.append(
            f"warning: cloud hides {share:.0%} of {name}{others}. That ground has no answer, and may have changed."
        )
    on_earth = all(scene.pair.grid.resolution for scene in scenes) and math.isfinite(tally.total())
    return {
        "dates": scenes[0].pair.images,
        "changed_share": tally["changed"] / tally["answered"] if tally["answered"] else None,
        "answered_pixels": tally["answered"],
        "windows": {status: tally[status] for status in STATUSES},
        "regions": tally["regions"],
        "kinds": {
            name: {
                "regions": tally[name],
                "pixels": tally[f"{name} pixels"],
                "area_m2": tally[f"{name} m2"] if on_earth else None,
            }
            for name in CHANGE_TYPES
        },
        "hidden": {"pixels": tally["hidden pixels"], "area_m2": tally["hidden m2"] if on_earth else None},
        "offsets": [offset._asdict() for offset in offsets],
        "overcast": [each.file for each in findings if isinstance(each, Overcast)],
        "useful_share": tally["tokens"] / tally["positions"] if tally["positions"] else None,
        "notes": notes,
    }


def in_words(summary: dict[str, Any]) -> str:
    if not summary["hidden"]["pixels"]:
        return _found_in_words(summary) if summary["answered_pixels"] else NO_ANSWER
    hidden = f"Cloud hides {_size(summary['hidden'])}, where the map has no answer."
    if summary["regions"]:
        return f"{_found_in_words(summary)} {hidden}"
    return f"{hidden} {'No region was found outside it.' if summary['answered_pixels'] else NO_ANSWER}"


def _size(of: dict[str, Any]) -> str:
    return f"{of['pixels']:,} pixels" if of["area_m2"] is None else f"{of['area_m2']:,.0f} m²"


def _found_in_words(summary: dict[str, Any]) -> str:
    found, count = summary["kinds"], f"{summary['regions']:,} region(s)"
    if summary["dates"] == 1:
        return f"{count}, covering {_size(found['other'])}." if summary["regions"] else "No region was found."
    told = ["built", "removed"] if found["built"]["regions"] or found["removed"]["regions"] else []
    told += ["other"] * bool(found["other"]["regions"])
    parts = ", ".join(f"{_size(found[name])} {CHANGE_TYPES[name]} in {found[name]['regions']:,}" for name in told)
    return f"{count}: {parts}." if parts else "No region of change."
