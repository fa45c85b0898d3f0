"""Every score of some methods on one split."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from jaxtyping import Float, Int, Shaped

from quakecd.codec import Status
from quakecd.data.errors import InputError
from quakecd.data.io.options import ImageryProfile
from quakecd.data.io.windows import WINDOW
from quakecd.data.redaction import redacted
from quakecd.data.traces.claims import tally
from quakecd.data.work import ALONE, Team
from quakecd.eval import captions
from quakecd.eval.cases import Cases, Split
from quakecd.eval.comparison import compare
from quakecd.eval.held_out import HeldOut
from quakecd.eval.judging import CASES_SHOWN, Findings, Judged, Shown, Verdict, galleries, judge, worst_of
from quakecd.eval.methods import Method, short_names
from quakecd.eval.metrics import assess, by_prompt, sum_by
from quakecd.eval.objects import recall_by_size
from quakecd.eval.seeds import sums_by_scene


class Rerank(Protocol):
    name: str

    def __call__(self, references: Sequence[str], traces: Sequence[str]) -> Float[np.ndarray, "pairs"]: ...


class Evaluation(NamedTuple):
    side: int
    labels: dict[str, Any] | None
    methods: list[dict[str, Any]]
    comparisons: list[dict[str, Any]]
    """Of the first method with each other."""
    galleries: dict[str, list[Shown]]
    worst: list[list[Shown]]
    """The worst windows of each method."""
    left_out: int
    """The windows of ground that a model trained on."""
    answers: list[dict[str, Any]]
    """The first method's, if it is a model, as `Method.on_disk` reads them."""
    has_captions: bool


def evaluate(
    split: Split,
    methods: Sequence[Method],
    rerank: Rerank | None = None,
    team: Team = ALONE,
    *,
    keep_leaks: bool = False,
) -> Evaluation:
    """Each process of the team reads and judges its own scenes, and all get the whole result."""
    side = methods[0].side or split.side or WINDOW
    cases = split.open(side, methods[0].profile_for(split), team.share(split.scenes))
    _require_same_windows(methods, split, cases)
    held_out = HeldOut([] if keep_leaks or split.name == "train" else methods)
    parts: list[Findings] = team.each(lambda: judge(held_out(cases.each), methods, references=rerank is not None))
    windows = [window for part in parts for window in part["windows"]]
    if (left_out := sum(team.each(lambda: held_out.left_out))) and not windows:
        raise InputError(
            f"All of {redacted(split.data)} is ground that the model trained on, so a score would flatter it. "
            "Give other scenes, or add --keep-leaks."
        )
    if not windows:
        raise InputError(f"No pixel of the {split.name} split has both imagery and a label. Check their nodata.")
    numbers = {scene: number for number, scene in enumerate(split.scenes)}
    scenes = np.array([numbers[window["scene"]] for window in windows])
    shared = {name: number for number, name in enumerate(dict.fromkeys(row.imagery for row in split.rows.values()))}
    imagery = np.array([shared[split.rows[window["scene"]].imagery] for window in windows])
    sources, references = np.array([window["source"] for window in windows]), [each["reference"] for each in windows]
    sizes, *hits = np.concatenate([part["objects"] for part in parts if part["objects"] is not None]).T

    names, by_method = short_names(methods), list(zip(*(window["verdicts"] for window in windows), strict=True))

    shown, worst = _shown(parts, len(methods))

    def summary(index: int, name: str) -> dict[str, Any]:
        verdicts, traces = by_method[index], [verdict["trace"] for verdict in by_method[index]]
        # A window with no trace is reranked too, so that silence cannot raise the mean.
        reranked = rerank(references, traces) if rerank and any(traces) else None
        return {
            "name": name,
            "path": methods[index].path,
            "representation": methods[index].representation.name,
            "overlap": options.overlap if (options := methods[index].options) else None,
            **_mask_scores(verdicts, np.stack([scenes, imagery], axis=-1), sources),
            **by_prompt(np.array([verdict["counts"] for verdict in verdicts]), [each["prompt"] for each in windows]),
            "traces": _trace_scores(verdicts, references, reranked, rerank),
            "captions": _caption_scores(verdicts, windows, imagery),
            "objects": recall_by_size(sizes, hits[index]),
            "sums_by_scene": sums_by_scene(verdicts, reranked, imagery, list(shared)),
            "worst": [window["id"] for window in worst[index]],
        }

    answers = [
        {"id": it["id"], "answer": text, "resolution": it["resolution"]}
        for it in windows
        if (text := it["verdicts"][0]["text"]) is not None
    ]
    has_captions = any(window["captions"] for window in windows)
    comparisons = [
        {"name": names[0], "against": name, **compare(by_method[0], verdicts, imagery, list(shared))}
        for name, verdicts in zip(names[1:], by_method[1:], strict=True)
    ]
    return Evaluation(
        side,
        cases.labels,
        [summary(*each) for each in enumerate(names)],
        comparisons,
        shown,
        worst,
        left_out,
        answers,
        has_captions,
    )


def _require_same_windows(methods: Sequence[Method], split: Split, cases: Cases) -> None:
    def needs(method: Method) -> dict[str, Any]:
        imagery = method.profile_for(split) or ImageryProfile()
        bands = None if split.has_own_bands else imagery.bands
        stretch = cases.has_8_bit and imagery.stretched
        return {"window": method.side, "--bands": bands, "--resolution": cases.resolutions(imagery), "stretch": stretch}

    first, *others = [method for method in methods if method.side] or methods[:1]
    for other in others:
        if differing := [key for key, value in needs(other).items() if value != needs(first)[key]]:
            raise InputError(
                f"{first.path} and {other.path} cannot be shown the same windows: they differ in "
                f"{' and '.join(differing)}. Give such an option for both; or map the scenes with one by "
                "`quakecd predict`, and give its maps as --predictions."
            )


def _shown(parts: Sequence[Findings], methods: int) -> tuple[dict[str, list[Shown]], list[list[Shown]]]:
    """The galleries, and each method's worst windows."""
    kept = [part["galleries"] for part in parts]
    shown = galleries({name: [window for each in kept for window in each[name]] for name in kept[0]}, methods)
    worst = [shown.pop(worst_of(method)) for method in range(methods)]
    taken = {window["id"] for window in worst[0]}
    return shown | {"best": [window for window in shown["best"] if window["id"] not in taken][:CASES_SHOWN]}, worst


def _mask_scores(
    verdicts: Sequence[Verdict], scenes: Int[np.ndarray, "windows 2"], sources: Shaped[np.ndarray, "windows"]
) -> dict[str, Any]:
    counts = np.array([(verdict["counts"], verdict["oracle"]) for verdict in verdicts], np.int64)
    statuses, names = collections.Counter(verdict["status"] for verdict in verdicts), dict.fromkeys(sources.tolist())
    return {
        **_levels(counts, scenes),
        "sources": {name: _levels(counts[sources == name], scenes[sources == name]) for name in names},
        "statuses": None if None in statuses else {status.name: statuses[status.name] for status in Status},
    }


def _trace_scores(
    verdicts: Sequence[Verdict], references: list[str], own: Float[np.ndarray, "windows"] | None, rerank: Rerank | None
) -> dict[str, Any] | None:
    if not any(traces := [verdict["trace"] for verdict in verdicts]):
        return None
    claims = tally([verdict["claims"] for verdict in verdicts])
    agreement = _agreement(verdicts) if claims else None  # A trace in other words cannot be checked.
    scores = {"written": sum(map(bool, traces)), "claims": claims, "agreement": agreement, "reranker": None}
    if not rerank or own is None:
        return scores
    half = len(references) // 2
    others = float(rerank(references[half:] + references[:half], traces).mean()) if half else None
    return scores | {"reranker": {"score": float(own.mean()), "mismatched": others}}


def _caption_scores(
    verdicts: Sequence[Verdict], windows: Sequence[Judged], scenes: Int[np.ndarray, "windows"]
) -> dict[str, Any] | None:
    """Windows with no change share a few stock sentences, so those with change are also scored alone."""
    captioned = [index for index, window in enumerate(windows) if window["captions"]]
    if not (any(verdicts[index]["trace"] for index in captioned) and captions.can_score()):
        return None
    changed = [index for index in captioned if verdicts[index]["counts"][0] + verdicts[index]["counts"][2]]
    return {
        name: captions.caption_scores(
            [verdicts[index]["trace"] for index in some], [windows[index]["captions"] for index in some], scenes[some]
        )
        for name, some in (("all", captioned), ("changed", changed))
    }


def _agreement(verdicts: Sequence[Verdict]) -> dict[str, float | None]:
    shares = np.array([verdict["agreement"] for verdict in verdicts])
    changed = shares[[verdict["counts"][0] + verdict["counts"][2] > 0 for verdict in verdicts]]
    return {
        "all": float(shares.mean()),
        "changed": float(changed.mean()) if len(changed) else None,
        "changed_wholly_true": float((changed == 1).mean()) if len(changed) else None,
    }


def _levels(counts: Int[np.ndarray, "windows 2 3"], scenes: Int[np.ndarray, "windows 2"]) -> dict[str, Any]:
    """The scores with each window as an image, and with each scene as one. `scenes` numbers it, and its imagery."""
    imagery_by_scene = np.unique(scenes, axis=0)[:, 1]
    return {"tiles": assess(counts, scenes[:, 1]), "scenes": assess(sum_by(scenes[:, 0], counts), imagery_by_scene)}
