"""Carries a review's verdicts over to a new map of the same imagery, by overlap."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyproj
import shapely
from jaxtyping import Bool
from rasterio.crs import CRS

from quakecd.data.errors import InputError
from quakecd.data.io import review_settings, verdicts
from quakecd.data.io.grids import Grid, is_on_earth
from quakecd.data.io.names import folded
from quakecd.data.io.pairs import Pair
from quakecd.data.io.polygons import polygons_in, read_layer
from quakecd.data.io.verdicts import ACCEPTED, CHECKED, DRAWN, REJECTED, UNREVIEWED
from quakecd.maps.features import FIELDS, Feature, Features
from quakecd.maps.scenes import Scene

LEAST_COVER, MOST_CONTRARY = 0.5, 0.1
"""The shares of a new region that a verdict must cover, and that the opposite one may."""
SAME = 0.99
"""The IoU from which two outlines are one."""
_VERDICT = 2 + list(FIELDS["change"]).index(verdicts.FIELD)


class Review:
    """A saved review, shared out among the scenes that are being mapped."""

    def __init__(self, path: Path, pairs: Sequence[Pair]) -> None:
        self.path, (self._crs, geometries, columns) = path, read_layer(path)
        said, blank = verdicts.read_verdicts(columns, path), [""] * len(geometries)
        if not said or set(said) == {UNREVIEWED}:
            raise InputError(f"No polygon of {path} has a verdict. Give a review that was saved, or drop --verdicts.")
        shapes, owners = polygons_in(geometries, path)
        self._shapes = shapely.make_valid(np.array(shapes, object), method="structure", keep_collapsed=False)
        self._owners, self._said = np.array(owners, int), np.array(said)[owners]
        self._is_drawn = np.array(verdicts.are_drawn(columns) or [False] * len(said))[owners]
        self._kinds, self._images = columns.get("kind", blank), columns.get(verdicts.IMAGE, blank)
        self._ids = np.array([*map(review_settings.imagery_in, columns.get(review_settings.FIELD, blank))])
        self._names = frozenset(_name(pair) for pair in pairs)
        self._judged, self._placed, self._carried = len(said) - said.count(UNREVIEWED), set[int](), 0
        self._settings = review_settings.read_settings(path)
        if not any(self._of_scene(pair).size for pair in pairs):
            raise InputError(
                f"{path} is a review of other imagery than {pairs[0].before.name}. Give the files that were "
                "predicted, or drop --verdicts."
            )

    def require_question(self, settings: review_settings.ReviewSettings) -> None:
        if self._settings and self._settings.question != settings.question:
            raise InputError(
                f"{self.path} is a review of {self._settings.question!r}, and this map is of {settings.question!r}. "
                "Ask for the same, or drop --verdicts."
            )

    def carried_to(self, scene: Scene, made: Features, settings: review_settings.ReviewSettings) -> Scene:
        """With verdicts on its regions, and with all that the reviewer drew there."""
        return scene.with_features(self._judged_rows(scene, made, settings.to_json(imagery=scene.pair.imagery_id)))

    def _judged_rows(self, scene: Scene, made: Features, settings: str) -> Iterator[Feature]:
        own = self._of_scene(pair := scene.pair)
        shapes, said, owners = self._on(pair.grid, own), self._said[own], self._owners[own]
        tree, is_checked, outlines = shapely.STRtree(shapes), said == CHECKED, shapes.copy()
        shapes[is_checked] = shapely.difference(shapes[is_checked], shapely.union_all(shapes[said == UNREVIEWED]))
        # Ground that was accepted or never judged must not become a checked area's "no change" when its polygon goes.
        is_lost = np.isin(said, (ACCEPTED, UNREVIEWED)) & ~self._is_drawn[own]
        for row in scene.features():
            if row[0] == "change":
                region = pair.grid.bring(shapely.from_wkb(row[1]), made.crs)
                near = tree.query(region, "intersects")
                shared = shapely.area(shapes[near] & region)
                is_same = (shared > SAME * shapely.area(shapes[near] | region)) & ~self._is_drawn[own[near]]
                if is_same.any():
                    verdict, agreeing = _as_stored(said[near[is_same][0]]), is_same
                    is_lost[near[is_same]] = False
                else:
                    verdict, agreeing = _verdict_on(region, shapes[near], said[near])
                row = (*row[:_VERDICT], verdict, *row[_VERDICT + 1 :])
                self._placed.update(owners[near[agreeing]].tolist() if verdict else ())
                self._carried += bool(verdict)
            yield row
        outlines[is_checked] = shapely.difference(outlines[is_checked], shapely.union_all(outlines[is_lost]))
        for number in np.flatnonzero(self._is_drawn[own] & ~shapely.is_empty(outlines)):
            self._placed.add(owner := int(owners[number]))
            for part in shapely.get_parts(outlines[number]):
                kind = self._kinds[owner] or None
                yield made.of_drawn(scene.map.stem, pair.grid, part, kind, _as_stored(said[number]), settings)

    def counts(self) -> dict[str, int]:
        """Of the review's polygons, and of the new regions that took a verdict."""
        return {"placed": len(self._placed), "unplaced": self._judged - len(self._placed), "regions": self._carried}

    def in_words(self) -> str:
        unplaced = self.counts()["unplaced"]
        told = f"{len(self._placed)} verdict(s) of {self.path} were placed, so {self._carried} region(s) are judged"
        left = f"{unplaced} could not be placed, and remain only in that file"
        return f"warning: {told}. {left}." if unplaced else f"{told}. 0 could not be placed."

    def _of_scene(self, pair: Pair) -> np.ndarray:
        """Its polygons' numbers. Those that name no imagery go by the scene's name and place."""
        is_own, is_unnamed = self._ids == pair.imagery_id, self._ids == ""
        if is_unnamed.any() and (is_own.any() or is_unnamed.all()):
            names = verdicts.SceneNames(frozenset([_name(pair)]), self._names)
            is_own |= is_unnamed & verdicts.of_scene(self._images, names, is_on_earth(pair.grid.crs), self.path)
        own = np.flatnonzero(is_own[self._owners])
        is_near = shapely.intersects(self._on(pair.grid, own), pair.overlap.outline)
        return own[is_near]

    def _on(self, grid: Grid, numbers: np.ndarray) -> np.ndarray:
        crs = CRS.from_user_input(self._crs) if self._crs and is_on_earth(grid.crs) else grid.crs
        try:
            shapes = np.array([grid.bring(shape, crs) for shape in self._shapes[numbers]], object)
        except pyproj.exceptions.ProjError as error:
            raise InputError(f"{self.path} cannot be placed on the imagery. Check that its CRS is right.") from error
        shapes[~np.isfinite(shapely.bounds(shapes)).all(1)] = shapely.Polygon()
        return shapes


def _verdict_on(region: shapely.Polygon, shapes: np.ndarray, said: np.ndarray) -> tuple[str, Bool[np.ndarray, "near"]]:
    """And which of the polygons near it gave that. A region that joins ground of both verdicts gets neither."""
    shared, is_change = shapely.intersection(shapes, region), np.isin(said, (ACCEPTED, DRAWN))
    changed = shapely.union_all(shared[is_change])
    shared[~is_change] = shapely.difference(shared[~is_change], changed)  # As in training, change wins.
    is_held = shapely.area(shared) > LEAST_COVER * shapely.area(shapes)
    # A checked area speaks only for the ground between polygons, so it contradicts none of them.
    sides = {ACCEPTED: (is_change, said == REJECTED), REJECTED: (np.isin(said, (REJECTED, CHECKED)), is_change)}
    for verdict, (agrees, differs) in sides.items():
        cover, contrary = (shapely.union_all(shared[it]).area / region.area for it in (agrees, differs))
        if cover >= LEAST_COVER and contrary <= MOST_CONTRARY and not is_held[differs].any():
            return verdict, agrees & (shapely.area(shared) > 0)
    return "", np.zeros(len(said), bool)


def _as_stored(verdict: str) -> str:
    return "" if verdict in (UNREVIEWED, DRAWN) else str(verdict)


def _name(pair: Pair) -> str:
    return folded(Path(pair.before.name).stem)
