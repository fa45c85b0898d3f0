import functools

import jax
import numpy as np
import optax
import pytest

import toys
from quakecd.train.distributed.sharding import MESH_AXES, batch_sharding, weight_shardings
from quakecd.train.method.grpo import group_advantages
from quakecd.train.method.sft import Examples, answer_loss
from quakecd.train.method.update import Frozen, Room, gradient_of
from quakecd.train.policy.parts import split_policy
from quakecd.train.policy.settings import Decoding
from quakecd.train.stages.grpo import Experience, Grpo, GrpoStep

pytestmark = pytest.mark.slow


@functools.cache
def gradients(kind, sizes):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[: np.prod(sizes)], sizes), MESH_AXES)
    decoding, batch = Decoding(constrained=False), toys.batch(4)
    policy, reference = (toys.policy(decoding, seed=seed) for seed in range(2))
    grammar = policy.grammar(toys.SIDE)
    ids, taught = jax.device_get(toys.targets(grammar, batch))
    graph, weights, rest = split_policy(jax.device_put(policy, weight_shardings(policy, mesh)), ("vision", "decoder"))
    reference = split_policy(jax.device_put(reference, weight_shardings(reference, mesh)), ("vision", "decoder"))[1]

    room = Room(4 // sizes[0] // sizes[1] * ids.shape[-1], ids.shape[-1])
    if kind == "sft":
        examples = Examples(batch, ids, taught / taught.sum(), jax.random.split(jax.random.key(0), 4))
        gradient = functools.partial(
            gradient_of, functools.partial(answer_loss, room=room, leaf_weight=3, batch_size=4)
        )
    else:
        stage, ids, rng = (
            Grpo(batch=4, group=2, learning_rate=1),
            np.stack([ids, ids[::-1]], 1),
            np.random.default_rng(0),
        )
        old = rng.normal(-6, 0.5, ids.shape).astype(np.float32) * (ids != policy.tokens.pad)
        examples = Experience.of(batch.prompt, group_advantages(rng.random((4, 2))), ids, old, ids != policy.tokens.pad)
        gradient = GrpoStep(stage).gradient
    examples = jax.device_put(examples, batch_sharding(mesh))
    with jax.set_mesh(mesh):
        run = jax.jit(lambda weights, frozen, examples: gradient(weights, frozen)(examples))
        return run(weights, Frozen(graph, rest, reference), examples)


@pytest.mark.parametrize(
    "sizes", [*(pytest.param(it, marks=pytest.mark.release) for it in [(4, 1, 1), (1, 4, 1)]), (1, 2, 2)], ids=str
)
@pytest.mark.parametrize("kind", ["sft", "grpo"])
def test_the_mesh_does_not_change_the_gradient(kind, sizes):
    alone, together = gradients(kind, (1, 1, 1)), gradients(kind, sizes)
    assert optax.tree.norm(alone[0]) > 0.1
    keys = together[0]["model"]["language_model"]["layers"]["self_attn"]["k_proj"]["weight"][...]
    assert keys.addressable_shards[0].data.size == keys.size // np.prod(sizes[1:])
    toys.assert_close(jax.device_get(together), jax.device_get(alone), 1e-5)
