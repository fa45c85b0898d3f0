"""Ways in which two images of the same ground differ when nothing has changed. This imports no raster library."""

import io
from collections.abc import Callable
from typing import Literal

import numpy as np
from jaxtyping import Float, Int, UInt8
from PIL import Image, ImageDraw

from quakecd.data.io.windows import resized

type Decoy = Literal["vehicles", "lean", "sun", "season", "haze", "cloud", "shadow", "colour", "blur", "shift"]
Pixels = Float[np.ndarray, "side side 3"]
Field = Float[np.ndarray, "side side 1"]

LUMA = np.array([0.3, 0.59, 0.11], np.float32)
MOST_SHIFT = 6
"""In pixels."""
MOVES_GROUND: tuple[Decoy, ...] = ("lean", "shift")
"""These go on the earlier date, since most labels are drawn on the later."""
THICKEST_CLOUD = 0.7
"""Ground shows through it, so the label stays true."""


def with_decoy(
    decoy: Decoy, rng: np.random.Generator, image: UInt8[np.ndarray, "side side 3"]
) -> UInt8[np.ndarray, "side side 3"]:
    return _as_bytes(DECOYS[decoy](rng, image.astype(np.float32)))


def with_noise(rng: np.random.Generator, image: UInt8[np.ndarray, "side side 3"]) -> UInt8[np.ndarray, "side side 3"]:
    """Adds fine or coarse sensor noise, or else JPEG artefacts."""
    if rng.random() < 0.3:
        Image.fromarray(image).save(file := io.BytesIO(), "jpeg", quality=int(rng.integers(60, 96)))
        return np.asarray(Image.open(file))
    cells = len(image) // rng.choice([1, 1, 1, 2, 3])
    noise = resized(rng.uniform(0.5, 4) * rng.standard_normal((cells, cells), np.float32), len(image))
    return _as_bytes(image + noise[..., None])


def vehicles(rng: np.random.Generator, image: Pixels) -> Pixels:
    """Rows of parked cars or lorries, with their shadows, as seen at 0.2 to 0.5 m."""
    side, fine = len(image), 2  # Drawn larger, for smooth edges.
    draw = ImageDraw.Draw(layer := Image.new("RGBA", (fine * side,) * 2))
    metre, sun = fine / rng.uniform(0.2, 0.5), np.exp(2j * np.pi * rng.random()) * rng.uniform(0.2, 1)

    def box(centre: complex, along: complex, across: complex, *colour: float) -> None:
        corners = [centre + (a * along + b * across) / 2 for a, b in ((1, 1), (1, -1), (-1, -1), (-1, 1))]
        draw.polygon([(it.real, it.imag) for it in corners], fill=tuple(map(round, colour)))

    for _ in range(rng.integers(1, 5)):
        start, heading = fine * _open_ground(rng, image), metre * np.exp(2j * np.pi * rng.random())
        is_lorry = rng.random() < 0.35
        length, width = (rng.uniform(8, 14), 2.5) if is_lorry else (4.5, 1.9)
        along, across, rows = length * heading, width * 1j * heading, rng.integers(1, 3 if is_lorry else 6)
        for row, bay in np.argwhere(rng.random((rows, rng.integers(2, 14))) < 0.8):
            centre = start + (1.15 * row + rng.normal(0, 0.04)) * along + 1.35 * bay * across
            paint = rng.uniform(40, 160, 3) if rng.random() < 0.3 else np.full(3, rng.choice([40, 130, 200, 245, 245]))
            box(centre + sun * metre * width / 2, along, across, 10, 12, 20, 170)
            box(centre, along, across, *paint, 255)
            for window, glass in [(0.36, 0.04)] if is_lorry else [(0.18, 0.16), (-0.3, 0.1)]:
                box(centre + window * along, glass * along, 0.85 * across, 35, 42, 52, 255)
    drawn = np.asarray(layer.resize((side, side), Image.Resampling.BILINEAR), np.float32)
    return _blend(image, drawn[..., :3], drawn[..., 3:] / 255)


def lean(rng: np.random.Generator, image: Pixels) -> Pixels:
    """Seen from another angle, roofs slide over the ground, and their walls show."""
    roofs, leaning, wall = _roofs(rng, image), image, rng.uniform(0.5, 1)
    for step in (steps := _line(rng, 10)):
        leaning = _blend(leaning, shifted(image, step) * (1 if step is steps[-1] else wall), shifted(roofs, step))
    return leaning


def sun(rng: np.random.Generator, image: Pixels) -> Pixels:
    """Under a lower sun, roofs cast shadows."""
    roofs = _roofs(rng, image)
    shade = np.max([shifted(roofs, step) for step in _line(rng, 20)], axis=0) * (1 - roofs)
    return _shaded(image, shade, light=rng.uniform(0.2, 0.6))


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
    return _shaded(image, shade, light=rng.uniform(0.3, 0.65))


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
    return shifted(image, rng.integers(2 * MOST_SHIFT + 1, size=2) - MOST_SHIFT)


DECOYS: dict[Decoy, Callable[[np.random.Generator, Pixels], Pixels]] = {
    "vehicles": vehicles,
    "lean": lean,
    "sun": sun,
    "season": season,
    "shadow": shadow,
    "cloud": cloud,
    "haze": haze,
    "blur": blur,
    "colour": colour,
    "shift": shift,
}
"""In the order in which light meets them."""


def _clouds(rng: np.random.Generator, side: int) -> Field:
    """Smooth noise of about unit deviation, with blobs of 96 px and ragged edges."""
    octaves = (
        size / 96 * resized(rng.standard_normal((side // size + 2,) * 2, np.float32), side) for size in (96, 32, 12)
    )
    return np.sum(list(octaves), axis=0)[..., None]


def _open_ground(rng: np.random.Generator, image: Pixels) -> complex:
    """Of a few random places, the one most like pavement: grey, and not bright."""
    places = rng.integers(len(image), size=(6, 2))
    colours = image[*places.T]
    row, column = places[np.argmin(np.ptp(colours, axis=-1) + abs(colours @ LUMA - 120) / 4)]
    return complex(column, row)


def _roofs(rng: np.random.Generator, image: Pixels) -> Field:
    """Standing buildings have no labels, so patches that are brighter than their surroundings stand in for them."""
    side, grey = len(image), image @ LUMA
    near, far = (resized(resized(grey, max(side // size, 1)), side) for size in (4, 48))
    return ((near - far - rng.uniform(8, 25)) / 4).clip(0, 1)[..., None]


def _line(rng: np.random.Generator, longest: int) -> list[Int[np.ndarray, "2"]]:
    """Offsets 2 px apart, in a random direction."""
    angle = rng.uniform(0, 2 * np.pi)
    direction = np.array([np.sin(angle), np.cos(angle)])
    return [(direction * far).round().astype(int) for far in range(2, rng.integers(4, longest + 1) + 1, 2)]


def shifted(image: Float[np.ndarray, "side side c"], offset: Int[np.ndarray, "2"]) -> Float[np.ndarray, "side side c"]:
    margin = int(abs(offset).max())
    top, left = offset + margin
    wider = np.pad(image, [(margin, margin)] * 2 + [(0, 0)], mode="reflect")
    return wider[top : top + len(image), left : left + len(image)]


def _shaded(image: Pixels, shade: Field, light: float) -> Pixels:
    """Shade is lit by the sky, so it is bluer."""
    return _blend(image, image * (light * np.array([0.9, 1, 1.2], np.float32)), shade)


def _blend(image: Pixels, other: Pixels, share: Field) -> Pixels:
    return image + share * (other - image)


def _as_bytes(image: Pixels) -> UInt8[np.ndarray, "side side 3"]:
    return (image + 0.5).clip(0, 255).astype(np.uint8)
