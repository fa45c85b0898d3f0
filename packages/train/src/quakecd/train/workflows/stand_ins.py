"""A recipe's models and steps with random weights and no tokenizer. Under `eval_shape`, they are shapes alone."""

import jax
import jax.numpy as jnp
from flax import nnx

from quakecd.codec import Vocabulary
from quakecd.codec.alphabet import FOREIGN
from quakecd.train.method.reward_model import RewardModel
from quakecd.train.method.update import Frozen, Learner
from quakecd.train.models.backbone import ModelConfig
from quakecd.train.planning.memory import Arguments
from quakecd.train.policy.parts import Part, split_policy
from quakecd.train.policy.policy import Policy, random_backbone
from quakecd.train.policy.prompt import ChatTemplate, Prompt
from quakecd.train.policy.settings import PolicySettings
from quakecd.train.policy.tokens import Tokens
from quakecd.train.training.optimizer import build_optimizer
from quakecd.train.training.settings import Training
from quakecd.train.workflows.initial_models import make_trainable
from quakecd.train.workflows.recipe import Recipe

TEMPLATE_TOKENS = 12
"""About what a chat template adds to the images and the text."""
BYTES_PER_TOKEN = 4


def stand_in_tokens(config: ModelConfig, settings: PolicySettings) -> Tokens:
    """Ids that give prompts and a vocabulary of the right sizes."""
    image = config.image_token_id
    ids = [token for token in range(FOREIGN + 5) if token != image]
    think, end_think, end, word = ids[FOREIGN : FOREIGN + 4]
    head, tail = (word, image) * settings.images, (word,) * (TEMPLATE_TOKENS - settings.images)
    texts = [*settings.instructions, *(text for target in settings.targets for text in target.examples)]
    return Tokens(
        vocabulary=Vocabulary(tuple(ids[:FOREIGN])),
        think=think,
        end_think=end_think,
        end=end,
        banned=(image,),
        used=config.text.vocab_size,
        template=ChatTemplate(head=head, tail=tail, image=image, pad=ids[0]),
        named_prompts=tuple((word,) * (len(text.encode()) // BYTES_PER_TOKEN) for text in texts),
    )


def random_arguments(recipe: Recipe, config: ModelConfig, name: str) -> Arguments:
    """Those of a stage's step, as a run would hold them."""
    stage, job = recipe.stages[name], recipe.jobs[name]
    settings = recipe.policy.with_trace(job.shape.samples if job.writes_trace is None else job.writes_trace)
    model = _random_model(job.model, recipe, config, settings, recipe.trained_parts(job.model))
    graph, weights, rest = split_policy(model, job.shape.trains)
    learner = Learner(weights, build_optimizer(stage, 100).init(weights) if isinstance(stage, Training) else ())
    reference = jax.tree.map(jnp.copy, weights) if job.shape.keeps_reference else None
    reward_model = _random_model(RewardModel, recipe, config, settings, ()) if job.shape.scores_traces else None
    prompt = random_prompt(model, stage.batch, job.shape.side(settings.dialect.window))
    return Arguments(learner, Frozen(graph, rest, reference, reward_model), job.random_batch(model, prompt))


def random_policy(recipe: Recipe, config: ModelConfig) -> Policy:
    """The policy that a run ends with, all in the precision that it computes in."""
    return _random_model(Policy, recipe, config, recipe.policy.with_trace(True), ())


def random_prompt(policy: Policy, batch: int, side: int) -> Prompt:
    """Noise, with the longest text. It has a mask if a run's texts would differ in length."""
    images = jax.random.bits(jax.random.key(0), (batch, policy.settings.images, side, side, 3), jnp.uint8)
    lengths = [len(words) for words in policy.tokens.named_prompts]
    is_padded = len(set(lengths)) > 1 or policy.settings.prompted is not None
    return jax.tree.map(jnp.asarray, policy.prompt(images, slots=max(lengths) if is_padded else None))


def _random_model(
    model_class: type[Policy], recipe: Recipe, config: ModelConfig, settings: PolicySettings, trains: tuple[Part, ...]
) -> Policy:
    rngs = nnx.Rngs(recipe.seed)
    backbone = random_backbone(config, recipe.compute, settings, rngs)
    return make_trainable(model_class(backbone, stand_in_tokens(config, settings), settings, rngs), recipe, trains)
