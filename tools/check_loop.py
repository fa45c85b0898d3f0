"""The analyst's loop on real imagery: predict, review in a browser, draw what was missed, tune, and predict again.

    uv run tools/check_loop.py TILES SCRATCH [KEY=VALUE]...     # TILES/{A,B,label}, such as WHU's; needs chromium

The tiles become one georeferenced 16-bit pair, with the later date shifted. The labels stand in for the reviewer, who
sees only the upper half of each tile. Both models are scored on the lower halves. It fails unless tuning gains there.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import shapely
from PIL import Image
from playwright.sync_api import sync_playwright
from rasterio import features, warp
from scipy import ndimage

from quakecd.data.io.names import match_by_name

PLACE = {"crs": "EPSG:2193", "transform": rasterio.Affine(0.3, 0, 1_560_000, 0, -0.3, 5_180_000)}
SHIFT = (9, -14)
PAIR = ("before.tif", "after.tif")


def quakecd(*arguments: object) -> None:
    print("$ quakecd", *arguments, flush=True)
    subprocess.run([Path(sys.executable).with_name("quakecd"), *map(str, arguments)], check=True, cwd=SCRATCH)


def write_pair(tiles: Path) -> tuple[np.ndarray, np.ndarray]:
    """Returns the true change, and the ground that is reviewed."""
    files = match_by_name(*(tiles / name for name in ("A", "B", "label")))
    pixels = np.array([[Image.open(file).convert("RGB") for file in scene] for scene in files])
    before, after, label = np.concatenate([np.concatenate(row, axis=2) for row in np.split(pixels, 2)], axis=1)
    moved = ndimage.shift(after.astype(np.uint16) * 24 + 500, (*SHIFT, 0), order=0)
    for name, image in zip(PAIR, (before.astype(np.uint16) * 16 + 1000, moved), strict=True):
        with rasterio.open(SCRATCH / name, "w", "COG", *image.shape[1::-1], 3, dtype="uint16", nodata=0, **PLACE) as it:
            it.write(image.transpose(2, 0, 1))
    is_upper = np.arange(len(label)) % pixels.shape[2] < pixels.shape[2] // 2
    return label[..., 0] > 127, np.broadcast_to(is_upper[:, None], label.shape[:2])


def burnt(geometry: dict[str, Any], like: np.ndarray) -> np.ndarray:
    placed = warp.transform_geom("EPSG:4326", PLACE["crs"], geometry)
    return features.rasterize([placed], like.shape, transform=PLACE["transform"]) > 0


def review(truth: np.ndarray, seen: np.ndarray) -> None:
    """By the keyboard. Then the buildings that no accepted polygon covers are drawn."""
    found = np.zeros_like(truth)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(offline=True)
        page.goto((SCRATCH / "review.html").as_uri())
        page.keyboard.press("j")
        for _ in range(page.locator("article").count()):
            inside = burnt(page.evaluate("current.feature.geometry"), truth)
            key = "j" if not inside.any() or not seen[inside].all() else "a" if truth[inside].mean() > 0.5 else "r"
            found |= inside & (key == "a")
            page.keyboard.press(key)
        with page.expect_download() as download:
            page.keyboard.press("s")
        saved = json.loads(download.value.path().read_text())
        print(page.locator("#progress").inner_text())
    buildings, count = ndimage.label(truth & seen)
    missed = 1 + np.flatnonzero(ndimage.mean(found, buildings, np.arange(1, count + 1)) < 0.5)
    for shape, _ in features.shapes(buildings, np.isin(buildings, missed), transform=PLACE["transform"]):
        outline = warp.transform_geom(PLACE["crs"], "EPSG:4326", shapely.geometry.shape(shape).simplify(0.5))
        saved["features"].append({"type": "Feature", "properties": {}, "geometry": outline})
    print(f"{len(missed)} drawn")
    (SCRATCH / "reviewed.geojson").write_text(json.dumps(saved))


def f1(name: str, truth: np.ndarray, where: np.ndarray) -> float:
    with rasterio.open(SCRATCH / name) as raster:
        marked, true = raster.read(1)[where] == 255, truth[where]
    return float(2 * (marked & true).sum() / (marked.sum() + true.sum()))


if __name__ == "__main__":
    SCRATCH = Path(sys.argv[2]).resolve()
    SCRATCH.mkdir(parents=True)
    truth, seen = write_pair(Path(sys.argv[1]))
    products = "--polygons", "change.gpkg", "--simplify", "--confidence", "confidence.tif", "--page", "review.html"
    quakecd("predict", *PAIR, "-o", "change.tif", *products)
    review(truth, seen)
    labelled = "--before", PAIR[0], "--after", PAIR[1], "--labels", "reviewed.geojson"
    quakecd("train", "tune", *labelled, "-o", "tuned", *sys.argv[3:])
    quakecd("predict", *PAIR, "-o", "again.tif", "--model", "tuned")
    first, second = (f1(name, truth, ~seen) for name in ("change.tif", "again.tif"))
    print(f"On the ground that was not reviewed, F1 goes from {first:.3f} to {second:.3f}.")
    sys.exit(second <= first)
