"""Rewards in plain Python, with TRL's signature. Each host scores the rollouts that its own devices sampled."""

import asyncio
import contextlib
import dataclasses
import inspect
import math
import pkgutil
import sys
from collections.abc import Callable, Mapping, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, NamedTuple, Self

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Int8, Shaped, UInt8
from pydantic import Field

from quakecd.codec import Status
from quakecd.data.corpus.tiling import LabelledWindow
from quakecd.data.errors import InputError
from quakecd.data.traces.claims import agreement_of
from quakecd.data.traces.kinds import region_kinds
from quakecd.train.checkpoints.model_folder import ModelAndTokenizer
from quakecd.train.distributed import hosts
from quakecd.train.distributed.sharding import batch_sharding
from quakecd.train.method.batch import Batch
from quakecd.train.method.rewards import Parts, require_valid_term
from quakecd.train.policy.sampler import Samples
from quakecd.train.training.monitor import report

PATIENCE = 10
"""After so many steps in a row in which a reward scores nothing, the run stops."""
FAULTS_SHOWN = 5


@dataclasses.dataclass(frozen=True, kw_only=True)
class NamedReward:
    """A reward in plain Python, as a recipe names it. Only `train` ever imports it."""

    function: Annotated[str, Field(pattern=r"^[\w.]+:[\w.]+$")]
    weight: Annotated[float, Field(allow_inf_nan=False)] = 1.0


class Columns(NamedTuple):
    """A reward's keyword arguments. Each has an item for every rollout."""

    prompts: list[str]
    completions: list[str]
    completion_ids: list[list[int]]
    traces: list[str]
    masks: list[Bool[np.ndarray, "side side"]]
    true_masks: list[Bool[np.ndarray, "side side"]]
    images: list[UInt8[np.ndarray, "images side side 3"]]
    statuses: list[Status]
    kinds: list[Int8[np.ndarray, "side side"] | None]
    known: Sequence[Bool[np.ndarray, "side side"]] = ()


@dataclasses.dataclass(frozen=True)
class PythonReward:
    """Adds `weight` times what `function` returns to GRPO's reward, and is logged as `reward/NAME`.

    The function is called as TRL calls one: with a list for each keyword, for which it returns a list of numbers.
    It runs on the host, and may be `async`.
    """

    name: str
    function: Callable[..., Any]
    weight: float = 1.0

    def __post_init__(self) -> None:
        require_valid_term(self.name, self.weight)
        try:
            inspect.signature(self.function).bind(**dict.fromkeys(Columns._fields))
        except (TypeError, ValueError) as error:
            raise InputError(
                f"The reward {self.name!r} cannot be called: {error}. It must be a function that takes any of "
                f"{', '.join(Columns._fields)}, and **kwargs for the rest."
            ) from error

    @classmethod
    def named(cls, name: str, reward: NamedReward) -> Self:
        """Imports it, from the working directory or from what is installed."""
        sys.path.insert(0, "")
        try:
            function = pkgutil.resolve_name(reward.function)
        except Exception as error:  # A module may raise anything as it loads.
            raise InputError(
                f"The reward {reward.function} cannot be imported: {error!r}. Its module must be installed, or be in "
                "the working directory."
            ) from error
        finally:
            sys.path.remove("")
        return cls(name, function, reward.weight)


def agreement(
    traces: Sequence[str],
    masks: Sequence[Bool[np.ndarray, "side side"]],
    true_masks: Sequence[Bool[np.ndarray, "side side"]],
    images: Sequence[UInt8[np.ndarray, "images side side 3"]],
    statuses: Sequence[Status],
    kinds: Sequence[Int8[np.ndarray, "side side"] | None] | None = None,
    **_: Any,
) -> list[float]:
    """The share of each trace's claims that are true of its own mask. An answer that does not parse gets 0."""
    rollouts = zip(traces, masks, true_masks, images, statuses, kinds or [None] * len(traces), strict=True)
    return [
        agreement_of(trace, LabelledWindow(pair, mask, np.ones_like(mask), signs), bool(true.any()))
        * (status < Status.GRAMMAR_FAILURE)
        for trace, mask, true, pair, status, signs in rollouts
    ]


class HostScorer:
    """A stage's Python rewards. A rollout that one of them fails on gets NaN, and so no advantage."""

    def __init__(self, rewards: Sequence[PythonReward], model: ModelAndTokenizer, mesh: Mesh) -> None:
        self._rewards, self._mesh = rewards, mesh
        self._tokenizer, self._detokenize = model.tokenizer, model.detokenize
        self._template = model.policy.tokens.template
        self._steps_unscored = {reward.name: 0 for reward in rewards}
        self._shown: set[tuple[str, str]] = set()

    def __call__(self, samples: Samples, batch: Batch) -> Parts:
        rows = self._own_rows(np.arange(len(samples.ids)))
        columns = self._columns(samples, batch)
        each = hosts.team().each(lambda: [rows, [score(reward, columns) for reward in self._rewards]])
        parts = {}
        for index, reward in enumerate(self._rewards):
            values, faults = np.empty(samples.status.shape, np.float32), []
            for host_rows, results in each:
                values[host_rows] = np.reshape(results[index]["values"], (-1, values.shape[1]))
                faults += results[index]["faults"]
                self._warn(reward.name, results[index]["retried"], "It is called again for each answer alone, slowly.")
            self._check_faults(reward.name, faults, scored_any=len(faults) < values.size)
            parts[reward.name] = float(reward.weight), values
        return parts

    def _columns(self, samples: Samples, batch: Batch) -> Columns:
        ids, token_mask, traces, masks, status = (
            self._own_rows(array).reshape(-1, *array.shape[2:])
            for array in (samples.ids, samples.token_mask, samples.traces, samples.masks, samples.status)
        )
        true_masks, known, prompt = jax.tree.map(
            lambda array: self._own_rows(array).repeat(samples.ids.shape[1], 0),
            (batch.labels.masks, batch.labels.known, batch.prompt._replace(features=None)),
        )
        images, valid = prompt.images, [None] * len(ids) if prompt.valid is None else prompt.valid
        words = [
            [token for token in it if token != self._template.pad]
            for it in map(self._template.words, prompt.ids, valid)
        ]
        known = np.ones_like(true_masks) if known is None else known
        for array in (masks, true_masks, known, images):
            array.flags.writeable = False  # The next reward reads them too.
        answers = [row[kept].tolist() for row, kept in zip(ids, token_mask, strict=True)]
        built: Any = [None] * len(answers)
        if samples.built is not None:
            built = self._own_rows(samples.built).reshape(-1, *samples.built.shape[2:])
        return Columns(
            prompts=list(map(self._tokenizer.decode, words)),
            completions=[self._tokenizer.decode(answer, skip_special_tokens=True) for answer in answers],
            completion_ids=answers,
            traces=[self._detokenize(trace).strip() for trace in traces],
            masks=list(masks),
            true_masks=list(true_masks),
            images=list(images),
            statuses=list(map(Status, status.tolist())),
            kinds=list(map(region_kinds, masks, built)),
            known=list(known),
        )

    def _own_rows(self, array: Shaped[Array | np.ndarray, "prompts *rest"]) -> Shaped[np.ndarray, "own *rest"]:
        """Where the `tensor` axis repeats a row on several hosts, it is the first one's."""
        shards = jax.device_put(array, batch_sharding(self._mesh)).addressable_shards
        none = np.empty((0, *array.shape[1:]), array.dtype)
        return np.concatenate([none, *(shard.data for shard in shards if shard.replica_id == 0)])

    def _check_faults(self, name: str, faults: Sequence[str], *, scored_any: bool) -> None:
        self._warn(name, faults, "Such an answer gets no advantage.")
        self._steps_unscored[name] = 0 if scored_any else self._steps_unscored[name] + 1
        if self._steps_unscored[name] == PATIENCE:
            raise InputError(
                f"The reward {name!r} has scored nothing for {PATIENCE} steps: it {faults[0]}. Mend it, and the same "
                "command goes on from the last checkpoint."
            )

    def _warn(self, name: str, faults: Sequence[str], consequence: str) -> None:
        for fault in faults:
            if (name, fault) not in self._shown and sum(shown == name for shown, _ in self._shown) < FAULTS_SHOWN:
                self._shown.add((name, fault))
                report(f"warning: the reward {name!r} {fault}. {consequence}")


def score(reward: PythonReward, columns: Columns) -> dict[str, list[Any]]:
    """The reward's `values`, and a phrase in `faults` for each that is NaN.

    If the call for all rollouts fails, `retried` says how, and each is tried alone so that one cannot spoil the rest.
    """
    count = len(columns.prompts)
    try:
        returned = _call(reward.function, columns._asdict()) if count else []
        if isinstance(returned, Mapping | Set | str | bytes) or not np.iterable(returned):
            faults = [f"returned a {type(returned).__name__}, and not a list with a number for each completion"]
            return {"values": [math.nan] * count, "faults": faults * count, "retried": []}
        if len(results := list(returned)) != count:
            raise ValueError(f"{len(results)} values were returned for {count} completions")
    except Exception as error:
        if count == 1:
            return {"values": [math.nan], "faults": [f"failed with {error!r:.200}"], "retried": []}
        alone = [score(reward, Columns._make(column[row : row + 1] for column in columns)) for row in range(count)]
        joined = {key: [item for one in alone for item in one[key]] for key in ("values", "faults")}
        return joined | {"retried": [f"failed on a whole batch with {error!r:.200}"]}
    values = list(map(_number, results))
    faults = [f"gave {result!r:.60}" for result, value in zip(results, values, strict=True) if math.isnan(value)]
    return {"values": values, "faults": faults, "retried": []}


def _call(function: Callable[..., Any], columns: Mapping[str, list[Any]]) -> Any:
    result = function(**{name: list(column) for name, column in columns.items()})
    if not inspect.iscoroutine(result):
        return result
    with ThreadPoolExecutor(1) as thread:  # In a notebook, this thread already runs an event loop.
        return thread.submit(asyncio.run, result).result()


def _number(result: Any) -> float:
    """NaN for anything but a number that float32 can hold."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if not isinstance(result, str | bytes) and abs(value := float(result)) <= float(np.finfo(np.float32).max):
            return value
    return math.nan
