"""Whether plain transformers, given an export, writes the tokens that quakecd does.

uv run tools/reference/compare_export.py TORCH_PYTHON EXPORT [--run RUN] [--corpus CORPUS] [--windows N]

Both decode greedily, with no grammar: on generated scenes, or on a corpus's validation windows that hold change.
quakecd reads the run, if one is given. Empty masks would show little, so at least half must mark something.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
from jaxtyping import UInt8

from quakecd.data.corpus.generated import generate_scene
from quakecd.data.corpus.tiling import spread
from quakecd.train import load_policy, open_corpus, sample


def read_pairs(corpus: str | None, count: int) -> UInt8[np.ndarray, "windows 2 side side 3"]:
    if corpus:
        return np.stack([it.pair for it in spread([it for it in open_corpus(corpus, "val") if it.mask.any()], count)])
    return np.array([generate_scene(np.random.default_rng(seed))[:2] for seed in range(count)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("torch_python", "export", "--run", "--corpus"):
        parser.add_argument(name)
    parser.add_argument("--windows", type=int, default=16)
    options = parser.parse_args()
    pairs, (policy, _) = read_pairs(options.corpus, options.windows), load_policy(options.run or options.export)
    with jax.default_matmul_precision("highest"):
        samples = jax.device_get(sample(policy, pairs, constrained=False))
    with tempfile.TemporaryDirectory() as scratch:
        np.save(file := Path(scratch, "arrays.npy"), pairs)
        script = Path(__file__).with_name("generate_export.py")
        subprocess.run(
            [options.torch_python, script, options.export, policy.settings.instructions[0], file], check=True
        )
        theirs = np.load(file)
    ours, pad = samples.ids[:, 0], policy.tokens.pad
    same = [np.array_equal(a[a != pad], b[b != pad]) for a, b in zip(ours, theirs, strict=True)]
    marking = int(samples.masks.any((-2, -1)).sum())
    print(
        f"{sum(same)} of {len(same)} answers are the same, token for token. quakecd's hold "
        f"{samples.token_mask.sum()} tokens, and {marking} of them mark change."
    )
    sys.exit(not all(same) or marking < len(pairs) / 2)


if __name__ == "__main__":
    main()
