"""The codec in a training loop of plain JAX: a table of logits learns to spell one mask, from its reward alone.

Sampling under the grammar, parsing and the reward are all inside one `jit`.

python examples/plain_loop.py
"""

import jax
import jax.numpy as jnp
import numpy as np

from quakecd.codec import Automaton, Codec, mask_reward

codec = Codec(32, 64, leaf=16, compact=True, runs=False)
grammar = Automaton(codec)
GROUP = 64
target = np.zeros((32, 64), bool)
target[:16, :16] = target[:, 32:] = True


def sample(logits: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A group of valid answers, and the log-probability of each."""

    def write(state: object, inputs: tuple[jax.Array, jax.Array]) -> tuple[object, tuple[jax.Array, jax.Array]]:
        row, key = inputs
        legal = grammar.legal(state)
        log_probs = jax.nn.log_softmax(jnp.where(legal, row[None], -1e9))
        # Padding, once the mask is closed.
        symbol = jnp.where(legal.any(-1), jax.random.categorical(key, log_probs), 0)
        return grammar.step(state, symbol), (symbol, log_probs[jnp.arange(GROUP), symbol] * legal.any(-1))

    _, (symbols, log_probs) = jax.lax.scan(write, grammar.start((GROUP,)), (logits, jax.random.split(key, len(logits))))
    return symbols.T, log_probs.sum(0)


@jax.jit
def improve(logits: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    def objective(logits: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        symbols, log_probs = sample(logits, key)
        rewards = mask_reward(codec, symbols, target)
        return (log_probs * (rewards - rewards.mean()) / (rewards.std() + 1e-4)).mean(), (symbols, rewards)

    grads, (symbols, rewards) = jax.grad(objective, has_aux=True)(logits)
    return logits + 2 * grads, symbols[rewards.argmax()], rewards.mean()


logits = jnp.zeros((codec.max_length, grammar.legal(grammar.start(())).shape[-1]))
for step in range(101):
    logits, best, reward = improve(logits, jax.random.key(step))
    if step % 25 == 0:
        print(f"step {step:3}  mean reward {reward:.2f}  {codec.to_text(best)}")
