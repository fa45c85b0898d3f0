"""Whether plain transformers, given a run's export, writes the tokens that quakecd writes from the run itself.

uv run tools/reference/compare_export.py TORCH_PYTHON RUN EXPORT CORPUS [--windows N]

Both decode greedily, with no grammar, on validation windows that hold change.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

from quakecd.data.corpus.tiling import spread
from quakecd.train import load_policy, open_corpus, sample


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("torch_python", "run", "export", "corpus"):
        parser.add_argument(name)
    parser.add_argument("--windows", type=int, default=16)
    options = parser.parse_args()
    changed = [example for example in open_corpus(options.corpus, "val") if example.mask.any()]
    pairs = np.stack([example.pair for example in spread(changed, options.windows)])
    policy, _ = load_policy(options.run)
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
    print(
        f"{sum(same)} of {len(same)} answers are the same, token for token. quakecd's hold "
        f"{samples.token_mask.sum()} tokens, and {samples.masks.any((-2, -1)).sum()} of them mark change."
    )
    sys.exit(not all(same))


if __name__ == "__main__":
    main()
