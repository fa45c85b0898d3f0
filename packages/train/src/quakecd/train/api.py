"""The public functions for writing a training loop of your own. `docs/api.md` is their manual."""

import dataclasses
import json
from collections.abc import Sequence
from os import PathLike
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, UInt8

from quakecd.codec.alphabet import TILE
from quakecd.data.corpus import leaks
from quakecd.data.corpus.storage import Corpus
from quakecd.data.errors import InputError
from quakecd.data.io.options import ImageryProfile
from quakecd.eval.metrics import Counts, summarise
from quakecd.train.checkpoints import run_folder, saving
from quakecd.train.checkpoints.model_folder import ModelAndTokenizer
from quakecd.train.distributed.folders import new_folder
from quakecd.train.distributed.sharding import MeshShape
from quakecd.train.inference.loading import open_model
from quakecd.train.method.sft import encode_targets, where_known
from quakecd.train.models.lora import Lora
from quakecd.train.policy.policy import Policy
from quakecd.train.policy.prompt import Prompt
from quakecd.train.policy.sampler import Samples, generate
from quakecd.train.policy.tokens import NO_TOKEN, Tokenizer, text_encoder
from quakecd.train.workflows import initial_models
from quakecd.train.workflows.recipe import Recipe


@dataclasses.dataclass(frozen=True)
class _Origin:
    """What a saved model needs beside its policy and its tokenizer. It is hashable, to pass through `jit`."""

    config: str
    lora: Lora
    imagery: ImageryProfile
    terms: str | None
    trained_ground: bytes = dataclasses.field(repr=False)


def load_policy(model: str | PathLike[str] | None = None, recipe: Recipe | None = None) -> tuple[Policy, Tokenizer]:
    """A policy and its transformers tokenizer.

    Args:
        model: `"general"`, `"general-1"`, `"levir"`, a run folder, or a Hugging Face folder or name. By default it is
            the recipe's own model, or with no recipe, `"general"`.
        recipe: With one, the policy is what `train(recipe, ..., init=model)` would start from: it has the recipe's
            adapters and precision, and `model` may be a pretrained one that was never taught the mask language.
    """
    if recipe is None:
        loaded = open_model(model, MeshShape().build())
    else:
        recipe, base, _ = initial_models.resolve(recipe, init=model)
        initial_models.tell_terms(recipe, base)
        loaded = initial_models.initial_policy(recipe, base, recipe.mesh.build())
        loaded = loaded.learning_from(None, recipe.resolution)
        taught = any(job.writes_trace for job in recipe.jobs.values())
        loaded.policy.settings = recipe.policy.with_trace(taught or loaded.policy.settings.writes_trace)
    seen = loaded.trained_ground.tobytes()
    loaded.policy.origin = _Origin(json.dumps(loaded.config), loaded.lora, loaded.imagery, loaded.terms, seen)
    return loaded.policy, loaded.tokenizer


def save_policy(policy: Policy, tokenizer: Tokenizer, folder: str | PathLike[str]) -> None:
    """Writes a new folder that every command takes as a model, and that `load_policy` reads back bit for bit.

    It keeps the terms and the trained ground of the model that `load_policy` gave. It keeps no calibration, since the
    weights may have changed.
    """
    origin = getattr(policy, "origin", None)
    if not isinstance(origin, _Origin):
        raise InputError("save_policy takes a policy from load_policy, or what nnx.merge makes of its parts.")
    if jax.process_count() > 1:
        raise InputError("save_policy runs in one process. On several hosts, use `train` with a loss of your own.")
    if not all(jnp.isfinite(weight).all() for weight in jax.tree.leaves(policy)):
        raise InputError("The policy has weights that are not finite, so it was not saved. Lower the learning rate.")
    saving.require_plain_path(epath.Path(folder))
    config, seen = json.loads(origin.config), np.frombuffer(origin.trained_ground, leaks.PLACED)
    model = ModelAndTokenizer(policy, tokenizer, config, origin.lora, origin.imagery, origin.terms, trained_ground=seen)
    with new_folder(folder, last=run_folder.POLICY) as draft, saving.Saver(epath.Path(draft)) as saver:
        model.save_metadata(draft)
        saver.save(saving.Progress(step=1), policy)


def encode_prompts(
    policy: Policy,
    tokenizer: Tokenizer,
    images: ArrayLike,
    texts: Sequence[str | None],
    targets: Sequence[str | None] | None = None,
) -> Prompt:
    """A `Prompt` with a text of its own for each of `uint8[batch, images, side, side, 3]`.

    An example whose text is None asks for its name in `targets`, or else for the policy's default.
    Texts stay text, whatever tokens they spell. They are padded to a power of two, so that few lengths are compiled.
    """
    checked, settings = _checked(policy, images), policy.settings
    targets = [None] * len(checked) if targets is None else targets
    if any(isinstance(each, str) or len(each) != len(checked) for each in (texts, targets)):
        raise InputError(f"texts and targets must be lists of {len(checked)}, one for each example.")
    if settings.prompted is None and not {*texts} <= {None, *settings.instructions}:
        raise InputError('The policy takes no prompts. To teach it, load it with a recipe with targets=[{name="*"}].')
    queries = [settings.query(find if text is None else None, text) for text, find in zip(texts, targets, strict=True)]
    return policy.ask(checked, queries, text_encoder(tokenizer))


@jax.jit(static_argnames=("group", "temperature", "constrained", "find"))
def sample(
    policy: Policy,
    pairs: ArrayLike | Prompt,
    key: PRNGKeyArray | None = None,
    *,
    group: int = 1,
    temperature: float = 1.0,
    constrained: bool | None = None,
    find: str | None = None,
) -> Samples:
    """`group` answers to each prompt, or the greedy answer if there is no `key`.

    `pairs` is a `Prompt`; or `uint8[batch, images, side, side, 3]`, in which the target `find` is asked for.
    `constrained` says whether the grammar applies. By default it does if the policy was trained so.
    """
    if group < 1:
        raise InputError(f"group must be 1 or more, not {group}.")
    prompt = _as_prompt(policy, pairs, find, temperature)
    return generate(policy, prompt, key=key, group=group, temperature=temperature, constrained=constrained)


@jax.jit(static_argnames=("temperature", "constrained", "find"))
def log_probs(
    policy: Policy,
    pairs: ArrayLike | Prompt,
    ids: ArrayLike,
    *,
    temperature: float = 1.0,
    constrained: bool | None = None,
    find: str | None = None,
) -> Float[Array, "batch group length"]:
    """What `sample` would give each token of `int[batch, group, length]` answers; 0 for padding. Differentiable."""
    prompt, ids = _as_prompt(policy, pairs, find, temperature), jnp.asarray(ids)
    if ids.ndim != 3 or len(ids) != np.shape(prompt.ids)[0]:
        raise InputError(
            f"ids must be [{np.shape(prompt.ids)[0]}, group, length], a group for each pair, not {list(ids.shape)}."
        )
    return policy.log_probs(policy.context(prompt), ids, policy.grammar(prompt.side, constrained), temperature)


def encode_text(tokenizer: Tokenizer, text: str) -> list[int]:
    """The token ids of a trace. Unlike `tokenizer.encode`, it takes `<image>`, `<seg>` and their like for text."""
    return text_encoder(tokenizer)(text)


def encode_answers(
    policy: Policy, masks: ArrayLike, traces: Sequence[Sequence[int]] | None = None, known: ArrayLike | None = None
) -> tuple[Int[Array, "batch 1 length"], Bool[Array, "batch 1 length"]]:
    """The true answers for `bool[batch, side, side]` masks, as groups of one, and the token mask for `sft_loss`.

    `traces` holds the token ids of each one's trace. A trace over its budget is left out, and a mask over its budget
    gets no token in the loss. Nor does a token that speaks of ground that is not `known`.
    """
    masks = jnp.asarray(masks, bool)
    if masks.ndim != 3 or (traces is not None and len(traces) != len(masks)):
        raise InputError(f"masks must be [batch, side, side], with as many traces if any, not {list(masks.shape)}.")
    _require_window(masks.shape[1:])
    grammar = policy.grammar(masks.shape[1])
    if traces is not None and not grammar.writes_trace:
        raise InputError("This policy writes no trace. Load it with a recipe that has a trace_and_mask stage.")
    control = {
        *policy.tokens.banned,
        *policy.tokens.new,
        policy.tokens.think,
        policy.tokens.end_think,
        policy.tokens.end,
    }
    if any(control.intersection(np.asarray(trace).tolist()) for trace in (() if traces is None else traces)):
        raise InputError("A trace holds a control token. Encode its text by encode_text(tokenizer, text).")
    slots = np.full((len(masks), grammar.trace_budget + 1), NO_TOKEN, np.int32)
    for row, trace in zip(slots, () if traces is None else traces, strict=False):
        row[: len(trace)] = trace[: len(row)]
    targets = encode_targets(grammar, masks, jnp.asarray(slots), jnp.ones(len(masks), bool))
    ids, token_mask = targets if known is None else where_known(grammar, targets, jnp.asarray(known, bool))
    return ids[:, None], token_mask[:, None]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Example:
    """One window of a corpus."""

    id: str
    pair: UInt8[np.ndarray, "images side side 3"]
    mask: Bool[np.ndarray, "side side"]
    known: Bool[np.ndarray, "side side"]
    """Where both dates and the label have a value."""
    trace: str
    target: str | None = None
    """What the mask is of, if the corpus names it."""
    prompt: str | None = None
    """Its own, if it has one."""


def open_corpus(folder: str | PathLike[str], split: str = "train") -> Sequence[Example]:
    """The windows of one split of what `quakecd corpus` built. Each is read when it is asked for."""
    return _Examples(folder, split)


class _Examples(Sequence):
    def __init__(self, folder: str | PathLike[str], split: str) -> None:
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
        pair, mask, known, *_ = self._corpus.window(entry)
        trace, target = self._traces[entry.id].trace, self._corpus.sources[entry.source].target
        return Example(id=entry.id, pair=pair, mask=mask, known=known, trace=trace, target=target, prompt=entry.prompt)


def score_masks(predicted: Any, true: Any, known: Any = None) -> dict[str, Any]:
    """Precision, recall, F1 and IoU of `bool[images, height, width]` masks, as `quakecd score --json` gives them."""
    arrays = [np.asarray(masks, bool) for masks in (predicted, true, np.ones_like(true) if known is None else known)]
    if len({masks.shape for masks in arrays}) > 1 or arrays[0].ndim != 3 or not arrays[0].size:
        shapes = " and ".join(str(list(masks.shape)) for masks in arrays[: 2 if known is None else 3])
        raise InputError(f"The masks must be [images, height, width] of one shape, not {shapes}.")
    return summarise(map(Counts.of, *arrays))


def _as_prompt(policy: Policy, given: ArrayLike | Prompt, find: str | None, temperature: float) -> Prompt:
    if not temperature > 0:
        raise InputError(f"temperature must be above 0, not {temperature}. For the greedy answer, give no key.")
    if not isinstance(given, Prompt):
        return policy.prompt(_checked(policy, jnp.asarray(given)), policy.settings.query(find).target)
    if find is not None:
        raise InputError("A Prompt already says what to find. Leave out `find`.")
    return given


def _checked(policy: Policy, images: Any) -> UInt8[Array, "batch images side side 3"]:
    images, count = images if hasattr(images, "dtype") else np.asarray(images), policy.settings.images
    if (
        images.dtype != jnp.uint8
        or images.ndim != 5
        or (images.shape[1], images.shape[4]) != (count, 3)
        or not len(images)
    ):
        raise InputError(
            f"The images must be uint8[batch, {count}, side, side, 3], not {images.dtype}{list(images.shape)}."
        )
    _require_window(images.shape[2:4])
    return images


def _require_window(shape: tuple[int, ...]) -> None:
    if shape[0] != shape[1] or shape[0] % TILE or not shape[0]:
        raise InputError(f"A window must be a square whose side is a multiple of {TILE}, not {shape[0]} x {shape[1]}.")
