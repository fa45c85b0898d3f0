"""Which tiles a corpus keeps, and in which split."""

import dataclasses
import hashlib
import itertools
import zlib
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from quakecd.data.corpus import leaks
from quakecd.data.corpus.sources import Scene
from quakecd.data.corpus.tiling import LabelledWindow

NOISE_LEAF = 8
LEAST_PRECISION = 0.2
RL_SHARE = 0.2
VALIDATION_SHARE = 0.1
BLOCK = 4
"""The side, in tiles, of the blocks that a large scene is held out by."""


class Survey(NamedTuple):
    """What curation needs to know of a tile."""

    top: int
    left: int
    changed: int
    noisy: bool
    checksum: int
    landmarks: leaks.Landmarks

    @classmethod
    def of(cls, top: int, left: int, tile: LabelledWindow) -> "Survey":
        changed = int(np.count_nonzero(tile.change))
        leaves = tile.change.reshape(-1, NOISE_LEAF, len(tile.change)).any(1).reshape(-1, NOISE_LEAF).any(1)
        noisy = changed < LEAST_PRECISION * int(leaves.sum()) * NOISE_LEAF**2
        return cls(top, left, changed, noisy, zlib.crc32(tile.to_bytes()), leaks.landmarks(tile))


@dataclasses.dataclass(slots=True)
class Candidate:
    """A surveyed tile, and what curation decides of it."""

    scene: Scene
    top: int
    left: int
    changed: int
    noisy: bool
    checksum: int
    landmarks: leaks.Landmarks
    split: str
    rl: bool = False
    dropped: str | None = None
    copy_of: str | None = None

    @property
    def scene_id(self) -> str:
        return f"{self.scene.source}/{self.scene.name}"

    @property
    def id(self) -> str:
        return f"{self.scene_id}@{self.top},{self.left}"


def curate(tiles: Sequence[Candidate], side: int, seed: int, *, keep_leaks: bool) -> None:
    """Gives every source a validation split, then drops leaks and noise, then sets the RL subset aside."""
    by_source = defaultdict(list)
    for tile in tiles:
        by_source[tile.scene.source].append(tile)
    for members in by_source.values():
        if not any(tile.split == "val" for tile in members):
            _hold_out([tile for tile in members if tile.split == "train"], side, seed)

    # Validation is audited against test too: one that was made here may hold another source's test scenes.
    for held, exposed in (("test", ("train", "val")), ("val", ("train",))):
        index = leaks.Index([(t.scene_id, t.top, t.left, t.landmarks) for t in tiles if t.split == held])
        for tile in tiles:
            if tile.split in exposed and not tile.copy_of and (scene := index.find(tile.landmarks)):
                tile.copy_of, tile.dropped = scene, None if keep_leaks else "leak"

    for tile in tiles:
        if tile.split == "train" and tile.noisy and not tile.dropped:
            tile.dropped = "boundary noise"
    training = [tile for tile in tiles if tile.split == "train" and not tile.dropped]
    chosen = _draw((tile.id for tile in training), RL_SHARE, seed, "rl")
    for tile in training:
        tile.rl = tile.id in chosen


def _hold_out(tiles: Sequence[Candidate], side: int, seed: int) -> None:
    """Whole scenes if there are several; else the largest blocks of ground of which there are enough."""
    units: list[Hashable] = [tile.scene.name for tile in tiles]
    if len(set(units)) < 3:
        for block in range(BLOCK * side, 0, -side):
            units = [(tile.scene.name, tile.top // block, tile.left // block) for tile in tiles]
            if len(set(units)) * VALIDATION_SHARE >= 1:
                break
    chosen = _draw(units, VALIDATION_SHARE, seed, "val")
    for tile in itertools.compress(tiles, (unit in chosen for unit in units)):
        tile.split = "val"


def _draw[T: Hashable](items: Iterable[T], share: float, seed: int, purpose: str) -> set[T]:
    """A seeded share, whatever the order: at least one, but never the only one."""
    ranked = sorted(set(items), key=lambda item: hashlib.sha256(f"{seed} {purpose} {item}".encode()).digest())
    return set(ranked[: min(max(1, round(share * len(ranked))), len(ranked) - 1)])
