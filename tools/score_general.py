"""The figures of the general model's card, for any model.

    uv run tools/score_general.py DATA [--model MODEL] [--final] [--decoys] [--maps FOLDER]

DATA holds levir, whu, clcd, sztaki, dsifn, storms and footprints. Choose by the rows that need no --final: it adds the
scenes that are scored once. The maps are those of `predict`, with its default settings.
"""

import argparse
import collections
import itertools
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage

from quakecd.data.corpus.building import build_corpus
from quakecd.data.corpus.decoys import DECOYS, MOVES_GROUND, with_decoy
from quakecd.data.corpus.metadata import ANY, BUILDINGS
from quakecd.data.corpus.tiling import BUILT
from quakecd.data.io.names import match_by_name
from quakecd.data.io.options import Footprints
from quakecd.data.io.windows import WINDOW
from quakecd.data.traces import brief, claims
from quakecd.data.traces.template import PLACES, measure
from quakecd.eval.cases import Case, find_split, scored
from quakecd.eval.methods import answers_of
from quakecd.eval.metrics import Counts, summarise
from quakecd.eval.scoring import score_files
from quakecd.maps.folders import predict_files
from quakecd.maps.prediction import Prediction
from quakecd.maps.windows import ONE_GRID
from quakecd.train.inference.loading import load_for_inference
from quakecd.train.inference.predictor import Predictor
from quakecd.train.models.hub import LEVIR
from quakecd.train.training.augment import Augment

VALIDATION = {"levir/val": BUILDINGS, "whu/val": BUILDINGS, "clcd/val": ANY, "sztaki/val": ANY}
ONCE = {"levir/test": BUILDINGS, "dsifn": ANY, "storms": BUILDINGS}
SCORES = "precision {precision:.1%}, recall {recall:.1%}, F1 {f1:.1%}"
GENERATED = {
    "houses and towers": Augment(drawn_buildings=1),
    "white halls": Augment(drawn_buildings=1, white_halls=1),
    "standing buildings": Augment(standing_buildings=1),
    "ragged cloud": Augment(thick_cloud=1, round_cloud=0),
    "round cloud": Augment(thick_cloud=1, round_cloud=1),
    "small cloud": Augment(thick_cloud=1, small_cloud=1),
}
CORPUS_SEED = 2
"""That of the model's corpus, so the same mosaic is held out."""


def cases_of(data: Path, split: str = "all") -> list[Case]:
    found = find_split(data, split)
    return list(scored(found.open(WINDOW, None, found.scenes).each))


def f1(cases: Sequence[Case], masks: Sequence[np.ndarray]) -> str:
    counts = (
        Counts.of(case.footprint.of(mask), *case.footprint.label) for case, mask in zip(cases, masks, strict=True)
    )
    return SCORES.format(**summarise(counts)["accumulated"])


def read(path: Path) -> np.ndarray:
    return np.asarray(Image.open(path))


def report_maps(predictor: Predictor, data: Path, output: Path) -> None:
    """A region lies on change if over half of its pixels do."""
    maps, confidence = output / "maps", output / "confidence"
    before, after = sorted(data.glob("time?")) or (data / "A", data / "B")  # CLCD has the former.
    output.mkdir(parents=True, exist_ok=True)
    summary = predict_files(lambda: predictor, before, after, maps, confidence=confidence)
    answers = [read(file) for file, _ in match_by_name(maps, before)]
    hidden = f"{summary['hidden']['pixels'] / sum(it.size for it in answers):.2%} hidden"
    if not (data / "label").exists():
        print(f"  {sum((it == 255).sum() for it in answers) / sum(it.size for it in answers):.2%} marked; {hidden}")
        return
    print(f"  {SCORES.format(**score_files(maps, data / 'label')['accumulated'])}; {hidden}")
    by_region = []
    for marks, sureness, label in (map(read, files) for files in match_by_name(maps, confidence, data / "label")):
        regions, count = ndimage.label(marks == 255)
        planes = np.atleast_3d(label)[..., 0] > 127, sureness
        by_region.append([ndimage.mean(plane, regions, np.arange(1, count + 1)) for plane in planes])
    shares, sureness = np.concatenate(by_region, axis=1)
    ranked = np.sign(sureness[shares > 0.5, None] - sureness[None, shares <= 0.5])
    auc = f"; confidence has an AUC of {np.mean(ranked + 1) / 2:.3f}" if ranked.size else ""
    print(f"  {np.mean(shares > 0.5):.1%} of {len(shares)} regions lie on change{auc}")


def report_decoys(predictor: Predictor, cases: Sequence[Case]) -> None:
    """Every model is shown the same ones."""
    for decoy in (None, *DECOYS):
        shown = []
        for number, case in enumerate(cases):
            pair, date = case.window.pair.copy(), 0 if decoy in MOVES_GROUND else number % 2
            pair[date] = with_decoy(decoy, np.random.default_rng(number), pair[date]) if decoy else pair[date]
            shown.append(case._replace(window=case.window._replace(pair=pair)))
        print(f"  {decoy or 'none'}: {f1(cases, [it.mask for it in answers_of(predictor, shown, ONE_GRID)])}")


def report_generated(predictor: Predictor, cases: Sequence[Case]) -> None:
    """Unlike a decoy, what is drawn here changes the label, so each view is scored against its own."""
    built = [case.window._replace(kinds=case.window.change * np.int8(BUILT)) for case in cases]
    for name, augment in GENERATED.items():
        views = [augment.view(np.random.default_rng(at), it, WINDOW, on_change=False) for at, it in enumerate(built)]
        shown = [case._replace(window=view) for case, view in zip(cases, views, strict=True)]
        answers = list(answers_of(predictor, shown, ONE_GRID))
        counts = (Counts.of(it.mask, view.change, view.known) for it, view in zip(answers, views, strict=True))
        hidden, cloud = (
            np.stack([np.zeros((WINDOW, WINDOW), bool) if it.hidden is None else it.hidden for it in each])
            for each in (answers, views)
        )
        of_cloud = f", and {hidden[cloud].mean():.1%} of the cloud" if cloud.any() else ""
        scores = SCORES.format(**summarise(counts)["accumulated"])
        print(f"  {name}: {scores}; it hides {hidden[~cloud].mean():.2%} of the clear ground{of_cloud}")


def kinds_against(answer: Prediction, other: np.ndarray) -> Iterator[int]:
    """For each region, 1 if `other` is mostly of its kind there, -1 if of the opposite, and 0 if it has no change."""
    labels, count = ndimage.label(answer.mask)
    yield from (
        np.sign(ndimage.sum_labels(answer.change_types * other, labels, range(1, count + 1))).astype(int).tolist()
    )


def report_traces(name: str, answered: Sequence[tuple[Case, Prediction]]) -> None:
    windows = [case.window._replace(change=it.mask & case.window.known, kinds=it.change_types) for case, it in answered]
    true = np.array([bool(claims.agrees(it.trace, own)) for (_, it), own in zip(answered, windows, strict=True)])
    labelled, marked = np.array([case.window.change.any() for case, _ in answered]), [it.change.any() for it in windows]
    verdicts = [claims.check(it.trace, measure(own)) for (_, it), own in zip(answered, windows, strict=True)]
    false = collections.Counter(claim for each in verdicts for claim, holds in each.items() if not holds)
    print(
        f"  {name}: wholly true in {true[labelled].mean():.1%} of {labelled.sum()} windows labelled as changed, and in "
        f"{true[marked].mean():.1%} of {sum(marked)} marked; false claims: {dict(false)}"
    )
    sentences = map(brief.WHERE.format, PLACES), itertools.starmap(brief.HOW_MUCH.format, brief.RANGES)
    constants = [brief.DENIAL, *map(" ".join, itertools.product(*sentences, brief.KINDS + brief.TONES))]
    print(f"    {sum(it.trace not in constants for _, it in answered)} of {len(answered)} are garbled")
    facts = [measure(own) for own in windows]
    passes = np.array([[all(claims.check(trace, each).values()) for each in facts] for trace in constants])
    print(
        "    the best constant trace: {:.1%} and {:.1%}".format(
            *(passes[:, of].mean(1).max() for of in (labelled, marked))
        )
    )


def report_swap(predictor: Predictor, answered: Sequence[tuple[Case, Prediction]]) -> None:
    cases = [case._replace(window=case.window._replace(pair=case.window.pair[::-1])) for case, _ in answered]
    both = [
        (first, second) for (_, first), second in zip(answered, answers_of(predictor, cases, ONE_GRID), strict=True)
    ]
    iou = sum((one.mask & other.mask).sum() for one, other in both) / sum(
        (one.mask | other.mask).sum() for one, other in both
    )
    kinds = np.array([kind for one, other in both for kind in kinds_against(one, other.change_types)])
    print(f"  with the dates swapped: IoU {iou:.3f}; {np.mean(kinds < 0):.1%} of {len(kinds)} regions swap their kind")


def report_kinds(predictor: Predictor, footprints: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        cases = cases_of(
            Path(build_corpus([Footprints(footprints)], Path(folder, "pairs"), seed=CORPUS_SEED).folder), "val"
        )
    answers = list(answers_of(predictor, cases, ONE_GRID))
    kinds = np.array(
        [kind for case, it in zip(cases, answers, strict=True) for kind in kinds_against(it, case.window.kinds)]
    )
    print(f"pairs from the held-out mosaic: {f1(cases, [answer.mask for answer in answers])}")
    real, right = np.mean(kinds != 0), np.mean(kinds[kinds != 0] > 0)
    print(f"  {real:.1%} of {len(kinds)} regions lie on change; of those, {right:.1%} have the right kind")


def report_speed(predictor: Predictor, cases: Sequence[Case]) -> None:
    """In turns, so that a busy machine slows both alike. The first turn compiles."""
    pairs, peer = np.stack([case.window.pair for case in cases[:32]]), Predictor.load(LEVIR)

    def seconds(model: Predictor) -> float:
        start = time.perf_counter()
        model(pairs)
        return time.perf_counter() - start

    ratios = [seconds(predictor) / seconds(peer) for _ in range(4)][1:]
    print(f"a window takes {np.median(ratios):.2f} times as long as in levir ({min(ratios):.2f} to {max(ratios):.2f})")


def main(data: Path, model: str | None, final: bool, decoys: bool, maps: Path | None) -> None:
    loaded, mesh = load_for_inference(model)
    default, targets = Predictor(loaded, mesh), loaded.policy.settings.targets
    validation: dict[str, list[tuple[Case, Prediction]]] = collections.defaultdict(list)
    for name, target in (VALIDATION | (ONCE if final else {})).items():
        predictor = default.asking(target) if targets else default
        print(f"{name}, {target}:", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            report_maps(predictor, data / name, (maps or Path(scratch)) / name)
        if name in VALIDATION:
            cases = cases_of(data / name)
            answers = list(answers_of(predictor, cases, ONE_GRID))
            print(f"  on one grid, with no registration: {f1(cases, [it.mask for it in answers])}")
            validation[target] += zip(cases, answers, strict=True)
    report_speed(default, [case for case, _ in validation[BUILDINGS]])
    if decoys:
        print("buildings, on validation, with a decoy on one date:")
        report_decoys(default, [case for case, _ in validation[BUILDINGS]])
        print("buildings, on validation, with buildings or thick cloud drawn on:")
        report_generated(default, [case for case, _ in validation[BUILDINGS]])
    print("traces on validation, against their own masks:")
    for name, answered in (validation | {"both": validation[BUILDINGS] + validation[ANY]}).items():
        report_traces(name, answered)
    if targets and targets[0].kinds:
        report_kinds(default, data / "footprints")
        print("buildings, on validation:")
        report_swap(default, validation[BUILDINGS])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model")
    parser.add_argument("--final", action="store_true")
    parser.add_argument("--decoys", action="store_true")
    parser.add_argument("--maps", type=Path, help="a new folder that keeps them")
    main(**vars(parser.parse_args()))
