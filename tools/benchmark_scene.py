"""Speed and peak memory of `quakecd predict` around the model, on a pair the size of WHU's and on a tenth of it.

    uv run tools/benchmark_scene.py SCRATCH                  # SCRATCH needs 3 GB, or 6 GB with --deep
    uv run tools/benchmark_scene.py SCRATCH --size 900x1500  # A toy.

The model is replaced by a threshold. The map, the traces and the polygons are all written. The peer is a loop that only
decodes the same files, once.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyogrio
import rasterio
from jaxtyping import UInt8

from quakecd.data.corpus.generated import generate_scene
from quakecd.data.io.grids import Grid
from quakecd.data.io.options import ImageryProfile
from quakecd.data.io.rasters import gdal_settings
from quakecd.data.io.review_settings import ReviewSettings
from quakecd.maps.calibration import UNCALIBRATED
from quakecd.maps.folders import predict_files
from quakecd.maps.prediction import Prediction
from quakecd.maps.windows import ONE_GRID

DATES = ("before.tif", "after.tif")
PLACE = {"crs": "EPSG:2193", "transform": rasterio.Affine(0.5, 0, 1_560_000, 0, -0.5, 5_180_000)}


class Threshold:
    """Marks the leaves whose first pixel differs much more than is usual in its window."""

    window, batch, profile = 256, 128, ImageryProfile(pixel_size=0.5)
    images, review_settings = 2, ReviewSettings()
    grain, calibration, terms, turns, close_ups = 8, UNCALIBRATED, None, False, False

    def __call__(self, pairs: UInt8[np.ndarray, "windows 2 side side 3"], prompts: object) -> Prediction:
        brighter = np.diff(pairs[:, :, ::8, ::8].sum(-1, dtype=int), axis=1)[:, 0]
        leaves = np.abs(brighter - np.median(brighter, axis=(1, 2), keepdims=True)) > 100
        traces = ["A trace of the usual length. " * 14] * len(pairs)
        masks, status = leaves.repeat(8, 1).repeat(8, 2), np.zeros(len(pairs), int)
        return Prediction(masks, status, traces, confidence=leaves.astype(np.float32))


def write_pair(folder: Path, height: int, width: int, deep: bool, tiled: bool) -> None:
    """Generated scenes side by side, shifted so that their buildings cross the borders of windows."""
    rng = np.random.default_rng(0)
    scenes = [generate_scene(rng) for _ in range(7)]
    for name, images in zip(DATES, ([s.before for s in scenes], [s.after for s in scenes]), strict=True):
        pattern = np.concatenate(images, axis=1).transpose(2, 0, 1)
        strip = np.roll(pattern, 100, axis=1).take(np.arange(width) + 100, axis=2, mode="wrap")
        strip = strip.astype(np.uint16) * 16 + 1000 if deep else strip
        profile = {"count": 3, "dtype": strip.dtype, "tiled": tiled, "compress": "packbits", "bigtiff": "yes", **PLACE}
        with gdal_settings(), rasterio.open(folder / name, "w", height=height, width=width, **profile) as raster:
            for block in Grid.of(raster).blocks(strip.shape[1], width):
                raster.write(strip[:, : block.height], window=block)


def predict(folder: Path, everything: bool) -> tuple[dict[str, Any], float, float]:
    """The result, the seconds of CPU, and the process's peak in MiB."""
    others = {"confidence": folder / "chance.tif", "page": folder / "a.html", "simplify": True} if everything else {}
    start = time.process_time()
    result = predict_files(
        Threshold,
        *(folder / name for name in DATES),
        folder / "map.tif",
        polygons=folder / "a.gpkg",
        mask_options=ONE_GRID,
        **others,
    )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return result, time.process_time() - start, peak


def decode(folder: Path) -> float:
    start = time.process_time()
    for name in DATES:
        with gdal_settings(), rasterio.open(folder / name) as raster:
            for block in Grid.of(raster).blocks(256, raster.width):
                raster.read(window=block)
    return time.process_time() - start


def area_ratio(folder: Path) -> float:
    """The polygons' square metres over those of the map's changed pixels."""
    with gdal_settings(), rasterio.open(folder / "map.tif") as raster:
        blocks = Grid.of(raster).blocks(512, raster.width)
        pixels = sum(np.count_nonzero(raster.read(1, window=block) == 255) for block in blocks)
    *_, (areas,) = pyogrio.raw.read(folder / "a.gpkg", layer="change", columns=["area_m2"], read_geometry=False)
    return areas.sum() / (pixels * abs(PLACE["transform"].determinant))


def apart[T](function: Callable[..., T], *arguments: Any) -> T:
    """In a process of its own, so that its memory counts for no other step."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure(scratch: Path, height: int, width: int, deep: bool, tiled: bool, everything: bool) -> float:
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        folder = Path(name)
        apart(write_pair, folder, height, width, deep, tiled)
        result, seconds, peak = apart(predict, folder, everything)
        print(
            f"{width} x {height}: {seconds:.1f} s of CPU, {result['windows']['VALID'] / seconds:.0f} windows a second, "
            f"{seconds / apart(decode, folder):.1f} x the time of decoding alone; peak {peak:.0f} MiB; "
            f"{result['polygons']} polygons, with {apart(area_ratio, folder):.4f} of the changed pixels' area"
            + (f"; a page of {(folder / 'a.html').stat().st_size / 1e6:.1f} MB" if everything else "")
        )
    return peak


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--size", default="15354x32507", help="height x width")
    parser.add_argument("--deep", action="store_true", help="16-bit imagery, which needs a stretch")
    parser.add_argument("--strips", action="store_true", help="TIFFs in strips, not in tiles")
    parser.add_argument("--everything", action="store_true", help="also the confidence, the page and --simplify")
    options = parser.parse_args()
    sides = np.array(options.size.split("x"), int)
    small, large = (
        measure(
            options.scratch,
            *(sides * share**0.5).round().astype(int).tolist(),
            options.deep,
            not options.strips,
            options.everything,
        )
        for share in (0.1, 1)
    )
    print(f"Peak memory at ten times the pixels: {large / small:.2f} x")
