"""How far the trainer's log-probabilities lie from the sampler's own, in each precision. GRPO's ratio holds that gap.

uv run tools/sampler_gap.py RUN CORPUS
"""

import sys

import jax
import numpy as np

from quakecd.data.corpus.tiling import spread
from quakecd.train import load_policy, log_probs, open_corpus, sample
from quakecd.train.models.compute import Compute

PROMPTS, GROUP, CLIP = 4, 4, 0.2


def main(run: str, corpus: str) -> None:
    changed = [example for example in open_corpus(corpus, "val") if example.mask.any()]
    pairs, (policy, _) = np.stack([example.pair for example in spread(changed, PROMPTS)]), load_policy(run)
    for dtype, precision in (("float32", "highest"), ("bfloat16", "default")):
        policy.model.compute = Compute(dtype=dtype)
        with jax.default_matmul_precision(precision):
            samples = sample(policy, pairs, jax.random.key(0), group=GROUP)
            gaps = np.asarray(log_probs(policy, pairs, samples.ids) - samples.log_probs)[samples.token_mask]
        clipped = (abs(np.expm1(gaps)) > CLIP).sum()
        print(f"{dtype}: the gap is {abs(gaps).mean():.1e} on average and {abs(gaps).max():.1e} at most.", end=" ")
        print(f"{clipped} of {len(gaps)} tokens lie outside a ratio clip of {CLIP}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
