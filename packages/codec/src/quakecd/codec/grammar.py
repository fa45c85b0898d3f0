"""An answer's grammar in GBNF, the form in which llama.cpp and vLLM take one."""

import json

from quakecd.codec.alphabet import FG, SPELLINGS
from quakecd.codec.codec import Codec


def gbnf(codec: Codec, trace_tags: tuple[str, str] | None = None) -> str:
    """Accepts exactly the masks that `Automaton(codec)` does, after a trace if there are tags for one.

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
    rules = {"root": f'{trace}"<seg>" {rows} "</seg>"'}
    rules |= {f"tiles-{columns}": _tiles(codec, columns) for columns in range(1, codec.columns + 1)}
    rules |= {f"node-{level}": _node(codec, level) for level in range(codec.depth + 1)}
    return "\n".join(f"{name} ::= {rule}" for name, rule in rules.items())


def _tiles(codec: Codec, columns: int) -> str:
    tile, one = f"node-{codec.depth}", ' "*1"?' * (codec.least_count == 1)
    if columns == 1:
        return tile + one
    endings = [f'{one} "|" tiles-{columns - 1}'.lstrip()]
    if codec.runs:
        endings += [*(f'"*{count}|" tiles-{columns - count}' for count in range(2, columns)), f'"*{columns}"']
    return f"{tile} ({' | '.join(endings)})"


def _node(codec: Codec, level: int) -> str:
    child = f" node-{level - 1}" if level > codec.compact else ""
    splits = [f'"{SPELLINGS[FG + bits]}"{child * bits.bit_count()}' for bits in range(1, 16)] if level else []
    return " | ".join(['"<BG>"', '"<FG>"', *splits])
