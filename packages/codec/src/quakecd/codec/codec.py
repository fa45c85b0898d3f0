"""One dialect of the mask language at one mask size."""

from __future__ import annotations

import dataclasses
import functools
import math
import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import jax
import jax.numpy as jnp
import numpy as np

from quakecd.codec import text as text_form
from quakecd.codec.alphabet import TILE
from quakecd.codec.arrays import CHUNK, as_masks, as_sequences, by_platform, over_batch
from quakecd.codec.decoder import decode_leaves
from quakecd.codec.encoder import encode_leaves

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Bool, Int

LEAF_SIDES = (1, 2, 4, 8, 16, 32)
FLAT_CELL = 16


@dataclasses.dataclass(frozen=True)
class Codec:
    """Turns masks into symbols and back. The defaults are the paper's language.

    Attributes:
        height, width: The size of a mask in pixels; multiples of 32.
        leaf: The side of the smallest block that can be described.
        compact: A node just above the leaves has no child symbols, since its bits say it all.
        runs: Equal neighbours in a row are written once, with a count. Counts are always read.
        min_cover: The share of a leaf's pixels that sets it. At 0, any one pixel does.
        language: `"flat"` is the paper's baseline: cells of 16 px with no tree, and a count after every run. It sets
            `leaf`, `compact` and `runs` itself.

    >>> codec = Codec(32, 128)
    >>> mask = np.zeros((32, 128), bool)
    >>> mask[:8, :8] = True
    >>> codec.to_text(codec.encode(mask))
    '<seg><Q1000><Q1000><FG>|<BG>*3</seg>'
    >>> flat = Codec(32, 128, language="flat")
    >>> print(flat.to_text(flat.encode(mask)))
    <seg>change *1| others *7
    others *8</seg>
    """

    height: int
    width: int
    leaf: int = 8
    compact: bool = False
    runs: bool = True
    min_cover: float = 0.0
    language: Literal["quadtree", "flat"] = "quadtree"

    def __post_init__(self) -> None:
        for name, side in (("height", self.height), ("width", self.width)):
            if not isinstance(side, numbers.Integral) or side <= 0 or side % TILE:
                raise ValueError(f"{name} must be a positive multiple of {TILE}, not {side!r}")
        if not isinstance(self.leaf, numbers.Integral) or self.leaf not in LEAF_SIDES:
            raise ValueError(f"leaf must be one of {', '.join(map(str, LEAF_SIDES))}, not {self.leaf!r}")
        for name, switch in (("compact", self.compact), ("runs", self.runs)):
            if not isinstance(switch, bool):
                raise ValueError(f"{name} must be True or False, not {switch!r}")
        if not isinstance(self.min_cover, numbers.Real) or not 0 <= self.min_cover <= 1:
            raise ValueError(f"min_cover must be between 0 and 1, not {self.min_cover!r}")
        if self.language not in ("quadtree", "flat"):
            raise ValueError(f"language must be quadtree or flat, not {self.language!r}")
        if self.language == "flat":
            for name, value in (("leaf", FLAT_CELL), ("compact", False), ("runs", True)):
                object.__setattr__(self, name, value)

    @property
    def cell(self) -> int:
        """The side of the squares that a row lists. In a quadtree they are the tiles."""
        return FLAT_CELL if self.language == "flat" else TILE

    @property
    def least_count(self) -> int:
        """The shortest run that is written with its count."""
        return 1 if self.language == "flat" else 2

    @property
    def rows(self) -> int:
        """Cells from top to bottom."""
        return int(self.height) // self.cell

    @property
    def columns(self) -> int:
        """Cells from left to right."""
        return int(self.width) // self.cell

    @property
    def depth(self) -> int:
        """How many times a cell can be split."""
        return int(math.log2(self.cell / self.leaf))

    @property
    def max_length(self) -> int:
        """A bound on the length of any encoded mask. Real masks are far shorter."""
        levels = max(self.depth + 1 - self.compact, 1)
        nodes, count = (4**levels - 1) // 3, 2 * (self.least_count == 1)
        return self.rows * self.columns * (nodes + count + 1) + 1

    def encode(self, masks: Bool[ArrayLike, "*batch height width"]) -> Int[Array, "*batch max_length"]:
        """The canonical spelling of each mask, padded with 0."""
        return _encode(self, self.leaves(masks))

    def decode(
        self, symbols: Int[ArrayLike, "*batch length"]
    ) -> tuple[Bool[Array, "*batch height width"], Int[Array, "*batch"]]:
        """The mask and the `Status` of each sequence. No sequence, however broken, raises."""
        leaves, status = decode_leaves(self, as_sequences(symbols, "symbols"))
        return _to_pixels(self, leaves), status

    def leaf_counts(self, masks: Bool[ArrayLike, "*batch height width"]) -> Int[Array, "*batch leaf_rows leaf_columns"]:
        """How many pixels of each leaf are set."""
        return count_pixels(self, as_masks(masks, self.height, self.width))

    def leaves(self, masks: Bool[ArrayLike, "*batch height width"]) -> Bool[Array, "*batch leaf_rows leaf_columns"]:
        """Which leaves are foreground: all that `encode` keeps of a mask."""
        counts = count_pixels(self, as_masks(masks, self.height, self.width), jnp.uint16)
        return counts >= max(1, math.ceil(self.min_cover * self.leaf**2))

    def to_text(self, symbols: Int[ArrayLike, "length"]) -> str:
        """One sequence as text."""
        sequence = np.asarray(as_sequences(symbols, "symbols"))
        if sequence.ndim != 1:
            raise ValueError(f"to_text takes one sequence of shape [length], not {list(sequence.shape)}")
        return text_form.spell(sequence, self.language)

    def from_text(self, text: str | Sequence[str]) -> Int[np.ndarray, "*batch length"]:
        """The symbols of a text, or a padded batch for several. What lies outside the wrapper is dropped."""
        if isinstance(text, str):
            return self.from_text([text])[0]
        sequences = [text_form.read(one, self.language) for one in text]
        batch = np.zeros((len(sequences), max(map(len, sequences), default=0)), np.int32)
        for row, sequence in zip(batch, sequences, strict=True):
            row[: len(sequence)] = sequence
        return batch


@functools.partial(jax.jit, static_argnames="codec")
def _encode(codec: Codec, leaves: Bool[Array, "*batch leaf_rows leaf_columns"]) -> Int[Array, "*batch max_length"]:
    encode, batch = functools.partial(encode_leaves, codec), leaves.shape[:-2]

    def in_chunks(leaves: Array) -> Array:
        return jax.lax.map(encode, jax.lax.collapse(leaves, 0, -2), batch_size=CHUNK).reshape(*batch, -1)

    return by_platform(leaves, leaves[..., 0, 0], together=over_batch(encode, len(batch)), in_chunks=in_chunks)


@functools.partial(jax.jit, static_argnames=("codec", "dtype"))
def count_pixels(
    codec: Codec, masks: Bool[Array, "*batch height width"], dtype: jax.typing.DTypeLike = jnp.int32
) -> Int[Array, "*batch leaf_rows leaf_columns"]:
    def count(mask: Bool[Array, "height width"]) -> Int[Array, "leaf_rows leaf_columns"]:
        strips = mask.reshape(-1, codec.leaf, codec.width).astype(jnp.uint8)
        # Written out, the sum down each strip fuses with the sum across into one pass.
        by_column = functools.reduce(jnp.add, (strips[:, row] for row in range(codec.leaf)))
        return by_column.reshape(len(strips), -1, codec.leaf).sum(-1, dtype=dtype)

    return over_batch(count, masks.ndim - 2)(masks)


@functools.partial(jax.jit, static_argnames="codec")
def _to_pixels(codec: Codec, leaves: Bool[Array, "*batch leaf_rows leaf_columns"]) -> Bool[Array, "*batch h w"]:
    return over_batch(lambda grid: grid.repeat(codec.leaf, 0).repeat(codec.leaf, 1), leaves.ndim - 2)(leaves)
