"""A new objective in a loop of your own: REINFORCE with a leave-one-out baseline (RLOO). It trains, saves and scores.

python examples/own_objective.py CORPUS OUTPUT [MODEL] [STEPS]
"""

import sys

import jax
import numpy as np
import optax
from flax import nnx

from quakecd import train
from quakecd.codec import mask_reward

optimizer = optax.adam(2e-5)


def rloo_loss(log_probs: jax.Array, rewards: jax.Array) -> jax.Array:
    """Each answer's baseline is the mean reward of the others in its group."""
    baselines = (rewards.sum(-1, keepdims=True) - rewards) / (rewards.shape[-1] - 1)
    return -(log_probs.sum(-1) * (rewards - baselines)).mean()


@jax.jit(static_argnames="graph")
def step(graph: nnx.GraphDef, weights: nnx.State, frozen: nnx.State, state: tuple, batch: tuple, seed: int) -> tuple:
    (prompt, masks, known), policy = batch, nnx.merge(graph, weights, frozen)
    ids = train.sample(policy, prompt, jax.random.key(seed), group=4).ids
    rewards = mask_reward(policy.codec, policy.vocabulary.to_symbols(ids), masks[:, None], known=known[:, None])
    grads = jax.grad(lambda it: rloo_loss(train.log_probs(nnx.merge(graph, it, frozen), prompt, ids), rewards))(weights)
    updates, state = optimizer.update(grads, state)
    return optax.apply_updates(weights, updates), state, rewards.mean()


def main(corpus: str, output: str, model: str = "general", steps: str = "50") -> None:
    (policy, tokenizer), examples, rng = train.load_policy(model), train.open_corpus(corpus), np.random.default_rng(0)

    def stacked(some: list) -> tuple:
        pairs, masks, known, *asked = zip(*((e.pair, e.mask, e.known, e.prompt, e.target) for e in some), strict=True)
        return train.encode_prompts(policy, tokenizer, np.stack(pairs), *asked), np.stack(masks), np.stack(known)

    graph, weights, frozen = train.split_policy(policy, trains=["decoder"])
    state = optimizer.init(weights)
    for number in range(int(steps)):
        batch = stacked([examples[index] for index in rng.choice(len(examples), 4)])
        weights, state, reward = step(graph, weights, frozen, state, batch, number)
        print(f"step {number + 1}: reward {reward:.3f}")
    train.save_policy(nnx.merge(graph, weights, frozen), tokenizer, output)

    prompt, masks, known = stacked(train.open_corpus(corpus, "val")[:64])
    found = train.sample(train.load_policy(output)[0], prompt).masks[:, 0]
    print(f"F1 of the saved model: {train.score_masks(found, masks, known)['accumulated']['f1']:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
