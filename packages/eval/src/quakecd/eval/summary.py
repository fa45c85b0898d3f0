"""An evaluation's answer, in words."""

from collections.abc import Mapping, Sequence
from typing import Any


def summary(
    methods: Sequence[Mapping[str, Any]], comparisons: Sequence[Mapping[str, Any]], images: int = 2, left_out: int = 0
) -> str:
    """A sentence on the first method, and one for each that it is compared with."""
    name, level = methods[0]["name"], methods[0]["scenes"]
    precision, recall, f1 = (100 * level["accumulated"][key] for key in ("precision", "recall", "f1"))
    prompts, labelled = methods[0]["prompts"], "labelled change" if images == 2 else "labelled area"
    scenes = f"{level['images']:,} {'row' if prompts else 'scene'}{'s' * (level['images'] != 1)}"
    if level["per_changed_image"]:
        found = f"finds {recall:.0f}% of the {labelled}"
        first = f"On {scenes}, {name} {found}" + (f", and {precision:.0f}% of what it marks is right" if recall else "")
        first += f": F1 {f1:.1f}."
    else:
        first = f"On {scenes} with no {labelled}, {name} raises an alarm in {level['false_alarm_rate']:.0%}."
    if prompts and len(prompts) > 1:
        first += f" Its mean IoU over {len(prompts):,} prompts is {100 * methods[0]['prompt_mean']['iou']:.1f}."
    seen = f"Ground that was trained on is left out: {left_out:,} window{'s' * (left_out != 1)}."
    return " ".join([first, *map(_against, comparisons), *[seen] * bool(left_out)])


def prompts_shown(method: Mapping[str, Any], most: int) -> list[str]:
    """All of its prompts, the best first; or, of more than `most`, the best and the worst."""
    ranked = sorted(method["prompts"] or (), key=lambda prompt: -method["prompts"][prompt]["iou"])
    return ranked if len(ranked) <= most else ranked[: most // 2] + ranked[-(most // 2) :]


def _against(comparison: Mapping[str, Any]) -> str:
    gain, other = 100 * comparison["difference"]["f1"], comparison["against"]
    if not (gain or comparison["scenes_better"] or comparison["scenes_worse"]):
        return f"Its F1 is that of {other} on every scene."
    said = f"Its F1 is {abs(gain):.1f} points {'above' if gain > 0 else 'below'} that of {other}"
    if not comparison["intervals"]:
        return f"{said}, on too few scenes to tell that from chance."
    low, high = (100 * end for end in comparison["intervals"]["f1"])
    verdict = "which is within chance" if low <= 0 <= high else "which is more than chance"
    return f"{said}, {verdict} (95% interval {low:+.1f} to {high:+.1f})."
