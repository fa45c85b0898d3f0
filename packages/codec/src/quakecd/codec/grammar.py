"""An answer's grammar in GBNF, the form in which llama.cpp and vLLM take one."""

import json
from collections.abc import Sequence

from quakecd.codec.alphabet import BAR, BG, FG, SPELLINGS, STAR
from quakecd.codec.codec import Codec
from quakecd.codec.text import spellings


def gbnf(codec: Codec, trace_tags: tuple[str, str] | None = None, *, as_tokens: bool = False) -> str:
    """Accepts exactly the masks that `Automaton(codec)` does, after a trace if there are tags for one.

    They are spelt as by `to_text`, or `as_tokens` of a quakecd model, which differs for the flat language.
    `tiles-n` fills the last n columns of a row, and `node-n` is a block that can be split n times more.

    >>> print(gbnf(Codec(64, 64, leaf=32)))
    root ::= "<seg>" tiles-2 "\\n" tiles-2 "</seg>"
    tiles-1 ::= node-0
    tiles-2 ::= node-0 ("|" tiles-1 | "*2")
    node-0 ::= "<BG>" | "<FG>"
    """
    if trace_tags is not None and (isinstance(trace_tags, str) or len(trace_tags) != 2):
        raise ValueError(f"trace_tags must be an opening and a closing tag, not {trace_tags!r}")
    trace = "{} [^<]* {} ".format(*map(json.dumps, trace_tags)) if trace_tags else ""
    rows = r' "\n" '.join([f"tiles-{codec.columns}"] * codec.rows)
    words = SPELLINGS if as_tokens else spellings(codec.language)
    rules = {"root": f'{trace}"<seg>" {rows} "</seg>"'}
    rules |= {
        f"tiles-{columns}": _tiles(codec, columns, words[STAR], words[BAR]) for columns in range(1, codec.columns + 1)
    }
    rules |= {f"node-{level}": _node(codec, level, words) for level in range(codec.depth + 1)}
    return "\n".join(f"{name} ::= {rule}" for name, rule in rules.items())


def _tiles(codec: Codec, columns: int, star: str, bar: str) -> str:
    tile, one = f"node-{codec.depth}", f' "{star}1"?' * (codec.least_count == 1)
    if columns == 1:
        return tile + one
    endings = [f'{one} "{bar}" tiles-{columns - 1}'.lstrip()]
    if codec.runs:
        endings += [f'"{star}{count}{bar}" tiles-{columns - count}' for count in range(2, columns)]
        endings.append(f'"{star}{columns}"')
    return f"{tile} ({' | '.join(endings)})"


def _node(codec: Codec, level: int, words: Sequence[str]) -> str:
    child = f" node-{level - 1}" if level > codec.compact else ""
    splits = [f'"{SPELLINGS[FG + bits]}"{child * bits.bit_count()}' for bits in range(1, 16)] if level else []
    return " | ".join([f'"{words[BG]}"', f'"{words[FG]}"', *splits])
