"""The whole product on generated scenes: a corpus, every stage, maps and a report."""

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from quakecd.data.corpus.building import build_corpus
from quakecd.data.corpus.generated import write_scenes
from quakecd.data.io.files import require_unused, staged
from quakecd.data.work import with_progress
from quakecd.eval.card import write_card
from quakecd.eval.report import evaluate_files
from quakecd.train.inference.detector import Detector
from quakecd.train.inference.evaluation import load_method
from quakecd.train.training.monitor import report
from quakecd.train.workflows.recipe import Recipe
from quakecd.train.workflows.train import train

RECIPE = "demo"
SCENES = {"train": 120, "val": 8, "test": 16}
GUIDE = "quakecd-demo.txt"
_CONTENTS = """\
scenes/  generated pairs and their labels, laid out as any data set can be
corpus/  their windows and traces; open card.html
run/     the trained model and its logs
maps/    its change maps and traces for the test scenes
report/  its scores and its best and worst cases; open report.html
"""


def demo(folder: Path, overrides: Iterable[str] = ()) -> dict[str, Any]:
    """Gives the evaluation of the test scenes, and each stage's result. After a stop, the same call goes on."""
    overrides = tuple(overrides)
    window = Recipe.load(RECIPE, overrides).dialect.window
    if not (folder / GUIDE).exists():
        require_unused(folder)
        with staged(folder / GUIDE) as draft:
            draft.write_text(_CONTENTS, encoding="utf-8")
    scenes, corpus, run, maps, pages = (folder / name for name in ("scenes", "corpus", "run", "maps", "report"))

    report("1/5 Generating scenes. Buildings come and go; light, season, noise and a small shift are decoys.")
    if not scenes.exists():
        with staged(scenes) as draft:
            for seed, (split, count) in enumerate(SCENES.items()):
                write_scenes(draft / split, count, seed, seasons=True, track=with_progress)
    report("2/5 Building the corpus.")
    write_card(build_corpus([scenes], corpus, side=window, track=with_progress))
    report("3/5 Training. Each stage is compiled before its first step.")
    trained = train(RECIPE, corpus, run, overrides=overrides)
    report("4/5 Mapping change in scenes that the model has not seen.")
    Detector.load(run).predict(scenes / "test" / "A", scenes / "test" / "B", maps, overwrite=True)
    report("5/5 Writing the report.")
    shutil.rmtree(pages, ignore_errors=True)
    return evaluate_files(corpus, pages, load=lambda: load_method(run), track=with_progress) | trained
