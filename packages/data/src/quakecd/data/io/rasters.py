"""Opening and writing raster files, with GDAL's failures turned into errors that name the file."""

import base64
import contextlib
import contextvars
import io
import logging
import math
import os
import re
import traceback
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import rasterio.shutil
from jaxtyping import Bool, UInt8
from PIL import Image, ImageOps
from rasterio._err import CPLE_BaseError
from rasterio.errors import NodataShadowWarning, NotGeoreferencedWarning, RasterioError

from quakecd.data.errors import InputError
from quakecd.data.io.names import is_remote
from quakecd.data.redaction import redacted

MASK_DRIVERS = {".png": "PNG", ".tif": "GTiff", ".tiff": "GTiff"}
NO_ANSWER = 127
"""The nodata value of a written mask."""
FORMAT_TAG = "QUAKECD_FORMAT"
"""The tag that marks a map as ours."""
MAX_PIXELS = 2**28
"""The limit of a raster that is read whole: 16,384 pixels square."""
MAX_SIDE = 2**20
"""The limit of any raster."""

_GDAL_CHECKS = {"GDAL_PNG_WHOLE_IMAGE_OPTIM": False, "GDAL_ERROR_ON_LIBJPEG_WARNING": True}
"""Otherwise a cut-off file is read without complaint."""
_GDAL_DEFAULTS = {
    "GDAL_DISABLE_READDIR_ON_OPEN": "TRUE",  # Or each of a folder's thousands of files would list all the others.
    "CPL_VSIL_CURL_CACHE_SIZE": 2**26,  # What was fetched from a URL for one pass serves the next.
    "GDAL_HTTP_TIMEOUT": 120,
    "GDAL_HTTP_MAX_RETRY": 2,
    "GDAL_HTTP_RETRY_DELAY": 1,
}
_BLOCK_CACHE = 5 * 2**25
"""It must hold a row of windows, or a file in strips would be decoded many times."""
_HTTP_STATUS = re.compile(r"(?:HTTP (?:response|error) code[^:]*: |response_code=)([45]\d\d)")
_LOSSY_TAG = "QUAKECD_LOSSY"
_being_read = contextvars.ContextVar("being_read", default="")


def _redacted_message(message: object) -> str:
    """GDAL calls a file by what follows its last slash, which may be the end of a key."""
    source = _being_read.get()
    short, shown = (name.rpartition("/")[2] for name in (source, redacted(source)))
    return redacted(str(message).replace(short, shown) if len(short) > 4 else message)  # Less would match words.


def _redact_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = _redacted_message(record.getMessage()), ()
    return True


for _logger in ("rasterio._base", "rasterio._env", "rasterio._err", "rasterio._io"):  # GDAL's messages go to these.
    logging.getLogger(_logger).addFilter(_redact_record)
warnings.filterwarnings("ignore", category=NotGeoreferencedWarning)  # Most data sets are plain pictures.
warnings.filterwarnings("ignore", category=NodataShadowWarning)  # `Bands` heeds both nodata and alpha.


def gdal_settings() -> contextlib.AbstractContextManager[Any]:
    """Ours, where the user has none. They cost as much to set as a small file to open, so a loop holds them."""
    held = rasterio.env.getenv() if rasterio.env.hasenv() else {}
    if _GDAL_CHECKS.items() <= held.items():
        return contextlib.nullcontext()
    unset = {key: value for key, value in _GDAL_DEFAULTS.items() if rasterio.env.get_gdal_config(key) is None}
    if unset and "GDAL_CACHEMAX" not in {*held, *os.environ}:  # With none unset, another thread has seen to it.
        unset["GDAL_CACHEMAX"] = _BLOCK_CACHE
    return rasterio.Env(**_GDAL_CHECKS, **unset)


@contextlib.contextmanager
def reading(path: Path | str) -> Iterator[None]:
    """Applies our GDAL settings, and blames a failure on this file."""
    outer = _being_read.set(str(path))
    try:
        with gdal_settings():
            yield
    except UnicodeError as error:
        raise InputError(f"{path} has a name or a tag that is not UTF-8. Rename it, or save it again.") from error
    except (RasterioError, CPLE_BaseError) as error:
        raise InputError(_explained(path, error)) from None  # A traceback would print GDAL's own words, key and all.
    finally:
        _being_read.reset(outer)


def _explained(path: Path | str, error: Exception) -> str:
    if status := _HTTP_STATUS.search("".join(traceback.format_exception(error))):
        is_passing = status[1] == "429" or status[1].startswith("5")
        remedy = "Try again later." if is_passing else "Check the URL, and that its key has not expired."
        return f"{path} cannot be read: the server answered {status[1]}. {remedy}"
    cause = _redacted_message(error.__cause__ or error)
    if is_remote(path):
        return f"{path} cannot be read: the server or the network may have failed ({cause}). Try again, or download it."
    return f"{path} cannot be read as an image ({cause}). Check the path, or replace it."


@contextlib.contextmanager
def open_raster(path: Path | str) -> Iterator[rasterio.DatasetReader]:
    """Opens a raster the right way up. A failure, then or while it is read, is an `InputError`."""
    with reading(path), held_open(path) as raster:
        yield raster


@contextlib.contextmanager
def held_open(path: Path | str) -> Iterator[rasterio.DatasetReader]:
    """`open_raster` for a file that stays open while others are used. Each read of it needs its own `reading`."""
    with contextlib.ExitStack() as files:
        with reading(path):
            raster = files.enter_context(contextlib.closing(_opened(path)))
            _require_usable(raster, path)
            if _is_stored_turned(raster):
                upright = files.enter_context(contextlib.closing(rasterio.MemoryFile(_turned_upright(path))))
                raster = files.enter_context(contextlib.closing(upright.open()))
        yield raster


def _opened(path: Path | str) -> rasterio.DatasetReader:
    """`rasterio.open` applies every setting again, to add the credentials that only a URL needs."""
    return rasterio.open(path) if is_remote(path) else rasterio.DatasetReader(os.fspath(path))


def is_lossy(raster: rasterio.DatasetReader) -> bool:
    structure = raster.tags(ns="IMAGE_STRUCTURE")
    if raster.driver == "JPEG" or raster.tags().get("TIFFTAG_SOFTWARE") == _LOSSY_TAG:
        return True
    return "JPEG" in structure.get("COMPRESSION", "").split() or structure.get("COMPRESSION_REVERSIBILITY") == "LOSSY"


def files_read_by(name: str) -> set[Path]:
    """Every file behind a raster: itself, its sidecars, and the sources of a VRT at any depth."""
    found, waiting = set[str](), [] if is_remote(name) else [name]
    while waiting:
        found.add(file := waiting.pop())
        with contextlib.suppress(InputError), reading(file), rasterio.open(file) as raster:  # A sidecar may not open.
            waiting += set(raster.files) - found
    return {Path(file).resolve() for file in found if not is_remote(file)}


def require_readable_size(shape: tuple[int, int], name: object) -> None:
    if shape[0] * shape[1] > MAX_PIXELS:
        raise InputError(f"{name} is {shape[0]} x {shape[1]}, over the limit of {MAX_PIXELS:,} pixels. Cut it up.")


def require_same_size(paths: Sequence[object], shapes: Sequence[tuple[int, ...]]) -> None:
    if len(set(shapes)) > 1:
        sizes = " but ".join(f"{path} is {shape[0]} x {shape[1]}" for path, shape in zip(paths, shapes, strict=True))
        raise InputError(f"{sizes}. They must show the same ground at the same size, or both have a georeference.")


def _require_usable(raster: rasterio.DatasetReader, path: Path | str) -> None:
    height, width = raster.shape
    if max(height, width) > MAX_SIDE:
        raise InputError(f"{path} is {height} x {width}, over the limit of {MAX_SIDE:,} pixels a side. Cut it up.")
    if not (all(map(math.isfinite, raster.get_transform())) and (transform := raster.transform).determinant):
        raise InputError(f"{path} has a georeference that gives its pixels no size. Correct it, or remove it.")
    if transform.is_identity and (raster.gcps[0] or raster.tags(ns="RPC") or raster.tags(ns="GEOLOCATION")):
        raise InputError(
            f"{path} is placed only by control points, RPCs or geolocation arrays, so its pixels lie on no grid. "
            f"Warp it onto one first: gdalwarp {path} OUT.tif"
        )


def _is_stored_turned(raster: rasterio.DatasetReader) -> bool:
    """Viewers obey a JPEG's EXIF orientation, and GDAL does not. A world file describes the pixels as stored."""
    is_photo = raster.driver == "JPEG" and raster.transform.is_identity
    return is_photo and raster.tags().get("EXIF_Orientation") in tuple("2345678")


def _turned_upright(path: Path | str) -> bytes:
    """As a TIFF that remembers that it was a JPEG."""
    with rasterio.MemoryFile(ext=".jpg") as copy:  # Through GDAL, since the file may be in a zip.
        rasterio.shutil.copyfiles(path, copy.name)
        content = bytes(copy.getbuffer())
    try:
        upright = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    except (OSError, Image.DecompressionBombError) as error:
        raise RasterioError(error) from None
    upright.convert("RGB").save(tiff := io.BytesIO(), "TIFF", software=_LOSSY_TAG)
    return tiff.getvalue()


def mask_driver(path: Path) -> str:
    if path.suffix.lower() not in MASK_DRIVERS:
        raise InputError(f"{path}: a mask needs a lossless format. End its name in {', '.join(MASK_DRIVERS)}.")
    return MASK_DRIVERS[path.suffix.lower()]


@contextlib.contextmanager
def through_memory(path: Path) -> Iterator[str]:
    """Yields a name for GDAL to write to. What it writes there, and the sidecar if any, is then saved as `path`.

    GDAL writes much of a file as it closes it, and does not raise if that fails. Python does.
    """
    with rasterio.MemoryFile(filename=f"raster{path.suffix}") as file:
        folder, name = file.name.split("/")[-2:]
        with rasterio.MemoryFile(dirname=folder, filename=f"{name}.aux.xml") as sidecar:
            yield file.name
            path.write_bytes(file.getbuffer())
            if len(sidecar):
                path.with_name(f"{path.name}.aux.xml").write_bytes(sidecar.getbuffer())


def write_mask(
    path: Path, change: Bool[np.ndarray, "height width"], answered: Bool[np.ndarray, "height width"] | None = None
) -> None:
    """Writes 0 for no change, 255 for change, and nodata where there is no answer."""
    values = change.astype(np.uint8) * 255
    profile: dict[str, Any] = {"driver": mask_driver(path)}
    if answered is not None and not answered.all():
        values[~answered] = profile["nodata"] = NO_ANSWER
    if profile["driver"] == "GTiff":
        profile["compress"] = "deflate"
    with through_memory(path) as name:
        _write(name, values[None], profile)


def write_image(path: Path, pixels: UInt8[np.ndarray, "height width 3"]) -> None:
    with through_memory(path) as name:
        _write(name, pixels.transpose(2, 0, 1), {})


def png_url(pixels: UInt8[np.ndarray, "height width 3"]) -> str:
    """The image as a data URL."""
    with rasterio.MemoryFile(ext=".png") as file:
        _write(file.name, pixels.transpose(2, 0, 1), {"driver": "PNG"})
        return "data:image/png;base64," + base64.b64encode(file.read()).decode()


def _write(name: str, bands: UInt8[np.ndarray, "bands height width"], profile: dict[str, Any]) -> None:
    count, height, width = bands.shape
    with rasterio.open(name, "w", count=count, height=height, width=width, dtype="uint8", **profile) as raster:
        raster.write(bands)
