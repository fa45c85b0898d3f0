"""The sizes of a small model with no pretraining."""

import dataclasses
from typing import Annotated

from pydantic import Field

type Size = Annotated[int, Field(ge=1, strict=True)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scratch:
    vision_layers: Size = 2
    vision_width: Size = 64
    text_layers: Size = 2
    text_width: Size = 128
    head_dim: Size = 32
    tokenizer_size: Size = 512
    rope_base: Annotated[float, Field(gt=1, allow_inf_nan=False)] = 100.0
    """Of the decoder. A low one tells tiles apart by M-RoPE; a high one leaves channels that match by content alone."""
    position_side: Annotated[int, Field(ge=2, le=64, strict=True)] = 2
    """Of the tower's square of learned positions."""
    vision_from: str | None = None
    """A trained model of these sizes, whose tower is taken. The decoder still starts from the seed."""

    def __post_init__(self) -> None:
        if self.head_dim % 8 or self.vision_width % self.head_dim or self.text_width % (2 * self.head_dim):
            raise ValueError("8 must divide head_dim, head_dim vision_width, and twice head_dim text_width")
