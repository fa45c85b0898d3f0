"""Keeping the ground that a model trained on out of its scores."""

import functools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from quakecd.data.corpus import ground, leaks
from quakecd.data.io.windows import Label
from quakecd.eval.cases import Case
from quakecd.eval.methods import Method


class HeldOut:
    """It leaves out the same windows for all the methods, so that their scores compare."""

    def __init__(self, methods: Sequence[Method]) -> None:
        grounds = [method.trained_ground for method in methods if len(method.trained_ground)]
        self._index = leaks.Index(functools.reduce(ground.joined, grounds)) if grounds else None
        self.left_out = 0
        """In windows, so far."""

    def __call__(self, cases: Iterable[Case]) -> Iterator[Case]:
        """A window that is left out only loses its label, since its neighbours are blended with its imagery."""
        for case in cases:
            if self._index and case.wanted.any() and ground.is_shown(self._index, *case.seen):
                self.left_out += 1
                nothing = np.zeros_like(case.wanted)
                case = case._replace(footprint=case.footprint._replace(label=Label(nothing, nothing)))
            yield case
