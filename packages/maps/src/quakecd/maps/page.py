"""One offline page on which a map's regions are reviewed. Its size does not grow with the scene's."""

import base64
import hashlib
import heapq
import io
import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely
from jaxtyping import UInt8
from PIL import Image
from rasterio.crs import CRS
from rasterio.windows import Window

from quakecd.data.io.grids import Grid, is_on_earth, transformer
from quakecd.data.io.pairs import Read
from quakecd.data.io.rasters import open_raster
from quakecd.data.io.review_settings import ReviewSettings
from quakecd.maps.features import FIELDS
from quakecd.maps.rasters import COLOURS, FORMAT
from quakecd.maps.scenes import Scene
from quakecd.maps.styles import render

MOST_REGIONS, MOST_SCENES = 1000, 100
REGION_BYTES = 18_000_000
OVERVIEW_PIXELS = 2048**2
"""Of all the scenes together. Even as noise, both dates and the map take under 9 MB."""
CHIP, LEAST_VIEW = 224, 96
"""A chip's side, and the fewest of the map's pixels that it spans."""
ROWS_AT_ONCE = 32


class _Region(NamedTuple):
    scene: int
    shape: str
    fields: dict[str, Any]


def write_page(
    path: Path, scenes: Sequence[Scene], crs: CRS | None, summary: str, notes: Sequence[str], settings: ReviewSettings
) -> None:
    """Shows the regions that hold most change, by their size times their confidence."""
    tallies = [scene.summary()[0] for scene in scenes]
    total = sum(tally["regions"] for tally in tallies)
    fullest = sorted(heapq.nlargest(MOST_SCENES, range(len(scenes)), lambda it: tallies[it]["changed"]))
    candidates = (
        _Region(number, shape, dict(zip(FIELDS[layer], values, strict=True)))
        for number, scene in enumerate(scenes[it] for it in fullest)
        for layer, shape, *values in scene.features()
        if layer == "change"
    )
    ranked = heapq.nlargest(MOST_REGIONS, candidates, lambda it: it.fields["pixels"] * it.fields["confidence"])
    views, cards = [], dict[int, dict[str, Any]]()
    for number, scene in enumerate(scenes[it] for it in fullest):
        with scene.pair.open() as read:
            views.append(_overview(scene, read, OVERVIEW_PIXELS // len(fullest)))
            own = [(rank, region) for rank, region in enumerate(ranked) if region.scene == number]
            cards |= {rank: _card(region, scene.pair.grid, crs, read) for rank, region in own}
    shown, room = list[dict[str, Any]](), REGION_BYTES
    for _, card in sorted(cards.items()):
        if (size := len(json.dumps(card))) <= room:
            shown, room = [*shown, card], room - size
    for card in shown:  # The browser keeps a verdict under this key, so a region keeps it from one page to the next.
        identity = views[card["scene"]]["dates"], settings.find, settings.prompt, card["feature"]["geometry"]
        card["key"] = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]
    data = {"format": FORMAT, "name": path.stem, "scenes": views, "regions": shown, "calibrated": settings.calibrated}
    left_out = {"regions": total - len(shown), "scenes": len(scenes) - len(fullest)}
    page = render(
        "review.html",
        data=data,
        summary=summary,
        notes=notes,
        left_out=left_out,
        prompt=settings.prompt,
        is_pair=scenes[0].pair.images == 2,
    )
    path.write_text(page, encoding="utf-8", errors="replace")


def _overview(scene: Scene, read: Read, most_pixels: int) -> dict[str, Any]:
    grid = scene.pair.grid
    shrink = max(math.sqrt(math.prod(grid.shape) / most_pixels), max(grid.shape) / 8192, 1)
    small = grid.resized((math.ceil(grid.shape[0] / shrink), math.ceil(grid.shape[1] / shrink)))
    images = _read_in_parts(read, small)
    with open_raster(scene.map) as raster:
        change = Image.fromarray((raster.read(1, out_shape=small.shape) == 255).astype(np.uint8))
    change.putpalette([0, 0, 0, 0, *COLOURS[255], 130], "RGBA")
    dates = [Path(date.name).name for date in scene.pair.dates]
    pictures = {"images": [_jpeg(image) for image in images], "change": _url(change, "png", bits=1)}
    return {"dates": dates, "height": grid.shape[0], "width": grid.shape[1], "shrink": round(shrink, 1), **pictures}


def _card(region: _Region, grid: Grid, crs: CRS | None, read: Read) -> dict[str, Any]:
    stored = shapely.from_wkb(region.shape)
    outline = _transformed(grid.bring(stored, crs), lambda x, y: ~grid.transform @ (x, y))
    left, top, right, bottom = outline.bounds
    side = max(round(1.6 * max(right - left, bottom - top)), LEAST_VIEW)
    (height, width), middle = (min(side, length) for length in grid.shape), ((top + bottom) / 2, (left + right) / 2)
    row, column = np.clip(np.subtract(middle, (height / 2, width / 2)), 0, np.subtract(grid.shape, (height, width)))
    view, shrink = Window(int(column), int(row), width, height), max(height, width, CHIP) / CHIP
    chips = _read_in_parts(read, grid.part(view).resized((math.ceil(height / shrink), math.ceil(width / shrink))))
    if is_on_earth(crs):
        stored = _transformed(stored, transformer(crs, CRS.from_epsg(4326)).transform)
    geometry = json.loads(
        shapely.to_geojson(shapely.orient_polygons(shapely.transform(stored, lambda it: it.round(9))))
    )
    fields = {name: None if value != value else value for name, value in region.fields.items()}  # JSON has no NaN.
    rings = shapely.get_rings(outline.simplify(side / CHIP / 4))
    return {
        "feature": {"type": "Feature", "properties": fields, "geometry": geometry},
        "scene": region.scene,
        "view": view.flatten(),
        "outline": "".join("M" + " ".join(f"{x:.1f},{y:.1f}" for x, y in ring.coords) + "Z" for ring in rings),
        "chips": [_jpeg(chip) for chip in chips],
    }


def _transformed(shape: shapely.Polygon, function: Callable[..., Any]) -> shapely.Polygon:
    return shapely.transform(shape, function, interleaved=False)


def _read_in_parts(read: Read, grid: Grid) -> UInt8[np.ndarray, "images height width 3"]:
    """A few rows of a coarse grid may be a great many pixels."""
    parts = grid.blocks(ROWS_AT_ONCE, grid.shape[1])
    return np.concatenate([read(grid.part(part)).images for part in parts], axis=1)


def _jpeg(pixels: UInt8[np.ndarray, "height width 3"]) -> str:
    return _url(Image.fromarray(pixels), "jpeg", quality=75)


def _url(image: Image.Image, image_format: str, **options: Any) -> str:
    image.save(content := io.BytesIO(), image_format, **options)
    return f"data:image/{image_format};base64,{base64.b64encode(content.getvalue()).decode()}"
