"""The text form of a sequence. This is the only part of the codec that runs on the host."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

import numpy as np

from quakecd.codec.alphabet import CLOSE, FOREIGN, OPEN, SPELLINGS

if TYPE_CHECKING:
    from jaxtyping import Int

_SYMBOLS = {SPELLINGS[symbol]: symbol for symbol in range(OPEN, FOREIGN)}
_WRAPPER = re.compile("(</?seg>)")
_TOKEN = re.compile(r"<[BF]G>|<Q[01]{4}>|[^ \t\r]")


def spell(symbols: Int[np.ndarray, "length"]) -> str:
    """Padding at either end is dropped. Padding within, like a foreign symbol, becomes U+FFFD."""
    return "".join(SPELLINGS[symbol] for symbol in np.trim_zeros(symbols).clip(0, FOREIGN))


def read(text: str) -> list[int]:
    """The wrapper tokens of a text, and the symbols that follow each <seg>."""
    symbols, parts = [], _WRAPPER.split(text)
    for wrapper, following in zip(parts[1::2], parts[2::2], strict=True):
        if wrapper == SPELLINGS[CLOSE]:
            symbols.append(CLOSE)
        else:
            body = _TOKEN.findall(following.strip(" \t\r\n"))
            symbols += [OPEN, *(_SYMBOLS.get(token, FOREIGN) for token in body)]
    return symbols
