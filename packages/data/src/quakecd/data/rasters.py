"""Finding, reading and writing rasters."""

import contextlib
import dataclasses
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from jaxtyping import Bool, UInt8
from rasterio.enums import ColorInterp
from rasterio.errors import NotGeoreferencedWarning, RasterioError

from quakecd.data.errors import InputError, listing

SUFFIXES = frozenset({".bmp", ".gif", ".jp2", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"})
MASK_DRIVERS = {".png": "PNG", ".tif": "GTiff", ".tiff": "GTiff"}
NO_ANSWER = 127
"""The nodata value of a written mask."""
MAX_PIXELS = 2**28
"""Rasters are read whole, so their size is limited: 16,384 pixels square."""

warnings.filterwarnings("ignore", category=NotGeoreferencedWarning)  # Most data sets are plain pictures.


@dataclasses.dataclass(frozen=True)
class Image:
    """One date."""

    pixels: UInt8[np.ndarray, "height width 3"]
    valid: Bool[np.ndarray, "height width"]
    georeference: dict[str, Any]
    """The `crs` and the `transform`, if the file has them."""


def find_rasters(path: Path, *, recursive: bool = False) -> list[Path]:
    """The file itself, or the rasters in a folder, less hidden ones."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise InputError(f"{path} does not exist. Check the path.")
    found = sorted(
        file
        for file in path.glob("**/*" if recursive else "*")
        if file.suffix.lower() in SUFFIXES
        and file.is_file()
        and not any(part.startswith(".") for part in file.relative_to(path).parts)
    )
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


@contextlib.contextmanager
def open_raster(path: Path) -> Iterator[rasterio.DatasetReader]:
    """Opens a raster. A failure, then or while it is read, is an `InputError`."""
    try:
        # GDAL's fast path for PNG reads a cut-off file without complaint, and so does libjpeg by default.
        strict = rasterio.Env(GDAL_PNG_WHOLE_IMAGE_OPTIM=False, GDAL_ERROR_ON_LIBJPEG_WARNING=True)
        with strict, rasterio.open(path) as raster:
            require_readable_size(raster.shape, path)
            yield raster
    except RasterioError as error:
        cause = error.__cause__ or error
        raise InputError(f"{path} cannot be read as an image ({cause}). Check the path, or replace it.") from error


def require_readable_size(shape: tuple[int, int], name: object) -> None:
    if shape[0] * shape[1] > MAX_PIXELS:
        raise InputError(f"{name} is {shape[0]} x {shape[1]}, over the limit of {MAX_PIXELS:,} pixels. Cut it up.")


def read_colours(raster: rasterio.DatasetReader) -> np.ndarray:
    """The bands that are not alpha, as [bands, height, width], with a palette applied."""
    if raster.colorinterp[0] == ColorInterp.palette:
        palette = np.array([colour[:3] for _, colour in sorted(raster.colormap(1).items())], np.uint8)
        return palette.T[:, raster.read(1)]
    return raster.read([band for band, kind in enumerate(raster.colorinterp, 1) if kind != ColorInterp.alpha])


def read_image(path: Path) -> Image:
    """An 8-bit grey or colour image."""
    with open_raster(path) as raster:
        bands = read_colours(raster)
        if bands.dtype != np.uint8 or len(bands) not in (1, 3):
            raise InputError(
                f"{path} has {len(bands)} band(s) of {bands.dtype}, and only 8-bit grey or RGB is read. "
                "Convert it, as in: gdal_translate -b 3 -b 2 -b 1 -ot Byte -scale IN OUT.tif"
            )
        if (bits := raster.tags(1, "IMAGE_STRUCTURE").get("NBITS")) and raster.colorinterp[0] != ColorInterp.palette:
            bands *= 255 // (2 ** int(bits) - 1)
        georeference = {"crs": raster.crs, "transform": raster.transform} if raster.crs else {}
        pixels = np.broadcast_to(bands.transpose(1, 2, 0), (*raster.shape, 3))
        return Image(pixels, raster.dataset_mask() > 0, georeference)


def read_pair(before: Path, after: Path) -> tuple[Image, Image]:
    """Two dates that lie on the same grid."""
    first, second = read_image(before), read_image(after)
    require_same_size((before, after), (first.valid.shape, second.valid.shape))
    if first.georeference and second.georeference:
        in_pixels = ~first.georeference["transform"] @ second.georeference["transform"]
        corners = [(0, 0), (first.valid.shape[1], 0), (0, first.valid.shape[0])]
        drift = np.abs(np.array([in_pixels @ corner for corner in corners]) - corners).max()
        if first.georeference["crs"] != second.georeference["crs"] or drift > 0.5:
            raise InputError(f"{before} and {after} lie on different grids. Align them first, as with gdalwarp.")
    return first, second


def require_same_size(paths: Sequence[Path], shapes: Sequence[tuple[int, ...]]) -> None:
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


def _write(path: Path, bands: UInt8[np.ndarray, "bands height width"], profile: dict[str, Any]) -> None:
    count, height, width = bands.shape
    with rasterio.open(path, "w", count=count, height=height, width=width, dtype="uint8", **profile) as raster:
        raster.write(bands)
