"""A trained policy's answers, with where it looked as it wrote them."""

from pathlib import Path
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Int, UInt8

from quakecd.codec import Status
from quakecd.codec.alphabet import TILE
from quakecd.data.errors import InputError
from quakecd.data.traces.kinds import region_kinds
from quakecd.eval.answers import Answer, Explanation
from quakecd.train.checkpoints.model_folder import ModelAndTokenizer
from quakecd.train.distributed.batching import in_batches
from quakecd.train.inference.loading import load_for_inference
from quakecd.train.policy.image_attention import image_attention
from quakecd.train.policy.policy import Pairs, Policy
from quakecd.train.policy.sampler import Samples, generate_after
from quakecd.train.policy.targets import target_index


class Explainer:
    """A policy's greedy answers for windows, with the attention of each token that describes a tile."""

    def __init__(self, model: ModelAndTokenizer, mesh: Mesh, find: int = 0) -> None:
        self._model, self._mesh, self._find = model, mesh, find
        self.window, self.profile = model.policy.settings.dialect.window, model.imagery_for(find)
        if (tokens := model.policy.model.config.vision.tokens_per_side(self.window)) != self.window // TILE:
            raise InputError(
                f"This model's {tokens} x {tokens} visual tokens do not match the tiles of {self.window} px, "
                f"so attention cannot be shown tile by tile. Train it with dialect.window={tokens * TILE}."
            )

    @classmethod
    def load(cls, model: str | Path | None, find: str | None = None) -> Self:
        loaded, mesh = load_for_inference(model)
        return cls(loaded, mesh, target_index(loaded.policy.settings.targets, find, model))

    def __call__(self, pairs: UInt8[np.ndarray, "windows 2 side side 3"]) -> list[Explanation]:
        policy, explanations = self._model.policy, []
        samples, *by_token = in_batches(lambda batch: _explain(policy, batch, self._find), pairs, self._mesh)
        for index, (symbols, tiles, attention) in enumerate(zip(*by_token, strict=True)):
            trace = self._model.detokenize(samples.traces[index]).strip()
            kept = samples.token_mask[index] & (samples.ids[index] != policy.tokens.end) & (tiles >= 0)
            kinds = region_kinds(samples.masks[index], None if samples.built is None else samples.built[index])
            answer = Answer(samples.masks[index], Status(samples.status[index]), trace, kinds=kinds)
            explanations.append(Explanation(answer, symbols[kept], tiles[kept], attention[kept]))
        return explanations


@jax.jit
def _explain(policy: Policy, pairs: Pairs, find: Int[ArrayLike, ""]) -> tuple[Samples, Array, Array, Array]:
    context, grammar = policy.prefill(pairs, None, jnp.full(len(pairs), find)), policy.grammar(pairs.shape[2])
    samples = generate_after(policy, context, grammar)
    symbols, tiles = policy.vocabulary.to_symbols(samples.ids), grammar.tile(grammar.follow(samples.ids))
    attention = image_attention(policy, context, samples.ids, tiles)
    return jax.tree.map(lambda array: array[:, 0], (samples, symbols, tiles, attention))
