"""Times the reading of training windows, with more and more of grain's workers.

uv run tools/benchmark_input.py CORPUS [WORKERS ...]

Each window is turned, recoloured and described by the template, in batches of 16. With 0 workers, a thread reads.
"""

import itertools
import sys
import time

import numpy as np

from quakecd.data.corpus.storage import Corpus
from quakecd.train.distributed.sharding import MeshShape
from quakecd.train.policy.prompt import Prompt
from quakecd.train.training.batches import Tracing, WindowExamples
from quakecd.train.training.data import TrainingData
from quakecd.train.training.reading import read_ahead
from quakecd.train.workflows.recipe import Recipe

WARM_BATCHES, TIMED_BATCHES = 20, 100


def main(folder: str, *counts: str) -> None:
    corpus, recipe = Corpus(folder), Recipe.load("qwen-2b-lora", ["stages.traces.steps=1000"])
    examples = WindowExamples(
        data=TrainingData(corpus=corpus, traces=corpus.read_traces()),
        prompt=lambda entry, images: Prompt(images, np.zeros(170, np.int32), None, np.int32(0)),
        tokenize=lambda text: list(map(len, text.split())),
        stage=(stage := recipe.stages["traces"]),
        augment=recipe.augment,
        policy=recipe.policy,
        seed=(0, 0),
        tracing=Tracing(),
    )
    for workers in map(int, counts or "012"):
        with read_ahead(examples, stage.batch, 0, MeshShape().build(), workers) as batches:
            timed = itertools.islice(batches, WARM_BATCHES + TIMED_BATCHES + 1)
            times = np.array([(time.perf_counter(), time.process_time()) for _ in timed])
        wall, cpu = times[-1] - times[WARM_BATCHES]
        rate = TIMED_BATCHES * stage.batch / wall
        print(f"{workers} workers: {rate:.0f} windows a second, while this process takes {cpu / wall:.2f} of a core")


if __name__ == "__main__":
    main(*sys.argv[1:])
