"""Results on standard output; progress and errors on standard error. Names and messages are never read as markup."""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any

import typer

from quakecd.data.errors import InputError

_SCORES = ("precision", "recall", "f1", "iou")
_ROWS = {"accumulated": "accumulated", "per_image": "per image", "per_changed_image": "per changed image"}


@contextlib.contextmanager
def clear_errors() -> Iterator[None]:
    """What the user can mend exits with 2, and no traceback."""
    try:
        yield
    except (InputError, OSError) as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(2) from error


def show(result: dict[str, Any], as_json: bool, describe: Callable[[dict[str, Any]], str]) -> None:
    typer.echo(json.dumps(result) if as_json else describe(result))


def describe_scores(scores: dict[str, Any]) -> str:
    lines = [f"{'':18}{'precision':>10}{'recall':>10}{'F1':>10}{'IoU':>10}"]
    for key, title in _ROWS.items():
        if scores[key]:
            lines.append(f"{title:18}" + "".join(f"{100 * scores[key][name]:10.2f}" for name in _SCORES))
    if scores["false_alarm_rate"] is not None:
        lines.append(f"An alarm in {scores['false_alarm_rate']:.1%} of the unchanged images.")
    if tokens := scores.get("tokens_per_window"):
        lines.append(f"{tokens['mean']:.0f} tokens a window on average, {tokens['max']} at most.")
    return "\n".join([*lines, f"{scores['images']} image(s), in percent: {scores['protocol']}."])


def describe_corpus(result: dict[str, Any]) -> str:
    def counts(of: dict[str, int]) -> str:
        return ", ".join(f"{count} {name}" for name, count in of.items()) or "none"

    lines = [
        f"Tiles: {counts(result['tiles'])}. The RL subset is {result['rl']} of the training tiles.",
        f"Dropped: {counts(result['dropped'])}. Leaks found: {result['leaks']}. Files skipped: {result['skipped']}.",
        f"Traces: {counts(result['traces'])}. Flagged: {result['flagged']}.",
    ]
    if "imported" in result:
        lines.append(f"The import changed {result['imported']} tile(s).")
    if "requests" in (teacher := result.get("teacher", {})):
        lines.append(f"The teacher would get {teacher['requests']} request(s); {teacher['cached']} are cached.")
    elif teacher:
        lines.append(
            f"The teacher's replies: {teacher['accepted']} accepted. Rejected: {counts(teacher['rejected'])}. "
            f"Failed, and asked again on a rerun: {teacher['failed']}."
        )
    return "\n".join([*lines, f"The data card is {result['card']}."])


def describe_run(result: dict[str, Any]) -> str:
    lines = [f"{'stage':12}{'steps':>8}{'seconds':>9}  validation F1"]
    for name, stage in result["stages"].items():
        head = f"{100 * stage['head_f1']:.2f} (leaf head)" if "head_f1" in stage else "none"
        score = f"{100 * stage['f1']:.2f}" if "f1" in stage else head
        lines.append(f"{name:12}{stage['steps']:8}{stage['seconds']:9.0f}  {score}")
    return "\n".join([*lines, f"The model is in {result['run']}."])


def describe_prediction(result: dict[str, Any]) -> str:
    windows = ", ".join(f"{count} {status}" for status, count in result["windows"].items() if count)
    return (
        f"{result['pairs']} mask(s) in {result['output']}: {result['changed_share']:.2%} changed. Windows: {windows}."
    )
