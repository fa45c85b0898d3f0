"""Step 3, the reward model: a score for a trace, learned from preferences."""

import dataclasses
from typing import ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt8

from quakecd.train.method.preferences import RANKS
from quakecd.train.method.stage import NEEDS_TRACES, Artifact, Share, Step, StepShape, Training
from quakecd.train.method.update import Frozen, Learner, Metrics, gradient_of, update
from quakecd.train.method.workload import Work, Workload
from quakecd.train.models.backbone import Backbone, ImageFeatures
from quakecd.train.models.layers import Probe
from quakecd.train.policy.parts import Part
from quakecd.train.policy.policy import Find, Pairs, Policy
from quakecd.train.policy.settings import PolicySettings, TileOptions
from quakecd.train.policy.tokens import NO_TOKEN, Tokens


def reward_model_loss(
    scores: Float[Array, "batch traces"], prefers: Bool[Array, "batch traces traces"]
) -> Float[Array, ""]:
    """Bradley and Terry's loss: the mean of `-log sigmoid(scores[i] - scores[j])` wherever `prefers[i, j]`.

    >>> print(f"{reward_model_loss(jnp.array([[2.0, 2.0]]), jnp.array([[[False, True], [False, False]]])):.3f}")
    0.693
    """
    return -jax.nn.log_sigmoid(_margins(scores)).sum(where=prefers) / jnp.maximum(prefers.sum(), 1)


def _margins(scores: Float[Array, "batch traces"]) -> Float[Array, "batch traces traces"]:
    return scores[:, :, None] - scores[:, None, :]


class RewardModel(Policy):
    """The policy's backbone and prompt, with a scalar head. It is given a trace, and never the mask."""

    def __init__(self, model: Backbone, tokens: Tokens, settings: PolicySettings, rngs: nnx.Rngs) -> None:
        model.lm_head = None  # It generates nothing.
        # Of the tile options, only the summary reaches a trace.
        tiles = TileOptions(summary=True, layers=settings.tiles.layers) if settings.tiles.summary else TileOptions()
        super().__init__(model, tokens, dataclasses.replace(settings.with_trace(True), tiles=tiles), rngs)
        self.score_head = Probe(model.config.text.hidden_size, rngs, bias=False)
        self.score_head.weight[...] *= 0.1  # So that all traces start with about the same score.

    def score(
        self,
        pairs: Pairs,
        traces: Int[Array, "batch group slots"],
        features: ImageFeatures | None = None,
        find: Find = None,
    ) -> Float[Array, "batch group"]:
        """The head's value at each trace's `</think>`. A trace is token ids, then NO_TOKEN."""
        tokens, context = self.tokens, self.prefill(pairs, features, find)
        opening = jnp.broadcast_to(jnp.array([tokens.template[-1], tokens.think]), (*traces.shape[:2], 2))
        ids = jnp.concatenate([opening, traces, jnp.full_like(traces[..., :1], NO_TOKEN)], axis=-1)
        last = (ids == NO_TOKEN).argmax(-1)
        ids = jnp.where(ids == NO_TOKEN, tokens.end_think, ids)
        inputs = self.decoder_inputs(context, ids, jnp.arange(ids.shape[-1]), jnp.full_like(ids, -1))
        scores = self.score_head(self.model.extend(context.prefix, *inputs).astype(jnp.float32))[..., 0]
        return jnp.take_along_axis(scores, last[..., None], axis=-1)[..., 0]


class Comparisons(NamedTuple):
    """All the preferences about one pair of images share its vision pass and its prompt."""

    pairs: UInt8[Array, "*batch 2 side side 3"]
    traces: Int[Array, "*batch ranks slots"]
    prefers: Bool[Array, "*batch ranks ranks"]
    features: ImageFeatures | None = None
    find: Int[Array, "*batch"] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reward(Training):
    makes: ClassVar[Artifact] = Artifact.REWARD_MODEL
    chooses_by: ClassVar[str] = "accuracy"

    kind: Literal["reward"] = "reward"
    trains: tuple[Part, ...] = ("decoder",)
    start: Literal["base", "policy"] = "base"
    fresh_pairs: Share = 0.0

    def needs(self, name: str) -> dict[Artifact, str]:
        mined = "preferences. Put a stage that mines them before it, or give --init a run that has some"
        base = f"a base checkpoint, and this model began from scratch. Set stages.{name}.start=policy"
        needs = NEEDS_TRACES | {Artifact.PREFERENCES: mined}
        return needs | {Artifact.PRETRAINED_BASE: base} if self.start == "base" else needs

    def check(self, policy: PolicySettings) -> None:
        if not policy.decoding.trace_budget:
            raise ValueError("it scores traces, so decoding.trace_budget must be above 0")
        if "decoder" not in self.trains:
            raise ValueError("trains must hold 'decoder', which the scalar head goes with")

    def shape(self, policy: Policy) -> StepShape:
        return StepShape(len(RANKS), policy.settings.decoding.trace_budget + 3, uses_head=False)

    def work(self, load: Workload, length: float) -> Work:
        return load.forward(len(RANKS), length, self.trains, head=False)

    def loss(
        self, model: RewardModel, examples: tuple[Comparisons, Float[Array, "batch ranks ranks"]]
    ) -> tuple[Array, Metrics]:
        batch, weights = examples
        scores = model.score(batch.pairs, batch.traces, batch.features, batch.find)
        accuracy = ((_margins(scores) > 0) * weights).sum()
        return reward_model_loss(scores, batch.prefers) * weights.sum(), {"accuracy": accuracy}

    def step(self, optimizer: optax.GradientTransformation) -> Step:
        @jax.jit(donate_argnames="learner")
        def step(learner: Learner, frozen: Frozen, batch: Comparisons, key: PRNGKeyArray) -> tuple[Learner, Metrics]:
            examples = batch, batch.prefers / jnp.maximum(batch.prefers.sum(), 1)
            gradient = gradient_of(self.loss, learner.weights, frozen)
            learner, metrics = update(gradient, learner, examples, optimizer, self.microbatches)
            return learner, metrics | {"answer_length": (batch.traces != NO_TOKEN).sum(-1).mean()}

        return step
