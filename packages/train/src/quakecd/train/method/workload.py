"""The tokens and the arithmetic of a stage's passes, for the logs and for plans."""

import dataclasses
from collections.abc import Collection
from typing import NamedTuple, Self

from quakecd.train.models.backbone import ModelConfig
from quakecd.train.models.lora import adapters
from quakecd.train.models.towers.convolutional import ConvConfig
from quakecd.train.policy.policy import Policy


class Work(NamedTuple):
    """Of one example."""

    tokens: float
    flops: float
    """Of matrix products, at two for each multiply-add. Padding and rematerialisation are not counted."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Workload:
    config: ModelConfig
    tower: ConvConfig | None
    side: int
    text_tokens: int
    """In the prompt, beside the two images'."""
    trace: float
    """The tokens of a trace, as the reward model reads it."""
    adapters: bool
    encoder_flops: float
    """Of a pair in the tile encoder, if there is one."""
    cached: bool
    """Whether the tower's features come with the batch."""

    @classmethod
    def of(cls, policy: Policy, side: int | None = None, *, cached: bool = False) -> Self:
        side, config = side or policy.settings.dialect.window, policy.model.config
        patches = config.vision.patches_per_side(side) ** 2
        return cls(
            config=config,
            tower=policy.settings.tower,
            side=side,
            text_tokens=len(policy.tokens.template) - 2,
            trace=policy.grammar(side).trace_budget,
            adapters=bool(adapters(policy.model)),
            encoder_flops=2 * patches * policy.tile_encoder.products if policy.tile_encoder else 0,
            cached=cached,
        )

    @property
    def prompt(self) -> int:
        return self.text_tokens + 2 * self.config.vision.tokens_per_side(self.side) ** 2

    def encode_images(self, trains: Collection[str] = ()) -> float:
        """The FLOPs of a pair before the decoder."""
        encoder = self.encoder_flops * (3 if {"vision", "tiles"} & set(trains) else 1)
        if self.cached:
            return encoder
        if self.tower:
            return self.tower.flops(self.side, trained="vision" in trains)
        return encoder + 2 * self.config.vision.flops(self.side) * (3 if "vision" in trains else 1)

    def forward(self, answers: int, length: float, trains: Collection[str] = (), *, head: bool = True) -> Work:
        """One prompt and its answers; with `trains`, the backward pass too."""
        text = self.config.text
        answer = text.flops(length, self.prompt) + head * text.head_flops(length)
        passes = 1 + bool(trains) + ("decoder" in trains and not self.adapters)  # A frozen weight needs no gradient.
        flops = self.encode_images(trains) + passes * (text.flops(self.prompt) + answers * answer)
        return Work(self.prompt + answers * length, flops)
