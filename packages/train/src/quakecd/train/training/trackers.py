"""A run's logs, sent to Weights & Biases."""

import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from etils.epath import Path
from jaxtyping import UInt8

from quakecd.data.errors import InputError
from quakecd.train.distributed.folders import read_json, write_json
from quakecd.train.training.callbacks import Callback

RUN_ID = "wandb.json"


class WandbCallback(Callback):
    """Logs steps, validations and rollouts. `options` go to `wandb.init`. A resumed run keeps its W&B run."""

    def __init__(self, **options: Any) -> None:
        try:
            import wandb
        except ImportError as error:
            raise InputError("Weights & Biases is not installed. Install quakecd's `wandb` extra.") from error
        self._wandb, self._options = wandb, options
        self._run: Any = None

    def on_start(self, run: str, recipe: Mapping[str, Any]) -> None:
        if not (path := Path(run) / RUN_ID).exists():
            write_json(path, {"id": uuid.uuid4().hex})
        defaults = {"id": read_json(path)["id"], "resume": "allow", "name": Path(run).name, "config": dict(recipe)}
        try:
            self._run = self._wandb.init(**defaults | self._options)
        except self._wandb.Error as error:
            raise InputError(
                f"Weights & Biases did not start: {error} To log offline, set WANDB_MODE=offline."
            ) from error
        for stage in recipe["stages"]:
            self._run.define_metric(f"{stage}/*", step_metric=f"{stage}/step")

    def on_step(self, stage: str, step: int, metrics: Mapping[str, float]) -> None:
        self._log(stage, step, metrics)

    def on_validation(self, stage: str, step: int, scores: Mapping[str, float]) -> None:
        self._log(stage, step, {f"validation/{name}": score for name, score in scores.items()})

    def on_rollouts(
        self, stage: str, step: int, picture: UInt8[np.ndarray, "height width 3"], rows: Sequence[Sequence[Any]]
    ) -> None:
        said = [
            [row, column, rollout["status"], rollout["trace"]]
            for row, rollouts in enumerate(rows, 1)
            for column, rollout in enumerate(rollouts, 1)
        ]
        traces = self._wandb.Table(columns=["row", "rollout", "status", "trace"], data=said)
        self._log(stage, step, {"rollouts": self._wandb.Image(picture), "traces": traces})

    def on_end(self, error: BaseException | None) -> None:
        if self._run:
            self._run.finish(exit_code=int(isinstance(error, Exception)))

    def _log(self, stage: str, step: int, values: Mapping[str, Any]) -> None:
        self._run.log({f"{stage}/{name}": value for name, value in {"step": step, **values}.items()})
