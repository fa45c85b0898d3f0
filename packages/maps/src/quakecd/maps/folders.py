"""Prediction from files to files."""

import contextlib
import itertools
import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from quakecd.data.errors import InputError
from quakecd.data.io.dates import UnnamedBandsError
from quakecd.data.io.files import require_unused, staged_together
from quakecd.data.io.fill import Fill
from quakecd.data.io.names import is_raster, match_dates
from quakecd.data.io.notes import notes_on_fill, notes_on_imagery
from quakecd.data.io.options import AS_IS, Reading
from quakecd.data.io.pairs import Bounds, Pair
from quakecd.data.io.rasters import files_read_by, gdal_settings, mask_driver
from quakecd.data.work import Tell, Track, quietly, tell_nobody
from quakecd.maps.patches import NO_IMAGERY, STATUSES, Model, Patch, predict_patches
from quakecd.maps.polygons import PolygonWriter, open_polygons, require_polygon_format
from quakecd.maps.rasters import FORMAT, open_map
from quakecd.maps.regions import RegionFinder

TRACES = ".traces.jsonl"


def predict_files(
    load: Callable[[], Model],
    before: str | Path,
    after: str | Path,
    output: Path,
    *,
    options: Reading = AS_IS,
    aoi: str | Path | Bounds | None = None,
    polygons: Path | None = None,
    min_area: float = 0,
    overwrite: bool = False,
    model_files: Iterable[Path] = (),
    track: Track = quietly,
    tell: Tell = tell_nobody,
) -> dict[str, Any]:
    """Writes a map for two dates, or a folder of maps for two folders. The model loads once the input is checked."""
    in_folders = Path(before).is_dir() or Path(after).is_dir()
    if in_folders and is_raster(output.name):
        raise InputError(
            f"Two folders give a folder of maps, and {output} is named as one map. Choose another output, or, if each "
            f"folder is one date with a file for each band, give quoted globs: '{Path(before) / '*'}'."
        )
    names, kept = match_dates(before, after), [Path(str(aoi)), *model_files]
    outputs = [output, *([] if in_folders else [_traces_of(output)]), *([polygons] if polygons else [])]

    def find_pairs(options: Reading) -> list[Pair]:
        pairs = [Pair.find(*dates, options, aoi) for dates in names]
        maps = [output / _map_name(pair) for pair in pairs if in_folders]
        _require_inputs_kept([*outputs, *maps], pairs, kept)
        _require_measurable(pairs, polygons, min_area)
        return pairs

    with contextlib.suppress(UnnamedBandsError):  # The model may name them.
        find_pairs(options)
    _require_right_kinds(output, polygons, in_folders)
    for path in [] if overwrite else outputs:
        require_unused(path, "Remove it, choose another output, or add --overwrite.")

    tally, fills, notes = Counter[str](), list[Fill](), list[str]()

    def say(news: Iterable[str]) -> None:
        for note in news:
            notes.append(note)
            tell(note)

    with staged_together(outputs, overwrite=overwrite) as drafts, gdal_settings(), contextlib.ExitStack() as files:
        model = load()
        pairs = find_pairs(options.for_model(model.preparation))
        say(notes_on_imagery(pairs))
        if polygons and pairs[0].grid.resolution is None:
            say(["The imagery has no CRS on the Earth, so the polygons are in its own coordinates, and have no area."])
        if in_folders:
            drafts[0].mkdir()
        vectors = files.enter_context(open_polygons(drafts[-1], pairs[0].grid.crs, min_area)) if polygons else None
        stream = files.enter_context(contextlib.closing(predict_patches(model, pairs, fills.append, track)))
        windows = track(stream, sum(pair.count_windows(model.window) for pair in pairs), "predicting")
        for number, patches in itertools.groupby(windows, key=lambda item: item[0]):
            path = drafts[0] / _map_name(pairs[number]) if in_folders else drafts[0]
            traces = _traces_of(path) if in_folders else drafts[1]
            tally += _write(path, traces, pairs[number], (patch for _, patch in patches), vectors)
        say(notes_on_fill(fills))
        if not any(tally[status] for status in STATUSES if status != NO_IMAGERY):
            raise InputError(f"{before} and {after} have no pixel with imagery in common. Check their nodata values.")
    return {
        "output": str(output),
        "pairs": len(pairs),
        "changed_share": tally["changed"] / max(tally["answered"], 1),
        "windows": {status: tally[status] for status in STATUSES},
        "polygons": vectors.counts["change"] if vectors else None,
        "notes": notes,
    }


def _traces_of(path: Path) -> Path:
    return path.parent / f"{path.stem}{TRACES}"


def _map_name(pair: Pair) -> str:
    return Path(pair.before.name).stem + (".tif" if pair.grid.is_placed else ".png")


def _write(
    path: Path, traces_path: Path, pair: Pair, patches: Iterable[Patch], vectors: PolygonWriter | None
) -> Counter[str]:
    """One pair's map, traces and polygons. Counts its windows by status, and its changed and its answered pixels."""
    tally: Counter[str] = Counter()
    finder = RegionFinder(pair.grid.shape)
    with open_map(path, pair.grid) as raster, traces_path.open("w", encoding="utf-8") as traces:
        for patch in patches:
            if patch.failed:
                raster.write_failure(patch.place, patch.wanted)
            else:
                raster.write(patch.place, patch.change, patch.wanted)
                tally.update(changed=int(np.count_nonzero(patch.change)), answered=int(np.count_nonzero(patch.wanted)))
            tally[patch.status] += 1
            left, top, width, height = patch.place.flatten()
            place = {"format": FORMAT, "top": top, "left": left, "height": height, "width": width}
            traces.write(json.dumps(place | {"status": patch.status, "trace": patch.trace}) + "\n")
            if vectors:
                vectors.add(path.stem, pair.grid, patch, finder.add(patch))
    return tally


def _require_right_kinds(output: Path, polygons: Path | None, in_folders: bool) -> None:
    if in_folders and output.is_file():
        raise InputError(f"{output} already exists as a file, and two folders need a folder. Choose another output.")
    if not in_folders:
        mask_driver(output)
    if polygons:
        require_polygon_format(polygons)
    for path in (None if in_folders else output, polygons):
        if path and path.is_dir():
            raise InputError(f"{path} is a folder. Give the name of a file.")


def _require_inputs_kept(outputs: Sequence[Path], pairs: Sequence[Pair], others: Iterable[Path]) -> None:
    """No output may replace anything that is read, such as the source of a VRT, or be the folder of a date."""
    if not (existing := [path for path in outputs if path.exists()]):
        return
    dates = [source.file for pair in pairs for date in (pair.before, pair.after) for source in date.sources]
    inputs = {file for date in dates for file in files_read_by(date)}
    inputs |= {path.resolve() for path in (*others, *(Path(date).parent for date in dates))}
    if clash := next((path for path in existing if path.resolve() in inputs), None):
        raise InputError(f"{clash} already exists, and is an input. Choose another output.")


def _require_measurable(pairs: Sequence[Pair], polygons: Path | None, min_area: float) -> None:
    if not 0 <= min_area < math.inf or (min_area and not polygons):
        raise InputError("--min-area takes square metres, 0 or more, and needs --polygons.")
    adrift = [pair.before.name for pair in pairs if pair.grid.resolution is None]
    if adrift and min_area:
        raise InputError(f"{adrift[0]} has no CRS, so areas are unknown. Assign one, or drop --min-area.")
    if polygons and 0 < len(adrift) < len(pairs):
        raise InputError(f"{adrift[0]} has no CRS and other images have, so they cannot share {polygons}. Assign one.")
