"""A user's code, called as a run goes on."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh
from jaxtyping import UInt8

from quakecd.data.errors import InputError
from quakecd.train.distributed import hosts


class Callback:
    """Subclass it, and override what you need. Only the first host calls it.

    If `on_step`, `on_validation` or `on_rollouts` returns `True`, the run saves at that step and `train` returns.
    """

    def on_start(self, run: str, recipe: Mapping[str, Any]) -> None:
        """With the run's folder and its recipe's keys, at the start and at each resume."""

    def on_step(self, stage: str, step: int, metrics: Mapping[str, float]) -> bool | None:
        """After each step. A stage counts its steps from 1."""

    def on_validation(self, stage: str, step: int, scores: Mapping[str, float]) -> bool | None:
        """After each validation, the one at step 0 included."""

    def on_rollouts(
        self, stage: str, step: int, picture: UInt8[np.ndarray, "height width 3"], rows: Sequence[Sequence[Any]]
    ) -> bool | None:
        """At each validation of GRPO. Each row of the picture has a list of dicts, with a `status` and a `trace`."""

    def on_end(self, error: BaseException | None) -> None:
        """However the run ends."""


class Callbacks:
    """All the callbacks of a run, and whether one has asked it to stop."""

    def __init__(self, callbacks: Iterable[Callback] = ()) -> None:
        self._callbacks, self._asked = tuple(callbacks), False
        if others := [callback for callback in self._callbacks if not isinstance(callback, Callback)]:
            raise InputError(f"A callback must be an instance of quakecd.train.Callback, and {others[0]!r} is not.")

    def __bool__(self) -> bool:
        return bool(self._callbacks)

    @contextlib.contextmanager
    def following(self, run: str, recipe: Mapping[str, Any]) -> Iterator[None]:
        try:
            hosts.on_lead(lambda: self.tell("on_start", run, recipe))
            yield
        except BaseException as error:
            self.tell("on_end", error)
            raise
        self.tell("on_end", None)

    def tell(self, event: str, *arguments: Any) -> None:
        for callback in self._callbacks if hosts.is_lead() else ():
            answer = getattr(callback, event)(*arguments)
            self._asked |= isinstance(answer, bool | np.bool) and bool(answer)

    def stop(self, mesh: Mesh) -> bool:
        """Every host must ask at the same point, and all get the first one's answer."""
        return bool(self) and bool(np.asarray(hosts.on_any([self._asked], mesh))[0])
