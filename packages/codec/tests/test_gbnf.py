import json
import re

import numpy as np
import pytest

from quakecd.codec import Automaton, Codec, gbnf
from quakecd.codec.alphabet import BG, FOREIGN, SPELLINGS, STAR, ZERO


def as_pattern(grammar):
    """No rule is recursive, so the grammar is a regular expression."""
    rules = dict(line.split(" ::= ") for line in grammar.splitlines())

    def expand(part):
        if part.startswith('"'):
            return f"(?:{re.escape(json.loads(part))})"
        if part not in rules:
            return part
        return "(?:" + "".join(map(expand, re.findall(r'"[^"]*"|[\w-]+|\S', rules[part]))) + ")"

    return re.compile(expand("root"))


def walk(automaton, choose, walks, length):
    """The symbols that `choose(index, legal)` gives each walk until it is 0, and whether they close a mask."""
    state, sequences = automaton.start((walks,)), np.zeros((walks, length), np.int32)
    for index in range(length):
        sequences[:, index] = symbols = choose(index, np.asarray(automaton.legal(state)))
        moved = automaton.step(state, symbols)
        state = type(state)(*(np.where(symbols > 0, new, old) for new, old in zip(moved, state, strict=True)))
    return sequences, np.asarray(automaton.remaining(state)) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "codec",
    [
        Codec(64, 96),
        Codec(32, 352, leaf=32),
        Codec(64, 64, compact=True),
        Codec(64, 64, leaf=16, runs=False),
        Codec(32, 64, language="flat"),
    ],
)
def test_it_accepts_what_the_automaton_does_and_nothing_else(codec):
    automaton, pattern, rng = Automaton(codec), as_pattern(gbnf(codec, as_tokens=True)), np.random.default_rng(0)
    size = 1000, 2 * codec.max_length
    valid, closed = walk(automaton, lambda _, legal: (rng.random(legal.shape) * legal).argmax(-1), *size)
    assert closed.all()

    edited = np.zeros_like(valid)
    for row, sequence in zip(edited, valid, strict=True):  # A symbol is changed, added or removed, or a count is added.
        symbols, new = np.trim_zeros(sequence).tolist(), [[], [rng.integers(BG, FOREIGN)], [STAR, ZERO + 2]]
        at = rng.integers(1, len(symbols) - 1)
        symbols[at : at + rng.integers(3)] = new[rng.integers(3)]
        row[: len(symbols)] = symbols
    _, still_valid = walk(automaton, lambda index, _: edited[:, index], *size)
    assert 0.1 < still_valid.mean() < 0.9

    accepted = [bool(pattern.fullmatch("".join(SPELLINGS[at] for at in row if at))) for row in (*valid, *edited)]
    assert accepted == [*closed, *still_valid]


@pytest.mark.parametrize("language", ["quadtree", "flat"])
def test_it_accepts_what_to_text_writes(language):
    codec, mask = Codec(32, 96, language=language), np.zeros((32, 96), bool)
    mask[:16, 16:48] = True
    assert as_pattern(gbnf(codec)).fullmatch(codec.to_text(codec.encode(mask)))


def test_a_trace_comes_first_if_the_model_writes_one():
    pattern = as_pattern(gbnf(Codec(32, 32), ("<think>", "</think>")))
    assert pattern.fullmatch("<think>Two new houses.\nIn the north.</think><seg><FG></seg>")
    assert not pattern.fullmatch("<seg><FG></seg>")
    with pytest.raises(ValueError, match="an opening and a closing tag"):
        gbnf(Codec(32, 32), "<think>")
    assert not pattern.fullmatch("<think><FG></think><seg><FG></seg>")
