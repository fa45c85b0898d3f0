"""What does GRPO gain? Trains from the shipped model with several rewards and seeds, beside SFT for the same time.

uv run tools/compare_grpo.py CORPUS OUTPUT [--half even] [--only ARM ...] [--seeds N ...] [key=value ...]

Settings are chosen on the even validation windows, and reported on the odd. Each run is scored at its last step, and
one that is in OUTPUT already is not trained again. Intervals are 95%, by a paired bootstrap over windows.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from quakecd.data.corpus.storage import Corpus
from quakecd.eval.metrics import interval, resampled, scores_of
from quakecd.train import Recipe, train
from quakecd.train.checkpoints.model_folder import ModelAndTokenizer
from quakecd.train.distributed.sharding import MeshShape
from quakecd.train.models.hub import SHIPPED, locate
from quakecd.train.training.data import TrainingData
from quakecd.train.training.validation import changed_agreements, outcomes

COLUMNS = ("agreement", "R_q", "precision", "recall", "F1")
CONTRASTS = (("agreement", "sft"), ("recall", "precision"), ("mu-0.1", "mu-0"))
SCORER = Path(__file__).with_name("scorer.toml")

type Terms = Float[np.ndarray, "*batch 7"]
"""What adds up over windows: hits, false alarms, misses, agreement, windows with change, R_q, and windows."""


def arms(output: Path) -> dict[str, Recipe]:
    """On a CPU, `sft` takes as long as `agreement`, and `short-sft` as long as `recall` or `precision`."""

    def grpo(recipe: Recipe, *keys: str) -> Recipe:
        return recipe.override(*(f"stages.grpo.{key}" for key in keys))

    agree = Recipe.load("agree", ["validation_tiles=1", "stages.grpo.microbatches=4"])  # Quicker on a CPU.
    sft = Recipe.load("tune", ["validation_tiles=1", "augment.jitter=0", "stages.traces.focus=0.8"])
    mask_only = grpo(agree, "agreement=0", "steps=60")
    on_crops = grpo(mask_only.override("decoding.trace_budget=0"), "crop=128", "batch=8", "focus=0.5", "loss_type=grpo")
    on_crops = grpo(on_crops, "trains=['vision', 'decoder']", "optimizer=adamw", "learning_rate=1e-4")
    return {
        "agreement": agree,
        "sft": sft.override("stages.traces.steps=400"),
        "recall": on_crops,
        "precision": grpo(on_crops, "alpha=0.7", "beta=0.3"),
        "short-sft": sft.override("stages.traces.steps=180"),
        "mu-0": mask_only,
        "mu-0.1": grpo(mask_only, "mu=0.1").replace(base=str(output / "scorer")),
    }


def window_terms(model: Path, windows: Any) -> Terms:
    mesh = MeshShape().build()
    loaded = ModelAndTokenizer.load(model, mesh)
    found = outcomes(loaded.policy, windows, mesh)
    counts = np.asarray(found.counts)
    changed, agreement = counts[:, 0] + counts[:, 2] > 0, np.zeros(len(counts))
    agreement[changed] = changed_agreements(found, windows, loaded.detokenize)
    return np.column_stack([counts, agreement, changed, found.reward, np.ones(len(counts))])


def scores(sums: Terms) -> Float[np.ndarray, "*batch 5"]:
    means = sums[..., [3, 5]] / sums[..., [4, 6]]
    return np.concatenate([means, scores_of(sums[..., :3])[..., :3]], axis=-1)


def mean_scores(runs: list[Terms]) -> tuple[Float[np.ndarray, "5"], Float[np.ndarray, "resamples 5"]]:
    """The mean over seeds, and the same on each resample of the windows. All arms get the same resamples."""
    by_window = np.stack(runs, axis=1)
    return scores(by_window.sum(0)).mean(0), scores(resampled(by_window)).mean(1)


def difference(first: list[Terms], second: list[Terms]) -> list[str]:
    gains, draws = (ours - theirs for ours, theirs in zip(mean_scores(first), mean_scores(second), strict=True))
    return [
        f"{gain:+.3f} ({low:+.3f} to {high:+.3f})" for gain, (low, high) in zip(gains, interval(draws), strict=True)
    ]


def print_table(heading: list[str], rows: list[list[str]]) -> None:
    print("", *(f"| {' | '.join(row)} |" for row in [heading, ["---"] * len(heading), *rows]), sep="\n")


def report(terms: dict[str, list[Terms]], seconds: dict[str, list[float]]) -> None:
    def cells(runs: list[Terms]) -> list[str]:
        by_seed = scores(np.sum(runs, axis=1)).T
        return [f"{of.mean():.3f}" + f" ({of.min():.3f} to {of.max():.3f})" * (len(runs) > 1) for of in by_seed]

    rows = [[arm, *cells(runs), f"{np.mean(seconds.get(arm, 0)):.0f}"] for arm, runs in terms.items()]
    print_table(["mean, and the range of the seeds", *COLUMNS, "seconds"], rows)
    pairs = [*((arm, SHIPPED) for arm in terms if arm != SHIPPED), *(pair for pair in CONTRASTS if {*pair} <= {*terms})]
    rows = [[f"{first} less {second}", *difference(terms[first], terms[second])] for first, second in pairs]
    print_table(["difference, and its interval", *COLUMNS], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--half", choices=["even", "odd"], default="odd")
    parser.add_argument("--only", action="append", choices=arms(Path()), metavar="ARM")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    options = parser.parse_intermixed_args()

    data = TrainingData(corpus=Corpus(options.corpus), traces={})
    windows = data.windows(data.validation[options.half == "odd" :: 2])
    terms, seconds = {SHIPPED: [window_terms(locate(SHIPPED), windows)]}, {}
    for arm, recipe in arms(options.output).items():
        if arm not in (options.only or [arm]):
            continue
        if recipe.base != SHIPPED:
            train(SCORER, options.corpus, recipe.base)
        for seed in options.seeds:
            run, overrides = options.output / f"{arm}-{seed}", [f"seed={seed}", *options.overrides]
            [result] = train(recipe, options.corpus, run, overrides=overrides)["stages"].values()
            terms.setdefault(arm, []).append(window_terms(run, windows))
            seconds.setdefault(arm, []).append(result["seconds"])
    report(terms, seconds)


if __name__ == "__main__":
    main()
