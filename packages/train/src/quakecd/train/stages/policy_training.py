"""What the stages that train the policy on windows share."""

import functools
from collections.abc import Callable
from typing import Any

from quakecd.train.checkpoints.model_folder import ModelAndTokenizer
from quakecd.train.distributed import hosts
from quakecd.train.planning.work import StepShape, Workload
from quakecd.train.policy.policy import Policy
from quakecd.train.policy.settings import PolicySettings
from quakecd.train.stages.job import Run, Work
from quakecd.train.training import validation
from quakecd.train.training.batches import Tracing, WindowExamples, curriculum_lengths
from quakecd.train.training.data import Prompter
from quakecd.train.training.logs import StageLog
from quakecd.train.training.loop import Task, train_stage
from quakecd.train.training.settings import PolicyTraining


def shape_of(stage: PolicyTraining, **rest: Any) -> StepShape:
    return StepShape(batch=stage.batch, microbatches=stage.microbatches, crop=stage.crop, trains=stage.trains, **rest)


def check_crop(stage: PolicyTraining, policy: PolicySettings) -> None:
    if stage.crop and stage.crop > policy.dialect.window:
        raise ValueError(f"crop must be at most dialect.window, {policy.dialect.window}")


def window_task(
    run: Run,
    stage: PolicyTraining,
    shape: StepShape,
    model: ModelAndTokenizer,
    prompter: Prompter,
    *,
    tracing: Tracing | None = None,
    scores: Callable[..., dict[str, float]] | None = None,
    metric: str = "f1",
    **rest: Any,
) -> Task:
    """It is validated by `scores(policy, windows, mesh)`, by default those of its answers. `rest` goes to `Task`."""
    data, policy, mesh = run.data, model.policy, run.site.mesh
    score = scores or functools.partial(validation.answer_scores, detokenize=model.detokenize)

    def validate(policy: Policy, step: int, log: StageLog) -> dict[str, float]:
        return score(policy, prompter.windows(data.validation), mesh) if data.validation else {}

    examples = WindowExamples(
        data=data,
        prompt=prompter,
        tokenize=model.tokenize,
        stage=stage,
        augment=run.augment,
        policy=policy.settings,
        seed=run.site.seed,
        tracing=tracing,
        lengths=curriculum_lengths(data, stage, policy.codec, mesh),
    )
    return Task(
        stage=stage,
        shape=shape,
        examples=examples,
        workload=Workload.of(policy, stage.crop, words=prompter.longest, cached=prompter.cache is not None),
        validate=validate,
        metric=metric,
        has_reviews=data.has_reviews,
        **rest,
    )


def training(run: Run, task: Task, model: ModelAndTokenizer) -> Work:
    hosts.on_lead(lambda: model.save_metadata(run.site.folder))
    return functools.partial(train_stage, run.site, task, model.policy)
