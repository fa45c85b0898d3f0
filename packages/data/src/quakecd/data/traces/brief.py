"""Brief traces: whether, what kind, where and how much, in claims coarse enough for a small model to get right."""

import itertools
import math

import numpy as np

from quakecd.data.traces.template import PLACES, Facts

BOUNDS = (0, 1, 2, 3, 5, 8, 12, 20, 30, 50, 100)
RANGES = tuple(zip(BOUNDS, BOUNDS[2:], strict=False))
"""In percent of the area. They overlap, so that a share is never near the edge of the range that names it."""
STEPS = tuple(math.sqrt(low * high) for low, high in itertools.pairwise(BOUNDS[1:-1]))
"""The shares at which the next range takes over."""
MOSTLY = 2 / 3
KINDS = ("Most of it was removed.", "Some of it was built and some removed.", "Most of it was built.")
TONES = ("That ground became darker.", "That ground is about as bright as before.", "That ground became brighter.")
DENIAL = "Looking closer, I find no region to mark."
WHERE, HOW_MUCH = "I find change, with much of it at the {}.", "It covers {} to {}% of the area."
SENTENCES = [DENIAL, *map(WHERE.format, PLACES), *(f" {each}" for each in (HOW_MUCH.format(1, 3), *KINDS, *TONES))]
"""For a new tokenizer to learn its words from."""


def describe(facts: Facts) -> str:
    """Where it is not known whether things were built or removed, the kind of change is told by its brightness."""
    if not facts.regions:
        return DENIAL
    low, high = RANGES[np.searchsorted(STEPS, facts.share)]
    kind = TONES[facts.tone + 1] if facts.built is None else KINDS[(facts.built > 1 - MOSTLY) + (facts.built >= MOSTLY)]
    return f"{WHERE.format(PLACES[facts.places[0]])} {HOW_MUCH.format(low, high)} {kind}"
