"""The lookup between a tokenizer's ids and the codec's symbols."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING

import jax.numpy as jnp

from quakecd.codec.alphabet import FOREIGN, OPEN, SPELLINGS
from quakecd.codec.arrays import as_sequences

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Int

_NEWLINES = ("\n", "Ċ", "<0x0A>")  # As plain, byte-level and SentencePiece tokenizers name it.


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """Converts between token ids and symbols inside `jit`, with no strings.

    Attributes:
        ids: The token id of each symbol, from padding up to the last digit.

    >>> from quakecd.codec import TOKENS
    >>> tokens = ["<pad>", "house", *"|*0123456789", "\\n", *TOKENS]
    >>> vocabulary = Vocabulary.from_tokens({token: id for id, token in enumerate(tokens)}, pad_id=0)
    >>> vocabulary.to_ids(vocabulary.to_symbols([15, 17, 16])).tolist()
    [15, 17, 16]
    """

    ids: tuple[int, ...]

    def __post_init__(self) -> None:
        if not len(self.ids) == len(set(self.ids)) == FOREIGN:
            raise ValueError(f"padding and the {FOREIGN - 1} symbols must each have an id of their own, not {self.ids}")

    @classmethod
    def from_tokens(cls, token_ids: Mapping[str, int], *, pad_id: int) -> Vocabulary:
        """Reads a token-to-id map, such as `tokenizer.get_vocab()` after `tokenizer.add_tokens(list(TOKENS))`."""
        newline = next((name for name in _NEWLINES if name in token_ids), "\n")
        names = [newline if spelling == "\n" else spelling for spelling in SPELLINGS[OPEN:FOREIGN]]
        if missing := [name for name in names if name not in token_ids]:
            raise ValueError(f"the tokenizer lacks {missing}; add quakecd.codec.TOKENS to it first")
        return cls((pad_id, *(token_ids[name] for name in names)))

    def to_symbols(self, ids: Int[ArrayLike, "*batch length"]) -> Int[Array, "*batch length"]:
        """Any id outside the language becomes the one foreign symbol."""
        return _translate(as_sequences(ids, "ids"), self.ids, tuple(range(FOREIGN)), FOREIGN)

    def to_ids(self, symbols: Int[ArrayLike, "*batch length"]) -> Int[Array, "*batch length"]:
        """The foreign symbol has no id of its own, and becomes padding."""
        return _translate(as_sequences(symbols, "symbols"), tuple(range(FOREIGN)), self.ids, self.ids[0])


def _translate(
    values: Int[Array, "*shape"], old: tuple[int, ...], new: tuple[int, ...], default: int
) -> Int[Array, "*shape"]:
    # Comparing with 33 entries needs no gather, and no table as long as the tokenizer.
    table = jnp.expand_dims(jnp.array([old, new], jnp.int32), range(1, values.ndim + 1))
    return default + jnp.where(values[..., None] == table[0], table[1] - default, 0).sum(-1)
