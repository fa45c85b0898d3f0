"""The policy: a backbone that answers a prompt in the mask language, with a conditioner around it."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, ArrayLike, Bool, Float, Int, UInt8

from quakecd.codec import Codec, Vocabulary
from quakecd.train.models.backbone import Backbone, ModelConfig
from quakecd.train.models.compute import Compute
from quakecd.train.models.decoder import Embedded, Hidden, Positions
from quakecd.train.models.packing import Packing
from quakecd.train.policy.conditioners import Conditioning, Labels, Layout, build_conditioner
from quakecd.train.policy.conditioners.base import Keys, TileFeatures
from quakecd.train.policy.grammar import AnswerGrammar
from quakecd.train.policy.next_token import NextToken
from quakecd.train.policy.prompt import Prompt, Words
from quakecd.train.policy.settings import PolicySettings
from quakecd.train.policy.targets import Query
from quakecd.train.policy.tokens import Tokens

LEAST_SLOTS = 32

Answers = Int[Array, "batch group length"]
PerToken = Float[Array, "batch group length"]


class Context(NamedTuple):
    """A batch of prompts, embedded up to their last token, which is the first input of each answer."""

    prompts: Embedded
    tiles: TileFeatures
    conditioning: Conditioning
    start: Int[Array, "batch"]
    """The position of that last token."""


class _Read(NamedTuple):
    """Whole answers, packed."""

    packing: Packing
    hidden: Float[Array, "shards 1 room width"]
    allowed: Bool[Array, "shards 1 room classes"]
    ids: Int[Array, "shards 1 room"]


class Policy(nnx.Module):
    """A vision-language model that answers a prompt with a trace and a mask. It is a pytree."""

    def __init__(self, model: Backbone, tokens: Tokens, settings: PolicySettings, rngs: nnx.Rngs) -> None:
        self.model, self.tokens, self.settings = model, tokens, settings
        layout = Layout(config=model.config, codec=settings.dialect.codec(), targets=settings.targets)
        self.conditioner = build_conditioner(settings.tiles, layout, rngs)
        self.origin: Hashable = None  # What `load_policy` keeps for `save_policy`.

    @property
    def codec(self) -> Codec:
        """The mask language that it writes, for windows of the size that it was trained on."""
        return self.settings.dialect.codec()

    @property
    def vocabulary(self) -> Vocabulary:
        """Between its token ids and the codec's symbols."""
        return self.tokens.vocabulary

    def grammar(self, side: int, constrained: bool | None = None) -> AnswerGrammar:
        """For windows of this size. Unless told, it is constrained if the policy was trained to be."""
        decoding = self.settings.decoding
        return AnswerGrammar(
            tokens=self.tokens,
            codec=self.settings.dialect.codec(side),
            constrained=decoding.constrained if constrained is None else constrained,
            writes_trace=self.settings.writes_trace,
            trace_limit=decoding.trace_budget,
            mask_limit=decoding.mask_budget,
        )

    def prompt(
        self,
        images: UInt8[ArrayLike, "batch images side side 3"],
        targets: int | Sequence[int] = 0,
        texts: Sequence[Words] | None = None,
        slots: int | None = None,
    ) -> Prompt:
        """Each example asks for its target, by its own text if there are `texts`. `slots` is the room for a text."""
        batch, _, side, *_ = np.shape(images)
        indexes = np.broadcast_to(np.asarray(targets, np.int32), batch)
        texts = texts or [self.tokens.named_prompts[index] for index in indexes]
        image_tokens = self.model.config.vision.tokens_per_side(side) ** 2
        return Prompt(images, *self.tokens.template.fill(texts, image_tokens, slots), indexes)

    def ask(
        self,
        images: UInt8[ArrayLike, "batch images side side 3"],
        queries: Sequence[Query],
        tokenize: Callable[[str], Words],
    ) -> Prompt:
        """Unless all ask for one named target, texts are padded to a power of two, so that few lengths compile."""
        targets, named = [query.target for query in queries], self.settings.instructions
        if len(set(queries)) == 1 and targets[0] != self.settings.prompted and queries[0].text == named[targets[0]]:
            return self.prompt(images, targets)
        words = {
            it: self.tokens.named_prompts[it.target] if it.text == named[it.target] else tokenize(it.text)
            for it in {*queries}
        }
        slots = max(LEAST_SLOTS, 1 << (max(map(len, words.values())) - 1).bit_length())
        return self.prompt(images, targets, [words[query] for query in queries], slots)

    def encode(self, prompt: Prompt) -> Prompt:
        """With the tower's features, which are computed unless it has them."""
        layers = self.settings.tiles.tower_layers
        return prompt._replace(features=prompt.features or self.model.encode_images(jnp.asarray(prompt.images), layers))

    def tile_features(self, prompt: Prompt) -> TileFeatures:
        return self.conditioner.read(self.encode(prompt))

    def context(self, prompt: Prompt, labels: Labels | None = None, keys: Keys | None = None) -> Context:
        """One vision pass for each prompt, however many answers follow.

        SFT also gives the `labels` and a random key for each example, for the conditioner.
        """
        prompt = self.encode(prompt)
        assert prompt.features is not None
        # Padding is at the end, so dropping the first of `valid` leaves out each prompt's last token.
        ids, valid = jnp.asarray(prompt.ids)[:, :-1], None if prompt.valid is None else jnp.asarray(prompt.valid)[:, 1:]
        embedded, tiles = self.model.embed_prompts(ids, valid, prompt.features), self.conditioner.read(prompt)
        last_image = embedded.positions[:, self.image_places(tiles)[-1]]
        conditioning = self.conditioner.condition(tiles, prompt, labels, keys)
        start = embedded.positions[..., 0].max(1, where=valid, initial=0) + 1
        return Context(embedded, tiles, conditioning._replace(places=self.conditioner.places(last_image)), start)

    def image_places(self, tiles: TileFeatures) -> Int[np.ndarray, "images _tiles"]:
        """Where the visual tokens lie. That is the same in every prompt, since the images come before the text."""
        _, images, rows, columns, _ = tiles.shape
        [ids], _ = self.tokens.template.fill([()], rows * columns)
        return np.flatnonzero(ids == self.tokens.image).reshape(images, -1)

    def decoder_inputs(
        self, context: Context, previous: Answers, index: Int[Array, "#batch #group length"], tile: Answers
    ) -> tuple[Hidden, Positions]:
        """For predicting token `index` of an answer, which follows `previous` and describes `tile`, or -1 for none."""
        time = jnp.broadcast_to(context.start[:, None, None] + index, previous.shape)
        positions = jnp.stack([time] * (3 if self.model.config.text.has_spatial_positions else 1), axis=-1)
        return context.conditioning.apply(self.model.embed(previous), positions, tile)

    def teacher_forced(self, context: Context, answers: Answers, tiles: Answers) -> tuple[Hidden, Positions]:
        """The decoder's inputs for predicting every token of whole answers."""
        previous = jnp.roll(answers, 1, axis=-1).at[..., 0].set(self.tokens.template.tail[-1])
        return self.decoder_inputs(context, previous, jnp.arange(answers.shape[-1])[None, None], tiles)

    def log_probs(
        self,
        context: Context,
        answers: Answers,
        grammar: AnswerGrammar,
        temperature: float = 1,
        room: int | None = None,
    ) -> PerToken:
        """What the sampler would give each token of these answers; 0 for padding. `room` is as in `Packing`."""
        packing, *read = self._read(context, answers, grammar, room)
        log_probs = NextToken(self.model, self.tokens, temperature).log_probs(*read)
        return jnp.where(answers != self.tokens.pad, packing.unpack(log_probs), 0)

    def log_probs_and_entropy(
        self,
        context: Context,
        answers: Answers,
        grammar: AnswerGrammar,
        temperature: float = 1,
        room: int | None = None,
    ) -> tuple[PerToken, PerToken]:
        """Also the entropy of the distribution at each token, which takes the head one more pass."""
        (packing, *read), token_mask = self._read(context, answers, grammar, room), answers != self.tokens.pad
        next_token = NextToken(self.model, self.tokens, temperature)
        log_probs, entropy = map(packing.unpack, (next_token.log_probs(*read), next_token.entropy(*read[:2])))
        return jnp.where(token_mask, log_probs, 0), jnp.where(token_mask, entropy, 0)

    def lengths(self, answers: Int[Array, "*batch length"]) -> Int[Array, "*batch"]:
        """Up to the last token that is not padding."""
        return jax.lax.cummax((answers != self.tokens.pad).astype(jnp.int32), answers.ndim - 1, reverse=True).sum(-1)

    def _read(self, context: Context, answers: Answers, grammar: AnswerGrammar, room: int | None) -> _Read:
        states, packing = grammar.follow(answers), Packing.of(self.lengths(answers), answers.shape[-1], room)
        hidden = self.model.read(context.prompts, *self.teacher_forced(context, answers, grammar.tile(states)), packing)
        allowed = grammar.allowed(states) & (answers != self.tokens.pad)[..., None]
        return _Read(packing, hidden, packing.pack(allowed), packing.pack(answers))


def random_backbone(config: ModelConfig, compute: Compute, settings: PolicySettings, rngs: nnx.Rngs) -> Backbone:
    """With the vision tower that `settings` names."""
    tower = settings.tower.build(config.text.hidden_size, rngs) if settings.tower else None
    return config.build(compute, rngs, tower)
