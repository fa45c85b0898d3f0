"""The public functions for writing a training loop of your own. `docs/api.md` is their manual."""

import dataclasses
from collections.abc import Sequence
from os import PathLike
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, UInt8

from quakecd.codec.alphabet import TILE
from quakecd.data.errors import InputError
from quakecd.eval.metrics import Counts, summarise
from quakecd.train.checkpoints.model_folder import ModelAndTokenizer
from quakecd.train.distributed.sharding import MeshShape
from quakecd.train.method.sft import encode_targets
from quakecd.train.policy.policy import Pairs, Policy
from quakecd.train.policy.sampler import Samples, generate
from quakecd.train.policy.targets import target_index
from quakecd.train.policy.tokens import NO_TOKEN, Tokenizer
from quakecd.train.workflows import initial_models
from quakecd.train.workflows.recipe import Recipe


def load_policy(model: str | PathLike[str] = "shipped", recipe: Recipe | None = None) -> tuple[Policy, Tokenizer]:
    """A policy and its transformers tokenizer.

    Args:
        model: `"general"`, `"shipped"`, a run folder, or a Hugging Face folder or name.
        recipe: With one, the policy is what `train(recipe, ..., init=model)` would start from: it has the recipe's
            adapters and precision, and `model` may be a pretrained one that was never taught the mask language.
    """
    if recipe is None:
        loaded = ModelAndTokenizer.open(model, MeshShape().build())
    else:
        recipe, base, _ = initial_models.resolve(recipe, init=model)
        loaded = initial_models.initial_policy(recipe, base, recipe.mesh.build(), traces=())
        taught = any(stage.tracing for stage in recipe.active_stages.values())
        loaded.policy.settings = recipe.policy.with_trace(taught or loaded.policy.settings.writes_trace)
    return loaded.policy, loaded.tokenizer


@jax.jit(static_argnames=("group", "temperature", "constrained", "find"))
def sample(
    policy: Policy,
    pairs: ArrayLike,
    key: PRNGKeyArray | None = None,
    *,
    group: int = 1,
    temperature: float = 1.0,
    constrained: bool | None = None,
    find: str | None = None,
) -> Samples:
    """`group` answers to each of `uint8[batch, 2, side, side, 3]` pairs, or the greedy answer if there is no `key`.

    `constrained` says whether the grammar applies. By default it does if the policy was trained so. `find` is one
    of its targets, by default the first.
    """
    if group < 1:
        raise InputError(f"group must be 1 or more, not {group}.")
    pairs = _checked(pairs, temperature)
    targets = _targets(policy, pairs, find)
    return generate(
        policy, pairs, None, targets, key=key, group=group, temperature=temperature, constrained=constrained
    )


@jax.jit(static_argnames=("temperature", "constrained", "find"))
def log_probs(
    policy: Policy,
    pairs: ArrayLike,
    ids: ArrayLike,
    *,
    temperature: float = 1.0,
    constrained: bool | None = None,
    find: str | None = None,
) -> Float[Array, "batch group length"]:
    """What `sample` would give each token of `int[batch, group, length]` answers; 0 for padding. Differentiable."""
    pairs, ids = _checked(pairs, temperature), jnp.asarray(ids)
    if ids.ndim != 3 or len(ids) != len(pairs):
        raise InputError(f"ids must be [{len(pairs)}, group, length], a group for each pair, not {list(ids.shape)}.")
    context = policy.prefill(pairs, None, _targets(policy, pairs, find))
    return policy.log_probs(context, ids, policy.grammar(pairs.shape[2], constrained), temperature)


def encode_answers(
    policy: Policy, masks: ArrayLike, traces: Sequence[Sequence[int]] | None = None
) -> tuple[Int[Array, "batch 1 length"], Bool[Array, "batch 1 length"]]:
    """The true answers for `bool[batch, side, side]` masks, as groups of one, and the token mask for `sft_loss`.

    `traces` holds the token ids of each one's trace. A trace over its budget is left out, and a mask over its budget
    gets no token in the loss.
    """
    masks = jnp.asarray(masks, bool)
    if masks.ndim != 3 or (traces is not None and len(traces) != len(masks)):
        raise InputError(f"masks must be [batch, side, side], with as many traces if any, not {list(masks.shape)}.")
    _require_window(masks.shape[1:])
    grammar = policy.grammar(masks.shape[1])
    if traces is not None and not grammar.writes_trace:
        raise InputError("This policy writes no trace. Load it with a recipe that has a trace_and_mask stage.")
    slots = np.full((len(masks), grammar.trace_budget + 1), NO_TOKEN, np.int32)
    for row, trace in zip(slots, () if traces is None else traces, strict=False):
        row[: len(trace)] = trace[: len(row)]
    ids, token_mask = encode_targets(grammar, masks, jnp.asarray(slots), jnp.ones(len(masks), bool))
    return ids[:, None], token_mask[:, None]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Example:
    """One window of a corpus."""

    id: str
    pair: UInt8[np.ndarray, "2 side side 3"]
    mask: Bool[np.ndarray, "side side"]
    known: Bool[np.ndarray, "side side"]
    """Where both dates and the label have a value."""
    trace: str
    target: str | None = None
    """What the mask is of, if the corpus names it."""


def open_corpus(folder: str | PathLike[str], split: str = "train") -> Sequence[Example]:
    """The windows of one split of what `quakecd corpus` built. Each is read when it is asked for."""
    return _Examples(folder, split)


class _Examples(Sequence):
    def __init__(self, folder: str | PathLike[str], split: str) -> None:
        from quakecd.data.corpus.storage import Corpus  # It needs ArrayRecord, which nothing else here does.

        self._corpus = Corpus(folder)
        self._entries = [entry for entry in self._corpus.entries if entry.split == split]
        self._traces = self._corpus.read_traces()
        if not self._entries:
            splits = sorted({entry.split for entry in self._corpus.entries})
            raise InputError(f"{folder} has no split {split!r}. It has {', '.join(splits)}.")

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        entry = self._entries[index]
        pair, mask, known, _ = self._corpus.window(entry)
        trace, target = self._traces[entry.id].trace, self._corpus.sources[entry.source].target
        return Example(id=entry.id, pair=pair, mask=mask, known=known, trace=trace, target=target)


def score_masks(predicted: Any, true: Any, known: Any = None) -> dict[str, Any]:
    """Precision, recall, F1 and IoU of `bool[images, height, width]` masks, as `quakecd score --json` gives them."""
    arrays = [np.asarray(masks, bool) for masks in (predicted, true, np.ones_like(true) if known is None else known)]
    if len({masks.shape for masks in arrays}) > 1 or arrays[0].ndim != 3 or not arrays[0].size:
        shapes = " and ".join(str(list(masks.shape)) for masks in arrays[: 2 if known is None else 3])
        raise InputError(f"The masks must be [images, height, width] of one shape, not {shapes}.")
    return summarise(map(Counts.of, *arrays))


def _targets(policy: Policy, pairs: Pairs, find: str | None) -> Int[Array, "batch"]:
    return jnp.full(len(pairs), target_index(policy.settings.targets, find))


def _checked(pairs: ArrayLike, temperature: float) -> Pairs:
    pairs = jnp.asarray(pairs)
    if pairs.dtype != jnp.uint8 or pairs.ndim != 5 or (pairs.shape[1], pairs.shape[4]) != (2, 3) or not len(pairs):
        raise InputError(f"pairs must be uint8[batch, 2, side, side, 3], not {pairs.dtype}{list(pairs.shape)}.")
    _require_window(pairs.shape[2:4])
    if not temperature > 0:
        raise InputError(f"temperature must be above 0, not {temperature}. For the greedy answer, give no key.")
    return pairs


def _require_window(shape: tuple[int, ...]) -> None:
    if shape[0] != shape[1] or shape[0] % TILE or not shape[0]:
        raise InputError(f"A window must be a square whose side is a multiple of {TILE}, not {shape[0]} x {shape[1]}.")
