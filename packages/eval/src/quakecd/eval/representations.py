"""The ways that a method can write a mask, and so what it must lose."""

import dataclasses
import itertools
import re
from typing import ClassVar

import numpy as np
from jaxtyping import Bool

from quakecd.codec import Codec, Status
from quakecd.codec.alphabet import TILE
from quakecd.data.errors import InputError
from quakecd.data.spelling import codec_for

type Mask = Bool[np.ndarray, "side side"]


@dataclasses.dataclass(frozen=True)
class Quadtree:
    """A dialect of the mask language, at any window size."""

    leaf: int = 8
    compact: bool = False
    min_cover: float = 0.0

    def __post_init__(self) -> None:
        self.codec(TILE)

    @property
    def name(self) -> str:
        return f"leaf{self.leaf}" + "-compact" * self.compact + f"-cover{self.min_cover:g}" * bool(self.min_cover)

    def codec(self, side: int) -> Codec:
        return codec_for((side, side), self.leaf, self.compact, self.min_cover)

    def read(self, text: str, side: int) -> tuple[Mask, Status]:
        codec = self.codec(side)
        symbols = codec.from_text(text)
        length = 1 << max(len(symbols), 512).bit_length()  # Few lengths, so few compilations.
        mask, status = codec.decode(np.pad(symbols, (0, length - len(symbols))))
        return np.asarray(mask), Status(int(status))

    def round_trip(self, mask: Mask) -> tuple[Mask, int]:
        """What is left of a mask, and how many tokens it took."""
        codec = self.codec(len(mask))
        kept = np.asarray(codec.leaves(mask)).repeat(self.leaf, 0).repeat(self.leaf, 1)  # No parser to compile.
        return kept, int(np.count_nonzero(np.asarray(codec.encode(mask))))


@dataclasses.dataclass(frozen=True)
class Flat:
    """The baseline of Text4Seg: cells of 16 px that any pixel sets, with each row run-length coded.

    >>> print(Flat().write(np.eye(48, dtype=bool)))
    <seg>change *1| others *2
    others *1| change *1| others *1
    others *2| change *1</seg>
    """

    name: ClassVar[str] = "flat"
    cell: ClassVar[int] = 16

    def write(self, mask: Mask) -> str:
        def spell(row: list[bool]) -> str:
            return "| ".join(f"{'change' if on else 'others'} *{len(list(run))}" for on, run in itertools.groupby(row))

        return "<seg>" + "\n".join(map(spell, self._cells(mask).tolist())) + "</seg>"

    def read(self, text: str, side: int) -> tuple[Mask, Status]:
        """Respelt, this is the mask language with no trees, so both are repaired and refused by the same rules."""
        text = re.sub(r"\*[ \t]*1(?![ \t]*\d)", "", text.replace("others", "<BG>").replace("change", "<FG>"))
        scale = TILE // self.cell
        mask, status = Quadtree(leaf=TILE).read(text, scale * side)
        return mask[::scale, ::scale], status

    def round_trip(self, mask: Mask) -> tuple[Mask, int]:
        """A word, a tag, a digit and a sign are each one token."""
        kept = self._cells(mask).repeat(self.cell, 0).repeat(self.cell, 1)
        return kept, len(re.findall(r"</?seg>|[a-z]+|[^ ]", self.write(mask)))

    def _cells(self, mask: Mask) -> Bool[np.ndarray, "rows columns"]:
        return mask.reshape(-1, self.cell, len(mask)).any(1).reshape(len(mask) // self.cell, -1, self.cell).any(2)


@dataclasses.dataclass(frozen=True)
class Pixels:
    """A dense mask, which loses nothing."""

    name: ClassVar[str] = "pixels"

    def round_trip(self, mask: Mask) -> tuple[Mask, int]:
        return mask, mask.size


type Representation = Quadtree | Flat | Pixels


def representation_named(name: str) -> Representation:
    if match := re.fullmatch(r"leaf(\d\d?)(-compact)?(?:-cover(\d*\.?\d+))?", name):
        return Quadtree(int(match[1]), bool(match[2]), float(match[3] or 0))
    if name in (Flat.name, Pixels.name):
        return Flat() if name == Flat.name else Pixels()
    raise InputError(f"{name!r} is no representation. Give pixels, flat, or one like leaf8 or leaf4-compact-cover0.5.")
