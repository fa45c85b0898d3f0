"""Tokenizers, and the few ids that a policy needs from one."""

from __future__ import annotations

import dataclasses
import tempfile
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
from etils.epath import Path, PathLike

from quakecd.codec import TOKENS, Codec, Vocabulary
from quakecd.data.errors import InputError
from quakecd.train.distributed.folders import children, read_json, write_whole

if TYPE_CHECKING:
    from jaxtyping import Int
    from transformers import PreTrainedTokenizerBase as Tokenizer

PAD, START, END = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
VISION_START, IMAGE, VISION_END = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"
THINK, END_THINK = "<think>", "</think>"
NO_TOKEN = -1
"""Fills the slots after a trace."""

_SMALL_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}{{ '\\n' }}{% for part in message.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
    "{% endfor %}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
)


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

    @classmethod
    def of(cls, tokenizer: Tokenizer, instruction: str) -> Tokens:
        ids = tokenizer.get_vocab()
        if missing := [name for name in (PAD, END, IMAGE, THINK, END_THINK, *TOKENS) if name not in ids]:
            raise InputError(f"The tokenizer lacks {' '.join(missing)}. Use the one that came with the model.")
        text = tokenizer.apply_chat_template(conversation(instruction), add_generation_prompt=True, tokenize=False)
        template = tuple(tokenizer.encode(str(text), add_special_tokens=False))
        if template.count(ids[IMAGE]) != 2:
            raise InputError(f"The prompt must hold {IMAGE} twice. Check the chat template and the instruction.")
        vocabulary = Vocabulary.from_tokens(ids, pad_id=ids[PAD])
        _require_same_spelling(tokenizer, vocabulary)
        control = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        return cls(
            vocabulary=vocabulary,
            image=ids[IMAGE],
            think=ids[THINK],
            end_think=ids[END_THINK],
            end=ids[END],
            banned=tuple(sorted(control - {ids[END]})),
            used=max(ids.values()) + 1,
            template=template,
        )

    @property
    def pad(self) -> int:
        return self.vocabulary.ids[0]

    @property
    def new(self) -> tuple[int, ...]:
        """The ids of the 19 mask tokens."""
        return self.vocabulary.ids[1 : 1 + len(TOKENS)]

    def prompt(self, tiles: int) -> Int[np.ndarray, "length"]:
        """The one prompt, in training and in prediction alike, for images of so many tiles."""
        template = np.array(self.template, np.int32)
        return template.repeat(np.where(template == self.image, tiles, 1))


def conversation(instruction: str) -> list[dict[str, Any]]:
    return [{"role": "user", "content": [{"type": "image"}, {"type": "image"}, {"type": "text", "text": instruction}]}]


def load_tokenizer(model: PathLike) -> Tokenizer:
    from transformers import AutoTokenizer  # Slow to import.

    folder = Path(model)
    try:
        with tempfile.TemporaryDirectory() as local:  # transformers cannot read a bucket.
            _copy_text_files(folder, local)
            tokenizer = AutoTokenizer.from_pretrained(local)
    except (OSError, ValueError) as error:
        raise InputError(f"The tokenizer in {folder} cannot be read ({error}). Restore its files.") from error
    if (folder / "chat_template.json").exists():  # The processor's template comes before the tokenizer's.
        tokenizer.chat_template = read_json(folder / "chat_template.json")["chat_template"]
    if not tokenizer.chat_template:
        raise InputError(f"{folder} has no chat template. Copy the tokenizer's files from the original checkpoint.")
    return tokenizer


def save_tokenizer(tokenizer: Tokenizer, folder: PathLike) -> None:
    with tempfile.TemporaryDirectory() as local:
        tokenizer.save_pretrained(local)
        _copy_text_files(local, folder)


def add_mask_tokens(tokenizer: Tokenizer) -> None:
    """Adds those of the 19 tokens that are new. They are not special, or decoding would strip them."""
    from tokenizers import AddedToken

    tokenizer.add_tokens([AddedToken(token, normalized=False, special=False) for token in TOKENS])


def train_tokenizer(texts: Iterable[str], size: int) -> Tokenizer:
    """A byte-level BPE of at most `size` tokens, plus Qwen's control tokens and the mask's."""
    import tokenizers
    from tokenizers import pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    apart = pre_tokenizers.Split(tokenizers.Regex(r"[0-9|*\n]"), "isolated")
    core.pre_tokenizer = pre_tokenizers.Sequence([apart, pre_tokenizers.ByteLevel(add_prefix_space=False)])
    core.decoder = tokenizers.decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator([*texts, "user", "assistant"], trainer)
    core.add_special_tokens([PAD, START, END, VISION_START, VISION_END, IMAGE])
    core.add_tokens([THINK, END_THINK])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, pad_token=PAD, eos_token=END)
    tokenizer.chat_template = _SMALL_TEMPLATE
    add_mask_tokens(tokenizer)
    return tokenizer


def _copy_text_files(source: PathLike, target: PathLike) -> None:
    for path in children(source):
        if path.suffix in (".json", ".jinja", ".txt"):
            write_whole(Path(target) / path.name, path.read_bytes())


def _require_same_spelling(tokenizer: Tokenizer, vocabulary: Vocabulary) -> None:
    """Other programs will tokenize a mask's text, and must get the ids that the model was trained on."""
    runs = "".join(f"<BG>*{count}{separator}" for count in range(2, 130) for separator in "|\n")
    text = f"<seg>{runs}{'|'.join(TOKENS[2:])}\n<FG>*10</seg>"
    symbols = Codec(32, 32).from_text(text)
    if tokenizer.encode(text, add_special_tokens=False) != [vocabulary.ids[symbol] for symbol in symbols]:
        raise InputError(
            "The tokenizer merges digits or separators, and a mask needs each digit, '|', '*' and newline to be a "
            "token of its own. Use Qwen3-VL's tokenizer."
        )
