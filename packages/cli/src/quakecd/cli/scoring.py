"""The commands that measure."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from quakecd.cli import output
from quakecd.cli.options import (
    AsJson,
    Bands,
    ChangeValues,
    Compact,
    IgnoreValues,
    Leaf,
    MinCover,
    Unchanged,
)
from quakecd.cli.tables import percent, table
from quakecd.data.io.options import ReadOptions
from quakecd.data.work import tell_stderr, with_progress

_SCORES = ("precision", "recall", "f1", "iou")
_ROWS = {"accumulated": "accumulated", "per_image": "per image", "per_changed_image": "per changed image"}


def score(
    predictions: Annotated[Path, Argument(help="A predicted mask, or a folder of them.")],
    labels: Annotated[Path, Argument(help="Its label, or a folder with the same names.")],
    change_values: ChangeValues = None,
    ignore_values: IgnoreValues = None,
    unchanged: Unchanged = None,
    as_json: AsJson = False,
) -> None:
    """Score masks against labels."""
    from quakecd.eval.scoring import score_files

    with output.clear_errors():
        options = ReadOptions.parse(change_values=change_values, ignore_values=ignore_values, unchanged=unchanged)
        result = score_files(predictions, labels, options, tell_stderr)
    output.show(result, as_json, _describe_scores)


def oracle(
    labels: Annotated[list[Path], Argument(help="Labels, folders and zip files to search for them, or a corpus.")],
    leaf: Leaf = 8,
    compact: Compact = False,
    min_cover: MinCover = 0.0,
    split: Annotated[str | None, Option(help="Only this split of a corpus or a data set, window by window.")] = None,
    flat: Annotated[bool, Option("--flat", help="Score the flat baseline, with the quadtree beside it.")] = False,
    plot: Annotated[
        Path | None, Option(help="Compare every leaf size too, and draw F1 against length here (.png, .svg or .pdf).")
    ] = None,
    bands: Bands = None,
    change_values: ChangeValues = None,
    ignore_values: IgnoreValues = None,
    as_json: AsJson = False,
) -> None:
    """Score labels against their own round trip: what a flawless model would get in a dialect."""
    from quakecd.eval.oracle import oracle_of_files
    from quakecd.eval.representations import Quadtree

    with output.clear_errors():
        options = ReadOptions.parse(bands=bands, change_values=change_values, ignore_values=ignore_values)
        dialect = Quadtree(leaf, compact, min_cover)
        result = oracle_of_files(
            labels, dialect, split=split, flat=flat, plot=plot, options=options, track=with_progress, tell=tell_stderr
        )
    output.show(result, as_json, _describe_fidelity if "fidelity" in result else _describe_scores)


def _describe_fidelity(result: dict[str, Any]) -> str:
    rows = [
        [
            oracle["representation"],
            *(percent(oracle["accumulated"][name]) for name in _SCORES),
            percent(oracle["per_image"]["f1"]),
            *(f"{length:.0f}" for length in oracle["tokens_per_window"].values()),
        ]
        for oracle in result["fidelity"]
    ]
    titles = ["", "precision", "recall", "F1", "IoU", "F1 per image", "mean tokens", "most tokens"]
    return f"{table(titles, rows)}\n{result['images']} image(s), accumulated, in percent: {result['protocol']}."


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
