"""Where a policy looks in the two images as it writes each token."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from quakecd.train.models.attention import KeyValues, attend
from quakecd.train.models.decoder import Hidden, Layer
from quakecd.train.models.layers import scan_layers
from quakecd.train.policy.policy import Context, Policy


def image_attention(
    policy: Policy, context: Context, answers: Int[Array, "batch group length"], tiles: Int[Array, "batch group length"]
) -> Float[Array, "batch group length 2 tiles"]:
    """The attention on each visual token at the step that chose each token, as a mean over layers and heads."""
    decoder, compute, prefix = policy.model.language_model, policy.model.compute, context.prefix
    is_image = policy.tokens.prompt(context.tiles.shape[2] * context.columns) == policy.tokens.image
    x, positions = policy.teacher_forced(context, answers, tiles)
    angles = decoder.angles(positions)

    def run(x: Hidden, inputs: tuple[Layer, Array, Array]) -> tuple[Hidden, Array]:
        layer, keys, values = inputs

        def mix(queries: Array, new: KeyValues) -> tuple[Array, Array]:
            mixed = attend(queries, new, KeyValues(keys, values), causal=True, kernel=compute.attention)
            return mixed, attention_weights(queries, keys, new.keys).mean(2)[..., np.flatnonzero(is_image)]

        return layer(x, angles, mix)

    _, by_layer = scan_layers(run, x, (decoder.layers, prefix.keys, prefix.values), compute)
    return by_layer.mean(0).reshape(*answers.shape, 2, -1)


def attention_weights(
    queries: Float[Array, "batch group length heads dim"],
    prompt_keys: Float[Array, "batch prompt kv_heads dim"],
    own_keys: Float[Array, "batch group length kv_heads dim"],
) -> Float[Array, "batch group heads length prompt+length"]:
    """The softmax inside `attend`, which does not return it."""
    _, group, length, heads, dim = queries.shape
    keys = jnp.concatenate([prompt_keys[:, None].repeat(group, 1), own_keys], axis=2)
    keys = keys.repeat(heads // keys.shape[3], axis=3)
    scores = jnp.einsum("bgqhd,bgkhd->bghqk", queries, keys, preferred_element_type=jnp.float32) * dim**-0.5
    return jax.nn.softmax(scores, where=np.tri(length, keys.shape[2], prompt_keys.shape[1], bool)[None, None, None])
