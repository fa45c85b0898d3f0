"""Running one stage, by what it makes. Stages meet only in the run folder, so each holds no model but its own."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from etils.epath import Path
from jax.sharding import Mesh

from quakecd.data.corpus.tiling import spread
from quakecd.data.errors import InputError
from quakecd.train.checkpoints import run_folder
from quakecd.train.checkpoints.model_folder import ModelAndTokenizer
from quakecd.train.distributed import hosts
from quakecd.train.distributed.folders import read_json, write_json
from quakecd.train.method.preferences import Preferences
from quakecd.train.method.reward_model import Reward, RewardModel
from quakecd.train.method.rewards import RewardTerm
from quakecd.train.method.stage import Artifact, PolicyTraining, Stage, Step
from quakecd.train.method.workload import Workload
from quakecd.train.planning.accelerators import peak_flops
from quakecd.train.policy.policy import Policy
from quakecd.train.training import validation
from quakecd.train.training.batches import WindowExamples, curriculum_lengths
from quakecd.train.training.callbacks import Callbacks
from quakecd.train.training.comparisons import PreferenceData
from quakecd.train.training.data import TrainingData
from quakecd.train.training.feature_cache import FeatureCache
from quakecd.train.training.interruption import Interruptions
from quakecd.train.training.logs import StageLog
from quakecd.train.training.loop import Job, StageSite, train_stage
from quakecd.train.training.mining import mine
from quakecd.train.training.monitor import report
from quakecd.train.training.python_rewards import HostScorer, PythonReward
from quakecd.train.workflows import initial_models
from quakecd.train.workflows.recipe import Recipe

type Work = Callable[[], dict[str, Any] | None]
"""A stage with its inputs loaded. It gives its result, or None if it was told to stop."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class StageRunner:
    folder: Path
    recipe: Recipe
    base: Path | None
    """The folder of the model that the run starts from."""
    mesh: Mesh
    data: TrainingData
    terms: tuple[RewardTerm, ...]
    python_rewards: Mapping[str, Sequence[PythonReward]]
    """For each stage."""
    callbacks: Callbacks

    def run(self, number: int, name: str, stage: Stage) -> dict[str, Any]:
        """Runs what is left of a stage, and gives its result. That is empty if a callback stopped it."""
        folder = run_folder.stage_folder(self.folder, number, name)
        if hosts.on_lead((folder / run_folder.RESULT).exists):
            return read_json(folder / run_folder.RESULT)
        site = StageSite(
            run=self.folder,
            folder=folder,
            name=name,
            seed=(self.recipe.seed, number),
            mesh=self.mesh,
            interruptions=Interruptions(self.mesh, self.recipe.save_seconds),
            callbacks=self.callbacks,
            peak_flops=peak_flops(),
        )
        makers: dict[Artifact, Callable[[StageSite, Any], Work]] = {
            Artifact.POLICY: self._make_policy,
            Artifact.PREFERENCES: self._make_preferences,
            Artifact.REWARD_MODEL: self._make_reward_model,
        }
        work = makers[stage.makes](site, stage)
        with site.interruptions:
            if (result := work()) is not None:
                hosts.on_lead(lambda: write_json(folder / run_folder.RESULT, result))
        return result or {}

    def _make_policy(self, site: StageSite, stage: PolicyTraining) -> Work:
        model = self._latest_policy().learning_from(self.data.corpus.profile, self.recipe.resolution)
        policy, data = model.policy, self._data_for(model.policy)
        policy.settings = self.recipe.policy.with_trace(stage.writes_trace(before=policy.settings.writes_trace))
        examples = WindowExamples(
            data=data,
            tokenize=model.tokenize,
            stage=stage,
            augment=self.recipe.augment,
            policy=policy.settings,
            seed=site.seed,
            lengths=curriculum_lengths(data, stage, policy.codec, self.mesh),
        )
        job = Job(
            stage=stage,
            step=self._step(stage, self.python_rewards[site.name], model),
            examples=examples,
            workload=Workload.of(policy, stage.crop, cached=self.recipe.cache_features),
            validate=functools.partial(self._validate, stage, data, model.detokenize),
            reward_model=self._reward_model(policy, data) if Artifact.REWARD_MODEL in stage.needs(site.name) else None,
            terms=self.terms if stage.takes_reward_terms else (),
            has_reviews=data.has_reviews,
        )
        return _training(site, job, model)

    def _make_preferences(self, site: StageSite, stage: Preferences) -> Work:
        model = self._latest_policy()
        return functools.partial(mine, site, stage, model, self._data_for(model.policy))

    def _make_reward_model(self, site: StageSite, stage: Reward) -> Work:
        recipe, from_policy = self.recipe, stage.start == "policy"
        origin = run_folder.policy_folder(self.folder) if from_policy else initial_models.pretrained_base(recipe)
        model = initial_models.initial_reward_model(recipe, stage, origin, self.mesh)
        path = self._output(run_folder.PREFERENCES) / run_folder.PREFERENCES
        preferences = PreferenceData(path, self._data_for(model.policy), model.tokenize, recipe.decoding.trace_budget)
        job = Job(
            stage=stage,
            step=stage.step,
            examples=preferences.examples(stage, recipe.augment, site.seed),
            workload=Workload.of(model.policy, cached=recipe.cache_features),
            validate=lambda model, *_: preferences.validate(model, self.mesh),
        )
        return _training(site, job, model)

    def _step(self, stage: Any, rewards: Sequence[PythonReward], model: ModelAndTokenizer) -> Callable[[Any], Step]:
        if not rewards:
            return stage.step
        return functools.partial(stage.split_step, score=HostScorer(rewards, model, self.mesh))

    def _validate(
        self,
        stage: PolicyTraining,
        data: TrainingData,
        detokenize: Callable[[Any], str],
        policy: Policy,
        step: int,
        log: StageLog,
    ) -> dict[str, float]:
        if not (entries := data.validation):
            return {}
        windows = data.windows(entries)
        if not stage.trains_answers:
            return validation.head_scores(policy, windows, self.mesh)
        if stage.sampling:
            changed = [entry for entry in entries if entry.changed] or entries
            shown = list(data.windows(spread(changed, validation.PICTURED_WINDOWS)))
            log.show(step, *validation.picture_rollouts(policy, shown, self.mesh, stage.sampling, detokenize))
        greedy = validation.greedy_scores(policy, windows, self.mesh, detokenize)
        return greedy | validation.free_scores(policy, windows, self.mesh)

    def _latest_policy(self) -> ModelAndTokenizer:
        if folder := run_folder.own_output(self.folder, run_folder.POLICY):
            return ModelAndTokenizer.load(folder, self.mesh, self.recipe.compute)
        texts = [self.data.traces[entry.id].trace for entry in self.data.training("all")]
        return initial_models.initial_policy(self.recipe, self.base, self.mesh, texts)

    def _data_for(self, model: Policy) -> TrainingData:
        if not self.recipe.cache_features:
            return self.data
        cache = FeatureCache(model, self.recipe.tiles.layers, self.mesh)
        if not cache.folder.exists():
            report(f"The tower's features are kept in {cache.folder}. The first pass over the data fills it, slowly.")
        return dataclasses.replace(self.data, cache=cache)

    def _reward_model(self, policy: Policy, data: TrainingData) -> RewardModel:
        folder, compute = self._output(run_folder.REWARD_MODEL), self.recipe.compute
        model: Any = ModelAndTokenizer.load(folder, self.mesh, compute, kind=RewardModel, cast=True).policy
        if model.tokens != policy.tokens:
            raise InputError(f"The reward model in {folder} has another tokenizer than the policy. Train it again.")
        if data.cache and data.cache.folder != FeatureCache(model, self.recipe.tiles.layers, self.mesh).folder:
            raise InputError(
                f"The reward model in {folder} has another tower than the policy. Set cache_features=false."
            )
        return model

    def _output(self, marker: str) -> Path:
        folder = run_folder.find_output(self.folder, marker)
        assert folder is not None  # Checked before the first stage.
        return folder


def _training(site: StageSite, job: Job, model: ModelAndTokenizer) -> Work:
    hosts.on_lead(lambda: model.save_metadata(site.folder))
    return functools.partial(train_stage, site, job, model.policy)
