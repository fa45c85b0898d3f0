"""Prediction from files to files."""

import contextlib
import math
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from quakecd.data.errors import InputError
from quakecd.data.io.dates import UnnamedBandsError
from quakecd.data.io.files import PARTIAL, require_unused, staged_together
from quakecd.data.io.names import is_folder, match_dates
from quakecd.data.io.notes import notes_on_imagery
from quakecd.data.io.options import AS_IS, ReadOptions
from quakecd.data.io.pairs import Bounds, Pair
from quakecd.data.io.rasters import gdal_settings
from quakecd.data.work import ALONE, Team, Tell, Track, quietly, tell_nobody
from quakecd.maps.calibration import UNCALIBRATED
from quakecd.maps.features import Features
from quakecd.maps.outputs import Outputs
from quakecd.maps.scenes import NO_IMAGERY, Products, Scene, predict_scenes, scene_key
from quakecd.maps.summary import in_words, summarise
from quakecd.maps.windows import MaskOptions, Model


def predict_files(
    load: Callable[[], Model],
    before: str | Path,
    after: str | Path,
    output: Path,
    *,
    options: ReadOptions = AS_IS,
    aoi: str | Path | Bounds | None = None,
    polygons: Path | None = None,
    min_area: float = 0,
    simplify: bool = False,
    confidence: Path | None = None,
    threshold: float | None = None,
    overlap: bool = False,
    page: Path | None = None,
    overwrite: bool = False,
    model_files: Iterable[Path] = (),
    track: Track = quietly,
    tell: Tell = tell_nobody,
    team: Team = ALONE,
) -> dict[str, Any]:
    """Writes a map for two dates, or a folder of maps for two folders. The model loads once the input is checked.

    The processes of a team share the scenes, and the first writes the outputs.
    """
    outputs = Outputs(output, polygons, confidence, page, in_folders=is_folder(before) or is_folder(after))
    outputs.require_folders(before)
    names, mask_options, options = match_dates(before, after), MaskOptions(threshold, overlap), options.registering()
    if simplify and not (polygons or page):
        raise InputError("--simplify changes outlines, so it needs --polygons or --page.")
    kept = [Path(str(aoi)), *model_files]

    def find_pairs(options: ReadOptions) -> list[Pair]:
        pairs = [Pair.find(*dates, options, aoi) for dates in names]
        outputs.require_inputs_kept(pairs, kept)
        _require_measurable(pairs, polygons or page, min_area)
        return pairs

    with contextlib.suppress(UnnamedBandsError):  # The model may name them.
        find_pairs(options)
    outputs.require_right_kinds()
    for path in [] if overwrite else outputs.paths:
        require_unused(path, "Remove it, choose another output, or add --overwrite.")

    notes = list[str]()

    def say(news: Iterable[str]) -> None:
        for note in news:
            notes.append(note)
            tell(note)

    with gdal_settings(), contextlib.ExitStack() as held:
        drafts = dict[Path, Path]()

        def claim() -> str:
            staged = held.enter_context(staged_together(outputs.paths, overwrite=overwrite))
            drafts.update(zip(outputs.paths, staged, strict=True))
            return str(held.enter_context(_finished_scenes(drafts[output])))

        finished, model = Path(team.lead(claim)), load()
        pairs = find_pairs(options.for_model(model.profile))
        say(notes_on_imagery(pairs))
        if polygons and pairs[0].grid.resolution is None:
            say(["The imagery has no CRS on the Earth, so the polygons are in its own coordinates, and have no area."])
        if (confidence or page or threshold) and model.calibration == UNCALIBRATED:
            say(["This model is not calibrated, so its confidence ranks pixels, and is not their chance of change."])
        features = Features(pairs[0].grid.crs, simplify) if polygons or page else None
        products = Products(
            mask_options=mask_options, confidence=bool(confidence), features=features, min_area=min_area
        )
        maps = [outputs.map_of(pair).resolve().name for pair in pairs]
        keys = team.lead(lambda: _keys(pairs, maps, model, products))
        scenes = [Scene(pair, name, finished / key) for pair, name, key in zip(pairs, maps, keys, strict=True)]
        left = team.lead(lambda: [number for number, scene in enumerate(scenes) if not scene.folder.exists()])
        if len(left) < len(scenes):
            say([f"{len(scenes) - len(left)} of {len(scenes)} scenes were finished before, and are kept."])
        team.each(lambda: predict_scenes(model, [scenes[number] for number in team.share(left)], products, track))

        def finish() -> dict[str, Any]:
            if lost := next((scene.name for scene in scenes if not scene.folder.exists()), None):
                raise InputError(f"{lost} did not reach the first host. Choose an output on a disk that all share.")
            result = summarise(scenes)
            if not any(count for status, count in result["windows"].items() if status != NO_IMAGERY):
                raise InputError(
                    f"{before} and {after} have no pixel with imagery in common. Check their nodata values."
                )
            outputs.write(drafts, scenes, in_words(result), [*notes, *result["notes"]])
            held.close()  # So that every process hears if the outputs cannot be moved into place.
            return result

        result = team.lead(finish)
    say(result.pop("notes"))
    counts = {"pairs": len(pairs), "polygons": result["regions"] if polygons else None}
    return {"output": str(output), **counts, **result, "notes": notes}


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


def _keys(pairs: Sequence[Pair], names: Sequence[str], model: Model, products: Products) -> list[str]:
    if len(pairs) == 1:  # Nothing to go on from, so the model's checksum is spared.
        return [uuid.uuid4().hex]
    settings = model.fingerprint, products
    return [scene_key(pair, name, settings) for pair, name in zip(pairs, names, strict=True)]


def _require_measurable(pairs: Sequence[Pair], polygons: Path | None, min_area: float) -> None:
    if not 0 <= min_area < math.inf or (min_area and not polygons):
        raise InputError("--min-area takes square metres, 0 or more, and needs --polygons or --page.")
    adrift = [pair.before.name for pair in pairs if pair.grid.resolution is None]
    if adrift and min_area:
        raise InputError(f"{adrift[0]} has no CRS, so areas are unknown. Assign one, or drop --min-area.")
    if polygons and 0 < len(adrift) < len(pairs):
        raise InputError(f"{adrift[0]} has no CRS and other images have, so they cannot share {polygons}. Assign one.")
