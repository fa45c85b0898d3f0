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
from quakecd.data.io.fill import Fill
from quakecd.data.io.names import is_folder, match_dates
from quakecd.data.io.notes import notes_on_findings, notes_on_imagery
from quakecd.data.io.options import AS_IS, ReadOptions
from quakecd.data.io.pairs import Bounds, Pair
from quakecd.data.io.rasters import gdal_settings
from quakecd.data.redaction import redacted
from quakecd.data.work import ALONE, Team, Tell, Track, quietly, tell_nobody
from quakecd.maps.carrying import Review
from quakecd.maps.features import Features
from quakecd.maps.outputs import Outputs
from quakecd.maps.provenance import Provenance
from quakecd.maps.scenes import NO_IMAGERY, Products, Scene, predict_scenes, scene_key
from quakecd.maps.summary import in_words, summarise
from quakecd.maps.windows import DEFAULT_MASKS, MaskOptions, Model, require_images

UNCALIBRATED_NOTE = (
    "This model is not calibrated, so its confidence is a ranking and no probability. `quakecd calibrate` mends that."
)


def predict_files(
    load: Callable[[], Model],
    before: str | Path,
    after: str | Path | None,
    output: Path,
    *,
    options: ReadOptions = AS_IS,
    aoi: str | Path | Bounds | None = None,
    polygons: Path | None = None,
    min_area: float = 0,
    simplify: bool = False,
    confidence: Path | None = None,
    mask_options: MaskOptions = DEFAULT_MASKS,
    page: Path | None = None,
    verdicts: Path | None = None,
    overwrite: bool = False,
    model_files: Iterable[Path] = (),
    track: Track = quietly,
    tell: Tell = tell_nobody,
    team: Team = ALONE,
) -> dict[str, Any]:
    """Writes a map for two dates or one image, or a folder of maps for folders.

    The model loads once the input is checked. The processes of a team share the scenes, and the first writes.
    """
    given = [name for name in (before, after) if name is not None]
    outputs = Outputs(output, polygons, confidence, page, in_folders=any(map(is_folder, given)))
    outputs.require_folders(before)
    names, options = match_dates(before, after), options.registering()
    if simplify and not (polygons or page):
        raise InputError("--simplify changes outlines, so it needs --polygons or --page.")
    if verdicts and not (polygons or page):
        raise InputError("--verdicts gives verdicts to regions, so it needs --polygons or --page.")
    kept = [Path(str(aoi)), *model_files, *filter(None, [verdicts])]

    def find_pairs(options: ReadOptions) -> list[Pair]:
        pairs = [Pair.find(*dates, options, aoi) for dates in names]
        outputs.require_inputs_kept(pairs, kept)
        _require_measurable(pairs, polygons or page, min_area)
        return pairs

    with contextlib.suppress(UnnamedBandsError):  # The model may name them.
        find_pairs(options)
    outputs.require_right_formats()
    outputs.require_verdicts_kept()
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
            return str(held.enter_context(_finished_scenes(drafts[output], resumable=len(names) > 1)))

        finished, model = Path(team.lead(claim)), load()
        require_images(model.images, len(given), " with ".join(map(str, given)))
        pairs = find_pairs(options.for_model(model.profile, model.review_settings.find))
        say(notes_on_imagery(pairs))
        settings = model.review_settings.with_options(options)
        if review := verdicts and Review(verdicts, pairs):
            review.require_question(settings)
        if (confidence or polygons or page or mask_options.threshold) and not settings.calibrated:
            say([UNCALIBRATED_NOTE])
        if polygons and pairs[0].grid.resolution is None:
            say(["The imagery has no CRS on the Earth, so the polygons are in its own coordinates, and have no area."])
        features = Features(pairs[0].grid.crs, simplify) if polygons or page else None
        products = Products(
            mask_options=mask_options,
            confidence=bool(confidence),
            features=features,
            min_area=min_area,
            settings=settings,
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
                cause = f"{before} and {after} have no pixel with imagery in common" if after else f"{before} is empty"
                fills = [each for scene in scenes for each in scene.summary()[1] if isinstance(each, Fill)]
                area = "" if aoi is None else " within --aoi"
                raise InputError(" ".join([f"{cause}{area}. Check the nodata values.", *notes_on_findings(fills)]))
            judged = [review.carried_to(it, features, settings) for it in scenes] if review and features else scenes
            result["verdicts"] = review.counts() if review else None
            result["notes"] += [review.in_words()] if review else []
            provenance = Provenance(
                settings=settings,
                options=vars(mask_options) | {"min_area": min_area, "simplify": simplify, "aoi": aoi and redacted(aoi)},
                terms=model.terms,
                summary=in_words(result),
                notes=[*notes, *result["notes"]],
                reviewed_at=review.path.stat().st_mtime if review else 0,
            )
            outputs.write(drafts, judged, provenance)
            outputs.require_verdicts_kept()  # The reviewer may have been at work meanwhile.
            held.close()  # So that every process hears if the outputs cannot be moved into place.
            shutil.rmtree(finished, ignore_errors=True)
            return result

        result = team.lead(finish)
    say(result.pop("notes"))
    counts = {"pairs": len(pairs), "polygons": result["regions"] if polygons else None}
    return {"output": str(output), **counts, **result, "calibrated": settings.calibrated, "notes": notes}


@contextlib.contextmanager
def _finished_scenes(draft: Path, *, resumable: bool) -> Iterator[Path]:
    """A folder that outlives any failure, if it holds scenes to go on from. The lock on the output covers it."""
    folder = draft.parent.with_name(f".{draft.name}.{'scenes' if resumable else 'scene'}{PARTIAL}")
    folder.mkdir(exist_ok=True)
    try:
        yield folder
    finally:
        if not (resumable and any(folder.iterdir())):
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
