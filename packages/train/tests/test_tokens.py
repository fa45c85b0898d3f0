import hashlib
import json

import jax
import numpy as np
import pytest
from PIL import Image

import toys
from quakecd.codec import TOKENS, Codec
from quakecd.data.errors import InputError
from quakecd.train.checkpoints.tokenizer_files import load_tokenizer, with_new_tokens
from quakecd.train.models.chat import conversation
from quakecd.train.models.qwen3_vl.model import Qwen3VL
from quakecd.train.models.qwen3_vl.vision import to_patches
from quakecd.train.models.vit import normalise
from quakecd.train.policy.settings import INSTRUCTION, PolicySettings
from quakecd.train.policy.tokens import Tokens

REFERENCE = json.loads((toys.FIXTURES / "transformers.json").read_text())


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    toys.write_real_tokenizer(folder)
    return with_new_tokens(load_tokenizer(folder), toys.CHAT)


@pytest.fixture(scope="module")
def tokens(tokenizer):
    return Tokens.of(tokenizer, toys.CHAT, PolicySettings(instruction=REFERENCE["noise"]["instruction"]))


def test_the_mask_tokens_take_spare_rows_once(tokenizer, tokens):
    tokenizer = with_new_tokens(tokenizer, toys.CHAT)
    assert tokens.new == tuple(range(151_669, 151_688))
    assert len(tokenizer) == tokens.used == 151_688


def test_the_mask_tokens_survive_decoding(tokenizer, tokens):
    assert tokenizer.decode([*tokens.new, tokens.end], skip_special_tokens=True) == "".join(TOKENS)


@pytest.mark.parametrize("pair", ["noise", "real"])
def test_ids_positions_and_pixels_equal_the_reference_processors(tokens, pair, request):
    images = np.random.default_rng(0).integers(0, 256, (2, 256, 256, 3), np.uint8)
    if pair == "real":
        folder = request.getfixturevalue("real_data") / "levir" / "val"
        images = np.stack([Image.open(folder / date / "crop0000.jpg") for date in "AB"])
    ids, _ = tokens.template.fill(tokens.named_prompts, 64)
    assert ids[0].tolist() == REFERENCE[pair]["ids"]
    assert (ids == tokens.image).sum() == 2 * 64
    positions = Qwen3VL.prompt_positions(ids == tokens.image, np.ones_like(ids, bool), 8, 8)
    assert positions[0].T.tolist() == REFERENCE[pair]["positions"]
    with jax.disable_jit():
        patches = np.asarray(to_patches(normalise(images)))
    as_clips = patches.transpose(0, 1, 4, 2, 3)[:, :, :, None].repeat(2, axis=3)
    assert hashlib.sha256(as_clips.tobytes()).hexdigest() == REFERENCE[pair]["pixels_sha256"]


@pytest.mark.parametrize("small", [False, True], ids=["qwen", "trained"])
def test_the_tokenizer_spells_a_whole_example_as_prompt_and_vocabulary_do(tokenizer, small):
    tokenizer = toys.tokenizer() if small else tokenizer
    tokens, codec = Tokens.of(tokenizer, toys.CHAT, PolicySettings()), Codec(64, 512)
    mask = np.zeros((64, 512), bool)
    mask[5:40, 20:70] = True
    symbols = np.trim_zeros(np.asarray(codec.encode(mask)))
    answer = {"role": "assistant", "content": [{"type": "text", "text": codec.to_text(symbols)}]}
    text = tokenizer.apply_chat_template([*conversation(INSTRUCTION), answer], tokenize=False)
    assert "*13" in text
    expected = [
        *tokens.template.fill(tokens.named_prompts, 1)[0][0],
        *tokens.vocabulary.to_ids(symbols).tolist(),
        tokens.end,
    ]
    assert tokenizer.encode(text.removesuffix("\n")) == expected


@pytest.mark.parametrize("merged", ["12", "*2", "3|", "7\n"])
def test_a_tokenizer_that_merges_digits_or_separators_is_refused(merged):
    tokenizer = toys.train_tokenizer([INSTRUCTION], 300)
    tokenizer.add_tokens([merged])
    with pytest.raises(InputError, match="merges digits or separators"):
        Tokens.of(tokenizer, toys.CHAT, PolicySettings())


def test_a_trained_tokenizer_keeps_digits_apart_whatever_it_read():
    tokenizer = toys.train_tokenizer(["*12|*12|\n\n 2024"] * 50, 300)
    assert len(tokenizer.encode("*12|")) == 4
