"""A prompt is data: images and token ids, made by the input pipeline and passed to every step."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Bool, Int, UInt8

from quakecd.train.models.backbone import ImageFeatures

type Words = Sequence[int]
"""The token ids of a prompt's own text."""


class Prompt(NamedTuple):
    """One prompt, or a batch of them. It is a pytree."""

    images: UInt8[ArrayLike, "*batch images side side 3"]
    ids: Int[ArrayLike, "*batch length"]
    """The whole chat up to the answer, with a placeholder for each visual token, and padded at the end."""
    valid: Bool[ArrayLike, "*batch length"] | None
    """False for padding. None if there is none, which spares fused attention a mask."""
    target: Int[ArrayLike, "*batch"]
    """The index of its target among the policy's."""
    features: ImageFeatures | None = None
    """Of the images, if the tower has already run."""

    @property
    def side(self) -> int:
        return np.shape(self.images)[-2]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChatTemplate:
    """The token ids around a prompt's text. `head` has one placeholder for each image."""

    head: tuple[int, ...]
    tail: tuple[int, ...]
    image: int
    pad: int

    def fill(
        self, texts: Sequence[Words], image_tokens: int, slots: int | None = None
    ) -> tuple[Int[np.ndarray, "batch length"], Bool[np.ndarray, "batch length"] | None]:
        """A `Prompt`'s `ids` and `valid`, with room for so many `slots` of text, or else for the longest.

        >>> ids, valid = ChatTemplate(head=(1, 9), tail=(2,), image=9, pad=0).fill([[5], [6, 7]], image_tokens=2)
        >>> ids.tolist(), valid.sum(-1).tolist()
        ([[1, 9, 9, 5, 2, 0], [1, 9, 9, 6, 7, 2]], [5, 6])
        """
        head = np.repeat(self.head, np.where(np.equal(self.head, self.image), image_tokens, 1))
        lengths = np.array([len(head) + len(words) + len(self.tail) for words in texts])
        length = lengths.max() if slots is None else len(head) + slots + len(self.tail)
        ids = np.full((len(texts), length), self.pad, np.int32)
        for row, words, end in zip(ids, texts, lengths, strict=True):
            row[:end] = [*head, *words, *self.tail]
        is_padded = slots is not None or lengths.min() < length
        return ids, np.arange(length)[None] < lengths[:, None] if is_padded else None

    def words(self, ids: Int[np.ndarray, "length"], valid: Bool[np.ndarray, "length"] | None) -> list[int]:
        """The inverse of `fill`, for one prompt."""
        ids = ids if valid is None else ids[valid]
        return ids[ids != self.image][len(self.head) - self.head.count(self.image) : -len(self.tail)].tolist()
