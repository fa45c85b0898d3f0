"""Pairs made from one date and its buildings' footprints. Each changed pixel is known to be built or removed."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, UInt8
from scipy import ndimage

from quakecd.data.corpus.decoys import Decoy, with_decoy
from quakecd.data.corpus.tiling import BUILT, REMOVED, LabelledWindow

PAIRS_PER_WINDOW = 12
NEIGHBOURS = 48
"""How many windows of a scene lend each other ground and buildings."""
MARGIN = 5
"""In pixels. It takes in a building's shadow, and an outline that is a little off."""
TRIES = 12
CAPTURE: tuple[Decoy, ...] = ("blur", "colour", "shift")
"""No two real images have the same pixels."""

Mask = Bool[np.ndarray, "rows columns"]
type Box = tuple[slice, slice]


class Place(NamedTuple):
    """A window of one date."""

    image: UInt8[np.ndarray, "side side 3"]
    buildings: Bool[np.ndarray, "side side"]
    known: Bool[np.ndarray, "side side"]
    free: Bool[np.ndarray, "side side"]
    """Known ground that is clear of every building."""

    @classmethod
    def of(cls, window: LabelledWindow) -> "Place":
        return cls(window.pair[0], window.change, window.known, window.known & ~_grown(window.change, MARGIN))

    def each_building(self) -> list[tuple[Box, Mask]]:
        """Its box, with room for the margin, and its footprint in that box."""
        labels, _ = ndimage.label(self.buildings)
        boxes = [
            (
                slice(max(rows.start - MARGIN, 0), rows.stop + MARGIN),
                slice(max(columns.start - MARGIN, 0), columns.stop + MARGIN),
            )
            for rows, columns in ndimage.find_objects(labels)
        ]
        return [(box, labels[box] == number) for number, box in enumerate(boxes, 1)]


class Edited(NamedTuple):
    """Two images of a place, and the buildings in each."""

    images: UInt8[np.ndarray, "2 side side 3"]
    buildings: Bool[np.ndarray, "2 side side"]
    known: Bool[np.ndarray, "side side"]

    @classmethod
    def of(cls, first: Place, second: Place) -> "Edited":
        images, buildings = np.stack([first.image, second.image]), np.stack([first.buildings, second.buildings])
        return cls(images, buildings, first.known & second.known)


def remove(rng: np.random.Generator, place: Place, others: Sequence[Place]) -> Edited:
    """Covers some buildings with bare ground from elsewhere."""
    edited, share = Edited.of(place, place), rng.uniform(0.15, 0.9)
    for (box, footprint), date in zip(place.each_building(), _dates(rng), strict=False):
        covered = _grown(footprint, MARGIN) & (footprint | ~place.buildings[box])
        if rng.random() < share and _cover(rng, edited.images[date][box], covered, others):
            edited.buildings[date][box] &= ~footprint
    return _with_patches(rng, edited, place, others)


def paste(rng: np.random.Generator, place: Place, others: Sequence[Place]) -> Edited:
    """Sets buildings from elsewhere on free ground."""
    edited, free = Edited.of(place, place), place.free.copy()
    for (pixels, footprint), date in zip(
        _buildings_of(rng, others, int(rng.integers(1, 9))), _dates(rng), strict=False
    ):
        if box := _room(rng, footprint, free):
            _lay(edited.images[date][box], pixels, _grown(footprint, 2))
            edited.buildings[date][box] |= footprint
            free[box] &= ~_grown(footprint, MARGIN)
    return _with_patches(rng, edited, place._replace(free=free), others)


def places(rng: np.random.Generator, place: Place, others: Sequence[Place]) -> Edited:
    """Two different places, as in ChangeStar (Zheng et al. 2021). Ground that is built on in both has not changed."""
    other, turns = _any_of(rng, others), rng.integers(1, 4)  # Turned, in case it is this very place.
    both = place, Place(*(np.rot90(plane, turns) for plane in other))
    return Edited.of(*both[:: rng.choice([-1, 1])])


WAYS: tuple[Callable[[np.random.Generator, Place, Sequence[Place]], Edited], ...] = (remove, paste, places)


def synthetic_pairs[T](
    windows: Iterable[tuple[T, LabelledWindow]], rng: np.random.Generator, held_out: Collection[T] = ()
) -> Iterator[tuple[T, str, LabelledWindow]]:
    """Pairs for each of a scene's windows, whose `change` is the footprints. Each is named for how it was made.

    The windows that are `held_out` lend only to each other, and borrow from no other.
    """
    for group in itertools.batched(windows, NEIGHBOURS):
        by_key = {key: Place.of(window) for key, window in group}
        for key, place in by_key.items():
            near = [other for other_key, other in by_key.items() if (other_key in held_out) == (key in held_out)]
            for number, way in zip(range(PAIRS_PER_WINDOW), itertools.cycle(WAYS)):
                if (edited := way(rng, place, near)).known.any():
                    yield key, f"{way.__name__}{number}", _captured(rng, edited)


def _captured(rng: np.random.Generator, edited: Edited) -> LabelledWindow:
    missing = ~edited.known & ~edited.images.any(-1).all(0)
    for decoy in CAPTURE:
        date = rng.integers(2)
        if decoy == "colour" or rng.random() < 0.5:
            edited.images[date] = with_decoy(decoy, rng, edited.images[date])
    edited.images[:, missing] = 0  # What either date lacks is black in both.
    before, after = edited.buildings & edited.known
    kinds = np.select([after & ~before, before & ~after], [BUILT, REMOVED]).astype(np.int8)
    return LabelledWindow(edited.images, kinds != 0, edited.known, kinds)


def _with_patches(rng: np.random.Generator, edited: Edited, place: Place, others: Sequence[Place]) -> Edited:
    """Lays bare ground on bare ground in the shape of buildings, so that a seam is no sign of change."""
    for _, footprint in _buildings_of(rng, others, int(rng.integers(1, 5))):
        if box := _room(rng, patch := _grown(footprint, MARGIN), place.free):
            _cover(rng, edited.images[rng.integers(2)][box], patch, others)
    return edited


def _dates(rng: np.random.Generator) -> Iterator[int]:
    """The date of each edit. In most pairs they are all the same."""
    usual, strays = int(rng.integers(2)), rng.choice([0, 0, 0.4])
    while True:
        yield usual ^ int(rng.random() < strays)


def _buildings_of(rng: np.random.Generator, others: Sequence[Place], count: int) -> Iterator[tuple[np.ndarray, Mask]]:
    """The pixels and footprints of at most so many buildings, drawn at random."""
    for _ in range(count):
        other = _any_of(rng, others)
        if buildings := other.each_building():
            box, footprint = _any_of(rng, buildings)
            yield other.image[box], footprint


def _cover(rng: np.random.Generator, image: np.ndarray, where: Mask, others: Sequence[Place]) -> bool:
    """False if no bare ground of that shape was found."""
    for index in rng.integers(len(others), size=TRIES):
        if box := _room(rng, where, others[index].free):
            _lay(image, others[index].image[box], where)
            return True
    return False


def _room(rng: np.random.Generator, shape: Mask, free: Bool[np.ndarray, "side side"]) -> Box | None:
    """Somewhere that the shape lies wholly on free ground."""
    corners: Int[np.ndarray, "tries 2"] = rng.integers(np.subtract(free.shape, shape.shape) + 1, size=(TRIES, 2))
    boxes = ((slice(top, top + shape.shape[0]), slice(left, left + shape.shape[1])) for top, left in corners)
    return next((box for box in boxes if free[box][shape].all()), None)


def _lay(image: np.ndarray, pixels: np.ndarray, where: Mask) -> None:
    """In place, with a soft edge."""
    share = ndimage.uniform_filter(where.astype(np.float32), 3)[..., None]
    image[:] = share * pixels + (1 - share) * image + 0.5


def _grown(mask: Mask, pixels: int) -> Mask:
    return ndimage.maximum_filter(mask, 2 * pixels + 1)


def _any_of[T](rng: np.random.Generator, items: Sequence[T]) -> T:
    return items[int(rng.integers(len(items)))]
