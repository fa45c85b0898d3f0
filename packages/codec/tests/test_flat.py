import itertools

import numpy as np
import pytest

from quakecd.codec import Automaton, Codec, Status, mask_reward

CODEC = Codec(32, 192, language="flat")


def plain_text(cells):
    def row(cells):
        return "| ".join(f"{'change' if on else 'others'} *{len(list(run))}" for on, run in itertools.groupby(cells))

    return "<seg>" + "\n".join(map(row, cells.tolist())) + "</seg>"


def test_it_is_spelt_as_text4seg_spells_it_and_read_back_in_words_or_tokens():
    cells = np.random.default_rng(0).random((40, 2, 12)) < np.linspace(0, 1, 40)[:, None, None]
    cells[1] = np.arange(12) % 2  # The longest there is.
    masks = np.zeros((40, 32, 192), bool)
    masks[:, 3::16, 5::16] = cells
    texts = [CODEC.to_text(symbols) for symbols in np.asarray(CODEC.encode(masks))]
    assert texts == [plain_text(each) for each in cells]
    assert len(CODEC.from_text(texts[1])) == CODEC.max_length
    symbols = CODEC.from_text(texts)
    tokens = [text.replace("others ", "<BG>").replace("change ", "<FG>").replace(" ", "") for text in texts]
    np.testing.assert_array_equal(CODEC.from_text(tokens), symbols)
    decoded, status = CODEC.decode(symbols)
    np.testing.assert_array_equal(decoded, cells.repeat(16, 1).repeat(16, 2))
    assert not status.any()
    assert mask_reward(CODEC, symbols, decoded).tolist() == [1] * 40


def test_statuses():
    statuses = {
        "change| others *11": Status.VALID,
        "change *1| others *12": Status.DIMENSION_MISMATCH,
        "change *0| others *12": Status.GRAMMAR_FAILURE,
        "changes *12": Status.GRAMMAR_FAILURE,
    }
    texts = [f"<seg>{row}\nothers *12</seg>" for row in statuses]
    assert CODEC.decode(CODEC.from_text(texts))[1].tolist() == [*statuses.values()]


def test_a_tile_is_still_32_pixels():
    automaton = Automaton(Codec(64, 96, language="flat"))
    state = automaton.start()
    for symbol in CODEC.from_text("<seg>others *6\nothers *6\nothers *6\nothers *3|"):
        state = automaton.step(state, symbol)
    assert (automaton.cell(state), automaton.tile(state)) == (3 * 6 + 3, 1 * 3 + 1)


def test_the_quadtrees_options_have_no_effect_and_other_languages_are_refused():
    assert Codec(32, 192, leaf=4, compact=True, runs=False, language="flat") == CODEC
    with pytest.raises(ValueError, match="quadtree or flat"):
        Codec(32, 32, language="rle")
