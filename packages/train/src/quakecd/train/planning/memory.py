"""The bytes that a stage holds on one device. Weights are counted; what a step holds for a while is modelled."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

from quakecd.train.distributed.sharding import shards, weight_shardings
from quakecd.train.method.grpo import Grpo
from quakecd.train.method.leaves import Leaves
from quakecd.train.method.preferences import RANKS, Preferences
from quakecd.train.method.reward_model import Reward
from quakecd.train.method.stage import Training
from quakecd.train.method.workload import Workload
from quakecd.train.models.qwen3_vl.config import PATCH
from quakecd.train.models.towers.resnet import FINE
from quakecd.train.policy.policy import Policy
from quakecd.train.workflows.recipe import STAGES
from quakecd.train.workflows.stand_ins import Arguments

FLOAT32 = 4


def memory_by_part(stage: STAGES, arguments: Arguments, mesh: AbstractMesh, *, fused: bool) -> dict[str, float]:
    """With every answer as long as its budgets. `fused` says that attention holds no scores."""
    (trained, optimizer_state), frozen, batch = arguments
    model: Policy = frozen.model(trained)
    step = _Step(model, Workload.of(model, batch.pairs.shape[2]), mesh, fused)
    prompts, (answers, length) = stage.batch / shards("batch", mesh), answer_shape(stage, model, step.load.side)
    parts = {
        "weights": _bytes((trained, frozen.rest), mesh),
        "gradients": 0.0,
        "optimiser": _bytes(optimizer_state, mesh),
        "reference": _bytes(frozen.reference, mesh),
        "reward_model": _bytes(frozen.reward_model, mesh),
        "cache": step.cache(prompts, answers, length) if isinstance(stage, Grpo | Preferences) else 0.0,
        "activations": step.forward(prompts, answers),
    }
    if isinstance(stage, Training):
        # The prompt's pass and the answers' each give a gradient, and microbatches add a running sum.
        parts["gradients"] = _bytes(trained, mesh) * (2 + (stage.microbatches > 1))
        parts["activations"] = step.backward(stage, prompts / stage.microbatches, answers, length)
    return parts


def answer_shape(stage: STAGES, model: Policy, side: int) -> tuple[int, int]:
    """How many answers follow a prompt, and how long they can be."""
    if isinstance(stage, Leaves):
        return 0, 0
    if isinstance(stage, Reward):
        return len(RANKS), model.settings.decoding.trace_budget + 3
    answers = stage.group if isinstance(stage, Grpo) else stage.rollouts if isinstance(stage, Preferences) else 1
    return answers, model.phases(side, model.settings.decoding).length


@dataclasses.dataclass(frozen=True)
class _Step:
    model: Policy
    load: Workload
    mesh: AbstractMesh
    fused: bool

    @property
    def number(self) -> int:
        """The bytes of an activation."""
        return jnp.dtype(self.model.model.compute.dtype).itemsize

    @property
    def tensor(self) -> int:
        return shards("heads", self.mesh)

    def cache(self, prompts: float, answers: int, length: int) -> float:
        text = self.load.config.text
        token = 2 * text.num_hidden_layers * text.num_key_value_heads * text.head_dim * self.number / self.tensor
        return prompts * (self.load.prompt + answers * length) * token

    def forward(self, prompts: float, answers: int) -> float:
        layer = max(self._vision_layer(), self._text_layer(self.load.prompt, self.load.prompt))
        return self._layer_or_head(prompts * layer, prompts * answers)

    def backward(self, stage: Training, prompts: float, answers: int, length: int) -> float:
        config, prompt, compute = self.load.config, self.load.prompt, self.model.model.compute

        def kept(depth: int, layer: float, residual: float) -> float:
            """Each layer's input, or with no rematerialisation all that each one made."""
            return depth * (residual * self.number if compute.remat else layer)

        layer, residual = self._vision_layer(), 4 * (self.load.side // PATCH) ** 2 * config.vision.hidden_size
        total = kept(config.vision.depth, layer, residual) if "vision" in stage.trains else 0
        if answers:
            text = self._text_layer(prompt, prompt) + answers * self._text_layer(length, prompt + length)
            residual = (prompt + answers * length) * config.text.hidden_size
            total += kept(config.text.num_hidden_layers, text, residual) + 2 * self.cache(1, 0, 0)
            layer = max(layer, text)
        scored = 0 if isinstance(stage, Reward) else min(prompts * answers * length, compute.logit_chunk)
        return prompts * total + self._layer_or_head(prompts * layer * (1 + compute.remat), scored)

    def _layer_or_head(self, layer: float, scored_tokens: float) -> float:
        """They are at work at different times, each with its weights whole along the FSDP axis, and cast."""
        text, decoder = self.load.config.text, self.model.model.language_model
        weights = sum(math.prod(weight.shape[1:]) for weight in jax.tree.leaves(decoder.layers))
        is_copied = shards("embed", self.mesh) > 1 or decoder.embed_tokens.weight.dtype.itemsize != self.number
        head = (3 * scored_tokens + 2 * is_copied * text.hidden_size) * text.vocab_size
        return max(layer + 2 * weights * FLOAT32 / self.tensor, head * FLOAT32 / self.tensor)

    def _text_layer(self, tokens: float, keys: float) -> float:
        text = self.load.config.text
        heads = (text.num_attention_heads + text.num_key_value_heads) * text.head_dim
        split = (5 * heads + 5 * text.intermediate_size) * self.number + self._scores(text.num_attention_heads, keys)
        return tokens * (6 * text.hidden_size * self.number + split / self.tensor)

    def _vision_layer(self) -> float:
        if self.load.tower:  # Its largest arrays are the input and the output of the stem's pooling.
            return 2 * (self.load.side // 2) ** 2 * 1.25 * FINE * self.number
        vision, patches = self.load.config.vision, (self.load.side // PATCH) ** 2
        numbers = 6 * vision.hidden_size + 5 * vision.intermediate_size
        split = numbers * self.number + self._scores(vision.num_heads, patches)
        return 2 * patches * (8 * vision.hidden_size * self.number + split / self.tensor)

    def _scores(self, heads: int, keys: float) -> float:
        return 0 if self.fused else 1.5 * heads * keys * FLOAT32


def _bytes(tree: Any, mesh: AbstractMesh) -> float:
    arrays = zip(jax.tree.leaves(tree), jax.tree.leaves(weight_shardings(tree, mesh)), strict=True)
    return sum(math.prod(sharding.shard_shape(array.shape)) * array.dtype.itemsize for array, sharding in arrays)
