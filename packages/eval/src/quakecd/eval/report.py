"""An evaluation from files to files: JSON, and one page."""

import contextlib
import importlib.metadata
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import UInt8

from quakecd.data.errors import InputError
from quakecd.data.io.files import require_unused, staged_together
from quakecd.data.io.options import AS_IS, ReadOptions, Source
from quakecd.data.redaction import redacted
from quakecd.data.work import ALONE, Team, Tell, Track, quietly, tell_nobody
from quakecd.eval import captions
from quakecd.eval.cases import find_split
from quakecd.eval.evaluation import Evaluation, Rerank, evaluate
from quakecd.eval.judging import Shown
from quakecd.eval.methods import Method
from quakecd.eval.metrics import PROTOCOL, PROTOCOL_OF_ONE_IMAGE, RESAMPLES
from quakecd.eval.page import write_page
from quakecd.eval.summary import prompts_shown, summary

FORMAT = 2
MOST_PROMPTS = 100
MOST_LOSSES = 20
SUFFIXES = (".html", ".json", ".answers.jsonl")
COLOURS = {
    "no change": (24, 24, 24),
    "missed": (86, 180, 233),
    "false alarm": (230, 110, 0),
    "found": (255, 255, 255),
    "not scored": (127, 127, 127),
}
"""In the order of 2 x predicted + true. Blue and orange stay apart under colour blindness."""


def evaluate_files(
    data: Source,
    output: Path,
    *,
    load: Callable[[], Method] | None = None,
    load_others: Sequence[Callable[[], Method]] = (),
    predictions: Sequence[str] = (),
    split: str | None = None,
    keep_leaks: bool = False,
    rerank: Rerank | None = None,
    options: ReadOptions = AS_IS,
    track: Track = quietly,
    tell: Tell = tell_nobody,
    team: Team = ALONE,
) -> dict[str, Any]:
    """Writes NAME.html and NAME.json if `output` is either, or else a folder with report.html and report.json.

    A model's raw answers go beside them. Models load once all else is checked. The result opens with the first
    method's two main scores on whole scenes, as `score_files` would give them. Of a team, the first process writes.
    """
    if not load and not predictions:
        raise InputError("There is nothing to score. Give a model, predictions, or both.")
    stem = output if output.suffix.lower() in (".html", ".json") else output / "report"
    page, scores, *answers = files = [stem.with_suffix(it) for it in SUFFIXES[: 3 if load else 2]]
    for path in files:
        require_unused(path)
    found = find_split(data, split, options, track, tell, registers=load is not None)
    with staged_together(files) if team.leads else contextlib.nullcontext() as drafts:
        methods = [Method.on_disk(argument, found.scenes) for argument in predictions]
        models = [each() for each in (load, *load_others) if each]
        evaluation = evaluate(found, [*models, *methods], rerank, team, keep_leaks=keep_leaks)
        first = evaluation.methods[0]["scenes"]
        result = {
            "protocol": PROTOCOL if found.images == 2 else PROTOCOL_OF_ONE_IMAGE,
            **{key: first[key] for key in ("images", "accumulated", "per_image")},
            "format": FORMAT,
            "version": importlib.metadata.version("quakecd"),
            "data": redacted(data),
            "split": found.name,
            "left_out": evaluation.left_out,
            "labels": evaluation.labels,
            "dates": found.images,
            "window": evaluation.side,
            "resamples": RESAMPLES,
            "reranker": rerank and rerank.name,
            "methods": evaluation.methods,
            "comparisons": evaluation.comparisons,
            "summary": summary(evaluation.methods, evaluation.comparisons, found.images, evaluation.left_out),
            "worst": evaluation.methods[0]["worst"],
            **{name: [shown["id"] for shown in gallery] for name, gallery in evaluation.galleries.items()},
        }
        if evaluation.has_captions and not captions.can_score():
            tell(captions.NEEDS_EXTRA)
        if drafts:
            _write(drafts[0], drafts[1], result, evaluation)
        if drafts and answers:
            drafts[2].write_text("".join(json.dumps(line) + "\n" for line in evaluation.answers), encoding="utf-8")
    return result | {"page": str(page), "json": str(scores), "answers": str(answers[0]) if answers else None}


def _write(page: Path, scores: Path, result: dict[str, Any], evaluation: Evaluation) -> None:
    galleries = {name: list(map(_with_maps, gallery)) for name, gallery in evaluation.galleries.items()}
    prompts = prompts_shown(evaluation.methods[0], MOST_PROMPTS)
    worst = [list(map(_with_maps, gallery)) for gallery in evaluation.worst]
    values = {"result": result, "colours": COLOURS, "prompts": prompts, "most_losses": MOST_LOSSES, "worst": worst}
    write_page(page, "report.html", **values, **galleries)
    scores.write_text(json.dumps(result, indent=1) + "\n", encoding="utf-8")


def _with_maps(shown: Shown) -> tuple[Shown, list[UInt8[np.ndarray, "side side 3"]]]:
    """Each method's errors, in colour."""
    colours = np.array(list(COLOURS.values()), np.uint8)
    return shown, [colours[np.where(shown["known"], 2 * mask + shown["change"], -1)] for mask in shown["masks"]]
