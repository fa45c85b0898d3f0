"""Times the mask reward against the plain recursive decoder of the tests, on the same answers, in turns.

uv run tools/benchmark_reward.py FOLDER     # 256 px masks, searched recursively
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from quakecd.codec import Codec, leaf_reward, mask_reward
from quakecd.data.labels import read_label
from quakecd.data.sources import find_labels

sys.path.insert(0, str(Path(__file__).parents[1] / "packages" / "codec" / "tests"))
import plain_codec


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(work())
    return time.perf_counter() - start


def compare(name: str, ours: Callable[[], jax.Array], plain: Callable[[], np.ndarray], repeats: int) -> None:
    first_call = seconds(ours)
    np.testing.assert_allclose(ours(), plain(), atol=1e-6)
    times = [(seconds(ours), seconds(plain)) for _ in range(repeats)]
    our_time, plain_time = (statistics.median(column) for column in zip(*times, strict=True))
    ratios = [theirs / mine for mine, theirs in times]
    print(
        f"{name}: {our_time * 1e3:.1f} ms against {plain_time * 1e3:.0f} ms, {plain_time / our_time:.1f} x "
        f"({min(ratios):.1f} to {max(ratios):.1f}); first call {first_call:.1f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--answers", type=int, default=4096)
    parser.add_argument("--repeats", type=int, default=9)
    arguments = parser.parse_args()

    paths = find_labels(arguments.folder)
    chosen = np.random.default_rng(0).choice(len(paths), arguments.answers, replace=len(paths) < arguments.answers)
    masks = np.stack([read_label(paths[index]).change for index in chosen])
    codec = Codec(*masks.shape[1:])
    encoded = np.asarray(codec.encode(masks))
    lengths = (encoded != 0).sum(-1)
    print(f"{len(masks)} answers of {lengths.mean():.0f} symbols on average, {lengths.max()} at most")

    # Each side gets its inputs in the form that suits it. The truth is the answer's own mask, a little displaced.
    truths = np.roll(masks, 3, axis=-1)
    counts = np.asarray(codec.leaf_counts(truths))
    lists = [answer[:length].tolist() for answer, length in zip(encoded, lengths, strict=True)]
    answers, device_truths, device_counts = jax.device_put((encoded[:, : lengths.max()], truths, counts))
    compare(
        "mask_reward",
        lambda: mask_reward(codec, answers, device_truths),
        lambda: np.array([plain_codec.mask_reward(codec, *pair) for pair in zip(lists, truths, strict=True)]),
        arguments.repeats,
    )
    compare(
        "leaf_reward",
        lambda: leaf_reward(codec, answers, device_counts),
        lambda: np.array([plain_codec.leaf_reward(codec, *pair) for pair in zip(lists, counts, strict=True)]),
        arguments.repeats,
    )


if __name__ == "__main__":
    main()
