"""The commands that measure."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from quakecd.cli import output
from quakecd.cli.options import AsJson, ChangeValues, Compact, Leaf, MinCover
from quakecd.data.work import with_progress

_SCORES = ("precision", "recall", "f1", "iou")
_ROWS = {"accumulated": "accumulated", "per_image": "per image", "per_changed_image": "per changed image"}


def score(
    predictions: Annotated[Path, Argument(help="A predicted mask, or a folder of them.")],
    labels: Annotated[Path, Argument(help="Its label, or a folder with the same names.")],
    change_values: ChangeValues = None,
    unchanged: Annotated[
        Path | None, Option(help="A mask of ground known to be unchanged. What is in neither is left out.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Score masks against labels."""
    from quakecd.eval.scoring import score_files

    with output.clear_errors():
        result = score_files(predictions, labels, change_values or (), unchanged)
    output.show(result, as_json, _describe_scores)


def oracle(
    labels: Annotated[list[Path], Argument(help="Labels, or folders and zip files to search for them.")],
    leaf: Leaf = 8,
    compact: Compact = False,
    min_cover: MinCover = 0.0,
    change_values: ChangeValues = None,
    as_json: AsJson = False,
) -> None:
    """Score labels against their own round trip: the best that a model could do in a dialect."""
    from quakecd.data.spelling import codec_for
    from quakecd.data.tiling import WINDOW
    from quakecd.eval.oracle import oracle_of_files

    with output.clear_errors():
        codec = codec_for((WINDOW, WINDOW), leaf, compact, min_cover)
        result = oracle_of_files(labels, codec, change_values or (), with_progress)
    output.show(result, as_json, _describe_scores)


def _describe_scores(scores: dict[str, Any]) -> str:
    lines = [f"{'':18}{'precision':>10}{'recall':>10}{'F1':>10}{'IoU':>10}"]
    for key, title in _ROWS.items():
        if scores[key]:
            lines.append(f"{title:18}" + "".join(f"{100 * scores[key][name]:10.2f}" for name in _SCORES))
    if scores["false_alarm_rate"] is not None:
        lines.append(f"An alarm in {scores['false_alarm_rate']:.1%} of the unchanged images.")
    if tokens := scores.get("tokens_per_window"):
        lines.append(f"{tokens['mean']:.0f} tokens a window on average, {tokens['max']} at most.")
    return "\n".join([*lines, f"{scores['images']} image(s), in percent: {scores['protocol']}."])


COMMANDS = (score, oracle)
