"""The few token ids that a policy needs from its tokenizer."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from jaxtyping import Int

from quakecd.codec import TOKENS, Codec, Vocabulary
from quakecd.codec.alphabet import FOREIGN, OPEN
from quakecd.data.errors import InputError
from quakecd.data.traces import brief
from quakecd.data.traces.template import Facts, contradict, describe
from quakecd.train.models.chat import ChatFormat

NO_TOKEN = -1
"""Fills the slots after a trace."""

type Tokenizer = Any
"""One of transformers', which is too slow to import for an annotation."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tokens:
    """All that compiled code knows of a tokenizer."""

    vocabulary: Vocabulary
    image: int
    think: int
    end_think: int
    end: int
    banned: tuple[int, ...]
    """Control tokens, which an answer may never hold."""
    used: int
    """The model's rows from here on are spare, and banned too."""
    template: tuple[int, ...]
    """The prompt, with one placeholder for each date."""
    added_tags: tuple[int, ...] = ()
    """The trace's tags, if the pretrained model did not have them."""
    other_templates: tuple[tuple[int, ...], ...] = ()
    """The prompts for the targets after the first."""
    phrases: tuple[int, ...] = ()
    """Some of the template's traces, one after another, from which the sampler guesses words."""

    @classmethod
    def of(cls, tokenizer: Tokenizer, chat: ChatFormat, *instructions: str) -> Self:
        ids, tags = tokenizer.get_vocab(), (chat.think, chat.end_think)
        if missing := [name for name in (chat.pad, chat.end, chat.image, *tags, *TOKENS) if name not in ids]:
            raise InputError(f"The tokenizer lacks {' '.join(missing)}. Use the one that came with the model.")
        template, *others = (_encoded(tokenizer, chat, text) for text in padded(tokenizer, chat, instructions))
        if template.count(ids[chat.image]) != 2:
            raise InputError(f"The prompt must hold {chat.image} twice. Check the chat template and the instruction.")
        vocabulary = Vocabulary.from_tokens(ids, pad_id=ids[chat.pad])
        _require_same_spelling(tokenizer, vocabulary)
        control = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        return cls(
            vocabulary=vocabulary,
            image=ids[chat.image],
            think=ids[chat.think],
            end_think=ids[chat.end_think],
            end=ids[chat.end],
            banned=tuple(sorted(control - {ids[chat.end]})),
            used=max(ids.values()) + 1,
            template=template,
            added_tags=() if chat.has_trace_tags else tuple(ids[tag] for tag in tags),
            other_templates=tuple(others),
            phrases=tuple(tokenizer.encode(_phrases(chat), add_special_tokens=False)),
        )

    @property
    def pad(self) -> int:
        return self.vocabulary.ids[0]

    @property
    def open_mask(self) -> int:
        return self.vocabulary.ids[OPEN]

    @property
    def of_kinds(self) -> Int[np.ndarray, "kinds"]:
        """The token of each of the grammar's kinds. Ordinary text has none."""
        named = [*self.vocabulary.ids, self.think, self.end_think, self.end]
        return np.insert(np.array(named, np.int32), FOREIGN, NO_TOKEN)

    @property
    def new(self) -> tuple[int, ...]:
        """The tokens that a pretrained model must learn: the mask's 19, then any added tags."""
        return self.vocabulary.ids[OPEN : OPEN + len(TOKENS)] + self.added_tags

    def prompt(self, image_tokens: int) -> Int[np.ndarray, "length"]:
        """The first target's. All have their images in the same places."""
        return self.prompts(image_tokens)[0]

    def prompts(self, image_tokens: int) -> Int[np.ndarray, "targets length"]:
        """In training and in prediction alike, for images of so many tokens each."""
        templates = np.array([self.template, *self.other_templates], np.int32)
        return templates.repeat(np.where(templates[0] == self.image, image_tokens, 1), axis=1)


def padded(tokenizer: Tokenizer, chat: ChatFormat, instructions: Sequence[str]) -> list[str]:
    """Made as long as each other with pad tokens, so that a batch can mix targets and still need no mask."""
    lengths = [len(_encoded(tokenizer, chat, text)) for text in instructions]
    return [text + chat.pad * (max(lengths) - length) for text, length in zip(instructions, lengths, strict=True)]


def _phrases(chat: ChatFormat) -> str:
    rng, unchanged = np.random.default_rng(0), [Facts(light=light) for light in (-1, 0, 1)]
    changed = [contradict(facts, 256, rng) for facts in unchanged * 4]
    traces = [describe(facts, rng) for facts in unchanged * 2 + changed]
    traces += [brief.describe(dataclasses.replace(it, share=it.percent, built=1.0)) for it in unchanged + changed[:6]]
    return "".join(chat.think + trace + chat.end_think for trace in traces)


def _encoded(tokenizer: Tokenizer, chat: ChatFormat, instruction: str) -> tuple[int, ...]:
    return tuple(tokenizer.encode(chat.prompt(tokenizer, instruction), add_special_tokens=False))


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
