"""Clean outlines in place of the pixels' edges: straight, square at the corners if that fits, and apart."""

import itertools
from collections.abc import Iterator

import numpy as np
import shapely
from jaxtyping import Float
from shapely import affinity

type Points = Float[np.ndarray, "_points 2"]

LEAST_TOLERANCE, GAP = 1.5, 0.25
"""In pixels, like every length here."""
LEAST_FITS = 0.78, 0.85
"""The IoU of a squared outline with the pixels, for a house of a few leaves and for a larger one. A circle has 0.83."""
LEAST_WALL = 6
"""In tolerances, on average. Shorter walls are the stairs of a slanted one."""


class Outliner:
    """Takes one scene's regions, in its pixels, and keeps each outline clear of those before it."""

    def __init__(self, grain: float, to_ground: Float[np.ndarray, "2 2"] | None) -> None:
        """`grain` is the size of the steps in the edges. Corners are squared on the ground, given `to_ground`."""
        self._tolerance, self._done = max(LEAST_TOLERANCE, 0.75 * grain), np.array([], object)
        self._to_ground = None if to_ground is None else to_ground / np.sqrt(abs(np.linalg.det(to_ground)))

    def __call__(self, regions: np.ndarray) -> np.ndarray:
        first, shapes = len(self._done), np.concatenate([self._done, regions])
        tree = shapely.STRtree(shapes)
        for number, region in enumerate(regions, first):
            near = tree.query(region, "dwithin", 4 * self._tolerance + GAP)
            shapes[number] = self._apart(region, shapely.union_all(shapes[near[near != number]]))
        self._done = shapes
        return shapes[first:]

    def _apart(self, region: shapely.Polygon, neighbours: shapely.Geometry) -> shapely.Polygon:
        for shape in self._candidates(region):
            if not shapely.dwithin(shape, neighbours, GAP):
                return shape
        trimmed = shapely.get_parts(shape - neighbours.buffer(GAP, join_style="mitre"))
        return max(trimmed[~shapely.is_empty(trimmed)], key=shapely.area, default=region)

    def _candidates(self, region: shapely.Polygon) -> Iterator[shapely.Polygon]:
        """Best first. A thin shape has a finer tolerance, or little would be left."""
        tolerance = min(self._tolerance, region.area / region.length)
        if (matrix := self._to_ground) is not None:
            on_ground = shapely.transform(region, lambda points: points @ matrix.T)
            squares = [squared(on_ground, angle, tolerance) for angle in _directions(on_ground, tolerance)]
            box = on_ground.oriented_envelope
            squares.append(affinity.scale(box, *[np.sqrt(on_ground.area / box.area)] * 2, origin=on_ground.centroid))
            squares.sort(key=lambda it: (shapely.get_num_coordinates(it), (it ^ on_ground).area))
            for square, inset in itertools.product(squares, (0, 0.5, 1)):
                shape = square.buffer(-inset, join_style="mitre")
                shape = shapely.transform(shape, lambda points: points @ np.linalg.inv(matrix).T)
                if _fits(shape, region, self._tolerance):
                    yield shape
        yield region.simplify(tolerance)


def _directions(shape: shapely.Polygon, tolerance: float) -> list[float]:
    """The angles that its walls may have: that of its edge on average, and that of the least rectangle around it."""
    edge, box = (
        shapely.get_coordinates(it.exterior) @ np.array([1, 1j])
        for it in (shape.segmentize(1), shape.oriented_envelope)
    )
    # Four times the angle is the same for all walls. A long chord sees past the stairs of a slanted one.
    chords = np.roll(edge, round(6 * tolerance)) - edge
    return [np.angle((chords**4).sum()) / 4, np.angle(box[1] - box[0])]


def squared(shape: shapely.Polygon, angle: float, tolerance: float) -> shapely.Polygon:
    """Walls along and across `angle`, each through the middle of its edge. Empty if there are none."""
    turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    rings = (shapely.get_coordinates(ring.segmentize(1))[:-1] for ring in shapely.get_rings(shape))
    shell, *holes = (_corners(ring @ turn, max(round(1.5 * tolerance), 1)) @ turn.T for ring in rings)
    if len(shell) < 4:
        return shapely.Polygon()
    square = shapely.Polygon(shell, [hole for hole in holes if len(hole) >= 4])
    return square if square.is_valid else shapely.Polygon()


def _corners(ring: Points, reach: int) -> Points:
    """Of a ring that is turned so that its walls lie along the axes. Its tangents span `reach` points each way."""
    across = np.abs(np.roll(ring, -reach, 0) - np.roll(ring, reach, 0)).argmin(1)
    while len(starts := np.flatnonzero(across != np.roll(across, 1))) >= 4:
        walls = [np.arange(*ends) % len(ring) for ends in itertools.pairwise([*starts, starts[0] + len(ring)])]
        places = np.array([np.median(ring[wall, across[wall[0]]]) for wall in walls])
        lengths = np.abs(np.roll(places, 1) - np.roll(places, -1))
        if len(walls) == 4 or lengths.min() > 1.5 * reach:
            corners = np.stack([places, np.roll(places, -1)], axis=1)
            return np.where(across[starts, None] == 0, corners, corners[:, ::-1])
        across[walls[lengths.argmin()]] ^= 1  # A jog joins the walls on either side of it.
    return np.zeros((0, 2))


def _fits(shape: shapely.Geometry, region: shapely.Polygon, tolerance: float) -> bool:
    if shape.geom_type != "Polygon" or shape.is_empty:
        return False
    corners, shared = len(shape.exterior.coords) - 1, (shape & region).area
    if corners > 4 and shape.exterior.length < LEAST_WALL * tolerance * corners:
        return False
    is_near = shapely.hausdorff_distance(shape.exterior, region.exterior) <= 2 * tolerance
    least_fit = np.clip(1 - 1.5 * tolerance / np.sqrt(region.area), *LEAST_FITS)
    return is_near and shared >= least_fit * (shape.area + region.area - shared)
