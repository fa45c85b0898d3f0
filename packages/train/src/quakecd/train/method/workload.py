"""The tokens and the arithmetic of a stage's passes, for the logs and for plans."""

import dataclasses
from collections.abc import Collection
from typing import NamedTuple

from quakecd.codec.alphabet import TILE
from quakecd.train.models.flops import decoder_flops, head_flops, vision_flops
from quakecd.train.models.qwen3_vl.config import Config
from quakecd.train.models.towers.convolutional import ConvConfig
from quakecd.train.policy.policy import Policy


class Work(NamedTuple):
    """Of one example."""

    tokens: float
    flops: float
    """Padding and rematerialisation are not counted."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Workload:
    config: Config
    tower: ConvConfig | None
    side: int
    text_tokens: int
    """In the prompt, beside the two images'."""
    trace: float
    """The tokens of a trace, as the reward model reads it."""
    adapters: bool

    @classmethod
    def of(cls, policy: Policy, side: int | None = None) -> "Workload":
        return cls(
            config=policy.model.config,
            tower=policy.settings.tower,
            side=side or policy.settings.dialect.window,
            text_tokens=len(policy.tokens.template) - 2,
            trace=policy.settings.decoding.trace_budget,
            adapters=policy.model.has_adapters,
        )

    @property
    def prompt(self) -> int:
        return self.text_tokens + 2 * (self.side // TILE) ** 2

    def see(self, trains: Collection[str] = ()) -> float:
        """The FLOPs of a pair in the vision tower."""
        if self.tower:
            return self.tower.flops(self.side, trained="vision" in trains)
        return 2 * vision_flops(self.config.vision, self.side) * (3 if "vision" in trains else 1)

    def read(self, answers: int, length: float, trains: Collection[str] = (), *, head: bool = True) -> Work:
        """One prompt and its answers; with `trains`, forward and backward."""
        text = self.config.text
        answer = decoder_flops(text, length, self.prompt) + head * head_flops(text, length)
        passes = 1 + bool(trains) + ("decoder" in trains and not self.adapters)  # A frozen weight needs no gradient.
        flops = self.see(trains) + passes * (decoder_flops(text, self.prompt) + answers * answer)
        return Work(self.prompt + answers * length, flops)
