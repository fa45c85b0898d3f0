"""Brief traces: whether, where, how much and of what type, in claims coarse enough for a small model to get right."""

import dataclasses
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
MUCH = 2 / 3
"""A ninth has much of a mask if it has this share of what the fullest ninth has."""

DENIAL = "Looking closer, I find no region to mark."
WHERE, HOW_MUCH = "I find change, with much of it at the {}.", "It covers {} to {}% of the area."
KINDS = ("Most of it was removed.", "Some of it was built and some removed.", "Most of it was built.")
TONES = ("That ground became darker.", "That ground is about as bright as before.", "That ground became brighter.")
WHERE_IN_ONE = "I find it, with much of it at the {}."
TONES_IN_ONE = ("It is darker than the rest.", "It is about as bright as the rest.", "It is brighter than the rest.")


def describe(facts: Facts) -> str:
    """Where it is not known whether things were built or removed, the last sentence tells of brightness."""
    if not facts.regions:
        return DENIAL
    low, high = RANGES[np.searchsorted(STEPS, facts.share)]
    where, tones = phrases(facts.images)
    last = tones[facts.tone + 1] if facts.built is None else KINDS[(facts.built > 1 - MOSTLY) + (facts.built >= MOSTLY)]
    return f"{where.format(PLACES[facts.places[0]])} {HOW_MUCH.format(low, high)} {last}"


def contradict(facts: Facts, rng: np.random.Generator) -> Facts:
    """Facts whose brief trace is false: the mask denied, invented, or of the wrong size, place and type."""
    if facts.regions and rng.random() < 1 / 3:
        return Facts(light=facts.light, images=facts.images)
    shares = [(low + high) / 2 for low, high in itertools.pairwise((0, *STEPS, 100))]
    wrong_shares = [share for share, (low, high) in zip(shares, RANGES, strict=True) if not low <= facts.share <= high]
    elsewhere = [place for place, count in enumerate(facts.ninths) if count < MUCH * max(facts.ninths)]
    if facts.regions:
        built = None if facts.built is None else float(facts.built < 0.5)
    else:  # An empty mask does not tell whether its source has change types.
        built = (None, 1.0)[rng.integers(facts.images)]
    return dataclasses.replace(
        facts,
        regions=1,
        places=(int(rng.choice(elsewhere or len(PLACES))),),
        share=float(rng.choice(wrong_shares)),
        tone=-facts.tone or int(rng.choice([-1, 1])),
        built=built,
    )


def phrases(images: int) -> tuple[str, tuple[str, str, str]]:
    """The sentence that says where, and those of brightness. One image has no change to speak of."""
    return (WHERE_IN_ONE, TONES_IN_ONE) if images == 1 else (WHERE, TONES)


def sentences(images: int) -> list[str]:
    """Each as it stands in a trace, with the space before it."""
    where, tones = phrases(images)
    later = (HOW_MUCH.format(1, 3), *(KINDS if images == 2 else ()), *tones)
    return [DENIAL, *map(where.format, PLACES), *(f" {each}" for each in later)]


SENTENCES = sentences(2)
