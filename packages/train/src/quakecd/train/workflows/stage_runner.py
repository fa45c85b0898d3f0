"""Each kind of stage, given its inputs. Stages meet only in the run folder, so each holds no model but its own."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from etils.epath import Path
from jax.sharding import Mesh

from quakecd.data.corpus.storage import Corpus, Trace
from quakecd.data.corpus.tiling import spread
from quakecd.data.errors import InputError
from quakecd.train.checkpoints import run_folder as runs
from quakecd.train.checkpoints.model_folder import Bundle
from quakecd.train.distributed import hosts
from quakecd.train.distributed.folders import read_json, write_json
from quakecd.train.method.grpo import Grpo
from quakecd.train.method.leaves import Leaves
from quakecd.train.method.preferences import Preferences
from quakecd.train.method.reward_model import Reward
from quakecd.train.method.rewards import RewardTerm
from quakecd.train.method.stage import PolicyTraining
from quakecd.train.method.workload import Workload
from quakecd.train.policy.policy import Policy
from quakecd.train.policy.reward_model import RewardModel
from quakecd.train.training import validation
from quakecd.train.training.batches import TileExamples
from quakecd.train.training.comparisons import PreferenceData
from quakecd.train.training.interruption import Interruptions
from quakecd.train.training.logs import StageLog
from quakecd.train.training.loop import Job, Place, train_stage
from quakecd.train.workflows import initial_models as start
from quakecd.train.workflows.mining import mine
from quakecd.train.workflows.recipe import STAGES, Recipe


@dataclasses.dataclass(frozen=True, kw_only=True)
class Run:
    folder: Path
    recipe: Recipe
    base: Path | None
    """The folder of the model that it starts from."""
    mesh: Mesh
    corpus: Corpus
    traces: Mapping[str, Trace]
    terms: tuple[RewardTerm, ...]

    def stage(self, number: int, name: str, stage: STAGES) -> dict[str, Any]:
        """Runs what is left of a stage, and gives its result."""
        folder = runs.stage_folder(self.folder, number, name)
        if hosts.on_lead((folder / runs.RESULT).exists):
            return read_json(folder / runs.RESULT)
        interruptions = Interruptions(self.mesh, self.recipe.save_seconds)
        seed = (self.recipe.seed, number)
        place = Place(run=self.folder, folder=folder, name=name, seed=seed, mesh=self.mesh, interruptions=interruptions)

        if isinstance(stage, Preferences):
            bundle = self._policy()
            with interruptions:
                mined = mine(place, stage, bundle, self.corpus, self.traces, self.recipe.validation_tiles)
                return _finish(folder, mined)
        bundle, job = self._reward_job(place, stage) if isinstance(stage, Reward) else self._policy_job(place, stage)
        hosts.on_lead(lambda: bundle.describe(folder))
        with interruptions:
            return _finish(folder, train_stage(place, job, bundle.policy))

    def _policy(self) -> Bundle:
        if folder := runs.own_output(self.folder, runs.POLICY):
            return Bundle.load(folder, self.mesh, self.recipe.compute)
        texts = [self.traces[entry.id].trace for entry in self.corpus.training("all")]
        return start.starting_policy(self.recipe, self.base, self.mesh, texts)

    def _policy_job(self, place: Place, stage: PolicyTraining) -> tuple[Bundle, Job]:
        bundle, recipe = self._policy(), self.recipe
        policy = bundle.policy
        writes_trace = stage.writes_trace(before=policy.settings.decoding.trace_budget > 0)
        policy.settings = policy.settings.with_trace_budget(recipe.decoding.trace_budget if writes_trace else 0)
        examples = TileExamples(
            corpus=self.corpus,
            traces=self.traces,
            tokenize=bundle.tokenize,
            stage=stage,
            augment=recipe.augment,
            policy=policy.settings,
            seed=place.seed,
        )
        validate = functools.partial(self._validate, stage, bundle.tokenizer.decode)
        job = Job(stage=stage, examples=examples, workload=Workload.of(policy, stage.crop), validate=validate)
        if isinstance(stage, Grpo):
            reward_model = self._reward_model(policy) if stage.mu else None
            job = dataclasses.replace(job, reward_model=reward_model, terms=self.terms)
        return bundle, job

    def _validate(
        self, stage: PolicyTraining, spell: Callable[..., Any], policy: Policy, step: int, log: StageLog
    ) -> dict[str, float]:
        if not (entries := validation.validation_entries(self.corpus, self.recipe.validation_tiles)):
            return {}
        tiles, decoding = validation.tiles_of(self.corpus, entries), policy.settings.decoding
        if isinstance(stage, Leaves):
            return validation.head_scores(policy, tiles, self.mesh)
        if isinstance(stage, Grpo):
            shown = spread([entry for entry in entries if entry.changed] or entries, validation.PICTURED_TILES)
            sampling = decoding.held(stage.constrained), stage.temperature, spell
            log.show(
                step, *validation.picture_rollouts(policy, [*map(self.corpus.window, shown)], self.mesh, *sampling)
            )
        return validation.outcomes(policy, tiles, self.mesh, decoding).scores()

    def _reward_job(self, place: Place, stage: Reward) -> tuple[Bundle, Job]:
        origin = runs.policy_folder(self.folder) if stage.start == "policy" else start.pretrained_base(self.recipe)
        bundle = start.starting_reward_model(self.recipe, stage, origin, self.mesh)
        budget = self.recipe.decoding.trace_budget
        data = PreferenceData(self._output(runs.PREFERENCES) / runs.PREFERENCES, self.corpus, bundle.tokenize, budget)
        return bundle, Job(
            stage=stage,
            examples=data.examples(stage, self.recipe.augment, place.seed),
            workload=Workload.of(bundle.policy),
            validate=lambda model, *_: data.validate(model, self.mesh),
        )

    def _reward_model(self, policy: Policy) -> RewardModel:
        folder, compute = self._output(runs.REWARD_MODEL), self.recipe.compute
        model = Bundle.load(folder, self.mesh, compute, kind=RewardModel, dtype=compute.dtype).policy
        if model.tokens != policy.tokens:
            raise InputError(f"The reward model in {folder} has another tokenizer than the policy. Train it again.")
        assert isinstance(model, RewardModel)
        return model

    def _output(self, marker: str) -> Path:
        folder = runs.find_output(self.folder, marker)
        assert folder is not None  # Checked before the first stage.
        return folder


def _finish(folder: Path, result: dict[str, Any] | None) -> dict[str, Any]:
    if result is not None:
        hosts.on_lead(lambda: write_json(folder / runs.RESULT, result))
    return result or {}
