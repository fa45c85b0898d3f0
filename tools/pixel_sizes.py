"""F1 by the pixel size of the imagery and by the one that the model sees, to choose the range that a model stores.

uv run tools/pixel_sizes.py DATA/levir-cc/val 0.5 --seen 0.25 0.5 1 --coarsened 1.5 3 --model general --find buildings
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import rasterio
from PIL import Image

from quakecd.data.corpus.sources import find_scenes
from quakecd.train import Detector

SIDE = 512


def mosaic(data: Path, count: int) -> list[Image.Image]:
    """The earlier date, the later one and the label: the upper left of some evenly spaced scenes, in two rows."""
    scenes = sorted(find_scenes([data]).scenes, key=lambda scene: scene.name)
    layers = [Image.new(mode, (count // 2 * SIDE, 2 * SIDE)) for mode in ("RGB", "RGB", "L")]
    for number, scene in enumerate(scenes[:: len(scenes) // count][:count]):
        for layer, file in zip(layers, (scene.before, scene.after, scene.label), strict=True):
            layer.paste(Image.open(file).crop((0, 0, SIDE, SIDE)), (number // 2 * SIDE, number % 2 * SIDE))
    return layers


def f1(detector: Detector, layers: list[Image.Image], own: float, coarsened: float, seen: float) -> float:
    *dates, label = layers
    width, height = (round(length * own / coarsened) for length in label.size)
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(coarsened, 0, 5e5, 0, -coarsened, 5e6)}
    with tempfile.TemporaryDirectory() as folder:
        *files, output = (Path(folder, f"{name}.tif") for name in ("before", "after", "map"))
        for file, date in zip(files, dates, strict=True):
            with rasterio.open(file, "w", "GTiff", width, height, 3, dtype="uint8", **place) as raster:
                raster.write(np.array(date.resize((width, height), Image.Resampling.BOX)).transpose(2, 0, 1))
        detector.predict(files[0], files[1], output, resolution=seen, register=False, overlap=False, nodata="none")
        with rasterio.open(output) as raster:
            found, truth = raster.read(1, out_shape=label.size[::-1]) == 255, np.asarray(label) > 127
    return 2 * (found & truth).sum() / (found.sum() + truth.sum())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("metres", type=float, help="Its pixel size.")
    parser.add_argument("--seen", type=float, nargs="*", default=[], help="Sizes to resample it to.")
    parser.add_argument("--coarsened", type=float, nargs="*", default=[], help="Sizes to average it to, and back from.")
    parser.add_argument("--scenes", type=int, default=8, help="An even number.")
    parser.add_argument("--model")
    parser.add_argument("--find")
    given = parser.parse_args()
    detector, layers = Detector.load(given.model, find=given.find), mosaic(given.data, given.scenes)
    print(f"marking everything: F1 {2 / (1 + 1 / np.mean(np.asarray(layers[2]) > 127)):.3f}")
    for size, seen in [(given.metres, it) for it in given.seen] + [(it, given.metres) for it in given.coarsened]:
        print(f"{size:g} m seen at {seen:g} m: F1 {f1(detector, layers, given.metres, size, seen):.3f}", flush=True)
