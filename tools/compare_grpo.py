"""Does GRPO help? A run's SFT policy on validation windows, beside more SFT and GRPO under several seeds.

uv run tools/compare_grpo.py RECIPE RUN CORPUS OUTPUT --sft-steps N [key=value ...]

RECIPE has stages named `traces` and `grpo`, and RUN has run it up to GRPO, or further.
Each try is scored at its last step, so the windows choose no checkpoint. Intervals are 95%, by a paired bootstrap.
"""

import argparse
import itertools
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh

from quakecd.codec import Status
from quakecd.data.corpus.storage import Corpus
from quakecd.train import train
from quakecd.train.checkpoints.model_folder import ModelAndTokenizer
from quakecd.train.distributed.batching import Examples, in_batches
from quakecd.train.distributed.sharding import MeshShape
from quakecd.train.policy.policy import Policy
from quakecd.train.policy.sampler import generate
from quakecd.train.training.data import TrainingData
from quakecd.train.training.validation import WindowBatch, accumulated, outcomes
from quakecd.train.workflows.recipe import Recipe

ROLLOUTS = 4


@jax.jit(static_argnames="temperature")
def _valid_shares(policy: Policy, batch: WindowBatch, key: jax.Array, temperature: float) -> jax.Array:
    samples = generate(policy, batch[0].pair, key=key, group=ROLLOUTS, temperature=temperature, constrained=False)
    return (samples.status == Status.VALID).mean(-1)


def valid_shares(policy: Policy, windows: Examples, mesh: Mesh, temperature: float) -> np.ndarray:
    """Of each window's free rollouts. Every policy gets the same random numbers."""
    keys = map(jax.random.key, itertools.count())
    return in_batches(lambda batch: _valid_shares(policy, batch, next(keys), temperature), windows, mesh)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe")
    for name in ("run", "corpus", "output"):
        parser.add_argument(name, type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--sft-steps", type=int, required=True, help="for the try that goes on with SFT")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_intermixed_args()
    recipe = Recipe.load(arguments.recipe, arguments.overrides)
    if recipe.stages["grpo"].validate_every:
        parser.error("the GRPO stage would choose its checkpoint on the windows that are to judge it")
    [sft] = (arguments.run / "stages").glob("*-traces")

    def go_on(name: str, stage: str, *overrides: str) -> Path:
        skipped = [f"stages.{other}.steps=0" for other in recipe.stages if other != stage]
        settings = [*arguments.overrides, *skipped, *overrides]
        train(arguments.recipe, arguments.corpus, arguments.output / name, init=sft, overrides=settings)
        return arguments.output / name

    seeds = range(recipe.seed, recipe.seed + arguments.seeds)
    longer = go_on(
        "sft",
        "traces",
        f"stages.traces.steps={arguments.sft_steps}",
        f"seed={recipe.seed + 1}",
        "stages.traces.subset=all",
    )
    models = {"SFT": sft, "SFT for longer": longer}
    models |= {f"GRPO, seed {seed}": go_on(f"grpo-{seed}", "grpo", f"seed={seed}") for seed in seeds}

    corpus, mesh = Corpus(arguments.corpus), MeshShape().build()
    data = TrainingData(corpus=corpus, traces={}, most_validation=len(corpus.entries))
    entries = data.validation
    windows, changed = data.windows(entries), np.array([entry.changed > 0 for entry in entries])
    rows, temperature = {}, recipe.stages["grpo"].temperature
    for name, model in models.items():
        policy = ModelAndTokenizer.load(model, mesh).policy
        greedy = outcomes(policy, windows, mesh)
        rows[name] = greedy.reward, accumulated(greedy.counts)["f1"], valid_shares(policy, windows, mesh, temperature)
    rows["GRPO, mean"] = tuple(np.mean(column, 0) for column in zip(*list(rows.values())[2:], strict=True))

    def cell(name: str, column: int, chosen: np.ndarray | slice = slice(None)) -> str:
        values = rows[name][column][chosen]
        gains = values - rows["SFT"][column][chosen]
        low, high = np.percentile(np.random.default_rng(0).choice(gains, (10_000, len(gains))).mean(1), [2.5, 97.5])
        return f"{values.mean():.3f}" + (f" ({low:+.3f} to {high:+.3f})" if gains.any() else "")

    print(
        "| policy | R_q (gain) | R_q on changed windows (gain) | F1 | free rollouts valid (gain) |\n" + "|---" * 5 + "|"
    )
    for name, (_, f1, _) in rows.items():
        print(f"| {name} | {cell(name, 0)} | {cell(name, 0, changed)} | {f1:.3f} | {cell(name, 2)} |")


if __name__ == "__main__":
    main()
