import jax
import jax.numpy as jnp
import numpy as np
import pytest

import toys
from quakecd.codec import Status
from quakecd.train.checkpoints.model_folder import ModelAndTokenizer
from quakecd.train.distributed.sharding import MeshShape
from quakecd.train.inference.predictor import Explainer
from quakecd.train.models import cache
from quakecd.train.models.attention import KeyValues, attend_after, attend_with_cache
from quakecd.train.models.lora import Lora
from quakecd.train.policy.image_attention import attention_weights
from quakecd.train.policy.sampler import generate_after
from quakecd.train.policy.settings import Decoding


def test_the_weights_are_those_that_attention_mixes_values_with():
    rng = np.random.default_rng(0)
    queries = rng.normal(size=(2, 3, 5, 4, 8))
    own, shared = KeyValues(*rng.normal(size=(2, 2, 3, 5, 2, 8))), KeyValues(*rng.normal(size=(2, 2, 7, 2, 8)))
    values = np.concatenate([shared.values[:, None].repeat(3, 1), own.values], axis=2).repeat(2, axis=3)
    mixed = np.einsum("bghqk,bgkhd->bgqhd", jax.jit(attention_weights)(queries, shared.keys, own.keys), values)
    np.testing.assert_allclose(mixed, jax.jit(attend_after)(queries, own, shared), atol=1e-5)


@pytest.mark.slow
def test_a_tokens_map_is_what_the_sampler_attended_to_as_it_chose_that_token(monkeypatch):
    policy, pairs = toys.policy(Decoding(trace_budget=3, mask_budget=24)), toys.batch(1).prompt.images
    answer = Explainer(ModelAndTokenizer(policy, toys.tokenizer(), {}, Lora()), MeshShape().build())(pairs).at(0)
    symbols, tiles, weights, peaks = (field[answer.attention.tiles >= 0] for field in answer.attention)

    visual, steps = np.flatnonzero(policy.prompt(pairs).ids[0] == policy.tokens.image), {}

    def spy(queries, new, earlier, filled, shared):
        """Gives each visual token a channel of its own as its value, so that the result is the weights."""
        marks = shared._replace(values=jnp.zeros_like(shared.values).at[:, visual, :, np.arange(8)].set(1))
        blank = (each._replace(values=0 * each.values) for each in (new, earlier))
        seen = attend_with_cache(queries, *blank, filled, marks)
        jax.debug.callback(lambda step, seen: steps.update({int(step): seen}), filled[0, 0], seen[0, 0, 0])
        return attend_with_cache(queries, new, earlier, filled, shared)

    monkeypatch.setattr(cache, "attend_with_cache", spy)
    grammar = policy.grammar(toys.SIDE)
    ids = np.asarray(
        jax.jit(lambda policy: generate_after(policy, policy.context(policy.prompt(pairs)), grammar).ids[0, 0])(policy)
    )
    jax.effects_barrier()
    opened, closed = (ids.tolist().index(token) for token in policy.tokens.new[:2])
    expected = [np.mean(steps[step], 0)[:8].reshape(2, 4) for step in range(opened + 1, closed + 1)]
    np.testing.assert_allclose(weights, expected, atol=1e-6)
    by_head = np.array([steps[step][:, :8].reshape(-1, 2, 4).sum(1) for step in range(opened + 1, closed + 1)])
    np.testing.assert_array_equal(peaks[:, -1], by_head.argmax(-1))

    assert answer.status == Status.VALID
    assert answer.trace == toys.tokenizer().decode(ids[1 : opened - 1].tolist()).strip()
    assert [policy.tokens.vocabulary.ids[symbol] for symbol in symbols] == ids[opened + 1 : closed + 1].tolist()
    assert (tiles[0], *np.unique(np.sign(np.diff(tiles)))) == (0, 0, 1)
