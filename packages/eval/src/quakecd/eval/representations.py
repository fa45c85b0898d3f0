"""The ways that a method can write a mask, and so what it must lose."""

import abc
import dataclasses
import re
from typing import ClassVar

import numpy as np
from jaxtyping import Bool

from quakecd.codec import Codec, Status
from quakecd.codec.alphabet import TILE
from quakecd.data.errors import InputError
from quakecd.data.spelling import codec_for

type Mask = Bool[np.ndarray, "side side"]


class _Language(abc.ABC):
    """A codec, at any window size."""

    @abc.abstractmethod
    def codec(self, side: int) -> Codec: ...

    def read(self, text: str, side: int) -> tuple[Mask, Status]:
        codec = self.codec(side)
        symbols = codec.from_text(text)
        length = 1 << max(len(symbols), 512).bit_length()  # Few lengths, so few compilations.
        mask, status = codec.decode(np.pad(symbols, (0, length - len(symbols))))
        return np.asarray(mask), Status(int(status))

    def length(self, text: str, side: int) -> int:
        """The tokens of an answer from its `<seg>` on."""
        return int(np.count_nonzero(self.codec(side).from_text("".join(text.partition("<seg>")[1:]))))

    def round_trip(self, mask: Mask) -> tuple[Mask, int]:
        """What is left of a mask, and how many tokens it took."""
        codec = self.codec(len(mask))
        kept = np.asarray(codec.leaves(mask)).repeat(codec.leaf, 0).repeat(codec.leaf, 1)  # No parser to compile.
        return kept, int(np.count_nonzero(np.asarray(codec.encode(mask))))


@dataclasses.dataclass(frozen=True)
class Quadtree(_Language):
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


@dataclasses.dataclass(frozen=True)
class Flat(_Language):
    """The baseline of Text4Seg."""

    min_cover: float = 0.0

    def __post_init__(self) -> None:
        self.codec(TILE)

    @property
    def name(self) -> str:
        return "flat" + f"-cover{self.min_cover:g}" * bool(self.min_cover)

    def codec(self, side: int) -> Codec:
        return dataclasses.replace(Quadtree(min_cover=self.min_cover).codec(side), language="flat")


@dataclasses.dataclass(frozen=True)
class Pixels:
    """A dense mask, which loses nothing."""

    name: ClassVar[str] = "pixels"

    def round_trip(self, mask: Mask) -> tuple[Mask, int]:
        return mask, mask.size


type Representation = Quadtree | Flat | Pixels


def representation_of(codec: Codec) -> Representation:
    return Flat(codec.min_cover) if codec.language == "flat" else Quadtree(codec.leaf, codec.compact, codec.min_cover)


def representation_named(name: str) -> Representation:
    if match := re.fullmatch(r"(?:flat|leaf(\d\d?)(-compact)?)(?:-cover(\d*\.?\d+))?", name):
        min_cover = float(match[3] or 0)
        return Quadtree(int(match[1]), bool(match[2]), min_cover) if match[1] else Flat(min_cover)
    if name == Pixels.name:
        return Pixels()
    raise InputError(f"{name!r} is no representation. Give pixels, flat, or one like leaf8 or leaf4-compact-cover0.5.")
