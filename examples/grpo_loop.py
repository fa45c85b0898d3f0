"""A whole GRPO loop of your own, from quakecd's public functions. Each step is one compiled program.

python examples/grpo_loop.py CORPUS [MODEL] [STEPS]
"""

import sys

import jax
import numpy as np
import optax
from flax import nnx

from quakecd.codec import mask_reward
from quakecd.train import (
    encode_prompts,
    group_advantages,
    grpo_loss,
    load_policy,
    log_probs,
    open_corpus,
    sample,
    score_masks,
    split_policy,
)

PROMPTS, GROUP, TEMPERATURE = 4, 4, 0.7
optimizer = optax.adam(1e-4)


@jax.jit(static_argnames="graph")
def step(
    graph: nnx.GraphDef, weights: nnx.State, state: optax.OptState, fixed: tuple, batch: tuple, key: jax.Array
) -> tuple[nnx.State, optax.OptState, jax.Array]:
    (frozen, start), (prompt, true_masks, known) = fixed, batch
    policy = nnx.merge(graph, weights, frozen)
    samples = sample(policy, prompt, key, group=GROUP, temperature=TEMPERATURE)
    symbols = policy.vocabulary.to_symbols(samples.ids)
    rewards = mask_reward(policy.codec, symbols, true_masks[:, None], known=known[:, None])
    advantages = group_advantages(rewards)

    def log_probs_of(weights: nnx.State) -> jax.Array:
        return log_probs(nnx.merge(graph, weights, frozen), prompt, samples.ids, temperature=TEMPERATURE)

    def loss(weights: nnx.State) -> jax.Array:
        new, reference = log_probs_of(weights), log_probs_of(start)
        return grpo_loss(new, samples.log_probs, advantages, samples.token_mask, reference_log_probs=reference)

    updates, state = optimizer.update(jax.grad(loss)(weights), state)
    return optax.apply_updates(weights, updates), state, rewards.mean()


def main(corpus: str, model: str = "general", steps: str = "100") -> None:
    (policy, tokenizer), examples, rng = load_policy(model), open_corpus(corpus), np.random.default_rng(0)

    def stacked(some: list) -> tuple:
        pairs, masks, known, *asked = zip(*((e.pair, e.mask, e.known, e.prompt, e.target) for e in some), strict=True)
        return encode_prompts(policy, tokenizer, np.stack(pairs), *asked), np.stack(masks), np.stack(known)

    graph, start, frozen = split_policy(policy, trains=["decoder"])
    weights, state = start, optimizer.init(start)
    for number in range(int(steps)):
        batch = stacked([examples[index] for index in rng.choice(len(examples), PROMPTS)])
        weights, state, reward = step(graph, weights, state, (frozen, start), batch, jax.random.key(number))
        print(f"step {number + 1}: reward {reward:.3f}")

    prompt, true_masks, known = stacked(open_corpus(corpus, "val")[:64])
    for name, scored in (("before", start), ("after", weights)):
        masks = sample(nnx.merge(graph, scored, frozen), prompt).masks[:, 0]
        print(f"F1 {name}: {score_masks(masks, true_masks, known)['accumulated']['f1']:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
