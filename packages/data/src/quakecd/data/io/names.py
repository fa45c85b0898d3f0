"""Finding rasters by their names, and pairing them. No file is opened."""

import re
import unicodedata
from collections import defaultdict
from pathlib import Path, PurePosixPath

from quakecd.data.errors import InputError, listing

SUFFIXES = frozenset({".bmp", ".gif", ".jp2", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"})
POLYGON_SUFFIXES = frozenset({".fgb", ".geojson", ".gpkg", ".json", ".kml", ".shp"})


def is_raster(name: str) -> bool:
    """By its extension. A hidden file, or one in a hidden folder, is not."""
    return PurePosixPath(name).suffix.lower() in SUFFIXES and "/." not in f"/{name}"


def is_remote(name: Path | str) -> bool:
    """A URL, or one of GDAL's names for one or for a part of one."""
    return bool(
        re.search(r"\b(https?|ftp|s3|gs|az)://|/vsi(curl|s3|gs|az|adls)(_streaming)?[/?]", str(name), re.IGNORECASE)
    )


def is_folder(name: Path | str) -> bool:
    return not is_remote(name) and Path(name).is_dir()  # A signed URL may be longer than any file's name can be.


def folded(name: str) -> str:
    """A name as it is compared: without letter case, Unicode normal form, or Windows' separator."""
    return unicodedata.normalize("NFC", name).casefold().replace("\\", "/")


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
            by_name[folded(file.stem)][side].append(file)
    faults = [
        f"{name}: {len(files) or 'no'} files of that name in {folder}"
        for name, sides in by_name.items()
        for folder, files in zip(paths, sides, strict=True)
        if len(files) != 1
    ]
    if faults:
        raise InputError(f"Each name must stand once in each folder. Add or remove these files:{listing(faults)}")
    return [tuple(files[0] for files in sides) for sides in by_name.values()]


def match_dates(before: Path | str, after: Path | str | None) -> list[tuple[str, str | None]]:
    """Two dates as they are given, which may be globs; or those of two folders, paired by name.

    With no `after`, single images: the one that is given, or those of its folder.
    """
    if after is None:
        images = [image for (image,) in match_by_name(Path(before))] if is_folder(before) else [before]
        return [(str(image), None) for image in images]
    if not (is_folder(before) or is_folder(after)):
        return [(str(before), str(after))]
    return [(str(first), str(second)) for first, second in match_by_name(Path(before), Path(after))]
