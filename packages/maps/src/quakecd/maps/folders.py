"""Prediction from files to files."""

import contextlib
import math
import shutil
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from quakecd.data.errors import InputError
from quakecd.data.io.dates import UnnamedBandsError
from quakecd.data.io.files import PARTIAL, require_unused, staged_together
from quakecd.data.io.fill import Fill
from quakecd.data.io.names import is_raster, match_dates
from quakecd.data.io.notes import notes_on_fill, notes_on_imagery
from quakecd.data.io.options import AS_IS, Reading
from quakecd.data.io.pairs import Bounds, Pair
from quakecd.data.io.rasters import files_read_by, gdal_settings, mask_driver
from quakecd.data.work import ALONE, Team, Tell, Track, quietly, tell_nobody
from quakecd.maps.patches import NO_IMAGERY, STATUSES, Model
from quakecd.maps.polygons import Features, open_polygons, require_polygon_format
from quakecd.maps.scenes import Scene, predict_scenes, scene_key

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
    team: Team = ALONE,
) -> dict[str, Any]:
    """Writes a map for two dates, or a folder of maps for two folders. The model loads once the input is checked.

    The processes of a team share the scenes, and the first writes the outputs.
    """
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

    notes = list[str]()

    def say(news: Iterable[str]) -> None:
        for note in news:
            notes.append(note)
            tell(note)

    with gdal_settings(), contextlib.ExitStack() as held:
        drafts = list[Path]()

        def claim() -> str:
            drafts.extend(held.enter_context(staged_together(outputs, overwrite=overwrite)))
            return str(held.enter_context(_finished_scenes(drafts[0])))

        finished, model = Path(team.lead(claim)), load()
        pairs = find_pairs(options.for_model(model.preparation))
        say(notes_on_imagery(pairs))
        if polygons and pairs[0].grid.resolution is None:
            say(["The imagery has no CRS on the Earth, so the polygons are in its own coordinates, and have no area."])
        features = Features(pairs[0].grid.crs, min_area) if polygons else None
        maps = [_map_name(pair) if in_folders else output.resolve().name for pair in pairs]
        keys = team.lead(lambda: _keys(pairs, maps, model, features))
        scenes = [Scene(pair, name, finished / key) for pair, name, key in zip(pairs, maps, keys, strict=True)]
        left = team.lead(lambda: [number for number, scene in enumerate(scenes) if not scene.folder.exists()])
        if len(left) < len(scenes):
            say([f"{len(scenes) - len(left)} of {len(scenes)} scenes were finished before, and are kept."])
        team.each(lambda: predict_scenes(model, [scenes[number] for number in team.share(left)], features, track))

        def finish() -> dict[str, Any]:
            result = _assemble(scenes, drafts, in_folders, features)
            if not any(count for status, count in result["windows"].items() if status != NO_IMAGERY):
                raise InputError(
                    f"{before} and {after} have no pixel with imagery in common. Check their nodata values."
                )
            held.close()  # So that every process hears if the outputs cannot be moved into place.
            return result

        result = team.lead(finish)
    say(result.pop("notes"))
    return {"output": str(output), "pairs": len(pairs), **result, "notes": notes}


@contextlib.contextmanager
def _finished_scenes(draft: Path) -> Iterator[Path]:
    """A folder that outlives a kill or Ctrl-C, and nothing else. The lock on the draft's output covers it."""
    folder = draft.parent.with_name(f".{draft.name}.scenes{PARTIAL}")
    folder.mkdir(exist_ok=True)
    is_kept = False
    try:
        yield folder
    except KeyboardInterrupt:
        is_kept = any(folder.iterdir())
        raise
    finally:
        if not is_kept:
            shutil.rmtree(folder)


def _keys(pairs: Sequence[Pair], names: Sequence[str], model: Model, features: Features | None) -> list[str]:
    if len(pairs) == 1:  # Nothing to go on from, so the model's checksum is spared.
        return [uuid.uuid4().hex]
    settings = model.fingerprint, features
    return [scene_key(pair, name, settings) for pair, name in zip(pairs, names, strict=True)]


def _assemble(
    scenes: Sequence[Scene], drafts: Sequence[Path], in_folders: bool, features: Features | None
) -> dict[str, Any]:
    """Writes the outputs, and sums up."""
    if lost := next((scene for scene in scenes if not scene.folder.exists()), None):
        raise InputError(f"{lost.name} did not reach the first host. Choose an output on a disk that all hosts share.")
    if in_folders:
        drafts[0].mkdir()
    tally, fills = Counter[str](), list[Fill]()
    with open_polygons(drafts[-1], features.crs) if features else contextlib.nullcontext() as vectors:
        for scene in scenes:
            path = drafts[0] / scene.name if in_folders else drafts[0]
            scene.copy(path.parent, _traces_of(path) if in_folders else drafts[1])
            counts, filled = scene.summary()
            tally, fills = tally + counts, fills + filled
            if vectors:
                for feature in scene.features():
                    vectors.add(*feature)
    return {
        "changed_share": tally["changed"] / max(tally["answered"], 1),
        "windows": {status: tally[status] for status in STATUSES},
        "polygons": vectors.counts["change"] if vectors else None,
        "notes": list(notes_on_fill(fills)),
    }


def _traces_of(path: Path) -> Path:
    return path.parent / f"{path.stem}{TRACES}"


def _map_name(pair: Pair) -> str:
    return Path(pair.before.name).stem + (".tif" if pair.grid.is_placed else ".png")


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
