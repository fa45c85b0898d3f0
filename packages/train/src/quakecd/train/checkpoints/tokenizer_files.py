"""Tokenizers: reading and writing them, and giving them the mask language's tokens."""

import json
import tempfile

import tokenizers
from etils.epath import Path, PathLike

from quakecd.codec import TOKENS
from quakecd.data.errors import InputError
from quakecd.train.distributed.folders import children, read_json, write_whole
from quakecd.train.models.chat import ChatFormat
from quakecd.train.policy.tokens import Tokenizer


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


def with_new_tokens(tokenizer: Tokenizer, chat: ChatFormat) -> Tokenizer:
    """With the mask's tokens and the trace's tags. They are not special, or decoding would strip them."""
    known, tags = tokenizer.get_vocab(), () if chat.has_trace_tags else (chat.think, chat.end_think)
    wanted = [name for name in (*TOKENS, *tags) if name not in known]
    reserved = [name for name in known if chat.reserved_prefix and name.startswith(chat.reserved_prefix)]
    if renames := dict(zip(sorted(reserved, key=known.get), wanted, strict=False)):
        tokenizer = _renamed(tokenizer, renames)
    tokenizer.add_tokens(
        [tokenizers.AddedToken(name, normalized=False, special=False) for name in wanted[len(renames) :]]
    )
    return tokenizer


def _renamed(tokenizer: Tokenizer, renames: dict[str, str]) -> Tokenizer:
    """transformers can add a token but not rename one, so its file is edited."""
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        content = read_json(path := Path(folder) / "tokenizer.json")
        for token in content["added_tokens"]:
            if token["content"] in renames:
                token |= {"content": renames[token["content"]], "special": False}
        path.write_text(json.dumps(content))
        return load_tokenizer(folder)


def _copy_text_files(source: PathLike, target: PathLike) -> None:
    for path in children(source):
        if path.suffix in (".json", ".jinja", ".txt"):
            write_whole(Path(target) / path.name, path.read_bytes())
