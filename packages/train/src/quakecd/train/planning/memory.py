"""The bytes that a stage holds on one device. Weights are counted; what a step holds for a while is modelled."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

from quakecd.train.distributed.sharding import shards, weight_shardings
from quakecd.train.method.update import Frozen, Learner
from quakecd.train.models.towers.resnet import FINE
from quakecd.train.planning.work import StepShape, Workload
from quakecd.train.policy.policy import Policy

FLOAT32 = 4


class Arguments(NamedTuple):
    """Of a stage's step, but for the random key."""

    learner: Learner
    frozen: Frozen
    batch: Any


def memory_by_part(
    shape: StepShape,
    arguments: Arguments,
    mesh: AbstractMesh,
    *,
    fused: bool,
    gathered: bool,
    unrolled: bool = False,
    kept: int = 0,
) -> dict[str, float]:
    """At the worst length of answers. `fused` says that attention holds no scores, and `kept` is `keep_products`."""
    (trained, optimizer_state), frozen, batch = arguments
    policy: Policy = frozen.model(trained)
    step = _Step(policy, Workload.of(policy, batch.prompt.side), mesh, fused)
    prompts, length = shape.batch / shards("batch", mesh), shape.length(policy)
    parts = {
        "weights": bytes_on_device((trained, frozen.rest), mesh),
        "gradients": 0.0,
        "optimiser": bytes_on_device(optimizer_state, mesh),
        "reference": bytes_on_device(frozen.reference, mesh),
        "reward_model": bytes_on_device(frozen.reward_model, mesh),
        "cache": step.cache(prompts, shape.answers, length, unrolled) if shape.samples else 0.0,
        "activations": step.forward(prompts, shape.answers),
    }
    if shape.trains:
        gradient, at_once = bytes_on_device(trained, mesh), prompts / shape.microbatches
        parts["gradients"] = gradient * (1 + (shape.microbatches > 1))  # Microbatches add a running sum.
        longest_kept = min(max(kept / at_once - step.load.prompt, 0) / max(shape.answers, 1), length)
        parts["activations"] = max(step.backward(shape, at_once, it, kept) for it in (longest_kept, length))
    # Rollouts and validation sample while there are no gradients, so only what the copy needs beyond those counts.
    copy = (
        sampling_bytes(policy, mesh, gathered=gathered, unrolled=unrolled)
        if shape.answers and not shape.traces_only
        else 0
    )
    spare = parts["gradients"] + parts["activations"] - step.forward(prompts, shape.answers)
    # The cache is freed before the update too. By the GPU compiler's peaks, about half of its memory is used again.
    reused = min(parts["cache"], spare) / 2 if shape.trains else 0.0
    return parts | {"cache": parts["cache"] - reused, "sampling_copy": max(0.0, copy - spare + reused)}


def sampling_bytes(policy: Policy, mesh: AbstractMesh, *, gathered: bool, unrolled: bool) -> float:
    """Of the decoder and the head on one device, as the sampler lays them out. 0 if they are used as they are."""
    model, fsdp = policy.model, shards("embed", mesh)
    weights, dtype = (model.language_model, model.lm_head), jnp.dtype(model.compute.dtype)
    if gathered and fsdp > 1:
        return sum(weight.size for weight in jax.tree.leaves(weights)) * dtype.itemsize / shards("heads", mesh)
    copied = {id(weight) for weight in jax.tree.leaves(weights[0].layers) if unrolled}
    cast = sum(weight.size for weight in jax.tree.leaves(weights) if weight.dtype != dtype or id(weight) in copied)
    return cast * dtype.itemsize / shards("heads", mesh) / fsdp


def inference_memory(
    policy: Policy, windows: int, mesh: AbstractMesh, *, fused: bool, unrolled: bool = False
) -> dict[str, float]:
    """For so many windows on each device that has some of the batch."""
    step, length = _Step(policy, Workload.of(policy), mesh, fused), policy.grammar(policy.codec.height).length
    weights = jax.tree.map(lambda weight: jax.ShapeDtypeStruct(weight.shape, policy.model.compute.dtype), policy)
    cache = step.cache(windows, 1, length + length // 4)  # As it doubles, the old keys or values are held too.
    copy, activations = sampling_bytes(weights, mesh, gathered=False, unrolled=unrolled), step.forward(windows, 1)
    if shards("embed", mesh) == 1:  # Then only the prefill needs much, and it is over before those two are made.
        activations = max(0.0, activations - cache - copy)
    return {
        "weights": bytes_on_device(weights, mesh),
        "cache": cache,
        "activations": activations,
        "sampling_copy": copy,
    }


@dataclasses.dataclass(frozen=True)
class _Step:
    policy: Policy
    load: Workload
    mesh: AbstractMesh
    fused: bool

    @property
    def itemsize(self) -> int:
        """The bytes of an activation."""
        return jnp.dtype(self.policy.model.compute.dtype).itemsize

    @property
    def tensor(self) -> int:
        return shards("heads", self.mesh)

    @property
    def patches(self) -> int:
        return self.load.config.vision.patches_per_side(self.load.side) ** 2

    def cache(self, prompts: float, answers: int, length: int, unrolled: bool = False) -> float:
        text, copies = self.load.config.text, answers if unrolled and self.fused else 1
        token = 2 * text.num_hidden_layers * text.num_key_value_heads * text.head_dim * self.itemsize / self.tensor
        return prompts * (copies * self.load.prompt + answers * length) * token

    def forward(self, prompts: float, answers: int) -> float:
        layer = max(self._vision_layer(), self._text_layer(self.load.prompt, self.load.prompt))
        return self._layer_or_head(prompts * layer, prompts * answers)

    def backward(self, shape: StepShape, prompts: float, length: float, kept: int) -> float:
        answers, uses_head = shape.answers, not shape.traces_only
        config, prompt, compute = self.load.config, self.load.prompt, self.policy.model.compute

        def held(depth: int, layer: float, tokens: float, width: int, products: float) -> float:
            """Each layer's input and the `products` that it keeps, or with no rematerialisation all that it made."""
            return depth * (tokens * (width + products) * self.itemsize if compute.remat else layer)

        vision, text, layer, total = config.vision, config.text, self._vision_layer(), 0.0
        if "vision" in shape.trains:
            products = vision.hidden_size + (3 * vision.hidden_size + vision.intermediate_size) / self.tensor
            patches = self.load.images * self.patches
            total += held(vision.depth, layer, patches, 2 * vision.hidden_size, bool(kept) * products)
        if answers:
            heads = (text.num_attention_heads + 2 * text.num_key_value_heads) * text.head_dim
            products, tokens = (
                text.hidden_size + (heads + 2 * text.intermediate_size) / self.tensor,
                prompt + answers * length,
            )
            one = self._text_layer(prompt, prompt) + answers * self._text_layer(length, prompt + length)
            total += held(
                text.num_hidden_layers, one, tokens, text.hidden_size, (prompts * tokens < kept + 1) * products
            )
            layer = max(layer, one)
        scored = min(prompts * answers * length, compute.logit_chunk) if uses_head else 0
        casts = self._cast_layers() if answers and not compute.remat else 0
        return prompts * total + casts + self._layer_or_head(prompts * layer, scored)

    def _cast_layers(self) -> float:
        """Of the decoder's weights that a pass casts, and keeps whole along the FSDP axis for its backward pass."""
        weights = jax.tree.leaves(self.policy.model.language_model.layers)
        cast = sum(weight.size for weight in weights if weight.dtype.itemsize != self.itemsize)
        return cast * self.itemsize / self.tensor

    def _layer_or_head(self, layer: float, scored_tokens: float) -> float:
        """A layer and the head run at different times, each with its weights whole along the FSDP axis, and cast."""
        text, decoder = self.load.config.text, self.policy.model.language_model
        weights = sum(math.prod(weight.shape[1:]) for weight in jax.tree.leaves(decoder.layers))
        is_copied = shards("embed", self.mesh) > 1 or decoder.embed_tokens.weight.dtype.itemsize != self.itemsize
        head = (3 * scored_tokens + 2 * is_copied * text.hidden_size) * text.vocab_size
        return max(layer + 2 * weights * FLOAT32 / self.tensor, head * FLOAT32 / self.tensor)

    def _text_layer(self, tokens: float, keys: float) -> float:
        text = self.load.config.text
        heads = (text.num_attention_heads + text.num_key_value_heads) * text.head_dim
        split = (5 * heads + 5 * text.intermediate_size) * self.itemsize + self._scores(text.num_attention_heads, keys)
        whole = 6 * text.hidden_size * self.itemsize
        if self.itemsize < FLOAT32 and not self.policy.model.compute.remat:  # Norms keep their inputs in float32.
            whole, split = whole + 2 * text.hidden_size * FLOAT32, split + text.qk_norm * heads * FLOAT32
        return tokens * (whole + split / self.tensor)

    def _vision_layer(self) -> float:
        if self.load.tower:  # Its largest arrays are the input and the output of the stem's pooling.
            return self.load.images * (self.load.side // 2) ** 2 * 1.25 * FINE * self.itemsize
        vision, patches = self.load.config.vision, self.patches
        numbers = 6 * vision.hidden_size + 5 * vision.intermediate_size
        split = numbers * self.itemsize + self._scores(vision.num_heads, patches)
        return self.load.images * patches * (8 * vision.hidden_size * self.itemsize + split / self.tensor)

    def _scores(self, heads: int, keys: float) -> float:
        return 0 if self.fused else 1.5 * heads * keys * FLOAT32


def bytes_on_device(tree: Any, mesh: AbstractMesh) -> float:
    arrays = zip(jax.tree.leaves(tree), jax.tree.leaves(weight_shardings(tree, mesh)), strict=True)
    return sum(math.prod(sharding.shard_shape(array.shape)) * array.dtype.itemsize for array, sharding in arrays)
