"""What a stage's step computes, and the tokens and the arithmetic of that, for the logs and for plans."""

import dataclasses
from collections.abc import Collection
from typing import NamedTuple, Self

from quakecd.train.models.backbone import ModelConfig
from quakecd.train.models.lora import adapters
from quakecd.train.models.towers.convolutional import ConvConfig
from quakecd.train.policy.parts import Part
from quakecd.train.policy.policy import Policy


@dataclasses.dataclass(frozen=True, kw_only=True)
class StepShape:
    """All that is needed to know what a step costs."""

    batch: int
    microbatches: int = 1
    crop: int | None = None
    answers: int = 1
    """To each prompt. 0 if the decoder does not run."""
    traces_only: bool = False
    """Whether the answers are traces that are read, with no mask and no head."""
    samples: bool = False
    trains: tuple[Part, ...] = ()
    updates: int = 1
    keeps_reference: bool = False
    """Whether it also runs the trained weights as they were at the start."""
    scores_traces: bool = False
    """Whether it also runs a reward model."""

    def side(self, window: int) -> int:
        return self.crop or window

    def length(self, policy: Policy) -> int:
        """The most tokens in an answer."""
        grammar = policy.grammar(self.side(policy.settings.dialect.window))
        return 0 if not self.answers else grammar.trace_limit + 3 if self.traces_only else grammar.length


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
    images: int
    text_tokens: int
    """In the prompt, beside the visual tokens."""
    trace: float
    """The tokens of a trace, as the reward model reads it."""
    adapters: bool
    encoder_flops: float
    """Of one prompt in the conditioner."""
    cached: bool
    """Whether the tower's features come with the batch."""

    @classmethod
    def of(cls, policy: Policy, side: int | None = None, *, words: int | None = None, cached: bool = False) -> Self:
        """`words` is the room for a prompt's own text, by default that of the longest target."""
        side, images, template = side or policy.settings.dialect.window, policy.settings.images, policy.tokens.template
        words = words or max(map(len, policy.tokens.named_prompts))
        return cls(
            config=policy.model.config,
            tower=policy.settings.tower,
            side=side,
            images=images,
            text_tokens=len(template.head) - images + words + len(template.tail),
            trace=policy.grammar(side).trace_budget,
            adapters=bool(adapters(policy.model)),
            encoder_flops=policy.conditioner.flops(side),
            cached=cached,
        )

    @property
    def prompt(self) -> int:
        return self.text_tokens + self.images * self.config.vision.tokens_per_side(self.side) ** 2

    def encode_images(self, trains: Collection[str] = ()) -> float:
        """The FLOPs of a prompt before the decoder."""
        encoder = self.encoder_flops * (3 if {"vision", "tiles"} & set(trains) else 1)
        if self.cached:
            return encoder
        if self.tower:
            return self.tower.flops(self.side, self.images, trained="vision" in trains)
        return encoder + self.images * self.config.vision.flops(self.side) * (3 if "vision" in trains else 1)

    def forward(self, answers: int, length: float, trains: Collection[str] = (), *, head: bool = True) -> Work:
        """One prompt and its answers; with `trains`, the backward pass too."""
        text = self.config.text
        answer = text.flops(length, self.prompt) + head * text.head_flops(length)
        passes = 1 + bool(trains) + ("decoder" in trains and not self.adapters)  # A frozen weight needs no gradient.
        flops = self.encode_images(trains) + passes * (text.flops(self.prompt) + answers * answer)
        return Work(self.prompt + answers * length, flops)

    def step(self, shape: StepShape, length: float) -> Work:
        """What one example of a step costs, if answers have this mean length."""
        if not shape.answers:
            return Work(self.prompt - self.text_tokens, self.encode_images(shape.trains))
        forward, learning = (
            self.forward(shape.answers, length, it, head=not shape.traces_only) for it in ((), shape.trains)
        )
        scoring = self.forward(shape.answers, self.trace, head=False).flops if shape.scores_traces else 0
        each_update = learning.flops + shape.keeps_reference * forward.flops if shape.trains else 0
        return Work(forward.tokens, shape.samples * forward.flops + scoring + shape.updates * each_update)
