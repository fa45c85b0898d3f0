"""Running one stage. Stages meet only in the run folder, so each holds no model but its own."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from etils.epath import Path

from quakecd.data.corpus import ground
from quakecd.data.errors import InputError
from quakecd.train.checkpoints import run_folder
from quakecd.train.checkpoints.manifest import Manifest
from quakecd.train.checkpoints.model_folder import ModelAndTokenizer
from quakecd.train.distributed import hosts
from quakecd.train.distributed.folders import read_json, write_json
from quakecd.train.method.reward_model import RewardModel
from quakecd.train.policy.parts import Part
from quakecd.train.policy.policy import Policy
from quakecd.train.stages.job import Job, Objective
from quakecd.train.training.augment import Augment
from quakecd.train.training.data import Prompter, TrainingData
from quakecd.train.training.feature_cache import FeatureCache
from quakecd.train.training.loop import StageSite
from quakecd.train.training.monitor import report
from quakecd.train.workflows import initial_models
from quakecd.train.workflows.recipe import Recipe


@dataclasses.dataclass(frozen=True, kw_only=True)
class StageRunner:
    """The `Run` that a stage's job is given."""

    site: StageSite
    recipe: Recipe
    base: Path | None
    """The folder of the model that the run starts from."""
    data: TrainingData
    objective: Objective

    def run(self, job: Job) -> dict[str, Any]:
        """Runs what is left of the stage, and gives its result. That is empty if a callback stopped it."""
        path = self.site.folder / run_folder.RESULT
        if hosts.on_lead(path.exists):
            return read_json(path)
        work = job.prepare(dataclasses.replace(self, recipe=self._with_taught_prompts()))
        with self.site.interruptions:
            if (result := work()) is not None:
                hosts.on_lead(lambda: write_json(path, result))
        return result or {}

    @property
    def augment(self) -> Augment:
        return self.recipe.augment_in(self.site.name)

    @property
    def tunes(self) -> bool:
        is_first = not run_folder.own_output(self.site.run, run_folder.POLICY)
        return is_first and self.base is not None and Manifest.read(self.base) is not None

    def policy(self) -> ModelAndTokenizer:
        if folder := run_folder.own_output(self.site.run, run_folder.POLICY):
            model = ModelAndTokenizer.load(folder, self.site.mesh, self.recipe.compute)
            model.policy.settings = self.recipe.policy.with_trace(model.policy.settings.writes_trace)
        else:
            entries = self.data.training("all")
            texts = [self.data.traces[entry.id].trace for entry in entries]
            prompts = [entry.prompt for entry in entries if entry.prompt]
            model = initial_models.initial_policy(self.recipe, self.base, self.site.mesh, texts, prompts)
            seen = ground.joined(model.trained_ground, ground.of_entries(self.data.corpus, entries))
            model = dataclasses.replace(model, trained_ground=seen)
        return model.learning_from(self.data.corpus.profile, self.recipe.resolution)

    def new_reward_model(self, *, from_policy: bool, trains: Iterable[Part]) -> ModelAndTokenizer:
        origin = run_folder.policy_folder(self.site.run) if from_policy else initial_models.pretrained_base(self.recipe)
        return initial_models.initial_reward_model(self.recipe, tuple(trains), origin, self.site.mesh)

    def reward_model(self, policy: Policy, prompter: Prompter) -> RewardModel:
        folder, compute = self.output(run_folder.REWARD_MODEL), self.recipe.compute
        model: Any = ModelAndTokenizer.load(folder, self.site.mesh, compute, model_class=RewardModel, cast=True).policy
        if not model.tokens.reads_like(policy.tokens):
            raise InputError(
                f"The reward model in {folder} reads other tokens or images than the policy. Train it again."
            )
        if prompter.cache and prompter.cache.folder != self._cache(model).folder:
            raise InputError(
                f"The reward model in {folder} has another tower than the policy. Set cache_features=false."
            )
        return model

    def prompter(self, model: ModelAndTokenizer) -> Prompter:
        cache = self._cache(model.policy) if self.recipe.cache_features else None
        if cache and not cache.folder.exists():
            report(f"The tower's features are kept in {cache.folder}. The first pass over the data fills it, slowly.")
        return Prompter(self.data, model, cache)

    def output(self, marker: str) -> Path:
        folder = run_folder.find_output(self.site.run, marker)
        assert folder is not None  # Checked before the first stage.
        return folder

    def _cache(self, model: Policy) -> FeatureCache:
        return FeatureCache(model, self.recipe.tiles.tower_layers, self.site.mesh)

    def _with_taught_prompts(self) -> Recipe:
        """Once a run has a policy, that knows its prompts best: training adds to what is stored of them."""
        begun = hosts.on_lead((self.site.folder / run_folder.POLICY).exists)
        folder = self.site.folder if begun else run_folder.own_output(self.site.run, run_folder.POLICY)
        taught = Manifest.read(folder) if folder else None
        return (
            self.recipe.replace(targets=taught.policy.targets, instruction_tokens=taught.policy.instruction_tokens)
            if taught
            else self.recipe
        )
