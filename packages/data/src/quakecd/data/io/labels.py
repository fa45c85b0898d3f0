"""Labels and masks as change and no change: their marks, read by the legend of their set."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, Integer
from rasterio.windows import Window

from quakecd.data.io.legend import Legend, decide
from quakecd.data.io.marks import Marks
from quakecd.data.io.options import AS_IS, ReadOptions
from quakecd.data.io.values import NODATA
from quakecd.data.io.windows import Label
from quakecd.data.work import Tell, tell_nobody


class Layer:
    """One file of a set, with the set's legend."""

    def __init__(self, marks: Marks, legend: Legend) -> None:
        self.marks = marks
        self._is_change = np.array([value in legend.change for value in marks.census.pixels])
        self._is_known = np.array([value not in legend.ignored for value in marks.census.pixels])

    def at(self, rows: Int[np.ndarray, "rows"], columns: Int[np.ndarray, "columns"]) -> Label:
        return self._label_of(self.marks.at(rows, columns))

    def is_bare(
        self, rows: Int[np.ndarray, "rows"], columns: Int[np.ndarray, "columns"]
    ) -> Bool[np.ndarray, "rows columns"]:
        """Where a review has no polygon."""
        return np.array([value == NODATA for value in self.marks.census.pixels])[self.marks.at(rows, columns)]

    def whole(self) -> Label:
        return self._label_of(self.marks.whole())

    def _label_of(self, codes: Integer[np.ndarray, "rows columns"]) -> Label:
        def among(is_wanted: Bool[np.ndarray, "values"]) -> Bool[np.ndarray, "rows columns"]:
            return np.isin(codes, np.flatnonzero(is_wanted).astype(codes.dtype), kind="sort")  # It compares, if few.

        return Label(among(self._is_change), ~among(~self._is_known))


@dataclasses.dataclass(frozen=True)
class Truth:
    """All that is known of one scene's change."""

    labels: Layer
    unchanged: Layer | None = None
    """Ground that is known not to have changed. What is in neither this nor the labels' change is unlabelled."""
    labelled: Layer | None = None
    """Where the labels are complete. Ground outside it is unlabelled, unless it has a verdict."""

    @property
    def is_review(self) -> bool:
        return self.labels.marks.census.is_review

    def at(self, rows: Int[np.ndarray, "rows"], columns: Int[np.ndarray, "columns"]) -> Label:
        change, known = self.labels.at(rows, columns)
        if self.unchanged:
            known &= change | self.unchanged.at(rows, columns).change
        if self.labelled and self.is_review:
            known |= self.labelled.at(rows, columns).change & self.labels.is_bare(rows, columns)
        elif self.labelled:
            known &= self.labelled.at(rows, columns).change
        return Label(change & known, known)


class LabelSet(NamedTuple):
    layers: list[Layer]
    legend: Legend


def label_set(marks: Sequence[Marks], name: object, options: ReadOptions, tell: Tell) -> LabelSet:
    """Decides what these labels mean, and says so."""
    legend = decide([each.census for each in marks], options)
    legend.require_upright(name)
    for note in legend.notes(str(name)):
        tell(note)
    return LabelSet([Layer(each, legend) for each in marks], legend)


def mask_set(marks: Sequence[Marks]) -> list[Layer]:
    """Predictions or areas. The options for labels do not apply to them."""
    legend = decide([each.census for each in marks], None)
    return [Layer(each, legend) for each in marks]


def read_label(path: Path, options: ReadOptions = AS_IS, tell: Tell = tell_nobody) -> Label:
    """A mask that belongs to no set, and so may well be mostly change."""
    marks = Marks.read(path, options=options, whole=True)
    legend = decide([marks.census], options)
    for note in legend.notes(str(path)):
        tell(note)
    return Layer(marks, legend).whole()


def indexes_of(window: Window) -> tuple[Int[np.ndarray, "rows"], Int[np.ndarray, "columns"]]:
    rows, columns = window.toranges()
    return np.arange(*rows), np.arange(*columns)
