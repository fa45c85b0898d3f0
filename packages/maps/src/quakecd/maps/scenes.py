"""Finished scenes. Each is kept in a folder of its own until all are done, so that a killed command can go on."""

import contextlib
import dataclasses
import hashlib
import importlib.metadata
import itertools
import json
import shutil
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from quakecd.codec import Status
from quakecd.data.errors import InputError, listing
from quakecd.data.io.files import staged
from quakecd.data.io.fill import Fill
from quakecd.data.io.grids import Grid
from quakecd.data.io.overcast import Overcast
from quakecd.data.io.pairs import Cutout, Finding, Pair
from quakecd.data.io.rasters import files_read_by
from quakecd.data.io.registration import Offset, UnevenOffsetError
from quakecd.data.io.review_settings import ReviewSettings
from quakecd.data.work import Track, ahead
from quakecd.maps.features import Feature, Features, areas_of
from quakecd.maps.filling import across_gaps
from quakecd.maps.prediction import Prediction, SceneWindow
from quakecd.maps.rasters import FORMAT, open_confidence, open_map
from quakecd.maps.regions import Region, RegionFinder
from quakecd.maps.windows import MaskOptions, Model, predict_windows

NO_IMAGERY = "NO_IMAGERY"
STATUSES = (*(status.name for status in Status), NO_IMAGERY)
_MAP, _TRACES, _FEATURES, _SUMMARY = "map", "traces.jsonl", "features.jsonl", "summary.json"
_CONFIDENCE, _REVISED = "confidence.tif", "revised.jsonl"
_FINDINGS: dict[str, type[Finding]] = {each.__name__: each for each in (Fill, Offset, Overcast)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Products:
    """What is made of each scene, besides its map and its traces."""

    mask_options: MaskOptions
    confidence: bool
    features: Features | None
    min_area: float
    settings: ReviewSettings


@dataclasses.dataclass(frozen=True)
class Scene:
    pair: Pair
    name: str
    """Of its map."""
    folder: Path
    """It exists once the scene is finished."""
    rows: str = _FEATURES

    @property
    def map(self) -> Path:
        return self.folder / _MAP / self.name

    @property
    def confidence(self) -> Path:
        return self.folder / _CONFIDENCE

    def summary(self) -> tuple[Counter[str], list[Finding]]:
        """Counts of its windows, pixels and regions; and what reading it showed."""
        tally, findings = json.loads((self.folder / _SUMMARY).read_bytes())
        return Counter(tally), [_FINDINGS[name](*values) for name, *values in findings]

    def features(self) -> Iterator[Feature]:
        with (self.folder / self.rows).open("rb") as lines:
            yield from map(json.loads, lines)

    def with_features(self, features: Iterable[Feature]) -> "Scene":
        """The model's own stay as they are, for a command that goes on from them."""
        with (self.folder / _REVISED).open("w", encoding="utf-8") as rows:
            rows.writelines(json.dumps(row) + "\n" for row in features)
        return dataclasses.replace(self, rows=_REVISED)

    def copy(self, map_folder: Path, traces: Path) -> None:
        """It is not moved, since a kill would then leave half a scene."""
        for file in (self.folder / _MAP).iterdir():  # A PNG has its place on the Earth in a sidecar.
            shutil.copyfile(file, map_folder / file.name)
        shutil.copyfile(self.folder / _TRACES, traces)


def scene_key(pair: Pair, name: str, settings: Any) -> str:
    """Changes with anything that the scene's outputs depend on: its files, the options, and `settings`."""
    files = {file for date in pair.dates for each in date.sources for file in files_read_by(each.file)}
    stamps = [(file, file.stat().st_size, file.stat().st_mtime_ns) for file in sorted(files) if file.exists()]
    area = pair.area and [shape.wkb for shape in pair.area.geometries]
    dates = [[source.file for source in date.sources] for date in pair.dates]
    everything = importlib.metadata.version("quakecd"), name, dates, stamps, pair.options, area, settings
    return hashlib.sha256(repr(everything).encode()).hexdigest()[:32]


def predict_scenes(model: Model, scenes: Sequence[Scene], products: Products, track: Track) -> None:
    """One batch is read while the model answers the one before it, and the one before that is written.

    Pairs that cannot be registered are refused together, once the others are finished.
    """
    pairs, findings, flat = [scene.pair for scene in scenes], list[Finding](), itertools.chain.from_iterable
    refused = dict[str, UnevenOffsetError]()

    def windows_of_all() -> Generator[SceneWindow[Cutout]]:
        for number, pair in enumerate(pairs):
            try:
                yield from (SceneWindow(number, it) for it in pair.cutouts(model.window, findings.append, track))
            except UnevenOffsetError as error:
                refused[pair.after.name] = error

    with (
        contextlib.closing(windows_of_all()) as cutouts,
        ahead(itertools.batched(cutouts, model.batch)) as read,
        ahead(itertools.batched(predict_windows(model, flat(read), products.mask_options), model.batch)) as answered,
    ):
        counted = track(flat(answered), sum(pair.count_windows(model.window) for pair in pairs), "predicting")
        for number, windows in itertools.groupby(counted, key=lambda each: int(each.scene)):
            scene, pair = scenes[number], pairs[number]
            # The reader is past this scene's first window, so it has measured the offset.
            names = [date.name for date in pair.dates]
            moved = [(it.right, it.down) for it in [*findings] if isinstance(it, Offset) and it.file in names]
            offset = {"offset": moved[-1]} if moved and any(moved[-1]) else {}
            settings = products.settings.to_json(imagery=pair.imagery_id, **offset) if products.features else ""
            with staged(scene.folder) as draft:
                tally = _write(dataclasses.replace(scene, folder=draft), windows, products, model.grain, settings)
                own = [(type(it).__name__, *it) for it in [*findings] if it.file in names]
                (draft / _SUMMARY).write_text(json.dumps([tally, own], default=float))
    if refused:
        rest = f" Move these pairs out and run the command again; the other scenes are kept:{listing(refused)}"
        raise InputError(f"{next(iter(refused.values()))}{rest * (len(pairs) > 1)}")


def _write(
    scene: Scene, windows: Iterable[SceneWindow[Cutout]], products: Products, grain: float, settings: str
) -> Counter[str]:
    tally, grid, features, image = Counter[str](), scene.pair.grid, products.features, scene.map.stem
    finder = RegionFinder(grid.shape, outlined=features is not None)
    scale = grid.shape[1] / scene.pair.model_grid.shape[1]  # The map's pixels in one of the model's.
    outliner = features.outliner(grid, grain * scale, products.settings.question) if features else None
    scene.map.parent.mkdir(parents=True)
    with (
        open_map(scene.map, grid) as raster,
        open_confidence(scene.confidence, grid, calibrated=products.settings.calibrated)
        if products.confidence
        else contextlib.nullcontext() as write_confidence,
        (scene.folder / _TRACES).open("w", encoding="utf-8") as traces,
        (scene.folder / _FEATURES).open("w", encoding="utf-8") as rows,
    ):
        for _, cutout, _, answer in windows:
            seen, place, wanted = cutout.seen, cutout.place, cutout.wanted
            status, agrees = (answer.status.name, answer.trace_agrees(*seen)) if answer and seen else (NO_IMAGERY, None)
            answer = answer.on_map(cutout.in_window, wanted) if answer else Prediction(wanted, hidden=wanted)
            left, top, width, height = place.flatten()
            if answer.failed:
                raster.write_failure(place, wanted)
            else:
                if answer.hidden.any():
                    raster.write_failure(place, answer.hidden)
                    pixels, wanted = int(np.count_nonzero(answer.hidden)), wanted & ~answer.hidden
                    [area] = grid.pixel_areas(np.array([[left + width / 2, top + height / 2]])).tolist()
                    tally.update({"hidden pixels": pixels, "hidden m2": pixels * area})
                raster.write(place, answer.mask, wanted)
                tally.update(changed=int(np.count_nonzero(answer.mask)), answered=int(np.count_nonzero(wanted)))
                if write_confidence and answer.confidence is not None:
                    write_confidence(place, np.where(wanted, answer.confidence, np.nan))
            tokens, positions = (0, 0) if answer.work is None else answer.work.tolist()
            tally.update({status: 1, "tokens": tokens, "positions": positions})
            line = {"format": FORMAT, "top": top, "left": left, "height": height, "width": width}
            traces.write(json.dumps(line | {"status": status, "trace": answer.trace, "trace_agrees": agrees}) + "\n")
            if seen and not seen.valid.all():
                answer = answer._replace(mask=across_gaps(answer.mask, seen.valid[np.ix_(*cutout.in_window)], scale))
            regions = _counted(finder.add(place, answer, agrees), grid, products.min_area, tally)
            if features:
                own = features.of_window(image, grid.part(place), status, answer.trace, agrees)
                made = features.of_regions(image, grid, regions, outliner, settings) if regions else ()
                rows.writelines(json.dumps(row) + "\n" for row in (own, *made))
            if (top + height, left + width) == grid.shape:  # The next scene may fail before its first window comes.
                break
    return tally


def _counted(regions: Sequence[Region], grid: Grid, min_area: float, tally: Counter[str]) -> list[Region]:
    """Those that are large enough. An unknown area is NaN."""
    sized = zip(regions, areas_of(regions, grid).tolist() if regions else (), strict=True)
    kept = [(region, area) for region, area in sized if not area < min_area]
    for region, area in kept:
        name = region.change_type
        tally.update({"regions": 1, name: 1, f"{name} pixels": region.pixels, f"{name} m2": area})
    return [region for region, _ in kept]
