"""How a model is computed, as apart from what it is."""

import dataclasses
from typing import Literal

type Kernel = Literal["auto", "xla", "splash", "cudnn"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Compute:
    """Choices that trade speed against memory or precision."""

    dtype: Literal["float32", "bfloat16"] = "float32"
    """Of activations and matrix products. Trained weights stay float32."""
    remat: bool = False
    """Recompute each layer in the backward pass, instead of keeping its activations."""
    keep_products: int | None = None
    """Up to so many of the decoder's positions on a device, `remat` keeps linear layers' outputs. So does the tower.

    A run settles None by its plan. Anywhere else it means 0.
    """
    attention: Kernel = "auto"
    logit_chunk: int = 512
    """The most tokens on one device whose logits exist at once."""
    sampling_weights: Literal["auto", "gathered", "sharded"] = "auto"
    """Whether weights that FSDP splits are gathered once before sampling, or layer by layer for every token.

    A run settles `auto` by its plan. Anywhere else it means `gathered`.
    """
    unroll_decoding: bool | None = None
    """Sample from a copy of the decoder with a buffer for each layer, its projections joined and LoRA merged in.

    A device otherwise copies each layer out of the stack for every token. By default, if the plan has room.
    """
    tokens_per_pass: int | None = None
    """How many tokens of each answer a pass of the sampler checks. By default it is chosen by the size of the batch."""

    def __post_init__(self) -> None:
        if self.tokens_per_pass is not None and not 1 <= self.tokens_per_pass <= 16:
            raise ValueError("tokens_per_pass must be from 1 to 16")
        if (self.keep_products or 0) < 0:
            raise ValueError("keep_products must be 0 or more")
        if self.logit_chunk < 1:
            raise ValueError("logit_chunk must be 1 or more")
