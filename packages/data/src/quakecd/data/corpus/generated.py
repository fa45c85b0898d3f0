"""Made-up scenes with exact labels: textured ground, with buildings that stay, appear and vanish."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, UInt8
from scipy import ndimage

from quakecd.data.io.rasters import write_image, write_mask
from quakecd.data.work import WORKERS, Track, in_parallel, quietly

FOLDERS = ("A", "B", "label")
GROUNDS = np.array([(70, 100, 55), (45, 75, 45), (125, 115, 80), (105, 90, 65)], float)
ROOFS = np.array([(205, 205, 210), (190, 95, 70), (150, 160, 180), (225, 210, 185)], float)
PIXELS_PER_BUILDING = 4096
AUTUMN = np.array([[(45, 5, 10)]], float)
"""What it adds to green land."""
SHADOW, SHIFT = 3, 2


class Scene(NamedTuple):
    before: UInt8[np.ndarray, "side side 3"]
    after: UInt8[np.ndarray, "side side 3"]
    change: Bool[np.ndarray, "side side"]


def generate_scene(rng: np.random.Generator, side: int = 256, *, seasons: bool = False) -> Scene:
    """Light and sensor noise differ between the dates too, and are not change.

    With `seasons`, so does the colour of the land, and the earlier image is off by a pixel or two.
    """
    dates = np.stack([_ground(rng, side)] * 2)
    if seasons:
        greenness = ((dates[0, ..., 1] - dates[0, ..., 0]) / 30).clip(0, 1)[..., None]
        dates[rng.integers(2)] += rng.uniform() * greenness * AUTUMN
    change, taken = np.zeros((2, side, side), bool)
    for _ in range(1 + rng.poisson(side**2 / PIXELS_PER_BUILDING)):
        footprint, roof = _building(rng, side)
        shadow = ndimage.shift(footprint, (SHADOW, SHADOW), order=0)
        if (taken & (footprint | shadow)).any():
            continue
        taken |= footprint | shadow
        stands = [(0, 1), (1,), (0,)][rng.choice(3, p=(0.35, 0.45, 0.2))]
        for date in stands:
            dates[date, shadow] *= 0.6
            dates[date, footprint] = roof[footprint]
        change |= footprint & (len(stands) == 1)
    if seasons:
        dates[0] = ndimage.shift(dates[0], (*rng.integers(-SHIFT, SHIFT + 1, 2), 0), order=0, mode="nearest")
    light = rng.uniform(0.85, 1.15, (2, 1, 1, 1)) * rng.uniform(0.95, 1.05, (2, 1, 1, 3))
    before, after = (dates * light + rng.normal(0, 3, dates.shape)).clip(0, 255).astype(np.uint8)
    return Scene(before, after, change)


def write_scenes(
    folder: Path, count: int, seed: int, side: int = 256, *, seasons: bool = False, track: Track = quietly
) -> None:
    """Writes one split of a data set."""
    for name in FOLDERS:
        (folder / name).mkdir(parents=True)

    def write(index: int) -> None:
        scene = generate_scene(np.random.default_rng([seed, index]), side, seasons=seasons)
        before, after, label = (folder / name / f"{index:05}.png" for name in FOLDERS)
        write_image(before, scene.before)
        write_image(after, scene.after)
        write_mask(label, scene.change)

    list(track(in_parallel(write, range(count), WORKERS), count, "generating"))


def _ground(rng: np.random.Generator, side: int) -> Float[np.ndarray, "side side 3"]:
    """Two kinds of land in patches, with a fine grain."""

    def noise(scale: float) -> Float[np.ndarray, "side side 1"]:
        field = ndimage.gaussian_filter(rng.normal(size=(side, side)), scale, mode="wrap")
        return (field / field.std())[..., None]

    first, second = rng.choice(GROUNDS, 2)
    return first + (second - first) * (0.5 + noise(12)).clip(0, 1) + 6 * noise(3) + 5 * noise(0.8)


def _building(
    rng: np.random.Generator, side: int
) -> tuple[Bool[np.ndarray, "side side"], Float[np.ndarray, "side side 3"]]:
    """A turned rectangle, and a roof with one slope in shade."""
    down, right = np.indices((side, side)) - rng.uniform(0, side, (2, 1, 1))
    angle = rng.uniform(0, np.pi)
    along, across = right * np.cos(angle) + down * np.sin(angle), down * np.cos(angle) - right * np.sin(angle)
    footprint = (abs(along) < rng.uniform(11, 22)) & (abs(across) < rng.uniform(8, 14))
    return footprint, np.where(across > 0, 0.88, 1.0)[..., None] * rng.choice(ROOFS)
