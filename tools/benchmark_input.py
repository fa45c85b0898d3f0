"""Times the reading of training windows, with more and more of grain's workers.

uv run tools/benchmark_input.py CORPUS [WORKERS ...]

Each window is turned, recoloured and described by the template, in batches of 16. With 0 workers, a thread reads.
They take turns, so that a busy machine slows all alike, and the medians are given.
"""

import contextlib
import itertools
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import psutil
from jaxtyping import Float

from quakecd.data.corpus.storage import Corpus
from quakecd.train.distributed.sharding import MeshShape
from quakecd.train.policy.prompt import Prompt
from quakecd.train.training.batches import Tracing, WindowExamples
from quakecd.train.training.data import TrainingData
from quakecd.train.training.reading import read_ahead
from quakecd.train.workflows.recipe import Recipe

TURNS, WARM_BATCHES, TIMED_BATCHES = 5, 4, 40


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
    with contextlib.ExitStack() as stack:
        mesh, numbers = MeshShape().build(), map(int, counts or "012")
        readers = {it: stack.enter_context(read_ahead(examples, stage.batch, 0, mesh, it)) for it in numbers}
        turns = np.array(
            [[seconds(batches, WARM_BATCHES + 2 * it) for it, batches in readers.items()] for _ in range(TURNS)]
        )
    for workers, (wall, own, workers_cpu) in zip(readers, np.median(turns, axis=0), strict=True):
        rate = TIMED_BATCHES * stage.batch / wall
        cores = f"{workers_cpu / wall:.2f} cores for them and {own / wall:.2f} for this process"
        print(f"{workers} workers: {rate:.0f} windows a second, with {cores}")


def seconds(batches: Iterator[Any], warm: int) -> Float[np.ndarray, "3"]:
    """Of the clock, this process and its workers. The `warm` batches do not count, since they were read ahead."""
    timed = itertools.islice(batches, warm + TIMED_BATCHES + 1)
    workers = psutil.Process().children()
    times = np.array(
        [(time.perf_counter(), time.process_time(), sum(sum(it.cpu_times()[:2]) for it in workers)) for _ in timed]
    )
    return times[-1] - times[warm]


if __name__ == "__main__":
    main(*sys.argv[1:])
