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
from quakecd.data.io.files import require_unused, staged
from quakecd.data.io.pairs import Bounds, Pair
from quakecd.data.io.rasters import is_raster, mask_driver, match_by_name, scene_settings
from quakecd.data.work import Track, quietly
from quakecd.maps.notes import notes_on_imagery, notes_on_resolution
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
    bands: str | Sequence[int | str] | None = None,
    aoi: str | Path | Bounds | None = None,
    resolution: float | None = None,
    polygons: Path | None = None,
    min_area: float = 0,
    overwrite: bool = False,
    track: Track = quietly,
    tell: Callable[[str], object] = lambda note: None,
) -> dict[str, Any]:
    """Writes a map for two dates, or a folder of maps for two folders. The model loads once the input is checked."""
    in_folders = Path(before).is_dir() or Path(after).is_dir()
    if in_folders and is_raster(output.name):
        raise InputError(
            f"Two folders give a folder of maps, and {output} is named as one map. Choose another output, or, if each "
            f"folder is one date with a file for each band, give quoted globs: '{Path(before) / '*'}'."
        )
    names = match_by_name(Path(before), Path(after)) if in_folders else [(before, after)]
    pairs = [Pair.find(*dates, bands=bands, aoi=aoi, resolution=resolution) for dates in names]
    _require_right_kinds(output, polygons, in_folders)
    outputs = [output, *([] if in_folders else [output.with_suffix(TRACES)]), *([polygons] if polygons else [])]
    _require_inputs_kept(outputs, pairs, aoi)
    for path in [] if overwrite else outputs:
        require_unused(path, "Remove it, choose another output, or add --overwrite.")
    _require_measurable(pairs, polygons, min_area)

    model = load()
    notes = [*notes_on_imagery(pairs, polygons=bool(polygons)), *notes_on_resolution(pairs, model.resolution)]
    for note in notes:
        tell(note)

    tally: Counter[str] = Counter()
    with scene_settings(), contextlib.ExitStack() as files:
        target, vectors = files.enter_context(staged(output, overwrite=overwrite)), None
        if in_folders:
            target.mkdir()
        if polygons:
            draft = files.enter_context(staged(polygons, overwrite=overwrite))
            vectors = files.enter_context(open_polygons(draft, pairs[0].grid.crs, min_area))
        stream = predict_patches(model, [pair.stretched(track) for pair in pairs])
        files.callback(stream.close)
        windows = track(stream, sum(pair.count_windows(model.window) for pair in pairs), "predicting")
        for number, patches in itertools.groupby(windows, key=lambda item: item[0]):
            pair = pairs[number]
            name = Path(pair.before.name).stem + (".tif" if pair.grid.is_placed else ".png")
            tally += _write(target / name if in_folders else target, pair, (patch for _, patch in patches), vectors)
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


def _write(path: Path, pair: Pair, patches: Iterable[Patch], vectors: PolygonWriter | None) -> Counter[str]:
    """One pair's map, traces and polygons. Counts its windows by status, and its changed and its answered pixels."""
    tally: Counter[str] = Counter()
    finder = RegionFinder(pair.grid.shape)
    with open_map(path, pair.grid) as raster, path.with_suffix(TRACES).open("w", encoding="utf-8") as traces:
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


def _require_inputs_kept(outputs: Sequence[Path], pairs: Sequence[Pair], aoi: object) -> None:
    files = [Path(source.file) for pair in pairs for date in (pair.before, pair.after) for source in date.sources]
    inputs = {path.resolve() for file in files for path in (file, file.parent)} | {Path(str(aoi)).resolve()}
    for path in outputs:
        if path.resolve() in inputs:
            raise InputError(f"{path} already exists, and is an input. Choose another output.")


def _require_measurable(pairs: Sequence[Pair], polygons: Path | None, min_area: float) -> None:
    if not 0 <= min_area < math.inf or (min_area and not polygons):
        raise InputError("--min-area takes square metres, 0 or more, and needs --polygons.")
    adrift = [pair.before.name for pair in pairs if pair.grid.resolution is None]
    if adrift and min_area:
        raise InputError(f"{adrift[0]} has no CRS, so areas are unknown. Assign one, or drop --min-area.")
    if polygons and 0 < len(adrift) < len(pairs):
        raise InputError(f"{adrift[0]} has no CRS and other images have, so they cannot share {polygons}. Assign one.")
