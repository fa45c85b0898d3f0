"""Where a policy looks in its images as it writes each token."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from quakecd.train.models.attention import KeyValues, attend_after
from quakecd.train.models.decoder import Hidden, Layer
from quakecd.train.models.layers import scan_layers
from quakecd.train.policy.policy import Context, Policy


def image_attention(
    policy: Policy, context: Context, answers: Int[Array, "batch group length"], tiles: Int[Array, "batch group length"]
) -> tuple[Float[Array, "batch group length images tiles"], Int[Array, "batch group length layers heads"]]:
    """The attention on each visual token at the step that chose each token: its mean, and each head's peak tile."""
    decoder, compute = policy.model.language_model, policy.model.compute
    places, (_, prefix) = policy.image_places(context.tiles), policy.model.prefill(context.prompts)
    x, positions = policy.teacher_forced(context, answers, tiles)
    angles = decoder.angles(positions)

    def run(x: Hidden, inputs: tuple[Layer, Array, Array]) -> tuple[Hidden, tuple[Array, Array]]:
        layer, keys, values = inputs

        def mix(queries: Array, new: KeyValues) -> tuple[Array, tuple[Array, Array]]:
            mixed = attend_after(queries, new, KeyValues(keys, values, prefix.valid))
            by_head = attention_weights(queries, keys, new.keys, prefix.valid)[..., places]
            return mixed, (by_head.mean(2), by_head.sum(-2).argmax(-1))

        return layer(x, angles, mix)

    _, (by_layer, peaks) = scan_layers(run, x, (decoder.layers, prefix.keys, prefix.values), compute)
    return by_layer.mean(0), peaks.transpose(1, 2, 4, 0, 3)


def attention_weights(
    queries: Float[Array, "batch group length heads dim"],
    prompt_keys: Float[Array, "batch prompt kv_heads dim"],
    own_keys: Float[Array, "batch group length kv_heads dim"],
    valid: Bool[Array, "batch prompt"] | None = None,
) -> Float[Array, "batch group heads length prompt+length"]:
    """The softmax inside `attend_after`, which does not return it."""
    _, group, length, heads, dim = queries.shape
    keys = jnp.concatenate([prompt_keys[:, None].repeat(group, 1), own_keys], axis=2)
    keys = keys.repeat(heads // keys.shape[3], axis=3)
    scores = jnp.einsum("bgqhd,bgkhd->bghqk", queries, keys, preferred_element_type=jnp.float32) * dim**-0.5
    visible = jnp.tri(length, keys.shape[2], prompt_keys.shape[1], bool)[None, None, None]
    if valid is not None:
        visible &= jnp.pad(valid, [(0, 0), (0, length)], constant_values=True)[:, None, None, None]
    return jax.nn.softmax(scores, where=visible)
