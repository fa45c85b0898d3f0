"""One offline page on which a map's regions are reviewed. Its size does not grow with the scene's."""

import hashlib
import heapq
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely
from jaxtyping import Float
from rasterio.crs import CRS

from quakecd.data.io.grids import Grid, is_on_earth, transformer
from quakecd.data.io.pairs import Read
from quakecd.maps import page_imagery
from quakecd.maps.features import FIELDS
from quakecd.maps.provenance import Provenance
from quakecd.maps.rasters import FORMAT
from quakecd.maps.scenes import Scene
from quakecd.maps.styles import render

MOST_REGIONS, MOST_SCENES = 1000, 100
OVERVIEW_BYTES, PAGE_BYTES = 9_000_000, 28_000_000
"""Of all the overviews, and of all the page's data. The map library takes another million."""
LIBRARY = Path(__file__).with_name("openlayers")
POWERS = [(x, y) for x in range(4) for y in range(4 - x)]
_LONGITUDE_AND_LATITUDE = CRS.from_epsg(4326)


class _Region(NamedTuple):
    scene: int
    shape: str
    fields: dict[str, Any]


def write_page(path: Path, scenes: Sequence[Scene], crs: CRS | None, provenance: Provenance) -> None:
    """Lists the regions that hold most change, by their size times their confidence, as far as their imagery fits."""
    tallies = [scene.summary()[0] for scene in scenes]
    fullest = sorted(heapq.nlargest(MOST_SCENES, range(len(scenes)), lambda it: tallies[it]["changed"]))
    shown = [scenes[number] for number in fullest]
    found = (it for it in _regions(shown) if it.fields["pixels"])
    ranked = heapq.nlargest(MOST_REGIONS, found, lambda it: it.fields["pixels"] * it.fields["confidence"])
    views, candidates = [], dict[int, tuple[dict[str, Any], page_imagery.Tiles]]()
    for number, scene in enumerate(shown):
        with scene.pair.open() as read:
            views.append(_view(scene, read, OVERVIEW_BYTES // len(shown), provenance))
            own = {rank: region for rank, region in enumerate(ranked) if region.scene == number}
            candidates |= _cards(own, scene, crs, read if views[-1]["shrink"] > 1 else None)
    # A reviewer's work is on the page, and is saved from it, whether or not it has a card.
    marks = {
        (it.scene, it.shape): {"scene": it.scene, "feature": _feature(it, crs)}
        for it in _regions(shown)
        if it.fields["verdict"] or not it.fields["pixels"]
    }
    cards, room = [], PAGE_BYTES - len(json.dumps([views, *marks.values()]))
    for rank, (card, tiles) in sorted(candidates.items()):
        held = views[card["scene"]]["tiles"]
        if (size := len(json.dumps([card, {name: tiles[name] for name in tiles if name not in held}]))) <= room:
            cards.append(card)
            held |= tiles
            marks.pop((card["scene"], ranked[rank].shape), None)
            room -= size
    settings = provenance.settings
    data = {"format": FORMAT, "name": path.stem, "scenes": views, "regions": cards, "marks": [*marks.values()]}
    data |= {"tile": page_imagery.TILE, "onEarth": is_on_earth(crs), "reviewedAt": 1000 * provenance.reviewed_at}
    data |= {"powers": POWERS, "calibrated": settings.calibrated, "question": settings.question}
    page = render(
        "review.html",
        data=data,
        provenance=provenance,
        left_out={"regions": sum(it["regions"] for it in tallies) - len(cards), "scenes": len(scenes) - len(shown)},
        is_pair=scenes[0].pair.images == 2,
        library={file.name: file.read_text(encoding="utf-8") for file in LIBRARY.iterdir()},
    )
    path.write_text(page, encoding="utf-8", errors="replace")


def _regions(scenes: Sequence[Scene]) -> Iterator[_Region]:
    for number, scene in enumerate(scenes):
        for layer, shape, *values in scene.features():
            if layer == "change":
                yield _Region(number, shape, dict(zip(FIELDS[layer], values, strict=True)))


def _view(scene: Scene, read: Read, most_bytes: int, provenance: Provenance) -> dict[str, Any]:
    pair, settings = scene.pair, provenance.settings
    overview = page_imagery.overview(read, pair.grid, pair.images, most_bytes)
    return {
        "image": scene.map.stem,
        "dates": [Path(date.name).name for date in pair.dates],
        "imagery": pair.imagery_id,
        "key": hashlib.sha256(f"{pair.imagery_id} {settings.question}".encode(errors="replace")).hexdigest()[:16],
        "settings": settings.to_json(imagery=pair.imagery_id),
        "size": pair.grid.shape[::-1],
        "tiles": {},
        **_placement(pair.grid),
        **overview,
        "unanswered": page_imagery.hatching(scene.map, pair.grid, overview["shrink"]),
    }


def _placement(grid: Grid) -> dict[str, Any]:
    """Cubics from pixels to the saved file's coordinates and back, so that the page needs no projection library."""
    steps = np.stack(np.meshgrid(*[np.linspace(-0.5, 0.5, 9)] * 2), axis=-1).reshape(-1, 2)
    pixels = np.array([grid.shape[::-1]]) / 2 + max(grid.shape) * steps
    ground = np.stack(grid.transform @ tuple(pixels.T), axis=-1)
    if is_on_earth(grid.crs):
        ground = np.stack(transformer(grid.crs, _LONGITUDE_AND_LATITUDE).transform(*ground.T), axis=-1)
        ground[:, 0] = ground[0, 0] + (ground[:, 0] - ground[0, 0] + 180) % 360 - 180
    return {"toGround": _cubic(pixels, ground), "toPixels": _cubic(ground, pixels)}


def _cubic(given: Float[np.ndarray, "points 2"], wanted: Float[np.ndarray, "points 2"]) -> dict[str, Any]:
    centre, span = given.mean(0), np.ptp(given, axis=0)
    terms = (((given - centre) / span)[:, None] ** np.array(POWERS)).prod(-1)
    return {"centre": centre.tolist(), "span": span.tolist(), "weights": np.linalg.lstsq(terms, wanted)[0].T.tolist()}


def _cards(
    regions: Mapping[int, _Region], scene: Scene, crs: CRS | None, read: Read | None
) -> Iterator[tuple[int, tuple[dict[str, Any], page_imagery.Tiles]]]:
    """Each with the tiles around it, if they are to be `read`."""
    grid, windows = scene.pair.grid, _windows(scene, crs)
    tiler = read and page_imagery.Tiler(read, grid)
    for rank, region in regions.items():
        outline = _in_pixels(region.shape, grid, crs)
        window = _window_of(outline, region.fields["trace"], *windows)
        card = {"scene": region.scene, "feature": _feature(region, crs), "window": window}
        yield rank, (card, tiler.around(outline) if tiler else {})


def _windows(scene: Scene, crs: CRS | None) -> tuple[shapely.STRtree, list[str]]:
    """Their outlines in pixels, and their traces."""
    rows = [
        (_in_pixels(shape, scene.pair.grid, crs), dict(zip(FIELDS[layer], values, strict=True))["trace"])
        for layer, shape, *values in scene.features()
        if layer == "windows"
    ]
    return shapely.STRtree([outline for outline, _ in rows]), [trace for _, trace in rows]


def _window_of(outline: shapely.Polygon, trace: str, windows: shapely.STRtree, traces: Sequence[str]) -> list[int]:
    """The bounds of the one that a region's trace is about."""
    best = max(windows.query(outline), key=lambda it: (traces[it] == trace, (windows.geometries[it] & outline).area))
    return [round(edge) for edge in windows.geometries[best].bounds]


def _feature(region: _Region, crs: CRS | None) -> dict[str, Any]:
    shape = shapely.from_wkb(region.shape)
    if is_on_earth(crs):
        shape = _transformed(shape, transformer(crs, _LONGITUDE_AND_LATITUDE).transform)
    geometry = json.loads(shapely.to_geojson(shapely.orient_polygons(shapely.transform(shape, lambda it: it.round(9)))))
    fields = {name: None if value != value else value for name, value in region.fields.items()}  # JSON has no NaN.
    return {"type": "Feature", "properties": fields, "geometry": geometry}


def _in_pixels(shape: str, grid: Grid, crs: CRS | None) -> shapely.Polygon:
    return _transformed(grid.bring(shapely.from_wkb(shape), crs), lambda x, y: ~grid.transform @ (x, y))


def _transformed(shape: shapely.Polygon, function: Callable[..., Any]) -> shapely.Polygon:
    return shapely.transform(shape, function, interleaved=False)
