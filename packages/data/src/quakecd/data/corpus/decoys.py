"""Ways in which two images of the same ground differ when nothing has changed. This imports no raster library."""

from collections.abc import Callable
from typing import Literal

import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image

type Decoy = Literal["season", "haze", "cloud", "shadow", "colour", "blur", "shift"]
Pixels = Float[np.ndarray, "side side 3"]
Field = Float[np.ndarray, "side side 1"]

LUMA = np.array([0.3, 0.59, 0.11], np.float32)
MOST_SHIFT = 6
"""In pixels."""
THICKEST_CLOUD = 0.7
"""Ground shows through it, so the label stays true."""


def with_decoy(
    decoy: Decoy, rng: np.random.Generator, image: UInt8[np.ndarray, "side side 3"]
) -> UInt8[np.ndarray, "side side 3"]:
    return _as_bytes(DECOYS[decoy](rng, image.astype(np.float32)))


def season(rng: np.random.Generator, image: Pixels) -> Pixels:
    """Plants dry out, or bare ground greens over, more in some places than in others."""
    greenness = image @ np.array([[-1], [2], [-1]], np.float32) / (image @ np.ones((3, 1), np.float32) + 30)
    dries, grey = rng.random() < 0.5, image @ LUMA[:, None]
    affected = (10 * greenness if dries else 1.5 - grey / 160).clip(0, 1) * (0.7 + 0.3 * _clouds(rng, len(image)))
    tint = np.array([1.35, 1.15, 0.85] if dries else [0.65, 0.9, 0.55]) * rng.uniform(0.8, 1.2)
    return _blend(image, grey * tint.astype(np.float32), affected.clip(0, 1))


def haze(rng: np.random.Generator, image: Pixels) -> Pixels:
    air = (rng.uniform(120, 230) + rng.uniform([-50, 0, 0], [0, 20, 25])).astype(np.float32)
    return image + rng.uniform(0.15, 0.6) * (air - image)


def cloud(rng: np.random.Generator, image: Pixels) -> Pixels:
    cover = THICKEST_CLOUD * (rng.uniform(0.5, 2) * (_clouds(rng, len(image)) + rng.uniform(-0.6, 0.6))).clip(0, 1)
    return image + cover * (rng.uniform(210, 255) - image)


def shadow(rng: np.random.Generator, image: Pixels) -> Pixels:
    shade = (rng.uniform(1, 6) * (_clouds(rng, len(image)) + rng.uniform(-0.6, 0.4))).clip(0, 1)
    return _blend(image, image * (rng.uniform(0.3, 0.65) * np.array([0.9, 1, 1.2], np.float32)), shade)


def colour(rng: np.random.Generator, image: Pixels) -> Pixels:
    """Another sensor: its own saturation, mix of bands, gamma and noise."""
    saturation = max(rng.uniform(-0.1, 1.5), 0)
    mix = saturation * np.eye(3) + (1 - saturation) * LUMA[:, None] + saturation * rng.normal(0, 0.05, (3, 3))
    curved = 255 * (image / 255) ** float(np.exp(rng.uniform(-0.4, 0.4)))
    return curved @ mix.astype(np.float32) + rng.uniform(0, 4) * rng.standard_normal((*image.shape[:2], 1), np.float32)


def blur(rng: np.random.Generator, image: Pixels) -> Pixels:
    """A coarser sensor."""
    coarse = resized(_as_bytes(image), round(len(image) / rng.uniform(1.3, 3.5)))
    return resized(coarse, len(image)).astype(np.float32)


def shift(rng: np.random.Generator, image: Pixels) -> Pixels:
    top, left = rng.integers(2 * MOST_SHIFT + 1, size=2)
    wider = np.pad(image, [(MOST_SHIFT, MOST_SHIFT)] * 2 + [(0, 0)], mode="reflect")
    return wider[top : top + len(image), left : left + len(image)]


DECOYS: dict[Decoy, Callable[[np.random.Generator, Pixels], Pixels]] = {
    "season": season,
    "shadow": shadow,
    "cloud": cloud,
    "haze": haze,
    "blur": blur,
    "colour": colour,
    "shift": shift,
}
"""In the order in which light meets them."""


def resized(image: np.ndarray, side: int) -> np.ndarray:
    """A square of RGB bytes, or of float32."""
    return np.asarray(Image.fromarray(image).resize((side, side), Image.Resampling.BICUBIC))


def _clouds(rng: np.random.Generator, side: int) -> Field:
    """Smooth noise of about unit deviation, with blobs of 96 px and ragged edges."""
    octaves = (
        size / 96 * resized(rng.standard_normal((side // size + 2,) * 2, np.float32), side) for size in (96, 32, 12)
    )
    return np.sum(list(octaves), axis=0)[..., None]


def _blend(image: Pixels, other: Pixels, share: Field) -> Pixels:
    return image + share * (other - image)


def _as_bytes(image: Pixels) -> UInt8[np.ndarray, "side side 3"]:
    return (image + 0.5).clip(0, 255).astype(np.uint8)
