"""Which windows a corpus keeps, and in which split."""

import dataclasses
import hashlib
import itertools
import zlib
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from quakecd.data.corpus import leaks
from quakecd.data.corpus.sources import Scene
from quakecd.data.corpus.tiling import LabelledWindow

NOISE_LEAF = 8
LEAST_PRECISION = 0.2
RL_SHARE = 0.2
VALIDATION_SHARE, REVIEW_SHARE = 0.1, 0.25
BLOCK = 4
"""The side, in windows, of the blocks that a large scene is held out by."""
FEWEST_SCENES = 3
"""A source with fewer is held out by blocks."""

type Place = tuple[str, int, int]
"""A window's scene, top and left."""


class Survey(NamedTuple):
    """What curation needs to know of a window."""

    changed: int
    noisy: bool
    has_unknown_ground: bool
    checksum: int
    labelled_checksum: int
    """With unknown ground black."""
    landmarks: leaks.Landmarks
    """Of its labelled ground."""
    all_landmarks: leaks.Landmarks

    @classmethod
    def of(cls, window: LabelledWindow, landmarks: tuple[leaks.Landmarks, leaks.Landmarks]) -> Self:
        changed = int(np.count_nonzero(window.change))
        leaves = window.change.reshape(-1, NOISE_LEAF, len(window.change)).any(1).reshape(-1, NOISE_LEAF).any(1)
        noisy = changed < LEAST_PRECISION * int(leaves.sum()) * NOISE_LEAF**2
        unknown, checksum = window.has_unknown_ground, zlib.crc32(window.to_bytes())
        labelled_checksum = zlib.crc32(window.blacked_out().to_bytes()) if unknown else checksum
        return cls(changed, noisy, unknown, checksum, labelled_checksum, *landmarks)


@dataclasses.dataclass(slots=True)
class Candidate:
    """A window that is stored and surveyed, and what curation decides of it."""

    scene: Scene
    top: int
    left: int
    shard: int
    record: int
    image_record: int | None
    survey: Survey
    split: str
    variant: str = ""
    """Tells apart the pairs that are made from one window."""
    digest: str = ""
    """Of all of its scene's pixels."""
    rl: bool = False
    dropped: str | None = None
    copy_of: str | None = None

    @property
    def id(self) -> str:
        return self.scene.id + self._place

    @property
    def pixels(self) -> str:
        """Windows that share their images have the same one."""
        return self.scene.imagery + self._place

    def placed(self, landmarks: leaks.Landmarks) -> leaks.Placed:
        return leaks.placed(self.scene.imagery, self.top, self.left, landmarks)

    @property
    def _place(self) -> str:
        return f"@{self.top},{self.left}{self.variant and '#'}{self.variant}"


def curate(
    windows: Sequence[Candidate], side: int, seed: int, *, keep_leaks: bool, reviewed: Collection[str] = ()
) -> None:
    """Gives every source a validation split, then drops leaks and noise, then sets the RL subset aside."""
    by_source = defaultdict(list)
    for window in windows:
        by_source[window.scene.source].append(window)
    for source, members in by_source.items():
        if not any(window.split == "val" for window in members):
            training = [window for window in members if window.split == "train"]
            if source in reviewed:
                _hold_out_of_review(training, seed)
            else:
                _hold_out(training, side, seed)

    # Validation is audited against test too: one that was made here may hold another source's test scenes.
    for held, exposed in (("test", ("train", "val")), ("val", ("train",))):
        suspects = [window for window in windows if window.split in exposed and not window.copy_of]
        for window, scene in _leaks(suspects, [window for window in windows if window.split == held]):
            window.copy_of, window.dropped = scene, None if keep_leaks else "leak"

    for window in windows:
        if window.split == "train" and window.survey.noisy and not window.dropped:
            window.dropped = "boundary noise"
    training = [window for window in windows if window.split == "train" and not window.dropped]
    chosen = _draw((window.pixels for window in training), RL_SHARE, seed, "rl")
    for window in training:
        window.rl = window.pixels in chosen


def _leaks(suspects: Sequence[Candidate], held: Sequence[Candidate]) -> Iterator[tuple[Candidate, str]]:
    """Each suspect that shows held-out ground, with the scene that holds it."""
    # Shared pixels are indexed once, or their landmarks would be common enough to pass for a texture.
    distinct = {window.pixels: window for window in held}.values()
    index = leaks.Index(np.concatenate([leaks.NO_GROUND, *(it.placed(it.survey.landmarks) for it in distinct)]))
    names = {leaks.scene_key(it.scene.imagery): it.scene.imagery for it in distinct}
    # A manifest may list one image in two splits, however plain it is, and however small its windows.
    copies = {(it.digest, it.top, it.left): it.scene.imagery for it in distinct}
    matches: dict[str, str | None] = {}
    for window in suspects:
        if window.pixels not in matches:
            copy = copies.get((window.digest, window.top, window.left)) if window.scene.shared else None
            found = index.find(window.survey.landmarks)
            matches[window.pixels] = copy or (None if found is None else names[found])
        if scene := matches[window.pixels]:
            yield window, scene


def held_out(places: Sequence[Place], side: int, seed: int) -> set[Place]:
    """Whole scenes if there are several; else the largest blocks of ground of which there are enough."""
    units: Sequence[Hashable] = [name for name, _, _ in places]
    if len(set(units)) < FEWEST_SCENES:
        for block in range(BLOCK * side, 0, -side):
            units = [(name, top // block, left // block) for name, top, left in places]
            if len(set(units)) * VALIDATION_SHARE >= 1:
                break
    chosen = _draw(units, VALIDATION_SHARE, seed, "val")
    return {place for place, unit in zip(places, units, strict=True) if unit in chosen}


def _hold_out(windows: Sequence[Candidate], side: int, seed: int) -> None:
    places = [(window.scene.shared or window.scene.name, window.top, window.left) for window in windows]
    chosen = held_out(places, side, seed)
    for window in itertools.compress(windows, (place in chosen for place in places)):
        window.split = "val"


def _hold_out_of_review(windows: Sequence[Candidate], seed: int) -> None:
    """A review is small. So a larger share is held out, of the windows with change and of those without."""
    changed = {window.pixels for window in windows if window.survey.changed}
    unchanged = {window.pixels for window in windows} - changed
    chosen = _draw(changed, REVIEW_SHARE, seed, "val") | _draw(unchanged, REVIEW_SHARE, seed, "val")
    for window in windows:
        window.split = "val" if window.pixels in chosen else window.split


def _draw[T: Hashable](items: Iterable[T], share: float, seed: int, purpose: str) -> set[T]:
    """A seeded share, whatever the order: at least one, but never the only one."""
    ranked = sorted(set(items), key=lambda item: hashlib.sha256(f"{seed} {purpose} {item}".encode()).digest())
    return set(ranked[: min(max(1, round(share * len(ranked))), len(ranked) - 1)])
