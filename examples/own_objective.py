"""A new objective in a loop of your own: REINFORCE with a leave-one-out baseline (RLOO). It trains, saves and scores.

python examples/own_objective.py CORPUS OUTPUT [MODEL] [STEPS]
"""

import sys

import jax
import numpy as np
import optax
from flax import nnx

from quakecd.codec import mask_reward
from quakecd.train import load_policy, log_probs, open_corpus, sample, save_policy, score_masks, split_policy

optimizer = optax.adam(2e-5)


def rloo_loss(token_log_probs: jax.Array, rewards: jax.Array) -> jax.Array:
    """Each answer's baseline is the mean reward of the others in its group."""
    baselines = (rewards.sum(-1, keepdims=True) - rewards) / (rewards.shape[-1] - 1)
    return -(token_log_probs.sum(-1) * (rewards - baselines)).mean()


@jax.jit(static_argnames="graph")
def step(graph: nnx.GraphDef, weights: nnx.State, frozen: nnx.State, state: tuple, batch: tuple, seed: int) -> tuple:
    (images, masks), policy = batch, nnx.merge(graph, weights, frozen)
    ids = sample(policy, images, jax.random.key(seed), group=4).ids
    rewards = mask_reward(policy.codec, policy.vocabulary.to_symbols(ids), masks[:, None])
    grads = jax.grad(lambda own: rloo_loss(log_probs(nnx.merge(graph, own, frozen), images, ids), rewards))(weights)
    updates, state = optimizer.update(grads, state)
    return optax.apply_updates(weights, updates), state, rewards.mean()


def stacked(examples: list) -> tuple[np.ndarray, np.ndarray]:
    return np.stack([example.pair for example in examples]), np.stack([example.mask for example in examples])


def main(corpus: str, output: str, model: str = "general", steps: str = "50") -> None:
    (policy, tokenizer), examples, rng = load_policy(model), open_corpus(corpus), np.random.default_rng(0)
    graph, weights, frozen = split_policy(policy, trains=["decoder"])
    state = optimizer.init(weights)
    for number in range(int(steps)):
        batch = stacked([examples[index] for index in rng.choice(len(examples), 4)])
        weights, state, reward = step(graph, weights, frozen, state, batch, number)
        print(f"step {number + 1}: reward {reward:.3f}")
    save_policy(nnx.merge(graph, weights, frozen), tokenizer, output)

    images, masks = stacked(open_corpus(corpus, "val")[:64])
    found = sample(load_policy(output)[0], images).masks[:, 0]
    print(f"F1 of the saved model: {score_masks(found, masks)['accumulated']['f1']:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
