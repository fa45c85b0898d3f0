"""Compares llama-server's answers with quakecd's, on validation windows that hold change. `check.sh` runs it."""

import argparse
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int
from PIL import Image

from quakecd.codec import Status
from quakecd.train import open_corpus, score_masks
from quakecd.train.checkpoints.model_folder import ModelAndTokenizer
from quakecd.train.distributed.sharding import MeshShape
from quakecd.train.models.compute import Compute
from quakecd.train.models.packing import Packing
from quakecd.train.policy.next_token import NextToken
from quakecd.train.policy.policy import Policy
from quakecd.train.policy.prompt import Prompt
from quakecd.train.policy.sampler import Samples, generate_after

MANUAL = Path(__file__).parents[2] / "docs" / "serving.md"
NEAR_TIE = 0.1
"""In nats. bfloat16 alone moves a log-probability about as far."""


@jax.jit
def review(
    policy: Policy, prompt: Prompt, served: Int[Array, "1 1 length"]
) -> tuple[Samples, Float[Array, "length"], Float[Array, "length"]]:
    """quakecd's own answer; by how much it prefers another token to each served one; and their log-probabilities."""
    context, grammar = policy.context(prompt), policy.grammar(prompt.side, constrained=True)
    states, next_token = grammar.follow(served), NextToken(policy.model, policy.tokens, 1.0)
    packing = Packing.of(policy.lengths(served), served.shape[-1])
    inputs = policy.teacher_forced(context, served, grammar.tile(states))
    hidden = packing.unpack(policy.model.read(context.prompts, *inputs, packing))
    allowed = grammar.allowed(states)
    gaps = next_token.choose(hidden[0], allowed[0], None).log_prob - next_token.log_probs(hidden, allowed, served)[0]
    free = policy.grammar(prompt.side, constrained=False).allowed(states)  # As the server reports them.
    return generate_after(policy, context, grammar), gaps[0], next_token.log_probs(hidden, free, served)[0, 0]


def main(url: str, export: Path, corpus: Path, windows: int) -> None:
    example: dict[str, Any] = {}
    exec(re.findall(r"```python(.*?)```", MANUAL.read_text(), re.S)[0], example)  # The manual's own client.
    policy = ModelAndTokenizer.load(export, MeshShape().build(), Compute(dtype="float32")).policy
    codec, length = policy.codec, policy.grammar(policy.codec.height).length
    changed = [window for window in open_corpus(corpus, "val") if window.mask.any()]
    rows = []
    for window in changed[:: max(1, len(changed) // windows)][:windows]:
        reply = example["ask"](url, export, [*map(Image.fromarray, window.pair)], policy.settings.instructions[0])
        mask, status = codec.decode(codec.from_text(reply["content"]))
        served = np.pad(reply["tokens"], (0, length - len(reply["tokens"])), constant_values=policy.tokens.pad)
        ours, gaps, log_probs = review(policy, policy.prompt(window.pair[None]), served[None, None])
        reported = np.array([token["logprob"] for token in reply["completion_probabilities"]])
        distances = np.abs(reported - log_probs[: len(reported)])
        gap, differing = float(gaps[: len(reply["tokens"])].max()), int((ours.masks[0, 0] != mask).sum())
        print(
            f"{window.id}: {Status(int(status)).name}, {len(reply['tokens'])} tokens, {int(mask.sum())} px of change, "
            f"{differing} px differ, largest gap {gap:.3f}; log-probabilities, the least {reported.min():.2f}, "
            f"differ by {distances.mean():.4f} on average and {distances.max():.4f} at most",
            flush=True,
        )
        rows.append((mask, ours.masks[0, 0], window.mask, status == Status.VALID and gap < NEAR_TIE, not differing))

    theirs, own, true, agree, same = map(np.array, zip(*rows, strict=True))
    served_f1, own_f1 = (score_masks(masks, true)["accumulated"]["f1"] for masks in (theirs, own))
    print(f"{same.sum()} of {len(rows)} masks are the same. F1 is {served_f1:.3f} served, and {own_f1:.3f} in quakecd.")
    if not agree.all():
        raise SystemExit(f"{(~agree).sum()} answer(s) are not valid, or differ by more than a near-tie.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("export", type=Path)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("windows", type=int, nargs="?", default=8)
    main(**vars(parser.parse_args()))
