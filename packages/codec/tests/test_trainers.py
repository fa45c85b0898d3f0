import jax
import numpy as np
import pytest
from PIL import Image

from quakecd.codec import TOKENS, Codec, Vocabulary, mask_reward, text_reward, trl_reward
from quakecd.codec.alphabet import NEWLINE, SPELLINGS

CODEC = Codec(32, 64)
VOCABULARY = Vocabulary.from_tokens(
    {token: id for id, token in enumerate(["<pad>", "word", *"|*0123456789\n", *TOKENS])}, pad_id=0
)
LEFT = np.indices((32, 64))[1] < 32


def completion(text, words=3):
    return [1] * words + [VOCABULARY.ids[symbol] for symbol in CODEC.from_text(text)] + [1]


@pytest.mark.parametrize("mask", [LEFT, LEFT.astype(int).tolist(), Image.fromarray(LEFT * np.uint8(255))])
def test_it_scores_ids_against_masks_as_data_sets_hold_them(mask):
    answers = [completion("<seg><FG>|<BG></seg>"), completion("<seg><FG>*2</seg>", 2000), completion("<seg><FG>"), []]
    rewards = trl_reward(CODEC, VOCABULARY, column="label")(
        completions=[""] * 4, completion_ids=answers, label=[mask] * 4
    )
    assert rewards == pytest.approx([1, 1 / 1.3, 0, 0])


def test_ids_and_text_earn_the_same_but_for_space_in_the_body():
    spellings = dict(zip(VOCABULARY.ids, SPELLINGS, strict=False))
    ids = completion("<seg><FG>|<BG></seg>")
    spaced = [*ids[:-2], VOCABULARY.ids[NEWLINE], *ids[-2:]]
    answers = [ids, completion("<seg><FG>*2</seg>"), completion("<seg><FG>*3</seg>"), ids[:-2], spaced]
    texts = ["".join(spellings.get(id, "word") for id in answer) for answer in answers]
    as_ids = trl_reward(CODEC, VOCABULARY)(completion_ids=answers, mask=[LEFT] * 5)
    as_text = mask_reward(CODEC, CODEC.from_text(texts), LEFT).tolist()
    assert as_ids[:-1] == as_text[:-1] == pytest.approx([1, 1 / 1.3, 0.5 / 1.3, 0])
    assert (as_ids[-1], as_text[-1]) == (0, 1)


def test_a_new_length_compiles_nothing():
    reward = trl_reward(CODEC, VOCABULARY)
    reward(completion_ids=[completion("<seg><FG>*2</seg>")], mask=[LEFT])
    with jax.no_tracing():
        for words in (0, 50, 900):
            assert reward(completion_ids=[completion("<seg><FG>|<BG></seg>", words)], mask=[LEFT]) == [1]


@pytest.mark.parametrize(
    ("columns", "message"),
    [({"label": [LEFT]}, "no column 'mask'"), ({"mask": [LEFT + 1]}, "only 0"), ({"mask": [LEFT.T]}, "32, 64")],
)
def test_masks_that_are_missing_or_unclear_are_refused(columns, message):
    with pytest.raises(ValueError, match=message):
        trl_reward(CODEC, VOCABULARY)(completion_ids=[[1]], **columns)


def test_texts_of_any_length_share_one_program_and_earn_what_their_symbols_do(caplog):
    codec, mask = Codec(32, 64), np.zeros((32, 64), np.uint8)
    mask[:, :16] = 255
    rewards = {
        "<seg><FG>|<BG></seg>": 1 / 1.3,
        "A roof. <seg><Q1010><FG><FG>|<BG></seg>": 1,
        "<seg><Q1010><FG><FG></seg>": 0.5,
        "<seg>" + "<FG>|" * 400: 0,
        "": 0,
    }
    text_reward(codec, "<seg>", mask)
    with jax.log_compiles():
        assert {text: text_reward(codec, text, mask) for text in rewards} == pytest.approx(rewards)
    assert "Compiling" not in caplog.text
    for text, other in ((["<seg>"], mask), ("<seg>", mask // 2), ("<seg>", mask[None]), ("<seg>", mask.T)):
        with pytest.raises(ValueError, match=r"must|may hold"):
            text_reward(codec, text, other)
