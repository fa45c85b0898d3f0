"""The two wordings of a template trace behind one interface: true traces, false ones, and text for a tokenizer."""

from typing import Literal

import numpy as np

from quakecd.data.traces import brief, template
from quakecd.data.traces.template import Facts

type Wording = Literal["full", "brief"]


def describe(facts: Facts, wording: Wording, rng: np.random.Generator) -> str:
    """A trace whose every claim is true. The brief wording has one way to say each thing, and leaves `rng` alone."""
    return brief.describe(facts) if wording == "brief" else template.describe(facts, rng)


def falsified(facts: Facts, side: int, wording: Wording, rng: np.random.Generator) -> str:
    """A fluent trace that `claims.check` finds false of these facts."""
    false = brief.contradict(facts, rng) if wording == "brief" else template.contradict(facts, side, rng)
    return describe(false, wording, rng)


def sample_text(wording: Wording, images: int) -> list[str]:
    """Sentences that hold every word of a wording, for a new tokenizer to learn."""
    return brief.sentences(images) if wording == "brief" else usual_traces(wording, images)


def usual_traces(wording: Wording, images: int) -> list[str]:
    """Whole traces, of empty masks and of others."""
    rng = np.random.default_rng(0)
    empty = [Facts(light=light, images=images) for light in (-1, 0, 1)]
    marked = [
        Facts(
            images=images,
            light=place % 3 - 1,
            regions=place + 1,
            places=(place, *range(place if place < 4 else 0)),
            percent=place,
            share=place,
            built=1.0 if images == 2 and place % 2 else None,
            largest=(8 * place + 5, 70 - 7 * place),
            tone=place % 3 - 1,
            hue=place // 3,
        )
        for place in range(len(template.PLACES))
    ]
    return [describe(facts, wording, rng) for facts in 3 * empty + 2 * marked]
