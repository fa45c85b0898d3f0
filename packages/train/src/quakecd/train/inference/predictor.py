"""A trained policy as a function from windows to predictions."""

import copy
import functools
import operator
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Int, UInt8, UInt32

from quakecd.codec.alphabet import TILE
from quakecd.data.errors import InputError
from quakecd.data.io.options import ImageryProfile
from quakecd.data.io.review_settings import ReviewSettings
from quakecd.maps.calibration import UNCALIBRATED, Calibration
from quakecd.maps.prediction import Attention, Prediction
from quakecd.train.checkpoints.model_folder import ModelAndTokenizer
from quakecd.train.distributed.batching import WINDOWS_PER_DEVICE, Lazy, in_batches
from quakecd.train.distributed.sharding import shards
from quakecd.train.inference.loading import load_for_inference
from quakecd.train.models.hub import GENERAL, names_wheel_model
from quakecd.train.planning.accelerators import usable_bytes
from quakecd.train.planning.layouts import MARGIN, windows_at_once
from quakecd.train.policy.confidence import leaf_confidence, refine_edges
from quakecd.train.policy.image_attention import image_attention
from quakecd.train.policy.policy import Policy
from quakecd.train.policy.prompt import Prompt
from quakecd.train.policy.sampler import generate_after
from quakecd.train.policy.targets import Query
from quakecd.train.policy.tokens import NO_TOKEN


class Predictor:
    """A policy's answer for each window: the greedy one, or the consensus of several `samples`."""

    with_attention = False

    def __init__(
        self,
        model: ModelAndTokenizer,
        mesh: Mesh,
        samples: int = 1,
        *,
        refine: bool = True,
        name: str | Path | None = None,
    ) -> None:
        self._model, self._mesh, self._samples, self.name = model, mesh, samples, name
        self.settings = settings = model.policy.settings
        self.window, self.refines = settings.dialect.window, refine and settings.decoding.refine_edges
        self.images: int = settings.images
        self.trained_ground, self.terms = model.trained_ground, model.terms
        self._per_device, self._most_asked = windows_at_once(model.policy, mesh, MARGIN * usable_bytes()), 1
        self.batch = shards("batch", mesh) * self._per_device
        self.grain = model.policy.codec.leaf / (2 if self.refines else 1)
        self.turns = settings.decoding.turn_windows and settings.prompted is None  # A prompt may give a direction.
        self._query: Query | None = None

    @classmethod
    def load(
        cls, model: str | Path | None, find: str | None = None, prompt: str | None = None, *, refine: bool = True
    ) -> Self:
        return cls(*load_for_inference(model), refine=refine, name=model).asking(find, prompt)

    def asking(self, find: str | None = None, prompt: str | None = None) -> Self:
        """The same model, with a target or a prompt in place of the one that it had."""
        other = copy.copy(self)
        if find is not None or prompt is not None:
            other._query = self.settings.query(find, prompt, self.name)
        return other

    @property
    def query(self) -> Query:
        """For a window that brings no prompt. Raises InputError if the model needs one, and was given none."""
        return self._query or self.settings.query(model=self.name)

    @property
    def close_ups(self) -> bool:
        return self.settings.decoding.close_ups

    @property
    def profile(self) -> ImageryProfile:
        return self._model.imagery_for(self.query.target)

    @property
    def calibration(self) -> Calibration:
        return self._model.calibrations[self.query.target] if self._model.calibrations else UNCALIBRATED

    @property
    def review_settings(self) -> ReviewSettings:
        (target, text), targets, name = self.query, self.settings.targets, self.name or GENERAL
        is_local = not names_wheel_model(name) and Path(name).expanduser().is_dir()
        is_prompted = target == self.settings.prompted
        return ReviewSettings(
            model=str(Path(name).expanduser().resolve() if is_local else name),
            find=targets[target].name if targets and not is_prompted else None,
            prompt=text if is_prompted else None,
            calibrated=self.calibration != UNCALIBRATED,
        )

    @property
    def fingerprint(self) -> str:
        policy = self._model.policy
        options = policy.settings, policy.model.compute.dtype, self.query, self.refines, self.calibration
        return repr((options, _checksums(policy).tolist()))

    def __call__(
        self, pairs: UInt8[np.ndarray, "windows images side side 3"], prompts: Sequence[str | None] = ()
    ) -> Prediction:
        texts = prompts or [None] * len(pairs)
        queries = {text: self.asking(prompt=text).query for text in set(texts)}
        prompt = self._model.prompts(pairs, [queries[text] for text in texts])
        rows = Lazy(range(len(pairs)), lambda row: jax.tree.map(operator.itemgetter(row), prompt))
        options = {"samples": self._samples, "refine": self.refines, "with_attention": self.with_attention}
        # A small job is not padded to a large device's batch, and a large one's last batch is not compiled again.
        self._most_asked = max(self._most_asked, -(-len(pairs) // shards("batch", self._mesh)))
        needed = max(2 ** (self._most_asked - 1).bit_length(), WINDOWS_PER_DEVICE)
        per_device = max(min(self._per_device // self._samples, needed), 1)  # The cache stays as was planned.
        found = in_batches(functools.partial(_predict, self._model.policy, **options), rows, self._mesh, per_device)
        if not all(np.isfinite(it).all() for it in jax.tree.leaves([found.confidence, found.built, found.hidden])):
            raise InputError("The model gives NaN. Its weights overflow, or are damaged.")
        traces, answers = ([*map(self._model.detokenize, ids)] for ids in (found.trace, found.text))
        return found._replace(trace=[*map(str.strip, traces)], text=answers)


class Explainer(Predictor):
    """Its answers hold the attention of each token."""

    with_attention = True

    def __init__(self, model: ModelAndTokenizer, mesh: Mesh, **options: Any) -> None:
        super().__init__(model, mesh, **options)
        if (tokens := model.policy.model.config.vision.tokens_per_side(self.window)) != self.window // TILE:
            raise InputError(
                f"This model's {tokens} x {tokens} visual tokens do not match the tiles of {self.window} px, "
                f"so attention cannot be shown tile by tile. Train it with dialect.window={tokens * TILE}."
            )


@jax.jit
def _checksums(policy: Policy) -> UInt32[Array, "weights"]:
    return jnp.stack([weight.astype(jnp.float32).view(jnp.uint32).sum() for weight in jax.tree.leaves(policy)])


@jax.jit(static_argnames=("samples", "refine", "with_attention"))
def _predict(policy: Policy, prompt: Prompt, *, samples: int, refine: bool, with_attention: bool) -> Prediction:
    context, grammar = policy.context(prompt), policy.grammar(prompt.side)
    key = jax.random.key(0) if samples > 1 else None
    answers = generate_after(policy, context, grammar, key=key, group=samples, with_probs=True)
    chosen = consensus(policy.codec.leaves(answers.masks), answers.parsed)
    answer = jax.tree.map(lambda array: jax.vmap(operator.getitem)(array, chosen), answers)
    leaves = grammar.codec.leaves(answer.masks)
    confidence: Any = leaf_confidence(grammar, answer.ids, answer.symbol_probs, leaves)
    mask: Any = refine_edges(leaves, confidence, prompt.side) if refine else answer.masks
    work: Any = jnp.stack([answer.token_mask.sum(-1), answer.positions_run], axis=-1)
    attention = None
    if with_attention:
        tiles = grammar.tile(grammar.follow(answer.ids))
        weights, peaks = image_attention(policy, context, answer.ids[:, None], tiles[:, None])
        tiles = jnp.where(answer.token_mask & (answer.ids != policy.tokens.end), tiles, -1)
        attention = Attention._make([policy.vocabulary.to_symbols(answer.ids), tiles, weights[:, 0], peaks[:, 0]])
    text = jnp.where(answer.token_mask & (answer.ids != policy.tokens.end), answer.ids, NO_TOKEN)
    found = Prediction(mask, answer.status, answer.traces, confidence, answer.built, work, attention, text=text)
    return found._replace(hidden=jax.tree.map(jax.nn.sigmoid, context.conditioning.hidden))


def consensus(
    masks: Bool[Array, "batch group rows columns"], parsed: Bool[Array, "batch group"]
) -> Int[Array, "batch"]:
    """The answer with the highest mean IoU against those of its group that parse: minimum Bayes risk decoding.

    >>> masks = jnp.array([[1, 0, 0], [1, 1, 0], [0, 1, 0]], bool)
    >>> consensus(masks[None, :, None], jnp.ones((1, 3), bool)).tolist()
    [1]
    """
    own, other = masks[:, :, None], masks[:, None]
    both, either = (own & other).sum((3, 4)), (own | other).sum((3, 4))
    iou = jnp.where(either > 0, both / jnp.maximum(either, 1), 1)
    return jnp.where(parsed, (iou * parsed[:, None]).sum(-1), -1).argmax(-1)
