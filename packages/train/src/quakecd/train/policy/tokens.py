"""The few token ids that a policy needs from its tokenizer."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import tokenizers
from jaxtyping import Int

from quakecd.codec import TOKENS, Codec, Vocabulary
from quakecd.codec.alphabet import FOREIGN, OPEN
from quakecd.data.errors import InputError
from quakecd.train.models.chat import ChatFormat
from quakecd.train.policy.prompt import ChatTemplate
from quakecd.train.policy.settings import PolicySettings

NO_TOKEN = -1
"""Fills the slots after a trace."""

type Tokenizer = Any
"""One of transformers', which is too slow to import for an annotation."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tokens:
    """All that a policy knows of its tokenizer."""

    vocabulary: Vocabulary
    think: int
    end_think: int
    end: int
    banned: tuple[int, ...]
    """Control tokens, which an answer may never hold."""
    used: int
    """The model's rows from here on are spare, and banned too."""
    template: ChatTemplate
    named_prompts: tuple[tuple[int, ...], ...]
    """The text of each target, so that one can be asked for with no tokenizer."""
    added_tags: tuple[int, ...] = ()
    """The trace's tags, if the pretrained model did not have them."""
    phrases: tuple[int, ...] = ()
    """Some usual traces, one after another, from which the sampler speculates."""

    @classmethod
    def of(cls, tokenizer: Tokenizer, chat: ChatFormat, settings: PolicySettings, traces: Sequence[str] = ()) -> Self:
        """`traces` are examples of what the policy usually writes."""
        ids, tags = tokenizer.get_vocab(), (chat.think, chat.end_think)
        if missing := [name for name in (chat.pad, chat.end, chat.image, *tags, *TOKENS) if name not in ids]:
            raise InputError(f"The tokenizer lacks {' '.join(missing)}. Use the one that came with the model.")

        def encode(text: str) -> tuple[int, ...]:
            return tuple(tokenizer.encode(text, add_special_tokens=False))

        head, tail = map(encode, chat.around_text(tokenizer, settings.images))
        if head.count(ids[chat.image]) != settings.images or not tail:
            raise InputError(f"The chat template must write {chat.image} for each image, then the text. Restore it.")
        vocabulary = Vocabulary.from_tokens(ids, pad_id=ids[chat.pad])
        _require_same_spelling(tokenizer, vocabulary)
        control = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        padding = [(ids[chat.pad],) * target.padding for target in settings.targets] or [()]
        as_text = text_encoder(tokenizer)
        texts = [
            encode(text) if settings.instruction_tokens and index != settings.prompted else as_text(text)
            for index, text in enumerate(settings.instructions)
        ]
        return cls(
            vocabulary=vocabulary,
            think=ids[chat.think],
            end_think=ids[chat.end_think],
            end=ids[chat.end],
            banned=tuple(sorted(control - {ids[chat.end]})),
            used=max(ids.values()) + 1,
            template=ChatTemplate(head=head, tail=tail, image=ids[chat.image], pad=ids[chat.pad]),
            named_prompts=tuple((*words, *pads) for words, pads in zip(texts, padding, strict=True)),
            added_tags=() if chat.has_trace_tags else tuple(ids[tag] for tag in tags),
            phrases=encode("".join(chat.think + trace + chat.end_think for trace in traces)),
        )

    def reads_like(self, other: Self) -> bool:
        """Whether prompts and answers that are made for one mean the same to the other."""
        return dataclasses.replace(self, named_prompts=other.named_prompts, phrases=other.phrases) == other

    @property
    def pad(self) -> int:
        return self.vocabulary.ids[0]

    @property
    def image(self) -> int:
        return self.template.image

    @property
    def open_mask(self) -> int:
        return self.vocabulary.ids[OPEN]

    @property
    def of_classes(self) -> Int[np.ndarray, "classes"]:
        """The token of each of the grammar's classes. Ordinary text has none."""
        named = [*self.vocabulary.ids, self.think, self.end_think, self.end]
        return np.insert(np.array(named, np.int32), FOREIGN, NO_TOKEN)

    @property
    def new(self) -> tuple[int, ...]:
        """The tokens that a pretrained model must learn: the mask's 19, then any added tags."""
        return self.vocabulary.ids[OPEN : OPEN + len(TOKENS)] + self.added_tags


def text_encoder(tokenizer: Tokenizer) -> Callable[[str], list[int]]:
    """Encodes a prompt or a trace as ordinary text: with no added token, whatever it spells."""
    whole = tokenizer.backend_tokenizer
    plain = tokenizers.Tokenizer(whole.model)
    plain.normalizer, plain.pre_tokenizer = whole.normalizer, whole.pre_tokenizer
    return lambda text: plain.encode(text).ids


def _require_same_spelling(tokenizer: Tokenizer, vocabulary: Vocabulary) -> None:
    """Other programs will tokenize a mask's text, and must get the ids that the model was trained on."""
    runs = "".join(f"<BG>*{count}{separator}" for count in range(2, 130) for separator in "|\n")
    text = f"<seg>{runs}{'|'.join(TOKENS[2:])}\n<FG>*10</seg>"
    symbols = Codec(32, 32).from_text(text)
    if tokenizer.encode(text, add_special_tokens=False) != [vocabulary.ids[symbol] for symbol in symbols]:
        raise InputError(
            "The tokenizer merges digits or separators, and a mask needs each digit, '|', '*' and newline to be a "
            "token of its own. Use the tokenizer that came with the model."
        )
