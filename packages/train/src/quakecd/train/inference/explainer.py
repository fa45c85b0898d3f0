"""Where a policy looks in the two images as it writes its mask."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, UInt8

from quakecd.codec import Status
from quakecd.eval.answers import Answer, Explanation, trace_of
from quakecd.train.checkpoints.model_folder import Bundle
from quakecd.train.distributed.batching import in_batches
from quakecd.train.distributed.sharding import MeshShape
from quakecd.train.models.attention import Memory, attend
from quakecd.train.models.decoder import Hidden, Layer
from quakecd.train.models.layers import scan_layers
from quakecd.train.policy.policy import Context, Pairs, Policy
from quakecd.train.policy.sampler import sample


class Explainer:
    """A policy's greedy answers for windows, with the attention of each token that describes a tile."""

    def __init__(self, bundle: Bundle, mesh: Mesh) -> None:
        self._bundle, self._mesh = bundle, mesh
        self.window = bundle.policy.settings.dialect.window

    @classmethod
    def load(cls, model: str | Path) -> "Explainer":
        mesh = MeshShape().build()
        return cls(Bundle.open(model, mesh), mesh)

    def __call__(self, pairs: UInt8[np.ndarray, "windows 2 side side 3"]) -> list[Explanation]:
        policy, explanations = self._bundle.policy, []
        found = in_batches(lambda batch: _explain(policy, batch), pairs, self._mesh)
        for ids, symbols, mask, status, tiles, attention in zip(*found, strict=True):
            spoken = (ids != policy.tokens.pad) & (ids != policy.tokens.end)
            trace = trace_of(str(self._bundle.tokenizer.decode(ids[spoken].tolist())))
            kept = spoken & (tiles >= 0)
            explanations.append(
                Explanation(Answer(mask, Status(status), trace), symbols[kept], tiles[kept], attention[kept])
            )
        return explanations


@jax.jit
def _explain(policy: Policy, pairs: Pairs) -> tuple[Array, ...]:
    context, phases = policy.read(pairs), policy.phases(pairs.shape[2], policy.settings.decoding)
    ids = sample(policy, context, phases).ids
    symbols, tiles = policy.tokens.vocabulary.to_symbols(ids[:, 0]), phases.tile(phases.follow(ids))
    attention = image_attention(policy, context, ids, tiles)
    return ids[:, 0], symbols, *phases.codec.decode(symbols), tiles[:, 0], attention[:, 0]


def image_attention(
    policy: Policy, context: Context, answers: Int[Array, "batch group length"], tiles: Int[Array, "batch group length"]
) -> Float[Array, "batch group length 2 tiles"]:
    """The attention on each visual token at the step that chose each token, as a mean over layers and heads."""
    decoder, compute, prefix = policy.model.language_model, policy.model.compute, context.prefix
    is_image = policy.tokens.prompt(context.sight.tokens.shape[2] * context.columns) == policy.tokens.image
    previous = jnp.roll(answers, 1, axis=-1).at[..., 0].set(policy.tokens.template[-1])
    x, positions = policy.inputs(context, previous, jnp.arange(answers.shape[-1]), tiles)
    angles = decoder.angles(positions)

    def run(x: Hidden, inputs: tuple[Layer, Array, Array]) -> tuple[Hidden, Array]:
        layer, keys, values = inputs

        def mix(queries: Array, new: Memory) -> tuple[Array, Array]:
            mixed = attend(queries, new, Memory(keys, values), causal=True, kernel=compute.attention)
            return mixed, attention_weights(queries, keys, new.keys).mean(2)[..., np.flatnonzero(is_image)]

        return layer(x, angles, mix)

    _, by_layer = scan_layers(run, x, (decoder.layers, prefix.keys, prefix.values), compute)
    return by_layer.mean(0).reshape(*answers.shape, 2, -1)


def attention_weights(
    queries: Float[Array, "batch group length heads dim"],
    prompt_keys: Float[Array, "batch prompt kv_heads dim"],
    own_keys: Float[Array, "batch group length kv_heads dim"],
) -> Float[Array, "batch group heads length prompt+length"]:
    """The softmax that `attend` never shows."""
    _, group, length, heads, dim = queries.shape
    keys = jnp.concatenate([prompt_keys[:, None].repeat(group, 1), own_keys], axis=2)
    keys = keys.repeat(heads // keys.shape[3], axis=3)
    scores = jnp.einsum("bgqhd,bgkhd->bghqk", queries, keys, preferred_element_type=jnp.float32) * dim**-0.5
    return jax.nn.softmax(scores, where=np.tri(length, keys.shape[2], prompt_keys.shape[1], bool)[None, None, None])
