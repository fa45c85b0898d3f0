"""Thick cloud in many forms, which hides the ground. This imports no raster library."""

import cmath
from typing import Literal

import numpy as np
from jaxtyping import Bool, Float, UInt8
from scipy import ndimage

from quakecd.data.io.windows import resized

type Form = Literal["ragged", "round", "small"]

OPAQUE = 0.85
"""Under cloud of more than this opacity, no building can be made out."""


def under_cloud(
    rng: np.random.Generator, image: UInt8[np.ndarray, "side side 3"], form: Form = "ragged", *, clipped: bool = False
) -> tuple[UInt8[np.ndarray, "side side 3"], Bool[np.ndarray, "side side"]]:
    """The image, and where its ground is hidden. The cloud is anything from a few puffs to a sheet over all of it.

    A `clipped` one is several times brighter than white, as in imagery that is stretched for the ground. So it is flat
    and has a hard edge, and only its outline tells it from a white roof.
    """
    side, size = len(image), float(np.exp(rng.uniform(np.log(64), np.log(600))))
    depth = _fractal(rng, side, size, roughness=rng.uniform(0.35, 0.7))
    if form == "ragged":
        depth = depth + rng.uniform(-0.8, 1.8)
    else:
        depth = (_puffs if form == "round" else _wisps)(rng, side) + max(rng.uniform(-0.2, 0.6), 0) * depth
    # Light falls off exponentially with depth, so an edge is crisp in dense cloud and a veil in thin.
    opacity = 1 - np.exp(-depth.clip(0) * float(np.exp(rng.uniform(0.1, 2.3))))
    billows = _fractal(rng, side, size * rng.uniform(0.2, 1), roughness=rng.uniform(0.25, 0.6))
    light = rng.uniform(160, 270) + rng.uniform(0, 20) * billows + rng.uniform(-8, 8) * depth.clip(0, 3)
    if form != "ragged" and rng.random() < 0.5:
        light = np.full_like(light, rng.uniform(205, 265))  # Bright cloud saturates the sensor.
    tint = 1 + rng.uniform(-0.06, 0.04) * np.array([1, 0, -1]) + rng.normal(0, 0.008, 3)
    cloud = (light[..., None] * tint[None, None]).clip(0, 255) + rng.uniform(0, 2) * rng.standard_normal(
        (side, side, 1)
    )
    ground = image.astype(np.float32)
    if rng.random() < 0.5:
        shade = np.rot90(opacity, rng.integers(1, 4))[..., None]  # Of another cloud.
        ground *= 1 - rng.uniform(0.2, 0.7) * shade * np.array([[[1, 0.95, 0.85]]], np.float32)
    if clipped:
        cloud, opacity = np.full_like(cloud, 255), (_frayed(rng, opacity) * np.exp(rng.uniform(0.3, 3.2))).clip(0, 1)
    clouded = ground + opacity[..., None] * (cloud - ground)
    return (clouded + 0.5).clip(0, 255).astype(np.uint8), opacity > OPAQUE


def _frayed(rng: np.random.Generator, plane: Float[np.ndarray, "side side"]) -> Float[np.ndarray, "side side"]:
    """Warped by a few pixels. A sharp and perfect ellipse is a tank or a dome."""
    reach, size = rng.uniform(1.5, 7), rng.uniform(16, 64)
    moves = [reach * _fractal(rng, len(plane), size, roughness=0.5) for _ in range(2)]
    return ndimage.map_coordinates(plane, np.indices(plane.shape) + moves, order=1, mode="nearest")


def _puffs(rng: np.random.Generator, side: int) -> Float[np.ndarray, "{side} {side}"]:
    """The depth of a few ellipses, which is 0 at their edges. Some are cut by the window."""
    depths = []
    for _ in range(rng.integers(1, 4)):
        radius, stretch = np.exp(rng.uniform([np.log(28), 0], [np.log(170), 0.6])).tolist()
        depths.append(radius - _distances(side, _place(rng, side, 0.6), rng.random(), stretch))
    return np.max(depths, axis=0) / float(np.exp(rng.uniform(np.log(4), np.log(60))))


def _wisps(rng: np.random.Generator, side: int) -> Float[np.ndarray, "{side} {side}"]:
    """The depth of puffs of a building's size, or of a streak or two. Their edges are softer than a roof's."""
    is_streak, depths = rng.random() < 0.4, []
    for _ in range(rng.integers(1, 3 if is_streak else 7)):
        radius, stretch = rng.uniform(16, 36), rng.uniform(3, 20) if is_streak else rng.uniform(1, 1.6)
        depths.append(radius - _distances(side, _place(rng, side, 0.5), rng.random(), stretch))
    return np.max(depths, axis=0) / rng.uniform(6, 14) + rng.uniform(0, 0.4) * _fractal(rng, side, 24, roughness=0.5)


def _place(rng: np.random.Generator, side: int, reach: float) -> complex:
    """Within `reach` windows of the centre, however small the crop. Or nearly every cloud would cover all of it."""
    return complex(*side / 2 + max(side, 256) * rng.uniform(-reach, reach, 2))


def _distances(side: int, centre: complex, turn: float, stretch: float) -> Float[np.ndarray, "{side} {side}"]:
    """From the centre, shrunk by `stretch` in one direction."""
    down, right = np.ogrid[:side, :side]
    turned = ((right + 1j * down).astype(np.complex64) - centre) * cmath.exp(2j * np.pi * turn)
    return abs(turned - (1 - 1 / stretch) * turned.real)


def _fractal(rng: np.random.Generator, side: int, size: float, roughness: float) -> Float[np.ndarray, "{side} {side}"]:
    """Noise of about unit deviation, with blobs of `size` px. Each octave is `roughness` times the last."""
    total, weights = np.zeros((side, side), np.float32), roughness ** np.arange(int(np.log2(size)) - 1)
    stretch = float(np.exp(rng.uniform(-0.7, 0.7)))  # As by wind.
    for octave, weight in enumerate(weights / np.linalg.norm(weights)):
        cells = np.array([stretch, 1 / stretch]) * side * 2**octave / size
        total += weight * resized(rng.standard_normal(cells.astype(int) + 2, np.float32), side)
    return total
