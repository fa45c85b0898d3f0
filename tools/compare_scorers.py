"""Can a reward model rank the shipped model's rollouts? Trains one on each kind of preference, beside an oracle.

uv run tools/compare_scorers.py CORPUS OUTPUT

The oracle knows the label, and prefers the trace whose claims are truer of it; a tie counts half. Where it is at
chance, the traces' words do not tell the best rollout from the worst. The pairs are of the validation windows.
"""

import argparse
from pathlib import Path

import numpy as np

from quakecd.data.corpus.storage import Corpus
from quakecd.data.traces.claims import agreement_of
from quakecd.train import train
from quakecd.train.checkpoints.preference_set import read_preferences

RECIPE = Path(__file__).with_name("scorer.toml")
SCORES = ("accuracy/best>worst", "accuracy/truth>negative", "accuracy_on_other_images/truth>negative")


def oracle_verdicts(corpus: Corpus, run: Path) -> list[float]:
    entries, verdicts = {entry.id: entry for entry in corpus.entries}, []
    for pair in read_preferences(next(run.glob("stages/*/preferences.jsonl")))[1]:
        if (pair.split, pair.kind) == ("val", "best>worst"):
            label = corpus.window(entries[pair.tile])
            best, worst = (agreement_of(text, label, label.change.any()) for text in (pair.chosen, pair.rejected))
            verdicts.append((1 + np.sign(best - worst)) / 2)
    return verdicts


def main(corpus: Path, output: Path) -> None:
    rows = [["ranked by", "pairs", "the oracle", *SCORES], ["---"] * 6]
    for rank_by, run in (("iou", output / "scorer-iou"), ("claims", output / "scorer")):
        scores = train(RECIPE, corpus, run, overrides=[f"stages.preferences.rank_by={rank_by}"])["stages"]["reward"]
        verdicts = oracle_verdicts(Corpus(corpus), run)
        shares = [np.mean(verdicts), *(scores[name] for name in SCORES)]
        rows.append([rank_by, str(len(verdicts)), *(f"{share:.3f}" for share in shares)])
    print(*(f"| {' | '.join(row)} |" for row in rows), sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("output", type=Path)
    main(**vars(parser.parse_args()))
