"""Does GRPO help? A run's SFT policy on validation tiles, beside more SFT and GRPO under several seeds.

uv run tools/compare_grpo.py RUN CORPUS OUTPUT --sft-steps N [key=value ...]

RUN is a finished run whose recipe has stages named `traces` and `grpo`. Each try is scored at its last step, so the
tiles choose no checkpoint. Intervals are 95%, by a paired bootstrap over tiles.
"""

import argparse
from pathlib import Path

import jax
import numpy as np

from quakecd.data.corpus.storage import Corpus
from quakecd.train import train
from quakecd.train.pipeline.recipe import load_recipe
from quakecd.train.policy.bundle import Bundle
from quakecd.train.runtime.validation import outcomes, tiles_of, validation_entries
from quakecd.train.sharding import MeshShape


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("run", "corpus", "output"):
        parser.add_argument(name, type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--sft-steps", type=int, required=True, help="for the try that goes on with SFT")
    parser.add_argument("--seeds", type=int, default=3, help="the run's own GRPO stage counts as the first")
    arguments = parser.parse_intermixed_args()
    recipe = load_recipe(arguments.run / "recipe.toml")
    if recipe.stages["grpo"].validate_every:
        parser.error("the run's GRPO stage chose its checkpoint on the tiles that are to judge it")
    [sft] = (arguments.run / "stages").glob("*-traces")

    def go_on(name: str, stage: str, *overrides: str) -> Path:
        skipped = [f"stages.{other}.steps=0" for other in recipe.stages if other != stage]
        settings = [*skipped, *overrides, *arguments.overrides]
        train(arguments.run / "recipe.toml", arguments.corpus, arguments.output / name, init=sft, overrides=settings)
        return arguments.output / name

    seeds = range(recipe.seed + 1, recipe.seed + arguments.seeds)
    longer = go_on(
        "sft",
        "traces",
        f"stages.traces.steps={arguments.sft_steps}",
        f"seed={recipe.seed + 1}",
        "stages.traces.subset=all",
    )
    models = {"SFT": sft, "SFT for longer": longer, f"GRPO, seed {recipe.seed}": arguments.run}
    models |= {f"GRPO, seed {seed}": go_on(f"grpo-{seed}", "grpo", f"seed={seed}") for seed in seeds}

    corpus, mesh = Corpus(arguments.corpus), MeshShape().build()
    entries = validation_entries(corpus, len(corpus.entries))
    tiles, changed = tiles_of(corpus, entries), np.array([entry.changed > 0 for entry in entries])
    rows = {}
    for name, model in models.items():
        policy = Bundle.load(model, mesh).policy
        greedy = outcomes(policy, tiles, mesh, policy.settings.decoding)
        free = outcomes(policy, tiles, mesh, policy.settings.decoding.held(False), jax.random.key(0))
        rows[name] = greedy.reward, greedy.scores()["f1"], free.scores()["valid_share"]
    rows["GRPO, mean"] = tuple(np.mean(column, 0) for column in zip(*list(rows.values())[2:], strict=True))

    def cell(rewards: np.ndarray, chosen: np.ndarray) -> str:
        gains = (rewards - rows["SFT"][0])[chosen]
        low, high = np.percentile(np.random.default_rng(0).choice(gains, (10_000, len(gains))).mean(1), [2.5, 97.5])
        return f"{rewards[chosen].mean():.3f}" + (f" ({low:+.3f} to {high:+.3f})" if gains.any() else "")

    print("| policy | R_q (gain) | R_q on changed tiles (gain) | F1 | free rollouts valid |\n|---|---|---|---|---|")
    for name, (rewards, f1, valid) in rows.items():
        print(f"| {name} | {cell(rewards, changed | True)} | {cell(rewards, changed)} | {f1:.3f} | {valid:.1%} |")


if __name__ == "__main__":
    main()
