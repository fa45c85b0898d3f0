"""Another method's masks of whole scenes, as answers for their windows."""

import functools
from collections.abc import Mapping

import numpy as np
from jaxtyping import Bool

from quakecd.data.errors import InputError
from quakecd.data.io.grids import Grid
from quakecd.data.io.labels import Layer
from quakecd.data.io.legend import decide
from quakecd.data.io.marks import Marks
from quakecd.data.io.windows import padded
from quakecd.eval.cases import Case
from quakecd.maps.prediction import Indexes, Prediction


class SceneMasks:
    def __init__(self, files: Mapping[str, str]) -> None:
        """`files` has one for each scene."""
        self._marks = {scene: Marks.read(file) for scene, file in files.items()}
        self._legend = decide([marks.census for marks in self._marks.values()], None)
        self._layer = functools.lru_cache(1)(self._on_grid)

    def answer(self, case: Case) -> Prediction:
        layer = self._layer(case.scene, case.grid)
        shape = layer.marks.grid.shape
        _require_size(case, layer.marks.census.file, shape)

        def change_at(indexes: Indexes) -> Bool[np.ndarray, "rows columns"]:
            """A corpus's windows reach past the scene's edge, where nothing is scored."""
            return layer.at(*(along.clip(max=size - 1) for along, size in zip(indexes, shape, strict=True))).change

        mask = padded(change_at(case.footprint.under_window), len(case.window.known))
        return Prediction(mask & case.window.known, in_scene=change_at(case.footprint.in_scene))

    def _on_grid(self, scene: str, grid: Grid | None) -> Layer:
        marks = self._marks[scene]
        if grid and grid.is_placed and marks.grid.is_placed and not marks.grid.matches(grid):
            marks = Marks.read(marks.census.file, grid, scene)
        return Layer(marks, self._legend)


def _require_size(case: Case, file: str, shape: tuple[int, int]) -> None:
    (rows, columns), known = case.footprint.in_scene, case.footprint.label.known
    fits = all(0 <= has - needs <= case.slack for has, needs in zip(shape, case.shape, strict=True))
    if not fits or known[rows >= shape[0]].any() or known[:, columns >= shape[1]].any():
        size = "" if case.slack else f", {case.shape[0]} x {case.shape[1]}"
        raise InputError(
            f"{file} is {shape[0]} x {shape[1]}, which is not the size of {case.scene}{size}. "
            "Give a mask of the whole scene, at its own resolution."
        )
