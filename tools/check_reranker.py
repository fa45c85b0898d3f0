"""How often a reranker prefers a true trace to a falsified one, on windows with change in one split of a corpus.

    uv run tools/check_reranker.py CORPUS MODEL... [--split val] [--windows 100]

The reference, the true trace and the false one are each worded at random, and the true one never as the reference is.
"""

import argparse
import itertools

import numpy as np

from quakecd.data.corpus.storage import Corpus
from quakecd.data.corpus.tiling import spread
from quakecd.data.traces.template import contradict, describe, measure
from quakecd.eval.reranker import Reranker


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--split", default="val")
    parser.add_argument("--windows", type=int, default=100)
    arguments = parser.parse_args()

    corpus, rng, cases = Corpus(arguments.corpus), np.random.default_rng(0), []
    for entry in spread([it for it in corpus.entries if it.split == arguments.split and it.changed], arguments.windows):
        facts = measure(corpus.window(entry))
        wordings = (describe(facts, rng) for _ in itertools.count())
        reference = next(wordings)
        true = next(itertools.filterfalse(reference.__eq__, wordings))
        cases.append((reference, true, describe(contradict(facts, corpus.side, rng), rng)))
    references, trues, falses = zip(*cases, strict=True)
    for model in arguments.models:
        rerank = Reranker(model)
        right = rerank(references, trues) > rerank(references, falses)
        print(f"{model}: {right.sum()} of {len(right)}")


if __name__ == "__main__":
    main()
