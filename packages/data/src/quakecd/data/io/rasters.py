"""Finding, reading and writing rasters."""

import base64
import contextlib
import dataclasses
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import rasterio
from jaxtyping import Bool, UInt8
from rasterio.errors import NodataShadowWarning, NotGeoreferencedWarning, RasterioError
from rasterio.windows import Window

from quakecd.data.errors import InputError, listing
from quakecd.data.io.bands import Bands, colour_bands

SUFFIXES = frozenset({".bmp", ".gif", ".jp2", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"})
MASK_DRIVERS = {".png": "PNG", ".tif": "GTiff", ".tiff": "GTiff"}
NO_ANSWER = 127
"""The nodata value of a written mask."""
MAX_PIXELS = 2**28
"""The limit of a raster that is read whole: 16,384 pixels square."""

_GDAL_OPTIONS = {
    "GDAL_PNG_WHOLE_IMAGE_OPTIM": False,  # With this, or without the next, a cut-off file is read without complaint.
    "GDAL_ERROR_ON_LIBJPEG_WARNING": True,
    "GDAL_DISABLE_READDIR_ON_OPEN": "TRUE",  # Or each of a folder's thousands of files would list all the others.
    "GDAL_CACHEMAX": 2**26,
}

warnings.filterwarnings("ignore", category=NotGeoreferencedWarning)  # Most data sets are plain pictures.
warnings.filterwarnings("ignore", category=NodataShadowWarning)  # `Bands` heeds both nodata and alpha.


@dataclasses.dataclass(frozen=True)
class Image:
    """One date."""

    pixels: UInt8[np.ndarray, "height width 3"]
    valid: Bool[np.ndarray, "height width"]
    georeference: dict[str, Any]
    """The `crs` and the `transform`, if the file has them."""


def is_raster(name: str) -> bool:
    """By its extension. A hidden file, or one in a hidden folder, is not."""
    return PurePosixPath(name).suffix.lower() in SUFFIXES and "/." not in f"/{name}"


def find_rasters(path: Path) -> list[Path]:
    """The file itself, or the rasters in a folder."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise InputError(f"{path} does not exist. Check the path.")
    found = sorted(file for file in path.iterdir() if is_raster(file.name) and file.is_file())
    if not found:
        raise InputError(f"{path} holds no images. Give a folder of {', '.join(sorted(SUFFIXES))} files.")
    return found


def match_by_name(*paths: Path) -> list[tuple[Path, ...]]:
    """Files as they are given, or the rasters of folders paired by name, whatever their letter case and extension."""
    found = [find_rasters(path) for path in paths]
    if all(path.is_file() for path in paths):
        return [paths]
    if any(path.is_file() for path in paths):
        raise InputError(f"{' and '.join(map(str, paths))} must all be files, or all be folders.")
    by_name: dict[str, list[list[Path]]] = defaultdict(lambda: [[] for _ in paths])
    for side, files in enumerate(found):
        for file in files:
            by_name[file.stem.casefold()][side].append(file)
    faults = [
        f"{name}: {len(files) or 'no'} files of that name in {folder}"
        for name, sides in by_name.items()
        for folder, files in zip(paths, sides, strict=True)
        if len(files) != 1
    ]
    if faults:
        raise InputError(f"Each name must stand once in each folder. Add or remove these files:{listing(faults)}")
    return [tuple(files[0] for files in sides) for sides in by_name.values()]


def scene_settings() -> rasterio.Env:
    """For rasters that stay open. The cache holds a row of windows, or a file in strips would be decoded many times."""
    return rasterio.Env(**_GDAL_OPTIONS | {"GDAL_CACHEMAX": 2**28})


@contextlib.contextmanager
def reading(path: Path | str) -> Iterator[None]:
    """Blames a failure on this file."""
    try:
        yield
    except RasterioError as error:
        cause = error.__cause__ or error
        raise InputError(f"{path} cannot be read as an image ({cause}). Check the path, or replace it.") from error


@contextlib.contextmanager
def open_raster(path: Path | str, *, whole: bool = True) -> Iterator[rasterio.DatasetReader]:
    """Opens a raster, to be read `whole` or by windows. A failure, then or while it is read, is an `InputError`."""
    with reading(path), rasterio.Env(**_GDAL_OPTIONS), rasterio.open(path) as raster:
        if whole:
            require_readable_size(raster.shape, path)
        yield raster


def require_readable_size(shape: tuple[int, int], name: object) -> None:
    if shape[0] * shape[1] > MAX_PIXELS:
        raise InputError(f"{name} is {shape[0]} x {shape[1]}, over the limit of {MAX_PIXELS:,} pixels. Cut it up.")


def georeference(raster: rasterio.DatasetReader) -> dict[str, Any]:
    return {"crs": raster.crs, "transform": raster.transform} if raster.crs else {}


def image_in(raster: rasterio.DatasetReader, window: Window | None = None) -> Image:
    """An 8-bit grey or colour image, or a window of it."""
    indexes = colour_bands(raster)
    if not indexes or raster.dtypes[0] != "uint8":
        raise InputError(
            f"{raster.name} has {raster.count} band(s) of {raster.dtypes[0]}, and a data set needs 8-bit grey or RGB. "
            "Convert it, as in: gdal_translate -b 3 -b 2 -b 1 -ot Byte -scale IN OUT.tif"
        )
    bands = Bands(raster, indexes)
    values = bands.values(window=window)
    pixels = np.stack([*values] * (3 // len(values)), axis=-1)
    return Image(pixels, bands.valid(window=window), georeference(raster))


def read_image(path: Path) -> Image:
    with open_raster(path) as raster:
        return image_in(raster)


def read_pair(before: Path, after: Path) -> tuple[Image, Image]:
    """Two dates that lie on the same grid."""
    first, second = read_image(before), read_image(after)
    require_same_size((before, after), (first.valid.shape, second.valid.shape))
    require_same_grid((before, after), (first.georeference, second.georeference), first.valid.shape)
    return first, second


def require_same_grid(paths: Sequence[Path], places: Sequence[dict[str, Any]], shape: tuple[int, ...]) -> None:
    """Two georeferences, if both are there, must agree to half a pixel."""
    if all(places):
        in_pixels = ~places[0]["transform"] @ places[1]["transform"]
        corners = [(0, 0), (shape[1], 0), (0, shape[0])]
        drift = np.abs(np.array([in_pixels @ corner for corner in corners]) - corners).max()
        if places[0]["crs"] != places[1]["crs"] or drift > 0.5:
            raise InputError(f"{paths[0]} and {paths[1]} lie on different grids. Align them first, as with gdalwarp.")


def require_same_size(paths: Sequence[Path | str], shapes: Sequence[tuple[int, ...]]) -> None:
    if len(set(shapes)) > 1:
        sizes = " but ".join(f"{path} is {shape[0]} x {shape[1]}" for path, shape in zip(paths, shapes, strict=True))
        raise InputError(f"{sizes}. They must show the same ground at the same size.")


def mask_driver(path: Path) -> str:
    if path.suffix.lower() not in MASK_DRIVERS:
        raise InputError(f"{path}: a mask needs a lossless format. End its name in {', '.join(MASK_DRIVERS)}.")
    return MASK_DRIVERS[path.suffix.lower()]


def write_mask(
    path: Path,
    change: Bool[np.ndarray, "height width"],
    answered: Bool[np.ndarray, "height width"] | None = None,
    georeference: dict[str, Any] | None = None,
) -> None:
    """Writes 0 for no change, 255 for change, and nodata where there is no answer."""
    values = change.astype(np.uint8) * 255
    profile: dict[str, Any] = {"driver": mask_driver(path), **(georeference or {})}
    if answered is not None and not answered.all():
        values[~answered] = profile["nodata"] = NO_ANSWER
    if profile["driver"] == "GTiff":
        profile["compress"] = "deflate"
    _write(path, values[None], profile)


def write_image(path: Path, pixels: UInt8[np.ndarray, "height width 3"]) -> None:
    _write(path, pixels.transpose(2, 0, 1), {})


def png_url(pixels: UInt8[np.ndarray, "height width 3"]) -> str:
    """The image as a data URL."""
    with rasterio.MemoryFile(ext=".png") as file:
        _write(file.name, pixels.transpose(2, 0, 1), {"driver": "PNG"})
        return "data:image/png;base64," + base64.b64encode(file.read()).decode()


def _write(path: Path | str, bands: UInt8[np.ndarray, "bands height width"], profile: dict[str, Any]) -> None:
    count, height, width = bands.shape
    with rasterio.open(path, "w", count=count, height=height, width=width, dtype="uint8", **profile) as raster:
        raster.write(bands)
