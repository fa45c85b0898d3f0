"""The text form of a sequence. This is the only part of the codec that runs on the host."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

import numpy as np

from quakecd.codec.alphabet import BAR, BG, CLOSE, FG, FOREIGN, OPEN, SPELLINGS, STAR

if TYPE_CHECKING:
    from jaxtyping import Int

_OWN_SPELLINGS = {"quadtree": {}, "flat": {BG: "others", FG: "change", STAR: " *", BAR: "| "}}
"""The flat language is written in Text4Seg's words. A model's tokens for them are read too."""
_SYMBOLS = {
    language: {
        text.strip(" "): symbol for symbol, text in (*enumerate(SPELLINGS), *own.items()) if OPEN <= symbol < FOREIGN
    }
    for language, own in _OWN_SPELLINGS.items()
}
_WRAPPER = re.compile("(</?seg>)")
_TOKEN = re.compile(r"<[BF]G>|<Q[01]{4}>|others|change|[^ \t\r]")


def spellings(language: str) -> list[str]:
    return [_OWN_SPELLINGS[language].get(symbol, text) for symbol, text in enumerate(SPELLINGS)]


def spell(symbols: Int[np.ndarray, "length"], language: str) -> str:
    """Padding at either end is dropped. Padding within, like a foreign symbol, becomes U+FFFD."""
    own = spellings(language)
    return "".join(own[symbol] for symbol in np.trim_zeros(symbols).clip(0, FOREIGN).tolist())


def read(text: str, language: str) -> list[int]:
    """The wrapper tokens of a text, and the symbols that follow each <seg>."""
    symbols, parts = [], _WRAPPER.split(text)
    for wrapper, following in zip(parts[1::2], parts[2::2], strict=True):
        if wrapper == SPELLINGS[CLOSE]:
            symbols.append(CLOSE)
        else:
            body = _TOKEN.findall(following.strip(" \t\r\n"))
            symbols += [OPEN, *(_SYMBOLS[language].get(token, FOREIGN) for token in body)]
    return symbols
